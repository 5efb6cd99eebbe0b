"""The files that --sync copies."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from sshlaunch.agent.sync import digest_of
from sshlaunch.errors import InputError
from sshlaunch.spec.textfile import decode
from sshlaunch.spec.units import format_size, parse_size

MAX_FILES = 50_000
DEFAULT_LIMIT = "256M"
NEVER = (".git", "__pycache__")
TRIM_HINT = "list what the job does not need in .sshlaunchignore"


class _Rules(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec


class Tree(NamedTuple):
    """Paths are relative."""

    files: dict[str, str]  # path -> digest
    folders: list[str]  # a job may count on one that is empty
    outward_links: list[str]


def scan(root: Path) -> Tree:
    root = root.resolve()
    try:
        sizes: dict[Path, int] = {}
        folders = []
        for path in _walk(root, _inherited_rules(root)):
            if path.is_dir() and not path.is_symlink():
                folders.append(str(path.relative_to(root)))
            else:
                sizes[path] = path.lstat().st_size
            if len(sizes) + len(folders) > MAX_FILES:
                raise InputError(f"--sync: {root} has more than {MAX_FILES:,} files", TRIM_HINT)
        _refuse_if_large(root, sizes)
        files = {str(path.relative_to(root)): digest_of(str(path)) for path in sizes}
        return Tree(files, folders, [name for name in files if _leads_out(root, name)])
    except OSError as error:
        raise InputError(f"--sync: {error.filename}: {error.strerror}", TRIM_HINT) from None


def _leads_out(root: Path, name: str) -> bool:
    """An absolute link may mean a disk that nodes have; a relative one cannot work in the copy."""
    target = os.readlink(root / name) if (root / name).is_symlink() else ""
    return os.path.normpath(os.path.join(os.path.dirname(name), target)).split("/")[0] == ".."


def _refuse_if_large(root: Path, sizes: dict[Path, int]) -> None:
    try:
        limit = parse_size(os.environ.get("SSHLAUNCH_SYNC_LIMIT") or DEFAULT_LIMIT)
    except InputError as error:
        raise InputError(f"SSHLAUNCH_SYNC_LIMIT: {error.message}", error.hint) from None
    total = sum(sizes.values())
    if total > limit:
        largest = sorted(sizes, key=lambda path: -sizes[path])[:5]
        lines = [f"{format_size(sizes[path]):>10}  {path.relative_to(root)}" for path in largest]
        lead = f"--sync would copy {format_size(total)}, over its limit of {format_size(limit)}"
        raise InputError(
            "\n".join([f"{lead}; the largest files are", *lines]),
            f"{TRIM_HINT}, or raise SSHLAUNCH_SYNC_LIMIT",
        )


def _read_rules(folder: Path, *names: str) -> list[_Rules]:
    lines = []
    for name in names:
        if (folder / name).is_file():
            # As in git, one stray byte must not change what the other lines match.
            lines += decode((folder / name).read_bytes(), fallback="utf-8").splitlines()
    try:
        return [_Rules(folder, GitIgnoreSpec.from_lines(lines))] if lines else []
    except ValueError as error:
        raise InputError(f"--sync: an ignore file in {folder}: {error}") from None


def _inherited_rules(root: Path) -> list[_Rules]:
    """Those of the repository that the folder lies in."""
    top = next((one for one in (root, *root.parents) if (one / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(top, ".git/info/exclude")
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder, ".gitignore", ".sshlaunchignore")
    # Somebody who launches from inside an ignored folder still means its files.
    inside = (folder for folder in (root, *root.parents) if folder != top and top in folder.parents)
    return [] if any(_is_ignored(folder, True, rules) for folder in inside) else rules


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rules]) -> bool:
    for folder, patterns in reversed(rules):
        if folder in path.parents:
            name = f"{path.relative_to(folder)}{'/' if is_folder else ''}"
            if (verdict := patterns.check_file(name).include) is not None:
                return verdict
    return False


def _walk(folder: Path, inherited: list[_Rules]) -> Iterator[Path]:
    rules = inherited + _read_rules(folder, ".gitignore", ".sshlaunchignore")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
        if entry.name in NEVER or _is_ignored(path, is_folder, rules):
            continue
        if entry.is_symlink() or entry.is_file():
            yield path
        elif is_folder and not (path / "pyvenv.cfg").exists():  # a moved venv does not work
            yield path
            yield from _walk(path, rules)
