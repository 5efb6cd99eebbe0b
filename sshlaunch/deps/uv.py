"""Runs uv on the launcher, with the user's own settings for indexes."""

from __future__ import annotations

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterable, Mapping

from sshlaunch.deps.scratch import scratch_folder
from sshlaunch.ssh.caller import caller
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.folder import Platform

LINES_SHOWN = 20
_MANYLINUX = (17, 28, *range(31, 41))  # the minor versions of glibc that uv has a name for
_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")


def without_passwords(text: str) -> str:
    return _PASSWORD.sub("", text)


def for_nodes(platforms: Iterable[Platform], python: str) -> list[str]:
    """Return the options with which uv chooses packages for these nodes, and not for us."""
    kinds = {(one["arch"], bool(one["glibc"])): one for one in platforms}
    ours = ["--python", sys.executable, "--python-version", python]
    if len(kinds) > 1:
        return [*ours, "--universal"]
    ((arch, has_glibc),), oldest = kinds, min(one["glibc"] for one in platforms)
    minor = max((one for one in _MANYLINUX if one <= oldest), default=_MANYLINUX[0])
    system = f"manylinux_2_{minor}" if has_glibc else "unknown-linux-musl"
    return [*ours, "--python-platform", f"{arch}-{system}"]


async def run_uv_without_builds(folder: str, words: list[str], what: str) -> str:
    """--no-build still runs an editable project's code. So a file stands where uv would build."""
    async with scratch_folder() as cache:
        builds = cache / "builds-v0"
        builds.touch()
        words = [*words, "--no-build", "--cache-dir", str(cache)]
        return await run_uv(folder, words, what, env={"TMPDIR": str(builds)})  # for no-cache


async def run_uv(
    folder: str, words: list[str], what: str, hint: str | None = None, env: Mapping[str, str] = {}
) -> str:
    """Return what uv prints. If it fails, the error says that we cannot do `what`."""
    from uv import find_uv_bin

    process = await asyncio.create_subprocess_exec(
        *(find_uv_bin(), "--color", "never", "--no-progress", *words),
        cwd=folder,
        env={**caller().env, **env},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        printed, said = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        lines = without_passwords(said.decode(errors="replace")).splitlines()
        lines = [line for line in lines if line.strip() and "--preview-features" not in line]
        text = "\n  ".join([f"--deps: cannot {what}. uv says:", *lines[-LINES_SHOWN:]])
        raise Refused(text, hint or _hint_for(text, words))
    return printed.decode()


def _hint_for(text: str, words: list[str]) -> str | None:
    if "--no-build" in words and re.search(r"(?i)building|no-build|builds-v0", text):
        return "a package must be built on this machine: name the file with --deps to allow that"
    env = caller().env
    if "PIP_INDEX_URL" in env and not env.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        return "uv does not read PIP_INDEX_URL: put that address in UV_DEFAULT_INDEX"
    return None
