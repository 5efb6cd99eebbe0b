"""Gets the agent running at the far end of a pipe, with nothing installed there.

1. The login shell runs COMMAND, which means the same in bash, zsh, fish and tcsh. It tries the
   usual Pythons at once, since waiting for our first bytes would cost a round trip.
2. Failing that, sh reads the opening: a script of ours, and a list of more Pythons to try.
3. The first Python that is new enough prints MARKER and its bytecode version, after any banner.
4. It reads the bundle, and from then on both sides speak frames.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import sys
import zlib
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Literal

from sshlaunch.files.disk import write_atomically
from sshlaunch.paths import PACKAGE

Part = Literal["container", "warm"]  # code that a node gets only when it needs it

MARKER = b"sshlaunch-agent-ready:"
NO_PYTHON = b"none"
OWN_MAGIC = importlib.util.MAGIC_NUMBER.hex().encode()

# This code has no quotes, backslashes or dollars, so that it passes through any login shell. Its
# first argument is the marker without its colon. If sh has not read the opening, the second is the
# size of the opening's fixed lines. The lines after those end with an empty line.
_BOOT = (
    "import sys,os,io,marshal,zlib,ctypes,importlib.util as e;"
    "sys.version_info<(3,8) and sys.exit(1);"
    # Exit with 0 on any error after the marker, or sh would go on and run our bytes as its script.
    "sys.excepthook=lambda *a:(sys.__excepthook__(*a),os._exit(0));"
    "os.write(1,(sys.argv[1]+chr(58)+e.MAGIC_NUMBER.hex()+os.linesep).encode());"
    # Nothing is read ahead, since what follows the first frame is for another process.
    "f=io.BufferedReader(io.FileIO(0,closefd=False),1);sys.stdin=io.TextIOWrapper(f);"
    "sys.argv[2:] and f.read(int(sys.argv[2]))"
    " and list(iter(lambda:len(f.readline())>1,False));"
    "b=marshal.loads(marshal.load(f));"
    "exec(b[0] if isinstance(b[0],str) else marshal.loads(b[0]));boot(*b[1:])"
)
_TRY = (
    '_sl_try() { command -v "$1" >/dev/null 2>&1 || return;'
    f' "$1" -I -S -X utf8 -c "$_sl_boot" {MARKER.decode()[:-1]} $2; _sl_status=$?;'
    " if [ $_sl_status = 0 ] || [ $_sl_status -gt 128 ]; then exit; fi; };"
)
# This script does not depend on COMMAND, which is lost if a start-up file ends in `exec bash`.
_SCRIPT = (
    "read -r _sl_boot; set -- /usr/bin/python3 python3;"
    ' while IFS= read -r _sl_python && [ -n "$_sl_python" ]; do'
    ' case $_sl_python in "~/"*) _sl_python=$HOME/${_sl_python#"~/"};; esac;'
    ' set -- "$@" "$_sl_python"; done;'
    f" {_TRY}"
    ' for _sl_python in "$@" python /opt/conda/bin/python /usr/local/bin/python3'
    ' "$HOME"/miniforge3/bin/python "$HOME"/miniconda3/bin/python "$HOME"/anaconda3/bin/python'
    ' /usr/bin/python3.[89] /usr/bin/python3.[1-9][0-9]; do _sl_try "$_sl_python"; done;'
    """ _sl_try "$(bash -lc 'command -v python3' </dev/null 2>/dev/null | tail -n 1)";"""
    f" echo {MARKER.decode()}{NO_PYTHON.decode()}"
)
_FIXED_LINES = f"{_SCRIPT}\n{_BOOT}\n"
# The system's own Python comes first: it is on a local disk, and is not a slow shim.
COMMAND = (
    f"""sh -c '_sl_boot="{_BOOT}"; {_TRY} _sl_try /usr/bin/python3 {len(_FIXED_LINES)};"""
    f""" _sl_try python3 {len(_FIXED_LINES)}; read -r _sl_script && eval "$_sl_script"'"""
)
_TREE = Path(PACKAGE)
# On a node, the bundle and the hook are packages with these names. A job may import `sshlaunch`.
_BUNDLE, _HOOK = "sshlaunch_node", "sshlaunch_hook"
_NODE_FILES = ("wire/*", "files/*", "node/**/*")
_HOOK_FILES = (
    *("hook/*", "files/__init__", "files/editable"),
    *(f"wire/{name}" for name in ("__init__", "errors", "frames", "link", "local", "hook")),
)
_WARM_FILES = (
    *("warm/__init__", "warm/forking", "warm/node/*"),
    *("wire/warm", "files/proc"),
)
_LAUNCHER_ONLY = ("wire/status", "wire/control", "files/pulled")


