"""Finds what in the job's scripts cannot work on this node."""

from __future__ import annotations

import os
import re

from ...files.project import read_start, words_in
from ...wire.prepare import Survey
from .. import programs, rejections
from .scripts import ACTIVATORS, STARTUP_FILES, Scripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.status import Objection
    from .setup import Shell

COMMAND, TEXT = "the command", "the text of -c"  # in place of a script's name
# Commands that change the shell itself. Only a shell function can do that.
ACTIVATION = r"(conda|mamba|micromamba|pyenv) activate\b|(module|spack) load\b|workon "
# A command that may define such a function.
HOOK = r"^eval |^(function )?(conda|mamba|micromamba|module|spack)$"
# After such a command, the script runs a Python of its own choice.
OWN_PYTHON = (
    rf"{ACTIVATION}|(source|\.) \S*activate\b|(uv|pixi|poetry|conda|mamba|micromamba) run\b"
    r"|export PATH=|docker |podman |apptainer "
)


def review(
    request: Survey,
    scripts: Scripts,
    code: bytes,
    env: dict[str, str],
    workdir: str,
    shell: Shell | None,
) -> Iterator[Objection]:
    """`code` is the text of the command, and of the files that it uses."""
    for name in scripts.windows_line_ends:
        refusal = rejections.windows_line_ends(name)
        yield "line-ends", refusal.message, refusal.hint or ""
    if request.skips_setup:  # without the setup, this is not the job's environment
        return
    if request.torchrun or scripts.runs_torch:
        may_change = set() if request.torchrun else words_in(code, env)
        rejections.refuse_torch_values({k: env[k] for k in env.keys() - may_change}, workdir)
    if shell:
        yield from _left_in_setup(shell, code, scripts)
    if not (scripts.reads_profile or request.lenient):
        yield from _failing_activations(scripts, env, workdir)


def uses_our_python(scripts: Scripts, env: dict[str, str], workdir: str) -> bool:
    """Whether the command runs the Python that we put first on its PATH."""
    for _, words in scripts.commands:
        if re.match(OWN_PYTHON, " ".join(words)):
            return False
        if words[0] != "echo" and any(re.fullmatch("python3?|torchrun", word) for word in words):
            return True
        program = programs.which(words[0], env, workdir)
        is_ours = program and os.path.dirname(program) == env.get("PATH", "").partition(":")[0]
        first_line = rb"#![^\n]*python" if is_ours else rb"#!\S*/env[^\n]* python"
        if program and re.match(first_line, read_start(program, 200) or b""):
            return True
    return False


def read_scripts(kind: str, argv: list[str], workdir: str) -> Scripts:
    scripts = Scripts(workdir)
    if kind == "text":
        scripts.add_shell(TEXT, argv[0])
    elif kind == "script":
        scripts.add_file(argv[0], language="python")
        scripts.commands.append((COMMAND, ["python", *argv]))
    elif kind == "function":  # its name, and then the files of the modules that it uses
        for name in argv[1:]:
            scripts.add_file(name, language="python")
        scripts.commands.append((COMMAND, ["python"]))
    elif kind == "module":
        scripts.add_command(COMMAND, ["python", "-m", *argv])
    else:
        if kind == "bash" or "/" in argv[0]:
            scripts.add_file(argv[0])
        scripts.add_command(COMMAND, argv)
    return scripts


def _left_in_setup(shell: Shell, code: bytes, scripts: Scripts) -> Iterator[Objection]:
    text = os.fsdecode(code)

    def is_read(name: str) -> bool:
        """Python and YAML name a variable in upper case, in quotes or after `env:`."""
        use = rf"\$\{{?{name}\b" + rf"|[\"']{name}[\"']|env:{name}\b" * name.isupper()
        assignment = rf"\b{name}=(?!\S*({use}))|\b(for|read|local)( -\w+)* {name}\b"
        return bool(re.search(use, text)) and not re.search(assignment, text)

    unexported = shell.unexported
    names = sorted({*filter(is_read, words_in(code, unexported)), *(unexported & shell.unused)})
    if names:
        yield (
            "setup-only",
            f"--setup sets {', '.join(names)} without export, so the job does not get the value",
            f"add `export {' '.join(names)}` to the setup",
        )
    commands = [one for index, one in enumerate(scripts.commands) if index not in scripts.optional]
    names = sorted(shell.private_commands & {words[0] for _, words in commands})
    names = [name for name in names if not re.match(ACTIVATION, f"{name} activate")]
    names = [name for name in names if not re.search(rf"\b{re.escape(name)} *\(\)", text)]
    if names and not any(words[0] in ("source", ".") for _, words in scripts.commands):
        yield (
            "setup-only",
            f"the job runs {', '.join(names)}, a function or alias that only --setup's shell has",
            "make it a function and add `export -f NAME` to the setup",
        )


def _failing_activations(
    scripts: Scripts, env: dict[str, str], workdir: str
) -> Iterator[Objection]:
    """Find an activation that is sure to fail. The script would go on in the wrong Python."""
    startup_files = []
    is_untouched = True  # no line so far can have created an environment or changed folder
    for index, (script, words) in enumerate(scripts.commands):
        line, is_sure = " ".join(words), index not in scripts.optional
        sourced = words[1] if words[0] in ("source", ".") and words[1:] else ""
        if os.path.basename(sourced) in STARTUP_FILES:
            startup_files.append(os.path.expanduser(sourced))
            continue
        if os.path.basename(sourced) in ACTIVATORS:
            is_known = is_sure and is_untouched and not re.search(r"[$*?]", sourced)
            if is_known and _lacks(sourced, env, workdir):
                yield (
                    "activation",
                    f"`{line}` in {script} will fail, as there is no such file, and the script may"
                    " go on in another Python",
                    "correct the path, activate the environment with --setup",
                )
            return
        if re.match(HOOK, line) or (sourced and not scripts.has_read(sourced)):
            return  # this line may define the function
        if re.match(ACTIVATION, line):
            is_active = words[-1] in (env.get("CONDA_DEFAULT_ENV"), env.get("CONDA_PREFIX"))
            if is_sure and not (is_active or _is_function(words[0], startup_files, env, workdir)):
                yield (
                    "activation",
                    f"`{line}` in {script} will fail, and the script may go on without that"
                    " environment: a script's shell skips most of ~/.bashrc",
                    f"move that line to --setup '{line}'",
                )
            return
        is_untouched &= words[0] in ("set", "export", "echo") or (index, script) == (0, COMMAND)


def _lacks(sourced: str, env: dict[str, str], workdir: str) -> bool:
    """Whether the sourced file is missing. `source activate` finds its file beside conda."""
    found = programs.which(sourced, env, workdir) or programs.which("conda", env, workdir)
    if sourced == "activate" and found:
        return False
    return not os.path.exists(os.path.join(workdir, os.path.expanduser(sourced)))


def _is_function(name: str, startup_files: list[str], env: dict[str, str], workdir: str) -> bool:
    """Ask a shell like the script's whether `name` is a function. With no answer, assume so."""
    import subprocess

    probe = 'n=$1; shift; for f; do . "$f"; done; [ "$(type -t "$n")" = function ] || exit 77'
    quiet = subprocess.DEVNULL
    try:
        argv = ["bash", "-c", probe, "probe", name, *startup_files]
        code = subprocess.call(
            argv, env=env, cwd=workdir, stdin=quiet, stdout=quiet, stderr=quiet, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return True
    return code != 77
