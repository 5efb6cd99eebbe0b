"""Runs --setup in a login bash, and captures the environment that it leaves."""

from __future__ import annotations

import os
import subprocess
import tempfile

from ..protocol import Refusal
from . import programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Iterator

# The user's input arrives on a descriptor, as NUL-ended fields: the folder, the text, the
# variables. They are set after the profile has run, so that they win over it.
SCRIPT = r"""
exec 8<&"$1" 9>&"$2"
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
{ type -P python3 || type -P python; printf '\0'; } >&9
# Any failing line of the text is a failure, but not one inside a file that it sources.
trap '__status=$?; [ "${#BASH_SOURCE[@]}" -gt 0 ] || exit $__status' ERR
eval "$__text"
"$__env" -0 >&9
"""
SHELL_OWN = ("_", "SHLVL", "OLDPWD")
TAIL_BYTES = 4096
SHORTEST_MASKED = 6


def run_setup(
    text: str, env: dict[str, str], variables: dict[str, str], workdir: str
) -> tuple[dict[str, str], str | None]:
    """The environment after `text`, and the Python on its PATH if that is a chosen one."""
    bash = programs.find_program("bash", env, workdir)
    fields = [workdir, text, *(f"{name}={value}" for name, value in variables.items())]
    # Files rather than pipes: the text may leave a background process that holds them open.
    with _scratch() as given, _scratch() as left, _scratch() as output:
        given.write(b"".join(os.fsencode(field) + b"\0" for field in fields))
        given.seek(0)
        descriptors = [given.fileno(), left.fileno()]
        code = subprocess.call(
            [*bash, "-l", "-c", SCRIPT, "setup", *map(str, descriptors)],
            env={**env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )
        left.seek(0)
        before, *pairs = os.fsdecode(left.read()).split("\0")
        if code != 0 or len(pairs) < 2:
            raise _failure(code, masked_tail(output.fileno(), variables))
    after = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    after = {name: value for name, value in after.items() if name not in SHELL_OWN}
    python = programs.which("python3", after, workdir) or programs.which("python", after, workdir)
    # The profile may already have activated the very environment that the text names.
    active = [
        os.path.join(after[name], "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if after.get(name)
    ]
    chosen = python and (python != before.strip() or python.startswith(tuple(active)))
    return after, python if chosen else None


def _scratch() -> IO[bytes]:
    """In memory where possible, since it holds secrets."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("setup"), "w+b")
    return tempfile.TemporaryFile()


def _failure(code: int, output: str) -> Refusal:
    what = f"--setup failed with status {code}" if code else "--setup ended its own shell"
    lines = [line for line in output.splitlines() if line.strip()][-10:]
    return Refusal("\n  ".join([what, *lines]), "try the same text in `bash -l` on that node")


def masked_tail(fd: int, variables: dict[str, str]) -> str:
    """Return the end of a file, with `$NAME` in place of every byte that belongs to a value.

    All values are found in the untouched bytes. After any cutting, decoding or replacing, what is
    left of a value could no longer be recognised.
    """
    values = {name: value for name, value in variables.items() if len(value) >= SHORTEST_MASKED}
    # A value may begin before the tail, and have grown by indentation.
    reach = 2 * TAIL_BYTES + 2 * max(map(len, map(os.fsencode, values.values())), default=0)
    output = os.pread(fd, reach, max(0, os.fstat(fd).st_size - reach))
    places = [(*span, name) for name, value in values.items() for span in _spans(value, output)]
    shown, done, previous = b"", max(0, len(output) - TAIL_BYTES), None
    for start, end, name in sorted(places, key=lambda place: (place[0], -place[1])):
        if end > done:
            if start >= done or name != previous:
                shown += output[done:start] + os.fsencode(f"${name}")
            done, previous = end, name
    return (shown + output[done:]).decode(errors="replace")


def _spans(value: str, output: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of the value, of each of its lines, and of it with other spacing."""
    for text in {value, *(line.strip() for line in value.splitlines())}:
        if len(text) >= SHORTEST_MASKED:
            yield from _find_all(os.fsencode(text), output)
    words = os.fsencode(value).split()
    if len(words) > 1 and len(b" ".join(words)) >= SHORTEST_MASKED:  # as after `echo $KEY`
        kept = [index for index, byte in enumerate(output) if byte not in b" \t\n\r\v\f"]
        for start, end in _find_all(b"".join(words), b"".join(output.split())):
            yield kept[start], kept[end - 1] + 1


def _find_all(wanted: bytes, data: bytes) -> Iterator[tuple[int, int]]:
    """Unlike with `re.finditer`, the places may overlap."""
    start = -1
    while (start := data.find(wanted, start + 1)) >= 0:
        yield start, start + len(wanted)
