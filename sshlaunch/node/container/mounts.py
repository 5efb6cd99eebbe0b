"""What the container sees of the node: the job's folder, --mount, a home, and what init needs."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import zlib
from typing import NamedTuple, Sequence

from ...files import disk, shell
from ...files.locations import HOMES
from ...wire.errors import Refused

OURS = "/.sshlaunch"  # the node's Python is mounted below this folder, under its original paths
UNKNOWN_COPY = "/THE-COPY-THAT-SYNC-MAKES"  # for a dry run


class Bind(NamedTuple):
    source: str
    target: str
    read_only: bool = False


def is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def file_name(image: str) -> str:
    """Return a file name that is unique to the image, and still readable."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", image).strip("-.")[-80:]
    return f"{readable}-{zlib.crc32(os.fsencode(image)):08x}"


def source_of(named: str, workdir: str) -> str:
    return os.path.normpath(os.path.join(workdir, os.path.expanduser(named)))


def asked_for(
    mounts: Sequence[tuple[str, str | None, bool]], workdir: str, root: str
) -> list[Bind]:
    """Return the binds for --mount and for `root`, which contains the job's folder."""
    binds = {} if root == "/" else {root: Bind(root, root)}
    for named, target, read_only in mounts:
        source = source_of(named, workdir)
        bind = Bind(source, os.path.normpath(target or source), read_only)
        if not os.path.exists(source):  # Docker's -v would create it, empty and owned by root
            raise Refused(f"--mount: {source} does not exist", "make it there, or correct the path")
        if bind.target == "/":
            raise Refused("--mount: / would hide the image", "mount it elsewhere, as in /:/host")
        covers_job = is_inside(workdir, bind.target) and is_inside(bind.target, root)
        if covers_job and bind.source != bind.target:
            hint = "mount it at another path in the container, as in SRC:/data"
            raise Refused(f"--mount: {source} would hide the job's folder, {workdir}", hint)
        binds[bind.target] = bind
    return list(binds.values())


def add_home(binds: list[Bind], image: str, spare: str) -> dict[str, str]:
    """Add a persistent home folder to `binds`, and return the variables that point to it.

    The real home is mounted only on request, because its packages would hide the image's. A folder
    that is mounted from the real home also appears in the new home, so that ~/data still works.
    """
    real = os.path.normpath(os.path.expanduser("~"))
    home = os.path.join(real + HOMES.lstrip("~"), file_name(image))
    try:
        os.makedirs(home, 0o700, exist_ok=True)
    except OSError:
        home = spare
    plain = [bind for bind in binds if bind.source == bind.target]
    if any(is_inside(real, bind.source) and not bind.read_only for bind in plain):
        return {"HOME": real, "PYTHONUSERBASE": f"{home}/.local"}
    for bind in plain:
        if (
            is_inside(bind.source, real)
            and bind.source != real
            and "/sshlaunch/" not in bind.source
        ):
            binds.append(bind._replace(target=f"{home}/{os.path.relpath(bind.source, real)}"))
    binds.append(Bind(home, home))
    return {"HOME": home}


def from_private_folders(binds: Sequence[Bind], local: str) -> list[Bind]:
    """Mount each private folder itself, in place of the things inside it.

    Docker's engine opens a mount's source as root, which NFS turns into nobody. So it can mount a
    private home, but nothing in it. `local` is on the node's own disk, and stays as it is.
    """
    lifted: dict[str, Bind] = {}
    for bind in binds:
        source = os.path.realpath(bind.source)
        private = None if is_inside(source, local) else _outermost_private(source)
        if private is None:
            lifted.setdefault(bind.target, bind)
        elif is_inside(bind.target, OURS):
            lifted[OURS + private] = Bind(private, OURS + private, read_only=True)
        elif HOMES.lstrip("~") + "/" in bind.target and bind.source != bind.target:
            _link_in_place(bind)
        elif bind.source == bind.target and not bind.read_only:
            # The path may lead there through a link, as /home does on many clusters.
            typed = _outermost_private(bind.target) or bind.target
            lifted.update(
                {one: Bind(private, one) for one in (private, typed) if _is_same(one, private)}
            )
            if not (_is_same(typed, private) or any(is_inside(typed, one) for one in lifted)):
                raise _unreachable(bind, private)
        else:
            raise _unreachable(bind, private)
    return [lifted[target] for target in sorted(lifted)]


