"""Detect torchrun flags whose values the user's own shell has expanded to nothing.

In `sshlaunch run torchrun --nnodes $nnodes ...` the launcher's shell expands `$nnodes` to nothing.
Only torchrun's own flags are checked: the words after the script's name belong to the script.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sshlaunch.spec.model import Command
from sshlaunch.spec.options.shellwords import simple_commands
from sshlaunch.wire.errors import InputError

_WIRING = ("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "rdzv_endpoint")
_SWITCHES = ("m", "module", "standalone", "no_python", "run_path", "use_env", "virtual_local_rank")
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
# Words that may stand before the real program.
_PRELUDE = re.compile(
    r"\w+=.*|-.*|[0-9]+[smhd]?|[{!]|if|then|else|do|run"
    r"|(.*/)?(exec|env|time|nohup|nice|timeout|numactl|stdbuf|uv|poetry|pixi|conda|mamba)"
    r"|(.*/)?python[0-9.]*",
    re.DOTALL,
)


def refuse_lost_values(command: Command) -> None:
    lost = []
    if command.kind == "text":
        lost = _lost_in_text(command.argv[0])
    elif command.kind == "program":
        lost = _lost_in_words(command.argv)
    if lost:
        raise InputError(
            f"torchrun is given no value for {', '.join(lost)}: "
            "your own shell has probably expanded a variable that is set only on the nodes",
            "use single quotes, as in -c 'torchrun --nnodes $nnodes ...', or put it in a script",
        )


def _lost_in_text(text: str) -> list[str]:
    return [flag for words in simple_commands(text) for flag in _lost_in_words(words)]


def _lost_in_words(words: Sequence[str]) -> list[str]:
    for index, word in enumerate(words):
        program, rest = os.path.basename(word), words[index + 1 :]
        if program == "torchrun" or word in _TORCHRUN_MODULES:
            return _lost_flags(rest)
        if program in ("bash", "sh", "zsh") and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[0]):
            return _lost_in_text(rest[1])
        names_conda_env = index > 0 and words[index - 1] in ("-n", "--name", "-p", "--prefix")
        if not names_conda_env and not _PRELUDE.fullmatch(word):
            break
    return []


def _lost_flags(words: Sequence[str]) -> list[str]:
    lost = []
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        flag, equals, value = words[index].partition("=")
        name = flag.lstrip("-").replace("-", "_")
        index += 1
        if not equals and name not in _SWITCHES and index < len(words):
            following = words[index]
            if not following.startswith("-") and not following.endswith(".py"):
                value = following
                index += 1
        if name in _WIRING and value in ("", ":"):
            lost.append(flag)
    return lost
