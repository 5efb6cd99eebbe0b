"""The Python environments of --deps. They are beside the job folders, and jobs share them.

NAME/PLATFORM-PYTHON        a venv. NAME is made from its exact versions
NAME/PLATFORM-PYTHON.ready  it is whole, and will never change
.tools                      uv and its cache, and what the launcher has sent
.locks/NAME.use, .build     a shared lock that each job holds; one for who builds it
.locks/tools                a shared lock that each build holds
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import os
import re
import sys
from typing import TYPE_CHECKING

from ...files import disk
from ...wire.errors import Refused
from ...wire.folder import ENVIRONMENT
from .place import root_for

if TYPE_CHECKING:
    from ...wire.folder import LookAtPlatform, Platform


class Environments:
    def __init__(self, root_of_job_folders: str) -> None:
        above, last = os.path.split(root_of_job_folders)
        self.path = f"{above}/{last.replace('sync', 'envs')}"
        self.tools = f"{self.path}/.tools"

    @classmethod
    def of(cls, sync_root: str | None) -> Environments:
        return cls(root_for(sync_root))

    def names(self) -> list[str]:
        found = glob.glob(f"{glob.escape(self.path)}/{ENVIRONMENT}*")
        return sorted(map(os.path.basename, found))

    def venv(self, name: str, python: str) -> str:
        """Hosts may share a home, and differ in their systems."""
        return f"{self.path}/{name}/{_system()}-{disk.short_name(python)}"

    def find(self, name: str, named: str | None) -> str | None:
        """Return the Python of a whole environment. `named` is that of --python."""
        start = glob.escape(f"{self.path}/{name}/{_system()}-")
        marks = (
            [f"{self.venv(name, _named(named))}.ready"] if named else glob.glob(f"{start}*.ready")
        )
        found = (
            f"{one[: -len('.ready')]}/bin/python" for one in sorted(marks) if os.path.exists(one)
        )
        return next(filter(os.path.exists, found), None)

    def lock(self, name: str, how: int) -> int | None:
        disk.make_private(f"{self.path}/.locks")
        fd = os.open(f"{self.path}/.locks/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        return disk.lock_or_close(fd, how)

    def use(self, name: str, named: str | None) -> str:
        """Return its Python, and keep it from removal for as long as this process lives."""
        self.lock(f"{name}.use", fcntl.LOCK_SH)
        if (python := self.find(name, named)) is None:
            raise Refused(f"its environment {name} has just been removed", "launch again")
        with contextlib.suppress(OSError):
            os.utime(f"{self.path}/{name}")
        return python

    def is_in_use(self, name: str) -> bool:
        fd = self.lock(f"{name}.use", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if fd is not None:
            os.close(fd)
        return fd is None

    def remove(self, name: str) -> bool:
        """Return False if it is in use. The cache goes too, since it links to the same files."""
        with contextlib.ExitStack() as held:
            for lock in (f"{name}.build", f"{name}.use"):
                fd = self.lock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if "use" in lock else 0))
                if fd is None:
                    return False
                held.callback(os.close, fd)
            for mark in glob.glob(f"{glob.escape(self.path)}/{name}/*.ready"):
                os.unlink(mark)
            disk.remove_tree(f"{self.path}/{name}")
            if (fd := self.lock("tools", fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
                held.callback(os.close, fd)
                spare = [f"{self.tools}/cache", *glob.glob(f"{glob.escape(self.tools)}/*.whl")]
                for path in spare if self.names() else [self.tools]:
                    disk.remove_tree(path)
        return True

    def pythons(self, named: str | None) -> dict[str, str]:
        """Return the Python of each version, as 3.11 and as 3.11.2. Our own comes first."""
        if named and not _version_of(_named(named)):
            raise Refused(f"{named} does not say that it is a Python 3")
        folders = ("/usr/bin", "/usr/local/bin", f"{self.tools}/python-*-{_system()}/bin")
        others = (
            path
            for folder in folders
            for path in sorted(glob.glob(f"{folder}/python3.*"), reverse=True)
            if re.fullmatch(r"python3\.([89]|\d\d)", os.path.basename(path))
        )
        found: dict[str, str] = {}
        for path in [_named(named)] if named else [os.path.realpath(sys.executable), *others]:
            if version := _version_of(path):
                found.setdefault(version.rpartition(".")[0], path)
                found.setdefault(version, path)
        return found

    def brought_python(self, version: str) -> str:
        return f"{self.tools}/python-{version}-{_system()}"


def look_at_platform(request: LookAtPlatform) -> Platform:
    environments = Environments.of(request.root)
    pythons = {key: _version_of(one) for key, one in environments.pythons(request.python).items()}
    return {
        "arch": os.uname().machine,
        "glibc": _glibc(),
        "pythons": pythons,
        "named": next(iter(pythons)) if request.python else None,
        "built": [one for one in environments.names() if environments.find(one, request.python)],
    }


def _glibc() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int((os.confstr("CS_GNU_LIBC_VERSION") or ".0").split(".")[1])
    return 0


def _system() -> str:
    return f"{os.uname().machine}-{_glibc()}"


def _named(python: str) -> str:
    import shutil

    if not (path := shutil.which(os.path.expanduser(python))):
        raise Refused(f"there is no Python at {python}", "with --deps, you can leave out --python")
    return path


@functools.lru_cache(maxsize=None)
def _version_of(python: str) -> str:
    """Return it as 3.11.2, or nothing for a program that is no Python 3."""
    if python == os.path.realpath(sys.executable):
        return "{}.{}.{}".format(*sys.version_info)
    import subprocess

    with contextlib.suppress(OSError):
        said = subprocess.run([python, "-V"], capture_output=True, text=True, errors="replace")
        if version := re.search(r"3\.\d+\.\d+", said.stdout):
            return version[0]
    return ""
