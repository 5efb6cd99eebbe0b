"""In a fork, keeps the parent's modules out of sight until the program imports them.

That is the moment at which a new process would have read its variables, printed its warnings and
set variables of its own. So it is when a fork checks the first, and repeats the others.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from .variables import depends_on, is_native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .imports import Stage


class Hidden:
    def __init__(self, stages: list[Stage]) -> None:
        self.on_too_late: Callable[[list[str]], object] = lambda names: None
        self.expected: dict[str, str] = {}  # the variables that the imports are good for
        self._waiting = list(stages)
        self._stage_of = {name: stage for stage in stages for name in stage.modules}
        self._guarded: dict[Stage, list[ModuleType]] = {stage: [] for stage in stages}
        for name, stage in self._stage_of.items():
            module = sys.modules.pop(name, None)
            # As with torch._dynamo, a module may also be reached as an attribute of its package.
            is_attribute = self._stage_of.get(name.rpartition(".")[0], stage) is not stage
            if is_attribute and type(module) is ModuleType and module.__name__ == name:
                self._guard(module, stage)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        stage = self._stage_of.get(name)
        if stage is None or stage not in self._waiting:
            return None
        real = object.__getattribute__(stage.modules[name], "__dict__").get("__spec__")
        spec = ModuleSpec(name, None)
        vars(spec).update(vars(real) if real else {})
        spec.loader = _Loader(spec.loader, lambda: self._reveal(stage))  # type: ignore[assignment]
        return spec

    def _guard(self, module: ModuleType, stage: Stage) -> None:
        def reveal_first(_: object, name: str) -> Any:
            if name != "__class__":
                self._reveal(stage)
            return ModuleType.__getattribute__(module, name)

        self._guarded[stage].append(module)
        module.__class__ = type("module", (ModuleType,), {"__getattribute__": reveal_first})

    def _reveal(self, asked: Stage) -> None:
        """Each stage needs those before it."""
        if asked not in self._waiting:
            return
        count = self._waiting.index(asked) + 1
        stages, self._waiting = self._waiting[:count], self._waiting[count:]
        now, before = dict(os.environ), self.expected
        changed = [name for name in {*now, *before} if now.get(name) != before.get(name)]
        missed = {name for stage in stages for name in changed if _reads(stage, name)}
        for stage in stages:
            for module in self._guarded[stage]:
                module.__class__ = ModuleType
            sys.modules.update(stage.modules)
            sys.path += [entry for entry in stage.added_path if entry not in sys.path]
            for name, value in stage.written.items():
                for variables in (os.environ, self.expected):
                    variables.pop(name, None)
                    variables.update({} if value is None else {name: value})
            for stream, printed in zip((sys.stdout, sys.stderr), stage.printed):
                if printed:
                    stream.write(os.fsdecode(printed))
        if not self._waiting and self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if missed:
            self.on_too_late(sorted(missed))


class _Loader:
    """Python returns what is in sys.modules after the loader has run, not what it has made."""

    def __init__(self, real: object, reveal: Callable[[], None]) -> None:
        self._real = real
        self._reveal = reveal

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._reveal()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _reads(stage: Stage, name: str) -> bool:
    return depends_on(name, stage.read) or (stage.name == "torch" and is_native(name))
