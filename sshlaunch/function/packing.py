"""Packs a function and its arguments for the nodes, and finds the project's files that it uses."""

from __future__ import annotations

import functools
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PosixPath, PurePosixPath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sshlaunch.function import rank
from sshlaunch.plan.folders import has_job_folder, relative
from sshlaunch.spec.model import Command, Function, JobSpec
from sshlaunch.spec.options.environment import forward_too
from sshlaunch.wire.errors import InputError

_UNCHECKED_PYC = importlib.util.MAGIC_NUMBER + b"\1" + bytes(11)  # the header of PEP 552


class _Pickler(rank.Pickler):
    """Notes what the function refers to."""

    def __init__(self, file: rank.Buffer, tops: dict[str, str]) -> None:
        super().__init__(file)
        self._tops = tops
        self.sent: list[Any] = []  # classes and functions
        self.words: set[str] = set()  # these may be the names of modules or variables
        self.sources: dict[str, list[str]] = {}  # a notebook's cells are in no file

    def persistent_id(self, value: object) -> tuple[type, str, str] | None:
        """A path into the project, such as `__file__`, means that place in the job's folder."""
        if type(value) in (str, PosixPath, PurePosixPath):
            path = str(value)
            for here, there in self._tops.items():
                if path.startswith(here) and path[len(here) : len(here) + 1] in ("", "/"):
                    return type(value), there, path[len(here) :]
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._note_code(value)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name
        if isinstance(value, ModuleType):
            self.words.add(value.__name__)
        elif isinstance(value, type | FunctionType):
            self.sent.append(value)
            self.words.add(str(value.__module__))
        return super().reducer_override(value)

    def _note_code(self, code: CodeType) -> None:
        self.sources[code.co_filename] = linecache.getlines(code.co_filename)
        for one in (*code.co_names, *code.co_consts):
            if isinstance(one, CodeType):
                self._note_code(one)
            elif isinstance(one, str):
                self.words.add(one)


def with_function(
    spec: JobSpec, function: Callable[..., object], arguments: Sequence[object]
) -> tuple[JobSpec, list[object]]:
    """Return the job, and the objects to which its results refer by position."""
    buffer = rank.Buffer()
    pickler = _Pickler(buffer, _project_on_nodes(spec))
    try:
        pickler.dump((function, tuple(arguments), sys.argv))
        sent, main = list(pickler.sent), vars(sys.modules["__main__"])
        of_main = {one.__name__: one for one in sent if one is main.get(one.__name__, False)}
        pickler.dump((sent, of_main))
    except Exception as error:
        raise InputError(
            f"cannot send the function with its arguments and the globals that it uses: {error}",
            "let the function itself open or load such things, as from a file on the nodes",
        ) from error
    inside, outside = _import_paths(spec)
    python = "{}.{}".format(*sys.version_info)
    setting = python, list(inside.values()), outside, pickler.sources
    archive = _archive({"setting": pickle.dumps(setting, 4), "function": buffer.getvalue()})
    files = tuple(_files_of(pickler.words, {**inside, **{one: one for one in outside}}))
    command = Command("function", (getattr(function, "__name__", type(function).__name__),))
    spec = replace(spec, command=command, function=Function(archive, python, files))
    return forward_too(spec, pickler.words & spec.environment.unsent.keys()), sent


def _project_on_nodes(spec: JobSpec) -> dict[str, str]:
    """Map the launch folder's paths to its path from the job's workdir, if the job runs in it."""
    is_elsewhere = spec.workdir or any(host.workdir for host in spec.hosts)
    if is_elsewhere and not has_job_folder(spec):
        return {}
    there = os.path.relpath(".", spec.workdir) if spec.sync and spec.workdir else "."
    return dict.fromkeys((spec.origin.folder, os.path.realpath(spec.origin.folder)), there)


def _import_paths(spec: JobSpec) -> tuple[dict[str, str], list[str]]:
    """Return the folders of the user's own modules.

    Those in the launch folder come with their paths from the job's workdir. Of the others, a node
    may have the same paths.
    """
    library, inside, outside = os.path.dirname(os.__file__), {}, []
    top = os.path.realpath(spec.origin.folder)
    start = spec.workdir if spec.sync and spec.workdir else "."
    for folder in dict.fromkeys(map(os.path.realpath, sys.path)):
        is_installed = "-packages" in folder or relative(folder, os.path.realpath(library))
        if os.path.isdir(folder) and not is_installed:
            if (path := relative(folder, top)) is None:
                outside.append(folder)
            else:
                inside[folder] = os.path.relpath(path, start)
    return inside, outside


def _files_of(words: set[str], folders: dict[str, str]) -> Iterator[str]:
    """Yield the files of the modules that these words name, as a node would find them."""
    names = sorted(one for one in words if all(map(str.isidentifier, one.split("."))))
    for stem in (name.replace(".", "/") for name in names if name != "__main__"):
        for here, there in folders.items():
            for file in (f"{stem}.py", f"{stem}/__init__.py"):
                if os.path.isfile(f"{here}/{file}"):
                    yield os.path.normpath(f"{there}/{file}")


@functools.cache
def _own_modules() -> dict[str, bytes]:
    """Each comes compiled too, or every rank of every call would compile it."""
    library = Path(cloudpickle.__file__).parent
    paths = {f"cloudpickle/{path.name}": path for path in library.glob("*.py")}
    files = {"__main__.py": b"__import__('sshlaunch_rank').load(globals())"}
    for name, path in {**paths, "sshlaunch_rank.py": Path(rank.__file__)}.items():
        files[name] = path.read_bytes()
        code = compile(files[name], name, "exec", dont_inherit=True)
        files[f"{name}c"] = _UNCHECKED_PYC + marshal.dumps(code)
    return files


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {**files, **_own_modules()}.items():
            archive.writestr(name, content)
    return buffer.getvalue()
