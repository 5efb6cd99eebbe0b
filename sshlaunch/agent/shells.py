"""Keeps the hook in a job whose shell script assigns PYTHONPATH, as many do.

The script must go on seeing the value that it assigned. So bash gets a DEBUG trap that lends the
hook's folder to one command at a time. A command that names PYTHONPATH itself, as in
`PYTHONPATH=. torchrun`, is lent a PATH instead, on which stand-ins for the usual programs add the
folder. Other shells have no such trap, and get that PATH if their script assigns the variable.
"""

from __future__ import annotations

import os

from .folders import JobFolder

PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "uv", "fabric", "swift")
SCRIPT_BYTES = 1 << 18

# The trap passes "$_" on, which keeps its value. Tracing goes to /dev/null. The function must not
# fail under `set -eu`. With -T, functions would inherit a RETURN trap too, and -v would print ours.
BASH_START = rb"""{ __sshlaunch_lend() {
    local hook=${_SSHLAUNCH_SCRATCH-}/hook shims=${_SSHLAUNCH_SCRATCH-}/shims
    case ${_SSHLAUNCH_LENT-}:${PYTHONPATH-} in
        unset:"$hook") unset PYTHONPATH || : ;;
        set:"$hook") export PYTHONPATH= || : ;;
        set:"$hook":*) export PYTHONPATH="${PYTHONPATH#"$hook":}" || : ;;
        path:*) export PATH="${PATH/"$shims":/}" || : ;;
    esac
    unset _SSHLAUNCH_LENT
    case $BASH_COMMAND in
        trap\ *RETURN*) set +T ;;
        set\ -*) if [[ $BASH_COMMAND == set\ -*v* && $BASH_COMMAND != *\ --\ * ]]; then
            trap - DEBUG; fi ;;
        *PYTHONPATH*) export PATH="$shims:$PATH" _SSHLAUNCH_LENT=path || : ;;
        *) if [[ ${PYTHONPATH-}: != "$hook":* ]]; then
            local state=${PYTHONPATH+set}
            export PYTHONPATH="$hook${PYTHONPATH:+:$PYTHONPATH}" || :
            export _SSHLAUNCH_LENT=${state:-unset}
        fi ;;
    esac
}; } 2>/dev/null
{ if [[ -f ${_SSHLAUNCH_BASH_ENV-} ]]; then . "$_SSHLAUNCH_BASH_ENV"; fi
if [[ $- != *v* ]]; then set -T; trap '{ __sshlaunch_lend "$_"; } 2>/dev/null' DEBUG; fi
} 2>/dev/null
"""
SHIM = rb"""#!/bin/sh
while case $PATH in *"${0%/*}":*) ;; *) false ;; esac; do
    PATH=${PATH%%"${0%/*}":*}${PATH#*"${0%/*}":}
done
export PYTHONPATH="${0%/*/*}/hook${PYTHONPATH:+:$PYTHONPATH}"
exec "${0##*/}" "$@"
"""


def keep_hook(folder: JobFolder, argv: list[str], workdir: str, env: dict[str, str]) -> None:
    folder.keep("scratch/bash_start", BASH_START)
    if "BASH_ENV" in env:
        env["_SSHLAUNCH_BASH_ENV"] = env["BASH_ENV"]
    env["BASH_ENV"] = f"{folder.scratch}/bash_start"
    for name in PROGRAMS:
        folder.keep(f"scratch/shims/{name}", SHIM)
    if _assigns_without_bash(argv, workdir):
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
