"""The rules by which --sync leaves files out: git's, and those of .sshlaunchignore, which win."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from sshlaunch.files.project import ask_git, repository_of
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.files.textfile import decode
from sshlaunch.spec.given import Given
from sshlaunch.wire.errors import InputError

OWN_RULES = ".sshlaunchignore"


class _Rules(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec
    wanted: list[list[str]]  # the parts of each pattern that starts with !


class Git:
    """What only git can tell about a repository."""

    def __init__(self, on_objection: Callable[[Objection], object]) -> None:
        self._on_objection = on_objection
        self._tracked: dict[Path, set[Path]] = {}  # by repository

    def rules_of(self, top: Path) -> list[_Rules]:
        """Return the rules in the user's own settings, and in the repository's info/exclude."""
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        default = f"--default={config}/git/ignore"
        names = [self._ask(top, "config", "--path", default, "core.excludesFile")]
        is_plain = (top / ".git").is_dir()  # a worktree or a submodule has its settings elsewhere
        names += [
            ".git/info/exclude"
            if is_plain
            else self._ask(top, "rev-parse", "--git-path", "info/exclude")
        ]
        return _read_rules(top, (top / name.rstrip("\n") for name in names))

    def tracks(self, path: Path, repository: Path | None) -> bool:
        """Return whether git tracks the path. For a folder, any tracked file inside counts."""
        if repository is None:
            return False
        if repository not in self._tracked:
            tracked = self._tracked[repository] = set()
            for name in self._ask(repository, "ls-files", "-z").split("\0"):
                while name and repository / name not in tracked:
                    tracked.add(repository / name)
                    name = os.path.dirname(name)
        return path in self._tracked[repository]

    def _ask(self, folder: Path, *words: str) -> str:
        try:
            return ask_git(str(folder), *words)
        except OSError as error:
            if (folder / ".git/index").exists() or not (folder / ".git").is_dir():
                why = f"git: {error.strerror}"
                text = f"--sync cannot tell what git tracks and ignores in {folder} ({why})"
                self._on_objection(Objection("no-git", text, "make `git status` work there"))
            return ""


class Scope(NamedTuple):
    """The rules that apply in one folder. Later ones win."""

    rules: list[_Rules]  # git's
    own_rules: list[_Rules]
    repository: Path | None
    is_ignored: bool = False  # if so, only what git tracks or a ! line names is sent from it

    @classmethod
    def above(cls, root: Path, git: Git) -> Scope:
        """Return the rules of the repository that the folder lies in."""
        found = repository_of(str(root))
        if found is None or Path(found) == root:
            return cls([], [], None)
        scope, top = cls([], [], None), Path(found)
        folders = [one for one in reversed(root.parents) if one.is_relative_to(top)]
        for folder in folders:
            scope = scope.inside(folder, git)
        # A user who launches from inside an ignored folder still wants its files copied.
        ignoring = [*scope.rules, *scope.own_rules]
        if any(_verdict(folder, True, ignoring) for folder in [*folders[1:], root]):
            return cls([], [], root)
        return scope._replace(repository=root)

    def inside(self, folder: Path, git: Git) -> Scope:
        is_top = (folder / ".git").exists()
        rules = [*self.rules, *(git.rules_of(folder) if is_top else [])]
        return self._replace(
            rules=rules + _read_rules(folder, [folder / ".gitignore"]),
            own_rules=self.own_rules + _read_rules(folder, [folder / OWN_RULES]),
            repository=folder if is_top else self.repository,
        )

    def ignores(self, path: Path, is_folder: bool) -> bool:
        own = _verdict(path, is_folder, self.own_rules)
        return (
            own
            if own is not None
            else self.is_ignored or bool(_verdict(path, is_folder, self.rules))
        )

    def sends(self, path: Path, is_folder: bool, is_ignored: bool, git: Git) -> bool:
        if not is_ignored or (is_folder and self.leads_to_wanted(path)):
            return True
        return not _verdict(path, is_folder, self.own_rules) and git.tracks(path, self.repository)

    def leads_to_wanted(self, folder: Path) -> bool:
        """Whether a ! line names a path inside this folder."""
        for rules in self.own_rules:
            parts = folder.relative_to(rules.folder).parts
            for pattern in rules.wanted:
                if len(pattern) > len(parts) and all(map(fnmatchcase, parts, pattern)):
                    return True
        return False

    def asks_for(self, path: Path, is_folder: bool) -> bool:
        """Whether a ! line names this very path, and not just a folder above it."""
        is_named = any(
            pattern[-1].strip("*") and fnmatchcase(path.name, pattern[-1])
            for rules in self.own_rules
            for pattern in rules.wanted
        )
        is_sent = _verdict(path, is_folder, self.own_rules) is False
        return (is_named and is_sent) or (is_folder and self.leads_to_wanted(path))


def _read_rules(folder: Path, files: Iterable[Path]) -> list[_Rules]:
    lines = [line for file in files if file.is_file() for line in _lines_of(file)]
    wanted = [line[1:].strip().strip("/").split("/") for line in lines if line.startswith("!")]
    try:
        return [_Rules(folder, GitIgnoreSpec.from_lines(lines), wanted)] if lines else []
    except ValueError as error:
        raise InputError(f"--sync: an ignore file in {folder}: {error}") from None


def _lines_of(file: Path) -> Iterator[str]:
    for number, line in enumerate(decode(file.read_bytes()).splitlines(), 1):
        if "\ufffd" in line and not line.lstrip().startswith("#"):
            raise Given(None, file=str(file), line=number).not_utf8()
        yield line


def _verdict(path: Path, is_folder: bool, rules: list[_Rules]) -> bool | None:
    """Return True to ignore the path, False after a ! line, and None if no rule matches."""
    for folder, patterns, _ in reversed(rules):
        if folder in path.parents:
            name = f"{path.relative_to(folder)}{'/' if is_folder else ''}"
            if (verdict := patterns.check_file(name).include) is not None:
                return verdict
    return None