def opening(pythons: Iterable[str]) -> bytes:
    """Paths travel as lines of data, which the shell never parses."""
    lines = "".join(f"{path}\n" for path in pythons if path and "\n" not in path)
    return f"{_FIXED_LINES}{lines}\n".encode(errors="surrogateescape")


def bundle_for(magic: bytes, part: Part | None = None) -> bytes:
    """Return bytecode if the node can run ours, since compiling doubles the agent's start time."""
    return _bundle(magic == OWN_MAGIC, part)


def load_bundles() -> None:
    """For a process that must outlast an upgrade of its files."""
    for compiled in (True, False):
        _bundle(compiled, None)
        _bundle(compiled, "container")


def hook_files(*more: str) -> dict[str, str]:
    """Return the text of each file that goes into the folder on the job's PYTHONPATH."""
    paths = _find(*_HOOK_FILES, *more)
    files = {f"{_HOOK}/{path.relative_to(_TREE)}": path.read_text("utf-8") for path in paths}
    files["sitecustomize.py"] = files.pop(f"{_HOOK}/hook/sitecustomize.py")
    return {**files, f"{_HOOK}/__init__.py": ""}


def _find(*patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in _TREE.glob(f"{pattern}.py")})


@functools.cache
def _bundle(compiled: bool, part: Part | None) -> bytes:
    """Cache the bundle beside our own bytecode, since packing takes as long as a login."""
    warm = _WARM_FILES if part == "warm" else ()
    agent, hook = _find(*_NODE_FILES, *warm), _find(*_HOOK_FILES, *warm)
    agent = sorted(set(agent) - set(_find(*_LAUNCHER_ONLY)))
    if part != "container":
        agent = [one for one in agent if not str(one).startswith(f"{_TREE}/node/container")]
    sources = [(str(path), _version(path)) for path in (*agent, *hook, Path(__file__))]
    key = hashlib.sha256(repr((sources, sys.flags.optimize)).encode()).digest()
    form = OWN_MAGIC.decode() if compiled else "source"
    form += f".{part}" if part else ""
    cache = Path(importlib.util.cache_from_source(__file__)).with_name(f"bundle.{form}.pyc")
    with contextlib.suppress(OSError):
        stored = cache.read_bytes()
        if stored[:36] == key + zlib.crc32(stored[36:]).to_bytes(4, "big"):
            return stored[36:]
    is_kept = os.access(cache.parent, os.W_OK) and not sys.dont_write_bytecode
    bundle = _pack(agent, hook_files(*warm), compiled, level=6 if is_kept else 1)
    if is_kept:
        with contextlib.suppress(OSError):
            write_atomically(str(cache), key + zlib.crc32(bundle).to_bytes(4, "big") + bundle)
            cache.chmod(0o644)
    return bundle


def _version(path: Path) -> tuple[int, int, int]:
    info = path.stat()
    return info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _pack(agent: list[Path], hook: dict[str, str], compiled: bool, level: int) -> bytes:
    """Each module is compressed by itself, since most launches import only half of them."""

    def compress(content: str | bytes | dict[str, str]) -> bytes:
        return zlib.compress(marshal.dumps(content, 2), level)  # every Python 3 reads version 2

    modules: dict[str, str | bytes] = {_BUNDLE: ""}
    for path in agent:
        parts = path.relative_to(_TREE).with_suffix("").parts
        name = ".".join([_BUNDLE, *parts]).removesuffix(".__init__")
        if compiled:
            modules[name] = marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))
        else:
            modules[name] = path.read_text("utf-8")
    loader = modules.pop(f"{_BUNDLE}.node.loader")
    packed = {name: compress(body) for name, body in modules.items()}
    return marshal.dumps(marshal.dumps((loader, packed, compress(hook)), 2), 2)
