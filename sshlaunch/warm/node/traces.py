"""Finds what an import has taken from one launch, or has left that ranks must not share."""

from __future__ import annotations

import _thread
import builtins
import gc
import io
import logging
import os
import random
import signal
import sys
import warnings
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack
    from typing import Any, Callable

    from .hidden import Stage

# Built-in functions whose result differs in each run.
CLOCKS = ("time", "time_ns", "localtime", "gmtime", "strftime", "now", "utcnow", "today")
CHANGING = {"urandom": "draws random numbers", "getpid": "reads its pid"}
CHANGING.update(dict.fromkeys(CLOCKS, "reads the clock"))


class _Spy:
    """Replaces a built-in function. Like one, it does not become a method in a class."""

    def __init__(self, real: Callable[..., Any], note: Callable[..., object]) -> None:
        self._real, self._note = real, note

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._note(*arguments, **options)
        return self._real(*arguments, **options)


def is_own(module: str) -> bool:
    spec = PathFinder.find_spec(module.partition(".")[0])
    return "-packages/" not in str(spec and (spec.origin or spec.submodule_search_locations))


def watch(stack: ExitStack, stage: Stage, imports: Any, is_preload: bool, own: bool) -> list[str]:
    """Watch the import until `stack` closes. Return a list that grows with each trouble."""
    troubles: list[str] = []
    environ = type(os.environ)

    def replace(owner: Any, name: str, replacement: Any) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def spy(owner: Any, name: str, note: Callable[..., object]) -> None:
        spying = _Spy(getattr(owner, name), note)
        is_method = isinstance(owner, type)
        replace(owner, name, (lambda *a, **k: spying(*a, **k)) if is_method else spying)

    def in_own_code(trouble: str) -> Callable[..., object]:
        # Packages take ids and times for themselves. The user's module may name a run by them.
        return lambda *_, **__: troubles.extend([trouble] * _is_in_own_module())

    def note_call(_: object, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in CHANGING:
            in_own_code(CHANGING[function.__name__])()

    def read(variables: Any, name: Any, real: Any = environ.__getitem__) -> Any:
        stage.read.add(os.fsdecode(name))
        return real(variables, name)

    def seed(generator: Any, a: Any = None, *rest: Any, real: Any = random.Random.seed) -> None:
        others = [one for one in imports.unseeded if one is not generator]
        imports.unseeded = others + [generator] * (a is None)  # only its last seed counts
        real(generator, a, *rest)

    def note_file(file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if isinstance(file, (str, os.PathLike)) and not str(file).startswith(("/proc/", "/sys/")):
            (imports.made if mode.strip("rbt") else imports.files).add(os.path.abspath(file))

    replace(environ, "__getitem__", read)
    replace(random.Random, "seed", seed)
    if is_preload:

        class Arguments(list):  # type: ignore[type-arg]
            def __getitem__(self, index: Any) -> Any:
                troubles.extend(["reads the command line"] * (index != 0))
                return super().__getitem__(index)

        replace(sys, "argv", Arguments(sys.argv))
        spy(Arguments, "__iter__", lambda _: troubles.append("reads the command line"))
        spy(Arguments, "__contains__", in_own_code("reads the command line"))
        spy(environ, "__iter__", in_own_code("copies the variables"))
        spy(random.Random, "seed", in_own_code("makes a random generator"))
        for module in (builtins, io):
            spy(module, "open", note_file)
    if own:
        stack.callback(sys.setprofile, None)
        sys.setprofile(note_call)
    return troubles


def warning_filters() -> list[Any]:
    return list(warnings.filters)


def watch_defaults(torch: Any) -> Callable[[], bool]:
    """Return a test of whether new tensors still get the type and the device that they get now."""

    def read() -> object:
        return torch.get_default_dtype(), torch._C._len_torch_function_stack()

    first = read()
    return lambda: read() == first


def shared_state(modules: dict[str, Any]) -> dict[str, object]:
    """Return what a preload must leave as it is, each under the words for such a change."""
    torch, root = modules["torch"], logging.root
    cudnn, tracked = torch.backends.cudnn, gc.get_objects()
    kinds = (getattr(modules.get("numpy.random"), "BitGenerator", ()), torch.Generator)
    generators = {id(one) for one in gc.get_referents(*tracked) if issubclass(type(one), kinds)}
    shared = getattr(modules.get("numpy.random.mtrand"), "_rand", None)
    drawn = random.getstate(), torch.get_rng_state().tolist(), shared and str(shared.get_state())
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    opened = {os.readlink(link) for link in links if os.path.lexists(link)}
    return {
        "makes a random generator": generators,
        "seeds or uses a shared random generator": drawn,
        "configures logging": (list(root.handlers), root.level, root.manager.disable),
        "sets a signal handler": list(map(signal.getsignal, signal.valid_signals())),
        "changes the folder": os.getcwd(),
        "changes a default of torch": [
            *(torch.get_default_dtype(), torch._C._len_torch_function_stack()),
            *(torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
            *(torch.get_float32_matmul_precision(), cudnn.benchmark, cudnn.deterministic),
        ],
        "starts a thread": _thread._count(),
        "leaves a file open": opened - {"/dev/urandom", os.devnull},
    }


def try_a_fork(torch: Any, tries_threads: bool) -> list[str]:
    """Test whether a fork still works. Checking for CUDA, or using OpenMP's threads, breaks it."""
    trial = os.fork()
    if trial == 0:
        try:
            if torch.cuda.is_initialized() or torch.cuda._is_in_bad_fork():
                os._exit(1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(5)
            torch.ones(tries_threads << 20).add_(1)
        finally:
            os._exit(0)
    status = os.waitpid(trial, 0)[1]
    return ["starts torch's threads" if os.WIFSIGNALED(status) else "touches CUDA"] * bool(status)


def _is_in_own_module() -> bool:
    """Return whether the innermost module that is being imported is the user's."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not ("-packages/" in file or file.startswith((os.path.dirname(os.__file__), "<")))
