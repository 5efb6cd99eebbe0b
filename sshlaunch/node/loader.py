"""Imports the agent from the bundle in memory. This is the first of our code that a node runs."""

from __future__ import annotations

import gc
import marshal
import sys
import zlib
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


class BundleImporter:
    """Each module is source text, or marshalled code if both sides run the same Python."""

    def __init__(self, modules: dict[str, bytes]) -> None:
        self.modules = modules
        self._packages = {name.rpartition(".")[0] for name in modules}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        return ModuleSpec(name, self, is_package=name in self._packages)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        body = marshal.loads(zlib.decompress(self.modules[module.__name__]))
        if isinstance(body, str):
            exec(compile(body, module.__name__, "exec"), module.__dict__)
        else:
            exec(marshal.loads(body), module.__dict__)


def boot(modules: dict[str, bytes], hook_files: bytes) -> None:
    # Collect rarely: imports make many objects but no garbage, and GC after a fork copies pages.
    gc.set_threshold(50_000)
    sys.meta_path.insert(0, BundleImporter(modules))
    globals()["__package__"] = min(modules) + ".node"  # this file was run, and not imported
    from .host import session

    session.main(marshal.loads(zlib.decompress(hook_files)))
