"""Runs --setup in a login bash, and captures what it does to that shell."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile

from ...wire.errors import Refused
from .. import programs, rejections
from .limits import Limits
from .scripts import Scripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Iterator

# The user's input arrives on a descriptor, as NUL-terminated fields: the folder, the setup text and
# the variables. The variables are set after the profile has run, so that they override it.
SCRIPT = r"""
unset -f exec
exec 8<&"$1" 9>&"$2"
printf 'begun\0' >&9
set --
exec 7>/dev/null; BASH_XTRACEFD=7  # a trace would show values
IFS= read -r -d '' __folder <&8
IFS= read -r -d '' __text <&8
while IFS= read -r -d '' __pair <&8; do export "$__pair" 2>/dev/null; done
__env=$(type -P env)
if [ "$(type -t conda)" != function ]; then
    for __conda in "$CONDA_EXE" "$(type -P conda)" \
            ~/{miniforge3,miniconda3,anaconda3,mambaforge}/bin/conda \
            /opt/{conda,miniforge3,miniconda3,anaconda3}/bin/conda; do
        [ -x "$__conda" ] || continue
        __hook=${__conda%/*/*}/etc/profile.d/conda.sh
        if [ -r "$__hook" ]; then . "$__hook"; else eval "$("$__conda" shell.bash hook)"; fi
        break
    done
fi
cd "$__folder" || exit
ulimit -Sn hard -Sl hard 2>/dev/null  # as for a job without a setup
__report() { "$@"; printf '\0'; } >&9 2>/dev/null
__python() { type -P python3 || type -P python; }
__private() { compgen -A function -A alias; }
__report __python; __report compgen -v; __report __private
# Any failing line of the text is a failure, but not one inside a file that it sources.
trap '__status=$?; [ "${#BASH_SOURCE[@]}" -gt 0 ] || exit $__status' ERR
eval "$__text"
trap - ERR; set +eu +o posix
__report compgen -v; __report __private; __report pwd; __report umask
__report ulimit -Sa; __report ulimit -Ha; __report command -p cat /proc/$$/status /proc/$$/stat
"$__env" -0 >&9
"""
# Disables `exec` for a profile that ends in `exec zsh`. Its child processes keep the real exec.
IGNORE_EXEC = '() { [ "$PPID.$BASH_SUBSHELL" = %d.0 ] || builtin exec "$@"; }'
REPORTED = 10  # the number of __report fields between `begun` and the variables
SHELL_OWN = ("_", "SHLVL", "OLDPWD")
TAIL_BYTES = 4096
SHORTEST_MASKED = 6


class Shell:
    """The state of the shell after the setup text has run."""

    def __init__(self, report: list[str], text: str) -> None:
        python_before, names_before, commands_before, names, commands, folder = report[:6]
        pairs = (pair.split("=", 1) for pair in report[REPORTED:] if "=" in pair)
        self.env = {name: value for name, value in pairs if name not in SHELL_OWN}
        self.folder = folder[:-1]
        self.limits = Limits(*report[6:REPORTED])
        # No child of the shell gets these variables, functions and aliases.
        self.unexported = set(names.split()) - set(names_before.split()) - set(self.env)
        self.private_commands = {
            name
            for name in set(commands.split()) - set(commands_before.split())
            if f"BASH_FUNC_{name}%%" not in self.env
        }
        # A variable that the setup text sets and never reads must be meant for the job.
        self.unused = {name for name in re.findall(r"\b([A-Z]\w*)=", text) if text.count(name) == 1}
        self._python_before = python_before.strip()

    def chosen_python(self) -> str | None:
        """Return the Python on PATH, if the setup text or an active environment put it there."""
        env, folder = self.env, self.folder
        python = programs.which("python3", env, folder) or programs.which("python", env, folder)
        # The profile may already have activated the very environment that the text names.
        active = tuple(os.path.join(prefix, "") for prefix in programs.active_prefixes(env))
        chosen = python and (python != self._python_before or python.startswith(active))
        return python if chosen else None


def run_setup(
    text: str, env: dict[str, str], variables: dict[str, str], workdir: str, is_login: bool = True
) -> Shell:
    script = Scripts(workdir)
    script.add_shell("--setup", text)
    for name in script.windows_line_ends:
        refusal = rejections.windows_line_ends(name if name != "--setup" else "its text")
        raise Refused(f"--setup cannot run: {refusal.message}", refusal.hint)
    for extra in ({}, {"BASH_FUNC_exec%%": IGNORE_EXEC % os.getpid()}):
        code, report, output = _run_bash(text, {**env, **extra}, variables, workdir, is_login)
        if report[0] == "begun":
            break
    else:
        what = f"--setup did not run, because {_profile(env)} or /etc/profile ended the login shell"
        hint = "let the profile exit or start another shell only on a terminal: `[ -t 0 ] && ...`"
        raise _failure(what, output, hint)
    if code != 0 or len(report) <= REPORTED + 2:
        what = f"--setup failed with status {code}" if code else "--setup ended its own shell"
        hint = f"try the same text in {'`bash -l` on that node' if is_login else 'that image'}"
        if not code:
            hint = "look for exit or exec in its text, and in the files that it sources"
        raise _failure(what, output, hint)
    return Shell(report[1:], text)


def _run_bash(
    text: str, env: dict[str, str], variables: dict[str, str], workdir: str, is_login: bool
) -> tuple[int, list[str], str]:
    """Return the status, the fields that SCRIPT reported, and the end of a failure's output."""
    bash = programs.find_program("bash", env, workdir)
    fields = [workdir, text, *(f"{name}={value}" for name, value in variables.items())]
    # Files rather than pipes: the text may leave a background process that holds them open.
    with scratch_file() as given, scratch_file() as left, scratch_file() as output:
        given.write(b"".join(os.fsencode(field) + b"\0" for field in fields))
        given.seek(0)
        descriptors = [given.fileno(), left.fileno()]
        code = subprocess.call(
            [*bash, "-l" if is_login else "--norc", "-c", SCRIPT, "setup", *map(str, descriptors)],
            env={**env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )
        left.seek(0)
        report = os.fsdecode(left.read()).split("\0")
        failed = code != 0 or len(report) <= REPORTED + 2
        return code, report, masked_tail(output.fileno(), variables) if failed else ""


def _profile(env: dict[str, str]) -> str:
    """Return the profile that a login bash reads: the first of three files that exists."""
    home = env.get("HOME", "/")
    names = (".bash_profile", ".bash_login")
    return "~/" + next((one for one in names if os.path.exists(f"{home}/{one}")), ".profile")


def scratch_file() -> IO[bytes]:
    """Open a temporary file, in memory where possible, because it will hold secrets."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("secret"), "w+b")
    return tempfile.TemporaryFile()


def _failure(what: str, output: str, hint: str) -> Refused:
    output = re.sub(r"(?m)^setup: (eval: )?line \d+: ", "", output)  # these count SCRIPT's lines
    lines = [line for line in output.splitlines() if line.strip()][-10:]
    return Refused("\n  ".join([what, *lines]), hint)


def masked_tail(fd: int, variables: dict[str, str]) -> str:
    """Return the end of a file, with `$NAME` in place of every byte that belongs to a value.

    The values are searched in the raw bytes. After cutting, decoding or replacing, the remaining
    part of a value could no longer be recognised.
    """
    values = {name: value for name, value in variables.items() if len(value) >= SHORTEST_MASKED}
    # Read extra bytes: a value may begin before the tail, and indentation may make it longer.
    reach = 2 * TAIL_BYTES + 2 * max(map(len, map(os.fsencode, values.values())), default=0)
    output = os.pread(fd, reach, max(0, os.fstat(fd).st_size - reach))
    found = [(*span, name) for name, value in values.items() for span in _spans(value, output)]
    shown, done, previous = b"", max(0, len(output) - TAIL_BYTES), None
    for start, end, name in sorted(found, key=lambda one: (one[0], -one[1])):
        if end > done:
            if start >= done or name != previous:
                shown += output[done:start] + os.fsencode(f"${name}")
            done, previous = end, name
    return (shown + output[done:]).decode(errors="replace")


def _spans(value: str, output: bytes) -> Iterator[tuple[int, int]]:
    """Yield each (start, end) of the value: whole, line by line, or with other whitespace."""
    for text in {value, *(line.strip() for line in value.splitlines())}:
        if len(text) >= SHORTEST_MASKED:
            yield from _find_all(os.fsencode(text), output)
    words = os.fsencode(value).split()
    if len(words) > 1 and len(b" ".join(words)) >= SHORTEST_MASKED:  # as after `echo $KEY`
        kept = [index for index, byte in enumerate(output) if byte not in b" \t\n\r\v\f"]
        for start, end in _find_all(b"".join(words), b"".join(output.split())):
            yield kept[start], kept[end - 1] + 1


def _find_all(wanted: bytes, data: bytes) -> Iterator[tuple[int, int]]:
    """Yield each (start, end) of `wanted`. Unlike with `re.finditer`, matches may overlap."""
    start = -1
    while (start := data.find(wanted, start + 1)) >= 0:
        yield start, start + len(wanted)
