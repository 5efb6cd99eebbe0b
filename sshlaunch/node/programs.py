"""Finding the job's Python and its command on this node."""

from __future__ import annotations

import os
import re

from ..wire.errors import Refused
from .folder.place import folder_around
from .rejections import refuse_encoding, windows_line_ends
from .settings import read_settings

FALLBACK_PYTHONS = ("python3", "python", "/opt/conda/bin/python")
FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').origin)"


def which(name: str, env: dict[str, str], workdir: str) -> str | None:
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(os.pathsep)
    for folder in folders:
        path = os.path.join(workdir, folder, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.normpath(path) if ".." not in path else path
    return None


def find_torch(python: str, env: dict[str, str], workdir: str) -> str | None:
    """Find torch's folder without importing torch. In usual layouts, Python is not started."""
    prefix = os.path.dirname(os.path.dirname(python))
    usual = f"{prefix}/lib/{os.path.basename(os.path.realpath(python))}/site-packages/torch"
    if os.path.isfile(f"{usual}/__init__.py"):
        return usual
    import subprocess

    try:
        finished = subprocess.run(
            [python, "-c", FIND_TORCH], env=env, cwd=workdir, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    origin = os.fsdecode(finished.stdout).strip().rpartition("\n")[2]
    return os.path.dirname(origin) if origin.endswith("__init__.py") else None


def choose_python(
    candidates: list[str], env: dict[str, str], workdir: str
) -> tuple[str | None, str | None]:
    """Return the first Python that has torch, and torch's folder; else the first that exists."""
    tried: dict[tuple[str, str], str] = {}
    for candidate in candidates:
        python = which(candidate, env, workdir)
        if python is None:
            continue
        identity = (os.path.dirname(python), os.path.realpath(python))
        torch = identity not in tried and find_torch(python, env, workdir)
        if torch:
            return python, torch
        tried.setdefault(identity, python)
    return next(iter(tried.values()), None), None


def torch_version(torch: str) -> str:
    return read_settings(f"{torch}/version.py").get("__version__", "").strip("'\"")


def python_version(python: str, torch: str | None) -> str:
    """Tell the version from the paths, since starting Python would slow each launch."""
    found = re.search(r"/python([0-9]+\.[0-9]+)t?(/|$)", f"{torch}/{os.path.realpath(python)}")
    return found[1] if found else ""


def active_prefixes(env: dict[str, str]) -> list[str]:
    return [env[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name)]


def dead_link(candidates: list[str], chosen: str | None) -> str | None:
    """Return the first Python that was skipped because it is a broken symbolic link."""
    for path in map(os.path.expanduser, candidates):
        if path == chosen:
            break
        if os.path.isabs(path) and os.path.islink(path) and not os.path.exists(path):
            return path
    return None


def find_entry(name: str, workdir: str) -> str:
    path = os.path.join(workdir, name)
    if not os.path.isfile(path):
        hint = "copy this folder to the nodes with --sync"
        if folder_around(workdir):
            hint = "see whether .gitignore or .sshlaunchignore leaves it out"
        text = f"{os.path.normpath(path)} does not exist"
        raise Refused(text, f"check the name, or {hint}", about="missing command")
    return path


def find_program(name: str, env: dict[str, str], workdir: str) -> list[str]:
    """Return the argv that runs the program. A script with a #! line need not be executable."""
    path = which(name, env, workdir)
    if path:
        _check_executable(name, path, env, workdir)
        return [path]
    interpreter = "/" in name and find_interpreter(name, find_entry(name, workdir), env, workdir)
    if interpreter:
        return [*interpreter, name]
    if "/" in name:
        raise Refused(f"{name} is not executable", f"run chmod +x {name}")
    raise Refused(
        f"{name}: command not found",
        "activate its environment with --setup, or name that environment's --python",
        about="missing command",
    )


def find_interpreter(name: str, path: str, env: dict[str, str], workdir: str) -> list[str]:
    """The program of a #! line and its one argument, as the kernel would split them."""
    line = _first_line(path)
    refuse_encoding(name, line, is_python=False)
    words = os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []
    if not words:
        return []
    program = which(words[0], env, workdir)
    missing = None if program else words[0]
    if words[0].endswith("/env") and words[1:] and words[1][0] != "-" and "=" not in words[1]:
        missing = missing or (None if which(words[1], env, workdir) else words[1])
    if missing or not program:
        hint = "correct that line, or activate the program's environment with --setup"
        if " " in (missing or ""):
            hint = f"env takes all that as one name; write #!{words[0]} -S {missing}"
        raise Refused(f"the #! line of {name} names `{missing}`, which was not found", hint)
    return [program, *words[1:]]


def _check_executable(name: str, path: str, env: dict[str, str], workdir: str) -> None:
    """Check the #! line strictly, because the kernel itself reads it and accepts no mistake."""
    line = _first_line(path)
    if line.startswith(b"#!") and line.endswith(b"\r\n"):
        raise windows_line_ends(name)
    find_interpreter(name, path, env, workdir)


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(512)
    except PermissionError:  # a program may be run without being readable
        return b""
