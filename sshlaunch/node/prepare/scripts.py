"""Reads the job's scripts without running them, to see what they run.

This is no full parser. It follows only files that are named literally, and stays silent where it
cannot tell.
"""

from __future__ import annotations

import os
import re

from ...files import shell
from ...files.project import MOST_BYTES

MAX_FILES = 20
MAX_BYTES = 256 * 1024
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
STARTUP_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", "bashrc", "profile")
ACTIVATORS = ("activate", "conda.sh")

# Patterns are compiled on first use, since most launches need few of them.
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "!", "{", "exec", "time")
_TESTS = ("[", "[[", "test", "command", "type", "which", "hash")
_RUNNER = r"(ba|da|z|k)?sh|python[\d.]*|torchrun|accelerate|deepspeed|fabric|uv|\$\{?PYTHON\w*\}?"
_READS_PROFILE = r" (-[a-z]*[il]|--login)"


class Scripts:
    """What the command, and the scripts that it starts, run."""

    def __init__(self, workdir: str) -> None:
        self.commands: list[tuple[str, list[str]]] = []  # a script's name, and a command
        self.optional: set[int] = set()  # indexes of commands that may be skipped, or may fail
        self.windows_line_ends: list[str] = []  # the shell scripts that have CRLF
        self.contents: dict[str, bytes] = {}  # by path, for each file that was read
        self.runs_torch = False
        self.reads_profile = False  # some shell is a login shell, or interactive
        self._workdir = workdir
        self._seen: set[str] = set()
        self._is_optional = False

    def has_read(self, name: str) -> bool:
        return self._path(name) in self._seen

    def add_file(self, name: str, language: str | None = None) -> None:
        """`language` is python or shell. Without it, the #! line or the file's name decides."""
        path = self._path(name)
        if path in self._seen or len(self._seen) >= MAX_FILES or not os.path.isfile(path):
            return
        self._seen.add(path)
        try:
            with open(path, "rb") as file:
                data = self.contents[path] = file.read(MOST_BYTES)
        except OSError:
            return
        # Stop at the first NUL: an installer script may end in an archive.
        text = os.fsdecode(data[:MAX_BYTES].partition(b"\0")[0])
        first = text.partition("\n")[0] if text.startswith("#!") else ""
        if language == "python" or (not language and ("python" in first or name.endswith(".py"))):
            self.runs_torch |= "\nimport torch" in "\n" + text
        elif language or not first or set(re.split(r"[/\s]", first)) & set(SHELLS):
            self.reads_profile |= bool(re.search(_READS_PROFILE, first))
            self.add_shell(name, text)

    def add_shell(self, name: str, text: str) -> None:
        words: list[str] = []
        is_all_optional, is_guarded, depth = self._is_optional, False, 0
        for kind, token in shell.tokens(text + "\n"):
            if kind == shell.WORD or (kind == shell.REDIRECT and token.endswith(">")):
                words.append(token)
            elif kind == shell.END:
                depth += words.count("{") - words.count("}")
                depth += len({"if", "case"}.intersection(words[:2]))
                depth -= len({"fi", "esac"}.intersection(words[:1]))
                may_fail = token == "||"
                self._is_optional = is_all_optional or is_guarded or may_fail or depth > 0
                self._add_shell_command(name, words)
                if words or token != "\n":  # a line may end in && or ||
                    is_test = is_guarded or not set(words[:2]).isdisjoint(_TESTS)
                    is_guarded = may_fail or (is_test and token == "&&")
                words = []
        self._is_optional = is_all_optional

    def add_command(self, name: str, words: list[str]) -> None:
        """Follow a command into the script that it starts. Its words have no quotes left."""
        if self._is_optional:
            self.optional.add(len(self.commands))
        self.commands.append((name, words))
        program = words[0]
        if program in ("source", "."):
            if words[1:] and os.path.basename(words[1]) not in STARTUP_FILES + ACTIVATORS:
                self.add_file(words[1], "shell")
            return
        if program.startswith("./") or program.endswith((".sh", ".py")):
            self.add_file(program)
        runner = ""
        for before, word in zip(words, words[1:]):
            if re.fullmatch(_RUNNER, os.path.basename(before)) and program != "echo":
                runner = os.path.basename(before)
                self.runs_torch |= runner == "torchrun"
            self.reads_profile |= runner in SHELLS and bool(re.match(_READS_PROFILE, f" {word}"))
            if runner in SHELLS and re.fullmatch(r"-[a-z]*c", before):
                self.add_shell(name, word)
            elif runner and before == "-m" and not word.startswith("torch."):
                self.add_file(word.replace(".", "/") + ".py")
                self.add_file(word.replace(".", "/") + "/__main__.py")
            elif runner and word.endswith((".sh", ".bash", ".py")):
                self.add_file(word, "shell" if runner in SHELLS else None)
            else:
                continue
            break  # the other words are that script's arguments

    def _path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._workdir, os.path.expanduser(name)))

    def _add_shell_command(self, name: str, words: list[str]) -> None:
        if words and words[-1].endswith("\r") and name not in self.windows_line_ends:
            self.windows_line_ends.append(name)
        words = [shell.unquote(word) for word in words]
        while words and (words[0] in _KEYWORDS or re.match(r"\w+=", words[0])):
            del words[0]
        if words:
            self.add_command(name, [re.sub(r"^\$\{?HOME\}?/", "~/", word) for word in words])
