"""Finds the job's Python and its command on this node, or refuses the job."""

from __future__ import annotations

import os

from ...files import project
from ...wire.errors import Refused
from ...wire.prepare import Survey
from .. import programs, rejections

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .setup import Shell


def find_python(
    request: Survey, shell: Shell | None, env: dict[str, str], workdir: str
) -> tuple[str | None, str | None, str | None]:
    """Return the Python, its torch's folder, and why a better Python could not be used."""
    named = request.python or (shell and shell.chosen_python())
    candidates = [named] if named else [*request.pythons, *programs.FALLBACK_PYTHONS]
    candidates = [os.path.expanduser(one) for one in candidates]
    python, torch = programs.choose_python(candidates, env, workdir)
    if shell and not request.python:
        active = [f"{prefix}/bin/python" for prefix in programs.active_prefixes(env)]
        candidates = [*active[:1], *candidates]
    dead = programs.dead_link(candidates, python)
    why = dead and f"{dead} is a dead link to {os.path.realpath(dead)}"
    if named and not python:
        text = why or f"there is no Python at {named}"
        hint = "give --python the path of a python program on the node"
        if os.path.isfile(inside := os.path.join(workdir, candidates[0], "bin/python")):
            text, hint = f"{named} is a folder, not a Python", f"use --python {inside}"
        raise Refused(text, hint, about="python")
    return python, torch, why if python else None


def find_command(
    kind: str, entry: str, env: dict[str, str], workdir: str, *, is_in_container: bool
) -> list[str]:
    """Return the argv that starts a once-per-node command."""
    launcher = []
    if kind in ("script", "bash"):
        path = programs.find_entry(entry, workdir)
        if not os.access(path, os.R_OK):
            raise Refused(f"you have no permission to read {path}", f"run chmod +r {entry}")
        head = project.read_start(path, 4) or b""
        rejections.refuse_encoding(entry, head, is_python=kind == "script")
    if kind == "program":
        launcher = programs.find_program(entry, env, workdir)
    elif kind == "bash":
        launcher = programs.find_interpreter(entry, path, env, workdir)
    if kind in ("bash", "text") and not launcher:
        has_bash = programs.which("bash", env, workdir)
        shell = "sh" if is_in_container and not has_bash else "bash"
        launcher = programs.find_program(shell, env, workdir)
    return launcher


def script_names(kind: str, argv: list[str]) -> list[str]:
    """The files that the command may run."""
    if kind == "module":
        return [argv[0].replace(".", "/") + ending for ending in (".py", "/__main__.py")]
    words = argv[0].replace(";", " ").split() if kind == "text" else argv
    return [one for one in words if one.endswith((".py", ".sh", ".bash")) or one.startswith("./")]
