"""Skims a program's text: does it use torch, and which variables does it plainly set?

This only chooses between a warm and a cold start. `hidden.py` catches the settings that it misses.
"""

from __future__ import annotations

import os

from .variables import is_read_later

ON_TORCH = ("transformers", "lightning", "diffusers", "trl", "peft", "timm", "megatron", "mmengine")


class Preview:
    def __init__(self, path: list[str], preload: list[str]) -> None:
        self.uses_torch = False
        self.size = 0  # of all the text that was read
        self.early: dict[str, str] = {}  # variable -> the file that sets it above torch's import
        self.late: dict[str, str] = {}
        self._path = path
        self._kept = {*ON_TORCH, *(name.partition(".")[0] for name in preload)}
        self._is_past_torch = False
        self._seen: set[str] = set()

    def read_module(self, name: str, is_main: bool = False) -> None:
        """Read the user's own modules up to the import of torch, and no installed package."""
        parts = name.split(".")
        if "torch" in parts[0] or parts[0] in self._kept:
            self.uses_torch = True
            self._is_past_torch |= is_main or parts[0] == "torch" or parts[0] in self._kept
        for folder in () if self._is_past_torch else self._path:
            stems = (os.path.join(folder, *parts[: count + 1]) for count in range(len(parts)))
            for file in (stem + end for stem in stems for end in ("/__init__.py", ".py")):
                if file not in self._seen and os.path.isfile(file):
                    self.read_file(file, is_main)

    def read_file(self, file: str, is_main: bool) -> None:
        self._seen.add(file)
        with open(file, "rb") as source:
            self.read_text(os.fsdecode(source.read()), os.path.basename(file), is_main)

    def read_text(self, text: str, file: str, is_main: bool) -> None:
        self.size += len(text)
        for line in text.replace("'", '"').replace("; ", "\n").splitlines():
            keyword, _, rest = line.lstrip().partition(" ")
            if keyword in ("import", "from"):
                package, _, names = rest.rpartition(" import ")
                for word in names.split(","):
                    self.read_module(f"{package}.{word.strip().partition(' ')[0]}".lstrip("."))
            elif "environ" in line and (name := _variable_set(line.partition("#")[0])):
                is_early = not self._is_past_torch and (is_main or not line[0].isspace())
                (self.early if is_early else self.late).setdefault(name, file)


def _variable_set(line: str) -> str | None:
    """Return the variable that this line changes, unless no import reads it."""
    before, name, after = (*line.partition("environ")[2].split('"', 2), "", "")[:3]
    if before == "[" and after.startswith(("] =", "]=")) and "==" not in after[:4]:
        is_new = after.partition("=")[2].strip() != f'"{os.environ.get(name)}"'
    else:
        is_new = before == ".setdefault(" and name not in os.environ
    return name if is_new and not is_read_later(name) else None
