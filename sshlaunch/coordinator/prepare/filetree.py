"""The files that --sync copies."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sshlaunch.coordinator.prepare.ignoring import OWN_RULES, Git, Scope
from sshlaunch.files.digests import digest_of_link
from sshlaunch.files.disk import OURS
from sshlaunch.files.project import repository_of
from sshlaunch.notice import some_of
from sshlaunch.spec import secrets
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.units import format_size, parse_size
from sshlaunch.wire.errors import InputError

MAX_FILES = 50_000
MOST_IGNORED = 5000  # the most ignored files that we count and tell the nodes about
DEFAULT_LIMIT = "256M"
NEVER = (".git", "__pycache__")
TRIM_HINT = "list what the job does not need in .sshlaunchignore"


@dataclass
class Tree:
    """The result of a scan. All paths are relative to the scanned folder."""

    files: dict[str, str] = field(default_factory=dict)  # path -> digest, which a snapshot adds
    folders: list[str] = field(default_factory=list)  # a job may need an empty folder
    folder_modes: dict[str, int] = field(default_factory=dict)
    targets: dict[str, str] = field(default_factory=dict)  # each symlink's target in the copy
    absolute_links: list[str] = field(default_factory=list)  # those whose targets exist here
    ignored: list[str] = field(default_factory=list)  # files and whole folders
    ignored_below: list[str] = field(default_factory=list)  # the first files in those folders
    ignored_files: int = 0
    secrets: list[str] = field(default_factory=list)  # those that are ignored for what they hold
    objections: list[Objection] = field(default_factory=list)
    pulled: list[str] = field(default_factory=list)  # files that are as `pull` has written them
    has_git: bool = False


def scan(root: Path, variable_files: Collection[Path] = ()) -> Tree:
    """`variable_files` are those from which the job gets variables through SSH."""
    root = root.resolve()
    tree = Tree(has_git=repository_of(str(root)) is not None)
    try:
        sizes: dict[Path, int] = {}
        git = Git(tree.objections.append)
        walk = _Walk(root, tree, git, {path.resolve() for path in variable_files})
        for path in walk.through(root, Scope.above(root, git)):
            if path.is_dir() and not path.is_symlink():
                tree.folders.append(str(path.relative_to(root)))
                tree.folder_modes[tree.folders[-1]] = path.stat().st_mode & 0o777
            else:
                sizes[path] = path.lstat().st_size
            if len(sizes) + len(tree.folders) > MAX_FILES:
                raise InputError(f"--sync: {root} has more than {MAX_FILES:,} files", TRIM_HINT)
        _refuse_if_large(root, sizes)
        tree.files = {str(path.relative_to(root)): "" for path in sizes}
        _settle_links(root, tree)
        return tree
    except OSError as error:
        raise InputError(f"--sync: {error.filename}: {error.strerror}", TRIM_HINT) from None


def _settle_links(root: Path, tree: Tree) -> None:
    """Choose each symlink's target in the copy.

    An absolute link may point to a disk that the nodes have. A relative link that points out of the
    copy cannot work.
    """
    outward, travelling = [], {".", *tree.files, *tree.folders}
    for name in [name for name in tree.files if os.path.islink(f"{root}/{name}")]:
        target, folder = os.readlink(root / name), os.path.dirname(name)
        if os.path.isabs(target):
            inside = os.path.relpath(os.path.realpath(target), root)
            if inside in travelling and inside != name:  # the job must not run the original
                target = os.path.relpath(root / inside, root / folder)
            elif os.path.exists(target):
                tree.absolute_links.append(name)
        elif os.path.normpath(os.path.join(folder, target)).split("/")[0] == "..":
            outward += [name] if (root / name).exists() else []
        tree.files[name], tree.targets[name] = digest_of_link(target), target
    if outward:
        text = f"--sync does not follow links, and {some_of(outward)} would lead nowhere"
        fix = f"launch from a folder that holds the targets too, name the link in {OWN_RULES}"
        tree.objections.append(Objection("dead-link", text, fix))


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


class _Walk:
    """Yields the paths to copy, and notes the ignored paths in the tree."""

    def __init__(self, root: Path, tree: Tree, git: Git, variable_files: set[Path]) -> None:
        self._root = root
        self._tree = tree
        self._git = git
        self._variable_files = variable_files

    def through(self, folder: Path, scope: Scope) -> Iterator[Path]:
        scope = scope.inside(folder, self._git)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            is_usable = is_folder or entry.is_symlink() or entry.is_file()
            is_never_sent = entry.name in NEVER or entry.name.startswith(OURS)
            is_useless = is_folder and (_is_environment(path) or _has_only_bytecode(entry.path))
            if is_never_sent or not is_usable or is_useless:
                continue
            is_ignored = scope.ignores(path, is_folder)
            if not scope.sends(path, is_folder, is_ignored, self._git):
                self._note_ignored(path, is_folder)
            elif not entry.is_symlink() and self._is_secret(path, is_folder, scope):
                self._note_ignored(path, is_folder)
                self._tree.secrets.append(self._tree.ignored[-1])
            else:
                yield path
                if is_folder:
                    is_private = secrets.is_credential(path, is_file=False)
                    is_ignored = is_ignored or (is_private and scope.leads_to_wanted(path))
                    yield from self.through(path, scope._replace(is_ignored=is_ignored))

    def _is_secret(self, path: Path, is_folder: bool, scope: Scope) -> bool:
        """An env file may hold settings too, so only the user can say what becomes of it."""
        if secrets.is_credential(path, is_file=not is_folder):
            return not scope.asks_for(path, is_folder)
        is_source = path in self._variable_files
        if is_folder or not (is_source or secrets.is_env_file(path.name)):
            return False
        names = secrets.secrets_in(path)
        if not names or scope.asks_for(path, is_folder) or self._git.tracks(path, scope.repository):
            return False
        if not is_source:
            name = path.relative_to(self._root)
            fix = (
                f"pass its variables with --env-file {name}, keep it here with the line {name} in"
                f" {OWN_RULES}, send it with the line !{name}"
            )
            text = f"--sync would copy {name} to the nodes, with the secret {some_of(names)}"
            self._tree.objections.append(Objection("env-secret", text, fix))
        return is_source

    def _note_ignored(self, path: Path, is_folder: bool) -> None:
        tree = self._tree
        tree.ignored.append(str(path.relative_to(self._root)))
        if not is_folder:
            tree.ignored_files += 1
            return
        files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        for file in itertools.islice(files, max(0, MOST_IGNORED - tree.ignored_files)):
            tree.ignored_below.append(file[len(str(self._root)) :].lstrip("/"))
            tree.ignored_files += 1


def _is_environment(folder: Path) -> bool:
    """A virtual environment does not work once it has been moved."""
    return os.path.exists(folder / "pyvenv.cfg")


def _has_only_bytecode(folder: str) -> bool:
    """git leaves such a folder of a deleted package, which Python would still import."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        found = False
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (entry.name == "__pycache__" or (is_folder and _has_only_bytecode(entry.path))):
                return False
            found = True
        return found
    return False
