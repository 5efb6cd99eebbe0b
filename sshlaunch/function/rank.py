"""Runs the function on one rank. It can import only the standard library and cloudpickle."""

from __future__ import annotations

import contextlib
import copyreg
import io
import linecache
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cloudpickle

MOST_BYTES = 1 << 30  # of the function with its arguments, and of each rank's result
TOO_LARGE = "it is over the limit of 1 GiB"

_WORKDIR = "_SSHLAUNCH_WORKDIR"  # a child may load the function after a change of folder

_sent: list[object] = []  # the classes and functions that have come from the launcher


class Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise OverflowError(TOO_LARGE)
        return super().write(data)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles in both directions."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not _travels_as_it_is(value):
            copy = value.detach().to("cpu", copy=True)
            return copy.requires_grad_(value.is_leaf and value.requires_grad).__reduce_ex__(4)
        if isinstance(value, BaseException) and _has_own_signature(type(value)):
            names = ("args", "errno", "strerror", "filename", "filename2")  # not in its `vars`
            state = {name: one for name in names if (one := getattr(value, name, None))}
            return vars(copyreg)["__newobj__"], (type(value), *value.args), {**state, **vars(value)}
        return super().reducer_override(value)


def _travels_as_it_is(tensor: Any) -> bool:
    """A slice would take all of the storage that it is a part of."""
    is_slice = str(tensor.layout) == "torch.strided" and (
        tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    )
    return bool(tensor.is_meta or (tensor.is_cpu and tensor.is_leaf and not is_slice))


def _has_own_signature(kind: type[BaseException]) -> bool:
    """Pickle would call such a class with the exception's `args`, which it does not take."""
    return isinstance(kind.__init__, FunctionType) and not isinstance(kind.__reduce__, FunctionType)


class _Unpickler(pickle.Unpickler):
    """Turns the caller's paths into the project into this node's."""

    def persistent_load(self, pid: tuple[type, str, str]) -> object:
        kind, top, rest = pid
        return kind(os.path.normpath(os.path.join(os.environ[_WORKDIR], top)) + rest)


class _ResultPickler(Pickler):
    """Refers to the caller's own classes. cloudpickle would overwrite them there with copies."""

    def __init__(self, file: Buffer) -> None:
        super().__init__(file)
        self._positions = {id(one): position for position, one in enumerate(_sent)}

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))


def main(archive: str) -> None:
    loader: Any = __loader__  # type: ignore[name-defined]
    python, inside, outside, sources = pickle.loads(loader.get_data(f"{archive}/setting"))
    if python != (here := "{}.{}".format(*sys.version_info)):
        sys.exit(f"the function comes from Python {python}, and cannot run in Python {here}")
    sys.path.remove(archive)
    sys.path[:] = [*map(os.path.abspath, inside), *sys.path]
    sys.path += [folder for folder in outside if folder not in sys.path]
    linecache.cache.update({file: (0, None, lines, file) for file, lines in sources.items()})
    own_pid, os.environ[_WORKDIR] = os.getpid(), os.getcwd()
    # A spawned child of multiprocessing runs this file, to get the caller's definitions.
    sys.modules["__main__"].__file__ = archive
    try:
        function, arguments, sys.argv = load(vars(sys.modules["__main__"]))
        value = function(*arguments)
        if os.getpid() == own_pid:
            _store("value", _pickle_result(value))
    except BaseException as error:
        with contextlib.suppress(Exception):
            if os.getpid() == own_pid:
                store_error(error)
        raise


def store_error(error: BaseException) -> None:
    """The hook calls this too, for a rank that is stopped before its exception has reached us."""
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    text, pickled = "".join(traceback.format_exception(type(error), error, trace)), b""
    with contextlib.suppress(pickle.PicklingError):
        pickled = _pickle_result(error)
    _store("error", pickle.dumps((text, pickled)))


def load(main: dict[str, object]) -> tuple[Any, Sequence[object], list[str]]:
    """Put the caller's definitions into `main`, where pickle and torch.save look for them."""
    loader: Any = __loader__  # type: ignore[name-defined]
    unpickler = _Unpickler(io.BytesIO(loader.get_data(f"{loader.archive}/function")))
    function, arguments, argv = unpickler.load()
    _sent[:], of_main = unpickler.load()
    main.update(of_main)
    return function, arguments, argv


def _pickle_result(value: object) -> bytes:
    buffer = Buffer()
    try:
        _ResultPickler(buffer).dump(value)
    except Exception as error:
        text = f"the function's result cannot be sent back: {error}. Save it to a file instead"
        raise pickle.PicklingError(text) from None
    return buffer.getvalue()


def _store(kind: str, content: bytes) -> None:
    partial = f"{_path}.{threading.get_ident()}"
    with open(partial, "wb") as file:
        file.write(content)
    os.replace(partial, f"{_path}.{kind}")


# The function may change the variables.
_path = f"{os.path.dirname(os.path.dirname(__file__))}/{os.environ.get('RANK')}"
