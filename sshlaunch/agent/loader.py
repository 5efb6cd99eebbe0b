"""Imports the agent from the bundle in memory. This is the first of our code that a node runs."""

from __future__ import annotations

import marshal
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

PACKAGE = "sshlaunch_agent"


class BundleImporter:
    """Each module is source text, or marshalled code if both sides run the same Python."""

    def __init__(self, modules: dict[str, str | bytes]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        is_package = any(other.startswith(name + ".") for other in self._modules)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        body = self._modules[module.__name__]
        if isinstance(body, str):
            exec(compile(body, module.__name__, "exec"), module.__dict__)
        else:
            exec(marshal.loads(body), module.__dict__)


def boot(modules: dict[str, str | bytes], hook_files: dict[str, str]) -> None:
    sys.meta_path.insert(0, BundleImporter(modules))
    __import__(PACKAGE + ".agent.session")
    sys.modules[PACKAGE + ".agent.session"].main(hook_files)
