"""Hides the parent's modules until the program imports them.

At that moment, a new process would search its path, read its variables, print its warnings and set
variables of its own. So at that moment, a fork checks or repeats each of these steps.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder

from .variables import differences, is_read_later

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

NOT_READ_BY_C = ("PYTORCH_NVML_BASED_CUDA_CHECK",)  # Lightning sets it before it imports torch
_MISSING = object()


class Stage:
    """One import, such as that of torch, with all that it has loaded and done."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parts: dict[str, Part] = {}  # by package. The import itself has the part of its name
        self.needs: list[Part] = []  # the parts of earlier stages that it has imported
        self.read: set[str] = set()  # the variables that its Python code has read
        self.files: set[str] = set()  # those in which its C code may have found a variable's name
        self.written: dict[str, str | None] = {}
        self.added_path: list[str] = []
        self.loggers: list[Any] = []
        self.filters: list[Any] = []  # of `warnings`
        self.printed = (b"", b"")
        self.is_valid: Callable[[], bool] = lambda: True  # whether torch has the same defaults
        self.may_have_read = functools.lru_cache(None)(self._may_have_read)

    def part_of(self, module: str) -> Part:
        package = self.name if f"{module}.".startswith(f"{self.name}.") else module.split(".")[0]
        return self.parts.setdefault(package, Part(self, package))

    def _may_have_read(self, name: str) -> bool:
        # torch's libraries are too large to search.
        if name in self.read or (self.name == "torch" and name not in NOT_READ_BY_C):
            return True
        word = os.fsencode(name)
        for path in self.files:
            with suppress(OSError, ValueError), open(path, "rb") as file:  # it may be empty
                text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                forms = [b'"%s"' % word, b"'%s'" % word] if path[-3:] == ".py" else [word + b"\0"]
                if any(text.find(form) >= 0 for form in forms):
                    return True
        return False


class Part:
    """A stage's modules of one package. A program may import numpy long before torch."""

    def __init__(self, stage: Stage, name: str) -> None:
        self.stage = stage
        self.name = name
        self.modules: dict[str, Any] = {}
        self.changes: list[tuple[dict[str, Any], str, Any, Any]] = []  # in earlier packages

    def note_change(self, names: dict[str, Any], before: dict[str, Any], name: str) -> None:
        self.changes.append((names, name, before.get(name, _MISSING), names[name]))


class Hidden:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.shown: list[Part] = []
        self._part_of: dict[str, Part] = {}

    def hide(self, on_too_late: Callable[[str], object]) -> None:
        """Hide all stages. They are valid for the variables and the path that we have now."""
        for part in reversed(self.shown):
            for name in part.modules:
                sys.modules.pop(name, None)
                self._part_of[name] = part
            for names, name, before, _ in part.changes:
                names.pop(name, None) if before is _MISSING else names.update({name: before})
        self.shown = []
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]
        self.expect(sys.path, on_too_late)

    def expect(self, path: list[str], on_too_late: Callable[[str], object]) -> None:
        self._variables, self._path, self._on_too_late = _read_environ(), list(path), on_too_late

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        part = self._part_of.get(name)
        if part is None or part in self.shown:
            return None
        real = object.__getattribute__(part.modules[name], "__dict__").get("__spec__")
        spec = ModuleSpec(name, None)
        vars(spec).update(vars(real) if real else {})
        spec.loader = _Loader(spec, lambda: self._show(part))  # type: ignore[assignment]
        return spec

    def _show(self, part: Part) -> None:
        if part in self.shown:
            return
        stage = part.stage
        self._check(part)
        self.shown.append(part)
        sys.modules.update(part.modules)
        for names, name, _, value in part.changes:
            names[name] = value
        for other in (*stage.needs, *stage.parts.values()):
            # Any part may use a module that the stage has added to an earlier package.
            if part.name == stage.name or (other.changes and other.name != other.stage.name):
                self._show(other)
        if part.name == stage.name:
            self._repeat_effects(stage)

    def _check(self, part: Part) -> None:
        now, stage = _read_environ(), part.stage
        for name in differences(now, self._variables):
            is_own = name in stage.written and stage.written[name] == now.get(name)
            if not (is_own or is_read_later(name)) and stage.may_have_read(name):
                self._on_too_late(f"has set {name} before the import of {part.name}")
        if part.name == stage.name and not stage.is_valid():
            self._on_too_late(f"has changed a default of torch before the import of {part.name}")
        if part.name in part.modules and "." not in part.name:
            spec = None if sys.path == self._path else PathFinder.find_spec(part.name)
            origin, kept = spec and spec.origin, file_of(part.modules[part.name])
            if part.name in sys.modules or (origin and not os.path.samefile(origin, kept)):
                self._on_too_late(f"has chosen another {part.name}")

    def _repeat_effects(self, stage: Stage) -> None:
        for path in (sys.path, self._path):
            path += [entry for entry in stage.added_path if entry not in path]
        for name, value in stage.written.items():
            for variables in (os.environ, self._variables):
                variables.pop(name, None)
                variables.update({} if value is None else {name: value})
        filters = sys.modules["warnings"].filters
        filters[:] = stage.filters + [one for one in filters if one not in stage.filters]
        if "logging.config" in sys.modules:  # logging.config disables all existing loggers
            for logger in stage.loggers:
                logger.disabled = False
        for stream, printed in zip((sys.stdout, sys.stderr), stage.printed):
            if printed:
                stream.write(os.fsdecode(printed))


class _Loader:
    """Shows the real module. An import returns what sys.modules holds after the loader ran."""

    def __init__(self, spec: ModuleSpec, show: Callable[[], None]) -> None:
        self._name, self._real, self._show = spec.name, spec.loader, show

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        del sys.modules[self._name]
        self._show()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def file_of(module: object) -> str:
    """Return a module's file, without triggering the import of a lazy module."""
    try:
        facts = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return ""
    # Iterating over a namespace package's path would look up its parent, which may be hidden.
    folders = getattr(facts.get("__path__"), "_path", facts.get("__path__"))
    file = facts.get("__file__") or next(iter(folders or ()), "")
    return file if isinstance(file, str) else ""


_environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")


def _read_environ() -> dict[str, str]:
    """Read the variables as C code does. `os.environ` does not know of putenv and setenv."""
    entries = itertools.takewhile(bool, map(_environ.__getitem__, itertools.count()))
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)
