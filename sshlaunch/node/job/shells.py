"""Keeps the hook in a job whose shell script assigns PYTHONPATH, as many do.

The script must still see the value that it assigned. So bash gets a DEBUG trap that adds ("lends")
the hook's folder to PYTHONPATH for one command at a time. A command that names PYTHONPATH itself,
as in `PYTHONPATH=. torchrun`, gets a changed PATH instead, where shims for the usual programs add
the folder. Other shells have no such trap, so they get that PATH if their script assigns
PYTHONPATH.
"""

from __future__ import annotations

import os

from ..paths import AttemptFolder
from ..programs import which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..container.container import Container

PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "uv", "fabric", "swift")
SCRIPT_BYTES = 1 << 18

# The trap passes "$_" as an argument, so that $_ keeps its value. Tracing goes to /dev/null. The
# function must not fail under `set -eu`. The trap backs off where the user would notice it: -v
# prints it, -T makes functions inherit a RETURN trap, and a read-only variable cannot be changed. A
# script that cannot change PYTHONPATH gets no trap.
BASH_START = rb"""{ __sshlaunch_lend() {
    local __hook=${_SSHLAUNCH_SCRATCH-}/hook __shims=${_SSHLAUNCH_SCRATCH-}/shims
    case ${_SSHLAUNCH_LENT-}:${PYTHONPATH-} in
        unset:"$__hook") unset PYTHONPATH ;;
        set:"$__hook") PYTHONPATH= ;;
        set:"$__hook":*) PYTHONPATH=${PYTHONPATH#"$__hook":} ;;
        path:*) PATH=${PATH/"$__shims":/} ;;
    esac
    unset _SSHLAUNCH_LENT
    case $BASH_COMMAND in
        trap\ -\ RETURN) set -T ;;
        trap\ *RETURN*) set +T ;;
        readonly\ *PATH* | declare\ -r*PATH* | declare\ -?r*PATH* | typeset\ -*r*PATH* \
            | local\ -r*PATH* | local\ -?r*PATH* | set\ -v* | set\ -[a-z]v* | set\ -[a-z][a-z]v* \
            | set\ -[a-z][a-z][a-z]v* | set\ -o\ verbose) trap - DEBUG ;;
        *PYTHONPATH*) if [[ $BASH_COMMAND != *[\${]PATH* && $BASH_COMMAND != *which\ * ]]; then
            export PATH="$__shims:$PATH" _SSHLAUNCH_LENT=path
        fi ;;
        *) if [[ ${PYTHONPATH-}: != "$__hook":* ]]; then
            local __state=${PYTHONPATH+set}
            export PYTHONPATH="$__hook${PYTHONPATH:+:$PYTHONPATH}" _SSHLAUNCH_LENT=${__state:-unset}
        fi ;;
    esac
}
__sshlaunch_begin() {
    local __text=${BASH_EXECUTION_STRING-PYTHONPATH} __other='(^|[;&|({[:space:]])(source|\.|eval) '
    if [[ -z ${BASH_EXECUTION_STRING-} && -f $0 ]]; then IFS= read -r -d '' __text <"$0" || :; fi
    [[ ${PYTHONPATH-}: == "${_SSHLAUNCH_SCRATCH-}/hook":* ]] || return 0
    [[ ${_SSHLAUNCH_LENT-} || $__text == *PYTHONPATH* || $__text =~ $__other ]]
}
if [[ -f ${_SSHLAUNCH_BASH_ENV-} ]]; then . "$_SSHLAUNCH_BASH_ENV"; fi
if [[ $- != *v* ]] && __sshlaunch_begin; then
    set -T; trap '{ __sshlaunch_lend "$_"; } 2>/dev/null' DEBUG
fi; } 2>/dev/null
"""
SHIM = rb"""#!/bin/sh
while case $PATH in *"${0%/*}":*) ;; *) false ;; esac; do
    PATH=${PATH%%"${0%/*}":*}${PATH#*"${0%/*}":}
done
export PYTHONPATH="${0%/*/*}/hook${PYTHONPATH:+:$PYTHONPATH}"
exec "${0##*/}" "$@"
"""


def keep_hook(
    folder: AttemptFolder,
    argv: list[str],
    workdir: str,
    env: dict[str, str],
    container: Container | None,
) -> None:
    def find(name: str) -> str | None:
        return container.which(name) if container else which(name, env, workdir)

    folder.keep("scratch/bash_start", BASH_START)
    if "BASH_ENV" in env:
        env["_SSHLAUNCH_BASH_ENV"] = env["BASH_ENV"]
    env["BASH_ENV"] = f"{folder.scratch}/bash_start"
    is_on_path = _assigns_without_bash(argv, workdir)
    # If the shims stay on PATH, skip missing programs, or `command -v` would find their shims.
    names = [name for name in PROGRAMS if not is_on_path or find(name)]
    folder.keep_alike([f"scratch/shims/{name}" for name in names], SHIM)
    if is_on_path:
        env["PATH"] = f"{folder.scratch}/shims:{env.get('PATH', os.defpath)}"


def _assigns_without_bash(argv: list[str], workdir: str) -> bool:
    texts = [os.fsencode(word) for word in argv]
    for word in argv[:3]:
        path = os.path.join(workdir, word)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                if word.endswith(".sh") or file.peek(2).startswith(b"#!"):
                    texts.append(file.read(SCRIPT_BYTES))
    first_lines = (text.partition(b"\n")[0] for text in texts if text.startswith(b"#!"))
    is_bash = os.path.basename(argv[0]) == "bash" or any(b"bash" in line for line in first_lines)
    return not is_bash and any(b"PYTHONPATH=" in text for text in texts)
