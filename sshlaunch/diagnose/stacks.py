"""Groups equal stacks, so that an unusual stack stands out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sshlaunch.notice import name_ranks
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.status import Stack

SHOWN_FRAMES = 12
_DUMP_LINE = r'File "(.*)", line (\d+) in (.*)'
_LOADER = "_worker_loop"  # the outermost function of a DataLoader worker
_LIBRARY = r".*/(?:site-packages|dist-packages|lib/python[0-9.]+)/"


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    is_installed: bool = False  # the file belongs to Python or to a package

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class NodeStacks(NamedTuple):
    host: str
    workdir: str
    stacks: Sequence[Stack]  # as the agent sent them
    problem: str | None = None


def format_stacks(nodes: Sequence[NodeStacks]) -> str:
    """Put the largest group first, so that the unusual stack is last on the screen."""
    groups: dict[tuple[str, tuple[Frame, ...]], list[tuple[int | None, str]]] = {}
    for node in nodes:
        for stack in node.stacks:
            frames = read_frames(stack, node.workdir)
            groups.setdefault((_title(stack, frames), frames), []).append(
                (stack["rank"], node.host)
            )
        if not node.stacks:
            reason = node.problem or "no Python process with the hook is running"
            groups.setdefault((reason, ()), []).append((None, node.host))
    details, summary = [], []
    for (title, frames), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        summary.append(f"{_name(members)}: {title}")
        if frames:
            hidden = min(len(frames) - SHOWN_FRAMES, _own_line(frames))
            details += [summary[-1], *([f"  ... {hidden} outer frames"] if hidden > 0 else [])]
            details += [f"  {frame}" for frame in frames[max(hidden, 0) :]]
            details.append("")
    if len(summary) == 1 and details:
        return "\n".join(details[:-1])
    return "\n".join([*details, *summary])


def read_frames(stack: Stack, workdir: str) -> tuple[Frame, ...]:
    """Return the frames, outermost first. Paths are shortened so that they match across nodes.

    If the process waits for a batch, they go on into the DataLoader worker that it waits for.
    """
    frames = _to_frames(
        stack.get("frames") or re.findall(_DUMP_LINE, stack.get("dump", ""))[::-1], workdir
    )
    for loader in stack.get("loaders", []):
        inner = read_frames(loader, workdir)
        inner = inner[_find(inner, _LOADER) :]  # a fork has its parent's frames too
        if inner[1:] and inner[1].file != "multiprocessing/queues.py":  # else it is idle
            return frames[: _find(frames, "_get_data") + 1] + inner
    return frames


def read_traceback(text: str, workdir: str) -> tuple[Frame, ...]:
    return _to_frames(re.findall(r'File "(.*)", line (\d+), in (.*)', text), workdir)


def describe_location(frames: Sequence[Frame]) -> str:
    """Name the user's own innermost line, and the function of a package that it has called."""
    own = _own_line(frames)
    called = "".join(f", inside {frame.function}" for frame in frames[own + 1 : own + 2])
    return f"{frames[own]}{called}" + ", in a DataLoader worker" * (
        _find(frames, _LOADER) < len(frames)
    )


def _own_line(frames: Sequence[Frame]) -> int:
    """Return the index of the innermost frame of the user's, or else the last index.

    A console script such as `llamafactory-cli` is not the user's.
    """
    numbers = range(len(frames))
    own = [n for n in numbers if not frames[n].is_installed and frames[n].file.endswith(".py")]
    loader = _find(frames, _LOADER)
    is_usable = own and (own[-1] > loader or loader == len(frames))
    return own[-1] if is_usable else numbers[-1]


def _find(frames: Sequence[Frame], function: str) -> int:
    return next((n for n, frame in enumerate(frames) if frame.function == function), len(frames))


def _to_frames(found: Iterable[Sequence[Any]], workdir: str) -> tuple[Frame, ...]:
    inside = os.path.join(workdir, "")
    return tuple(
        Frame(short.removeprefix(inside), int(line), function, short != file)
        for file, line, function in found
        if "/sshlaunch_hook/" not in file
        for short in [re.sub(_LIBRARY, "", file)]
    )


def _title(stack: Stack, frames: tuple[Frame, ...]) -> str:
    if frames:
        is_collective = frames[-1].file.startswith("torch/distributed/")
        shown = frames[-1 if is_collective else _own_line(frames)].function
        shown += " (in a DataLoader worker)" * (_find(frames, _LOADER) < len(frames))
        return shown + " (native code holds the GIL)" * ("dump" in stack)
    if "code" in stack:
        return f"has ended with code {stack['code']}"
    return "no answer" if "dump" in stack or "frames" in stack else "no Python with the hook"


def _name(members: list[tuple[int | None, str]]) -> str:
    hosts = fold_names(sorted({host for _, host in members}))
    ranks = [rank for rank, _ in members if rank is not None]
    return f"{name_ranks(ranks)} on {hosts}" if ranks else hosts
