"""Decide what kind of command the user gave, and so whether it runs under torchrun."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Command
from sshlaunch.spec.options.shellwords import split_words
from sshlaunch.wire.errors import InputError

_PYTHON = re.compile(r"python([23](\.[0-9]+t?)?)?")
# Switches, then perhaps one option with a value: -u, -OO, -um, -Wignore, -Xdev.
_PYTHON_OPTION = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([mWX])(.*))?", re.DOTALL)
# These start the ranks themselves.
_LAUNCHER_MODULES = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "llamafactory.cli",
    "swift.cli.main",
)


def build_command(
    command: Given | None, module: Given | None, shell: Given | None
) -> tuple[Command, str | None]:
    """Return the command, and the interpreter that it names, if it names a particular one."""
    words = []
    if command:
        is_one_string = isinstance(command.value, str)
        words = split_words(command) if is_one_string else [word.raw() for word in command.items()]
    if module and shell:
        raise shell.error(f"cannot be used with {module.label}", "give a module or shell text")
    if shell:
        shell.text()  # refuses empty text
        return Command("text", (shell.raw(), *words)), None
    if module:
        name = module.text()
        if name.endswith(".py") or not re.fullmatch(r"\w[\w.-]*", name):
            raise module.error(
                f"{name!r} is not a module's name", "write pkg.train; a file needs no -m"
            )
        return _python_command(["python3", "-m", name, *words]), None
    if not command or not words:
        raise InputError(
            "there is no command to run",
            "give one after the options (train.py, job.sh, a program), or -m MODULE, or -c 'TEXT'",
            about="missing option",
        )
    program = words[0]
    _check_program(program, command)
    if _PYTHON.fullmatch(os.path.basename(program)):
        return _python_command(words), None if program in ("python", "python3") else program
    if program.endswith(".py"):
        return Command("script", tuple(words)), None
    return Command("bash" if program.endswith((".sh", ".bash")) else "program", tuple(words)), None


def with_arguments(command: Command, words: Sequence[str]) -> Command:
    """Return the command of a job file or of a stored job, with the words that came after --."""
    reads_them = command.kind != "text" or re.search(r"\$\{?[@*1-9]|\bgetopts\b", command.argv[0])
    if words and not reads_them:
        raise InputError(
            f"the job's shell text does not read its arguments, so {words[0]} would have no effect",
            'write "$@" in that text, where the arguments belong',
        )
    return replace(command, argv=(*command.argv, *words))


def _check_program(program: str, command: Given) -> None:
    if not program.strip():
        raise command.error("the first word is empty", "if it was a shell variable, that was unset")
    if program.startswith("-"):
        error = command.error(
            f"it starts with the option {program.partition('=')[0]}, not with a program",
            "sshlaunch's options go before --, and the program after it",
        )
        error.about = "missing option"
        raise error
    if assignment := re.match(r"([A-Za-z_]\w*)=", program):
        raise command.error(
            f"it starts by setting {assignment[1]}, which only a shell can do",
            f"set it with -x {assignment[1]}=VALUE, or use -c 'TEXT'",
        )
    if re.match(r"[^/\s]+\s", program) and not os.path.exists(program):
        raise command.error(
            "the program and its arguments are one quoted word",
            "remove the quotes, or use -c 'TEXT'; a file whose name has spaces takes a leading ./",
        )


def _python_command(words: list[str]) -> Command:
    """Read python's own options. Anything but a script or a module runs as it was written."""
    as_written = Command("program", tuple(words))
    flags: list[str] = []
    rest = words[1:]
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        match = _PYTHON_OPTION.fullmatch(word)
        if not match or word == "-":
            return as_written
        switches, option, value = match.groups()
        if switches:
            flags.append("-" + switches)
        if option and not value:
            if not rest:
                return as_written
            value = rest.pop(0)
        if option == "m":
            if value in _LAUNCHER_MODULES:
                return as_written
            return Command("module", (value, *rest), tuple(flags))
        if option:
            flags += ["-" + option, value]
    return Command("script", tuple(rest), tuple(flags)) if rest else as_written