def _outermost_private(path: str) -> str | None:
    """Return the first folder above `path` that others may not enter."""
    parts = path.split("/")
    above = ("/".join(parts[:end]) for end in range(2, len(parts)))
    return next((one for one in above if not os.stat(one).st_mode & stat.S_IXOTH), None)


def _is_same(path: str, real: str) -> bool:
    return os.path.realpath(path) == real


def _link_in_place(bind: Bind) -> None:
    """Show a folder of the real home in the image's home, as a link where its mount point was."""
    with contextlib.suppress(OSError):
        (os.rmdir if os.path.isdir(bind.source) else os.unlink)(bind.target)
    with contextlib.suppress(OSError):
        os.symlink(bind.source, bind.target)


def _unreachable(bind: Bind, private: str) -> Refused:
    return Refused(
        f"Docker cannot mount {bind.source}, since its engine may not enter {private}",
        f"mount it by its real path, with no DEST and no :ro, or run `chmod o+x {private}`",
    )


def make_mount_points(binds: Sequence[Bind]) -> None:
    """Create the mount points inside other mounts, because an engine would create them as root."""
    for bind in binds:
        above = [one for one in binds if one is not bind and is_inside(bind.target, one.target)]
        if above:
            nearest = max(above, key=lambda one: len(one.target))
            point = os.path.join(nearest.source, os.path.relpath(bind.target, nearest.target))
            with contextlib.suppress(OSError):
                if os.path.isdir(bind.source):
                    os.makedirs(point, exist_ok=True)
                elif not os.path.lexists(point):
                    os.makedirs(os.path.dirname(point), exist_ok=True)
                    disk.touch(point)


def own_python() -> tuple[list[Bind], list[str]]:
    """Return the binds and the argv that start the agent's own interpreter in any image.

    It runs under the node's own dynamic loader, with the node's libraries, and none of the image's.
    """
    with open("/proc/self/maps", "rb") as maps:
        mapped = re.findall(r" (/.*\.so[.\d]*)(?: \(deleted\))?$", os.fsdecode(maps.read()), re.M)
    libraries = [path for path in dict.fromkeys(mapped) if "/lib-dynload/" not in path]
    loaders = [path for path in libraries if os.path.basename(path).startswith("ld-")]
    search = list(dict.fromkeys(map(os.path.dirname, libraries)))
    program = os.path.realpath(sys.executable)
    modules = [os.path.realpath(path) for path in sys.path if os.path.isdir(path)]
    needed = sorted({program, *search, *modules})
    tops = [one for one in needed if not any(is_inside(one, top) for top in set(needed) - {one})]
    words = [OURS + program, "-I", "-S", "-B", "-X", "utf8"]
    if loaders:  # a static Python has none
        words[:0] = [OURS + loaders[0], "--library-path", ":".join(OURS + one for one in search)]
    return [Bind(path, OURS + path, read_only=True) for path in tops], words


def literal_words(text: str) -> list[str]:
    """Return the words of shell text that need no expansion, or [] if a quote is not closed."""
    tokens = list(shell.tokens(text))
    if any(kind == shell.STRAY for kind, _ in tokens):
        return []
    words = (shell.unquote(token) for kind, token in tokens if kind == shell.WORD)
    return [word for word in words if not re.search(r"[$`*?{\[]", word)]


def left_outside(words: Sequence[str], workdir: str, binds: Sequence[Bind]) -> dict[str, str]:
    """Return the paths in `words` that belong to the node, and that no mount seems to cover.

    Each path maps to itself if it exists, or else to the folder in which the job would create it.
    """
    found = {}
    for word in words:
        named = word.rpartition("=")[2]
        path = os.path.normpath(os.path.join(workdir, named))
        there = path if os.path.exists(path) else os.path.dirname(path)
        if not named or not os.path.exists(there) or not there.strip("/"):
            continue
        is_moved = any(is_inside(path, one.target) for one in binds if one.source != one.target)
        if not (is_moved or re.match(r"/(dev|proc|sys|run|var/tmp)(/|$)", there)):
            found[path] = there
    return found
