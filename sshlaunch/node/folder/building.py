"""Builds an environment with uv, in a session. A lock makes one build at a time."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import subprocess
import tarfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ...files import disk
from ...wire.errors import Refused
from .environments import Environments
from .place import make_root, root_for

if TYPE_CHECKING:
    from ...wire.folder import BuildEnvironment, BuildFacts, PrepareBuild
    from ...wire.link import Done

REACH_SECONDS = 4.0
LINES_SHOWN = 20


def prepare(request: PrepareBuild) -> BuildFacts:
    make_root(root_for(request.root))
    environments = Environments.of(request.root)
    environments.lock("tools", fcntl.LOCK_SH)  # until the session ends
    disk.make_private(environments.tools)
    staging = _new_staging(environments.tools)
    pool = ThreadPoolExecutor(8)
    tries = {url: pool.submit(_can_fetch, url) for url in request.urls}
    reached = []
    for url, fetched in tries.items():
        with contextlib.suppress(Exception):  # the look-up of a name has no time limit of its own
            reached += [url] * fetched.result(REACH_SECONDS)
    files = os.listdir(environments.tools)
    return {"tools": environments.tools, "files": files, "staging": staging, "reached": reached}


def _new_staging(tools: str) -> str:
    """Each launch has its own, which is locked until its session ends."""
    for old in glob.glob(f"{glob.escape(tools)}/staging-*.lock"):
        if not disk.is_locked(old):
            disk.remove_tree(old[: -len(".lock")])
            disk.remove_tree(old)
    staging = f"{tools}/staging-{os.urandom(8).hex()}"
    fcntl.flock(os.open(f"{staging}.new", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    os.rename(f"{staging}.new", f"{staging}.lock")
    os.mkdir(staging)
    return staging


def _can_fetch(url: str) -> bool:
    """A server that wants a password counts as out of reach, so that stays on the launcher."""
    request = urllib.request.Request(url, headers={"Range": "bytes=0-0", "User-Agent": "sshlaunch"})
    with urllib.request.urlopen(request, timeout=REACH_SECONDS):
        return True


def build(request: BuildEnvironment) -> Done:
    environments, name = Environments.of(request.root), request.name
    with contextlib.ExitStack() as held:
        lock = environments.lock(f"{name}.build", fcntl.LOCK_EX)
        assert lock is not None
        held.callback(os.close, lock)
        for arrived in os.listdir(request.staging):
            os.replace(f"{request.staging}/{arrived}", f"{environments.tools}/{arrived}")
        if environments.find(name, request.python):
            return {}
        files = [f"{environments.tools}/{one}" for one in request.files]
        for archive in (one for one in files if one.endswith(".tar.gz")):
            _unpack(archive, environments.brought_python(request.version))
        python = environments.pythons(request.python).get(request.version)
        if python is None:
            raise Refused(f"--deps: it has no Python {request.version}, as the other nodes have")
        venv = environments.venv(name, python)
        try:
            _fill(venv, python, request.pylock, files, lock)
        except BaseException:
            disk.remove_tree(venv)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(venv))
            raise
    return {}


def _fill(venv: str, python: str, pylock: str, files: list[str], lock: int) -> None:
    """uv holds the lock too, in case it outlives us."""
    tools, wheels = os.path.dirname(files[0]), [one for one in files if one.endswith(".whl")]
    env = {**os.environ, "UV_CACHE_DIR": f"{tools}/cache", "UV_NATIVE_TLS": "1", "NO_COLOR": "1"}

    def uv(*words: str) -> None:
        done = subprocess.run(
            [files[0], "--quiet", "--no-python-downloads", *words],
            cwd=tools,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock],
        )
        if done.returncode:
            lines = [
                one for one in done.stdout.decode(errors="replace").splitlines() if one.strip()
            ]
            raise Refused("\n  ".join(["--deps: cannot build. uv says:", *lines[-LINES_SHOWN:]]))

    disk.remove_tree(f"{venv}.ready")
    disk.remove_tree(venv)
    uv("venv", "--no-project", "--python", python, venv)
    install = ["pip", "install", "--no-deps", "--python", f"{venv}/bin/python"]
    if wheels:
        uv(*install, "--offline", *wheels)
    if pylock:
        disk.write_atomically(f"{venv}/pylock.toml", pylock.encode())
        uv(*install, "-r", f"{venv}/pylock.toml")
    disk.touch(f"{venv}.ready")


def _unpack(archive: str, folder: str) -> None:
    draft = f"{folder}.{os.urandom(4).hex()}"
    try:
        if not os.path.isdir(folder):
            with tarfile.open(archive) as files:
                files.extractall(draft)
            with contextlib.suppress(OSError):  # another build was quicker
                os.rename(draft, folder)
    finally:
        disk.remove_tree(draft)
        disk.remove_tree(archive)
