"""Separates the real users of a GPU from the desktop and caches that an idle GPU also has.

A desktop keeps processes and memory on its GPU, and some of them are listed as compute processes.
If the GPU shares the system's memory, the file cache counts as memory in use. But a small process
may be a training job that has only just started, and a container hides other people's processes.
"""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MIB = 1 << 20
CONTEXT_MEMORY = 200 * MIB  # a process that computes takes about this much, or more
WHOLE_DESKTOP_MEMORY = 4096 * MIB
UNSEEN_DESKTOP_MEMORY = 1024 * MIB  # assumed if the desktop's processes are not listed, as in WSL
BUSY_LOAD = 20  # percent
# The most memory that an unknown desktop program may use. Type G only draws; C+G may also compute.
WINDOW_MEMORY = {"G": 1024 * MIB, "C+G": 256 * MIB}

_DESKTOP_PROGRAMS = re.compile(
    r"(X|Xorg|Xwayland|kwin\w*|plasmashell|gnome-.*|mutter.*|cosmic-comp|cinnamon|xfwm4|picom"
    r"|sway|Hyprland|niri|weston|wayfire|labwc|gamescope.*|xdg-desktop-.*|snapd-desktop-.*"
    r"|nautilus|ptyxis|nxnode\.bin|dcvagent|sunshine|rustdesk|chrome|chromium.*|firefox.*|code)$"
)
_PROGRAMS_OF_JOBS = re.compile(r"i?python|pt_|ray::|$")  # a nameless process is in a container
_MODELS_WITH_SYSTEM_MEMORY = re.compile(r"\b(GH200|GB10|GB[23]00|Orin|Thor|nvgpu)\b")


def is_in_doubt(gpu: dict[str, Any], computing: list[dict[str, Any]]) -> bool:
    """Whether the GPU is neither clearly idle nor clearly busy, so the slow report is needed."""
    if sum(one["memory"] or 0 for one in computing) > WHOLE_DESKTOP_MEMORY:
        return False
    return bool(computing or gpu["utilization"] or (gpu["memory_used"] or 0) > CONTEXT_MEMORY)


def sort_out(
    gpu: dict[str, Any], computing: list[dict[str, Any]], details: dict[str, Any], contained: bool
) -> dict[str, Any]:
    """The fields of `plan.inventory.Gpu` that say who is on it.

    `details` is this GPU's part of `nvidia.read_details`, and may be empty. `contained` says that
    we are in a container, where other people's processes may be missing from the lists.
    """
    listed = details.get("processes", [])
    types = {one["pid"]: one["type"] for one in listed}
    drawing = [one for one in listed if one["type"] == "G"]
    everyone = [*computing, *drawing]
    desktop = [one for one in everyone if _belongs_to_desktop(one, types.get(one["pid"], ""))]
    desktop_memory = sum(one["memory"] or 0 for one in desktop)
    if desktop_memory > WHOLE_DESKTOP_MEMORY:
        desktop, desktop_memory = [], 0
    elif (desktop or details.get("has_display")) and not listed:
        desktop_memory = max(desktop_memory, UNSEEN_DESKTOP_MEMORY)

    used = gpu["memory_used"]
    has_context = used is None or used - desktop_memory > CONTEXT_MEMORY
    works = (gpu["utilization"] or 0) >= BUSY_LOAD
    hidden_load = contained and works and has_context and not everyone
    cached = 0
    if details.get("has_system_memory") or _MODELS_WITH_SYSTEM_MEMORY.search(gpu["name"]):
        cached = max(0, (used or 0) - sum(one["memory"] or 0 for one in everyone))
    return {
        "processes": [one for one in everyone if one not in desktop],
        "desktop": [one for one in computing if one in desktop],
        "desktop_memory": desktop_memory,
        "cached_memory": 0 if hidden_load else cached,
        "hidden_load": hidden_load,
    }


def _belongs_to_desktop(process: dict[str, Any], kind: str) -> bool:
    name = process["name"]
    if _DESKTOP_PROGRAMS.match(name.partition(" ")[0]):
        return True
    is_small = kind in WINDOW_MEMORY and (process["memory"] or 0) <= WINDOW_MEMORY[kind]
    return is_small and not _PROGRAMS_OF_JOBS.match(name)
