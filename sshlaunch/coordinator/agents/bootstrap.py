"""Gets the agent running at the far end of a pipe, with nothing installed there.

1. The login shell runs COMMAND, which means the same in bash, zsh, fish and tcsh.
2. sh reads a script of ours, and a list of Pythons, and tries each.
3. The first that is new enough prints MARKER and its bytecode version, after any banner.
4. It reads the bundle, and from then on both sides speak frames.
"""

from __future__ import annotations

import functools
import importlib.util
import marshal
import zlib
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path

from sshlaunch.agent.loader import PACKAGE

COMMAND = """sh -c 'read -r _sl_script && eval "$_sl_script"'"""
MARKER = b"sshlaunch-agent-ready:"
NO_PYTHON = b"none"
OWN_MAGIC = importlib.util.MAGIC_NUMBER.hex().encode()

_BOOT = (
    "import sys,os,marshal,zlib,_ctypes,_frozen_importlib_external as e;"
    "sys.version_info<(3,8) and sys.exit(1);"
    f'os.write(1,b"{MARKER.decode()}%s\\n"%e.MAGIC_NUMBER.hex().encode());'
    "b=marshal.loads(zlib.decompress(marshal.load(sys.stdin.buffer)));"
    "exec(b[0] if isinstance(b[0],str) else marshal.loads(b[0]));boot(*b[1:])"
)
# The system's own Python comes first: it is on a local disk, and is no slow shim.
_SCRIPT = (
    "read -r _sl_boot; set -- /usr/bin/python3 python3;"
    ' while IFS= read -r _sl_python && [ -n "$_sl_python" ]; do'
    ' case $_sl_python in "~/"*) _sl_python=$HOME/${_sl_python#"~/"};; esac;'
    ' set -- "$@" "$_sl_python"; done;'
    ' _sl_try() { command -v "$1" >/dev/null 2>&1 || return;'
    ' "$1" -I -S -X utf8 -c "$_sl_boot"; _sl_status=$?;'
    " if [ $_sl_status = 0 ] || [ $_sl_status -gt 128 ]; then exit; fi; };"
    ' for _sl_python in "$@" python /opt/conda/bin/python /usr/local/bin/python3'
    ' "$HOME"/miniforge3/bin/python "$HOME"/miniconda3/bin/python "$HOME"/anaconda3/bin/python'
    ' /usr/bin/python3.[89] /usr/bin/python3.[1-9][0-9]; do _sl_try "$_sl_python"; done;'
    """ _sl_try "$(bash -lc 'command -v python3' </dev/null 2>/dev/null | tail -n 1)";"""
    f" echo {MARKER.decode()}{NO_PYTHON.decode()}"
)
_TREE = Path(__file__).parents[2]


def opening(pythons: Iterable[str]) -> bytes:
    """Paths travel as lines of data, which the shell never parses."""
    lines = [_SCRIPT, _BOOT, *(path for path in pythons if path and "\n" not in path), ""]
    return ("\n".join(lines) + "\n").encode(errors="surrogateescape")


def bundle_for(magic: bytes) -> bytes:
    """Bytecode where the node can run ours, since compiling would double the agent's start."""
    return _bundle(compiled=magic == OWN_MAGIC)


@functools.cache
def _bundle(compiled: bool) -> bytes:
    modules: dict[str, str | bytes] = {PACKAGE: ""}
    shared = (_TREE / f"protocol/{name}.py" for name in ("__init__", "frames", "rules"))
    for path in (*(_TREE / "agent").rglob("*.py"), *shared):
        parts = path.relative_to(_TREE).with_suffix("").parts
        name = ".".join([PACKAGE, *parts]).removesuffix(".__init__")
        if compiled:
            modules[name] = marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))
        else:
            modules[name] = path.read_text("utf-8")
    hook = {
        ("" if path.stem == "sitecustomize" else "sshlaunch_hook/") + path.name: path.read_text(
            "utf-8"
        )
        for path in (_TREE / "hook").glob("*.py")
    }
    # Version 2 of marshal is read alike by every Python 3.
    content = marshal.dumps((modules.pop(f"{PACKAGE}.agent.loader"), modules, hook), 2)
    return marshal.dumps(zlib.compress(content, 1), 2)
