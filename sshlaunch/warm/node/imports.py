"""Imports modules in the parent, and records what each import has read, changed and printed."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack

from .hidden import Hidden, Stage, file_of
from .variables import differences, is_read_later

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Not torchrun's own module: Python warns if it is asked to run one that is already imported.
OF_TORCHRUN = ["torch.distributed.argparse_util", "torch.distributed.launcher.api"]
LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Unfit(BaseException):
    """After this import, a fork would not behave like a new process. The text says why."""


class Imports:
    def __init__(self) -> None:
        self.hidden = Hidden()
        self.sought: set[str] = set()  # top-level modules, also those that were not found
        self.files: set[str] = set()  # all that the imports have loaded or read
        self.made: set[str] = set()  # the files and folders that they have written
        self.unseeded: list[Any] = []  # generators of `random`
        self.modules: dict[str, Any] = {}  # also the hidden ones
        self.has_failed = False

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        self.sought.add(name.partition(".")[0])

    def load(self, preload: list[str]) -> None:
        # A program may import a package long before the module in it, so each is a stage.
        paths = [name.split(".") for name in preload]
        names = [".".join(path[: end + 1]) for path in paths for end in range(len(path))]
        sys.meta_path.insert(0, self)
        try:
            self._load(Stage("torch"), ["torch", *OF_TORCHRUN], is_preload=False)
            # numpy's shared generator must exist before the preloads, to show whether they use it.
            more = ["numpy.random"] * bool(preload and "numpy" in self.modules)
            self._load(Stage("torch._dynamo"), ["torch._dynamo", *more], is_preload=False)
            for name in (one for one in names if one not in self.modules):
                self._load(Stage(name), [name], is_preload=True)
        finally:
            sys.meta_path.remove(self)

    def _load(self, stage: Stage, names: list[str], is_preload: bool) -> None:
        from . import traces  # only now: it must get the same `random` and `logging` as the job

        def refuse(trouble: str) -> NoReturn:
            advice = "; leave it out of --preload" * is_preload
            raise Unfit(f"importing {stage.name} {trouble}{advice}")

        known = self.modules
        known.update(sys.modules)
        spaces = [names for names in map(_names_in, known.values()) if "__path__" in names]
        copies = [dict(space) for space in spaces]
        path, env, loggers, libraries = list(sys.path), dict(os.environ), _loggers(), _libraries()
        state, filters = traces.shared_state(known) if is_preload else {}, traces.warning_filters()
        is_own = is_preload and traces.is_own(stage.name)
        try:
            with ExitStack() as spies:
                troubles = traces.watch(spies, stage, self, is_preload, is_own)
                for name in names:
                    __import__(name)
        except (Exception, SystemExit) as error:
            self.has_failed = True
            refuse(f"fails ({f'{type(error).__name__}: {error}'.splitlines()[0]})")
        finally:
            self.files |= {*map(file_of, list(sys.modules.values())), *_libraries()}
        new = {name: one for name, one in sys.modules.items() if name not in known}
        new.pop("__mp_main__", None)
        known.update(new)
        read = (name for name in sorted(stage.read) if not name.startswith("_SSHLAUNCH_"))
        troubles += [f"reads {name}" for name in read if is_read_later(name)]
        troubles += differences(state, traces.shared_state(known)) if is_preload else []
        troubles += traces.try_a_fork(known["torch"], tries_threads=is_preload)
        if troubles:
            refuse(troubles[0])
        _divide(stage, new, known, zip(spaces, copies))
        # torch's Python code reads variables only through os.environ.
        files = {*map(file_of, new.values()), *(_libraries() - libraries)}
        torch = os.path.dirname(file_of(known["torch"]))
        stage.files = {file for file in files if not file.startswith(f"{torch}/")}
        stage.written = {name: os.environ.get(name) for name in differences(env, os.environ)}
        stage.added_path = [entry for entry in sys.path if entry not in path]
        self.made |= {entry for entry in stage.added_path if "tmp" in entry}
        stage.filters = [one for one in traces.warning_filters() if one not in filters]
        if is_own:  # it may have made tensors
            stage.is_valid = traces.watch_defaults(known["torch"])
        stage.loggers = list(_loggers() - loggers)
        stage.printed = _take_output(sys.stdout), _take_output(sys.stderr)
        stage.needs = list(self.hidden.shown)
        self.hidden.stages.append(stage)
        self.hidden.shown += stage.parts.values()
        self.hidden.hide(self._on_too_late)

    def _on_too_late(self, what: str) -> NoReturn:
        self.has_failed = True
        raise Unfit(f"a module of --preload {what}")


def _divide(stage: Stage, new: dict[str, Any], known: dict[str, Any], spaces: Any) -> None:
    """Sort the new modules, and the changes to earlier packages, into the stage's parts."""
    for name, module in new.items():
        file = file_of(known.get(name.partition(".")[0]))
        is_standard = file.startswith(LIBRARY) and "-packages/" not in file
        if file and not (is_standard or "/lib-dynload/" in file or "/sshlaunch_hook/" in file):
            stage.part_of(name).modules[name] = module
    # A package's new submodule must be hidden too, as must dynamo's own `torch.manual_seed`.
    parts = {id(one): part for part in stage.parts.values() for one in part.modules.values()}
    packages = {name.partition(".")[0] for name in stage.parts}
    for names, before in spaces:
        if names["__name__"].partition(".")[0] in packages:
            for name, value in names.items():
                if name not in before or before[name] is not value:
                    parts.get(id(value), stage.part_of(stage.name)).note_change(names, before, name)


def _names_in(module: object) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__") if file_of(module) else {}


def _libraries() -> set[str]:
    with open("/proc/self/maps", "rb") as maps:
        mapped = (line.split(None, 5)[5:] for line in maps if b" r-xp " in line)
        return {os.fsdecode(found[0].rstrip(b"\n")) for found in mapped if found}


def _loggers() -> set[Any]:
    known = sys.modules["logging"].root.manager.loggerDict if "logging" in sys.modules else {}
    return {logger for logger in known.values() if not getattr(logger, "disabled", True)}


def _take_output(stream: Any) -> bytes:
    stream.flush()
    printed = os.pread(stream.fileno(), os.fstat(stream.fileno()).st_size, 0)
    stream.seek(0)
    stream.truncate()
    return printed
