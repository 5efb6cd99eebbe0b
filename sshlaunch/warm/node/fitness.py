"""Checks whether a parent's imports give the same result as a new process's imports would."""

from __future__ import annotations

import os

from .variables import differences, for_parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from ...wire.warm import Imported

BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Basis:
    """All that a parent's imports have depended on."""

    def __init__(self, request: dict[str, Any], report: Imported, began: int) -> None:
        """The parent was started for `request`, at the time `began`."""
        self.unfit: str | None = report["unfit"]
        # We cannot know all that a failure depended on, so the next job tries again.
        self._only_for = request["job"] if report["has_failed"] else None
        self._kind = kind_of(request)
        self._sought = set(report["sought"])
        self._locations = _locations(self._sought, report["path"], request["folder"])
        self._stamps = {file: _stamp(file) for file in report["files"]}
        # A file that was changed during the imports may have been read before or after that.
        self._stamps.update(
            (file, ()) for file, old in self._stamps.items() if old and old[0] > began
        )

    def difference(self, request: dict[str, Any], checks_files: bool = True) -> str | None:
        """Why a new parent is needed, in words for the user."""
        for what in differences(kind_of(request), self._kind):
            return f"{what} has changed"
        if self._only_for not in (None, request["job"]):
            return "an import failed in the last launch"
        locations = _locations(self._sought, request["first"] + request["path"], request["folder"])
        for name in differences(locations, self._locations):
            return f"{name} has been installed, removed or moved"
        for file, stamp in self._stamps.items() if checks_files else ():
            if _stamp(file) != stamp:
                return f"{file} has changed"
        return None


def kind_of(request: dict[str, Any]) -> dict[str, object]:
    """Return the properties that are fixed when an interpreter starts."""
    python = request["python"]
    is_bound = any(name in request["env"] for name in BINDING)
    return {
        "the Python": (os.path.dirname(python), os.path.realpath(python)),
        "a flag of Python": request["options"],
        "--preload": request["preload"],
        "the number of CPUs": request["cpus"] if is_bound else len(request["cpus"]),
        "the limit on the stack": request["stack"],
        "the folder": request["preload"] and request["folder"],
        **for_parent(request["env"]),
    }


def _locations(sought: set[str], path: Iterable[str], folder: str) -> dict[str, object]:
    """Where on this path each of these top-level modules is found, and the .pth files there."""
    locations: dict[str, object] = {}
    for entry in path:
        entry = os.path.normpath(os.path.join(folder, entry))
        try:
            names = sorted(os.listdir(entry))
        except OSError:
            continue
        for name in names:
            module, dot, ending = name.partition(".")
            if name.endswith(".pth") and entry.endswith("-packages"):
                locations[name] = _stamp(f"{entry}/{name}")
            elif module in sought and (not dot or ending.endswith(("py", "pyc", "so"))):
                # A data folder may have a module's name. Python prefers any real module to it.
                is_module = dot or os.path.exists(f"{entry}/{name}/__init__.py")
                locations.setdefault(module if is_module else f"{module}/", entry)
    return {
        name: location
        for name, location in locations.items()
        if name[-1] != "/" or name[:-1] not in locations
    }


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        info = os.stat(file)
    except OSError:
        return None
    return info.st_ctime_ns, info.st_ino, info.st_size
