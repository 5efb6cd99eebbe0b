"""Fetches on the launcher what nodes lack, for their platform: uv, Python and packages."""

from __future__ import annotations

import configparser
import contextlib
import copy
import csv
import email
import hashlib
import os
import re
import tarfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from packaging.utils import canonicalize_name

from sshlaunch.deps.inputs import Inputs, Toml
from sshlaunch.deps.lock import Lock, sources_of
from sshlaunch.deps.uv import for_nodes, run_uv, without_passwords
from sshlaunch.spec.model import JobSpec
from sshlaunch.ssh.caller import caller
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import InputError, Refused
from sshlaunch.wire.folder import Platform

_BY_THE_INSTALLER = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")
_SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec' .*\n' '''|.*python.*)")


def uv_name(platform: Platform) -> str:
    return f"uv-{version('uv')}-{platform['arch']}{'' if platform['glibc'] else '-musl'}"


class Supply:
    """For nodes of one platform. `folder` is an empty one for the downloads."""

    def __init__(self, spec: JobSpec, lock: Lock, platform: Platform, folder: Path) -> None:
        self._spec, self._lock, self._platform, self._folder = spec, lock, platform, folder
        self._choice = for_nodes([platform], lock.python)
        project = os.path.dirname(spec.deps or "")  # uv reads its settings there
        self._project = project if os.path.isdir(project) else str(folder)

    async def uv(self) -> Path:
        import platform

        from uv import find_uv_bin

        libc, its_version = platform.libc_ver()
        ours = int(its_version.split(".")[1]) if libc == "glibc" else None
        if platform.machine() == self._platform["arch"] and ours and self._platform["glibc"]:
            return Path(find_uv_bin())
        target = self._folder / "uv"
        words = ["pip", "install", "--target", str(target), *self._choice, f"uv=={version('uv')}"]
        await run_uv(self._project, words, f"fetch uv for {self._platform['arch']}")
        return target / "bin/uv"

    async def python(self) -> Path:
        """Return an archive whose top has `bin`."""
        platform, target = self._platform, self._folder / "python"
        libc = "gnu" if platform["glibc"] else "musl"
        wanted = f"cpython-{self._lock.python}-linux-{platform['arch']}-{libc}"
        words = ["python", "install", "--no-bin", "--install-dir", str(target), wanted]
        hint = "or name a version that the nodes have in .python-version, or its path with --python"
        what = f"fetch Python {self._lock.python}, which some nodes lack"
        await run_uv(self._project, words, what, f"install it there, {hint}")
        top = next(one for one in target.glob("cpython-*") if not one.is_symlink())

        def pack() -> None:
            with tarfile.open(f"{target}.tar.gz", "w:gz", compresslevel=1) as archive:
                archive.add(top, ".")

        await in_thread(pack)
        return Path(f"{target}.tar.gz")

    async def wheels(self, packages: Sequence[Toml]) -> dict[str, Path]:
        """Return each wheel's file name, with its package as installed here. `pack` makes it.

        uv has no command that only downloads. It checks the hashes as it installs.
        """
        file, prefix = self._folder / "pylock.toml", self._folder / "prefix"
        logins: dict[str, bool] = {}
        with contextlib.suppress(InputError):  # a queued job's file may be gone
            logins = dict(Inputs(self._spec).logins()) if self._spec.deps else {}
        direct = [url for url, is_index in logins.items() if not is_index]
        file.write_text(self._lock.as_toml([_with_logins(one, direct) for one in packages]))
        words = ["pip", "install", "--no-deps", "-r", str(file), "--prefix", str(prefix)]
        words += [*self._choice, *["--no-build"] * (not self._spec.deps_may_build)]
        indexes = " ".join([caller().env.get("UV_INDEX", ""), *filter(logins.get, logins)]).strip()
        what = "fetch the packages that the nodes cannot reach"
        await run_uv(self._project, words, what, env={"UV_INDEX": indexes} if indexes else {})
        found = sorted(prefix.glob("lib/*/site-packages/*.dist-info"))
        return await in_thread(lambda: {_wheel_name(one, packages): one for one in found})


def _with_logins(package: Toml, urls: list[str]) -> Toml:
    """The stored lock has no logins. Give each source that of the nearest URL on its server."""
    package = copy.deepcopy(package)
    for source in sources_of(package):
        url = source.get("url", "")
        alike = [one for one in urls if without_passwords(one).split("/")[:3] == url.split("/")[:3]]
        alike.sort(key=lambda one: len(os.path.commonpath([without_passwords(one), url])))
        if alike:
            source["url"] = "/".join([*alike[-1].split("/")[:3], *url.split("/")[3:]])
    return package


def _wheel_name(info: Path, packages: Sequence[Toml]) -> str:
    """It has a hash of the content, since one version may come from several indexes."""
    tags = [
        one.split("-")
        for one in email.message_from_bytes((info / "WHEEL").read_bytes()).get_all("Tag", [])
    ]
    name = info.name.removesuffix(".dist-info")
    if (info / "uv_build.json").exists() and any(one[2] != "any" for one in tags):
        raise Refused(
            f"--deps: {name} must be compiled, and the nodes cannot reach its source",
            "give them a route to the index, or name a wheel of it",
        )
    files = "".join(f"{one[0]}{one[1]}" for one in _files(info) if not one[0].startswith(".."))
    project = canonicalize_name(name.rpartition("-")[0])
    files += repr([sources_of(one) for one in packages if one["name"] == project])
    tag = "-".join(".".join(sorted({one[part] for one in tags})) for part in range(3))
    return f"{name}-0{hashlib.sha256(files.encode()).hexdigest()[:12]}-{tag}.whl"


def _files(info: Path) -> list[list[str]]:
    rows = csv.reader((info / "RECORD").read_text("utf-8").splitlines())
    return [
        row for row in rows if row[0] not in (f"{info.name}/{one}" for one in _BY_THE_INSTALLER)
    ]


def pack(info: Path, wheel: Path) -> None:
    """Make an installed package a wheel again."""
    points = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    points.optionxform = str  # type: ignore[assignment, method-assign]
    points.read(info / "entry_points.txt")
    made = {f"bin/{name}" for kind in points if kind.endswith("_scripts") for name in points[kind]}
    data, record = f"{info.name.removesuffix('.dist-info')}.data", []
    with zipfile.ZipFile(
        wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, *_ in _files(info):
            path, outside = info.parent / name, name.removeprefix("../../../")
            if outside in made:
                continue
            if outside != name and outside.startswith("bin/"):
                name, content = f"{data}/scripts/{outside[4:]}", path.read_bytes()
                start = _SHEBANG.match(content)
                entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
                archive.writestr(entry, b"#!python" + content[start.end() :] if start else content)
            else:
                name = name if outside == name else f"{data}/data/{outside}"
                archive.write(path, name)
            record.append(name)
        rows = (
            '"{}",,\n'.format(one.replace('"', '""')) for one in [*record, f"{info.name}/RECORD"]
        )
        archive.writestr(f"{info.name}/RECORD", "".join(rows))
