"""Refuses a launcher that cannot work inside a job, and suggests a command to use instead."""

from __future__ import annotations

import os
import shlex

from sshlaunch.spec.model import Command
from sshlaunch.wire.errors import Refused

_SWITCHES = {"--module", "--no_python", "--no_local_rank", "--no_ssh", "--no_ssh_check", "-q"}
_SWITCHES |= {"--force_multi", "--elastic_training", "--save_pid", "--bind_cores_to_rank"}
# With any of these, deepspeed drops CUDA_VISIBLE_DEVICES, and counts from GPU 0.
_CHOOSING = {
    "--num_gpus",
    "--num_accelerators",
    "--num_nodes",
    "--include",
    "-i",
    "--exclude",
    "-e",
}


def refuse_deepspeed(command: Command, nnodes: int, gpus: str) -> None:
    """`gpus` are those of the first node, as shown to people."""
    if command.kind != "program" or os.path.basename(command.argv[0]) != "deepspeed":
        return
    flags, rest = {}, list(command.argv[1:])
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).partition("=")
        flags[name] = value if equals or name in _SWITCHES or not rest else rest.pop(0)
    number = flags.get("--num_gpus", flags.get("--num_accelerators"))
    taken = f"0-{int(number) - 1}" if number and number.isdigit() else None
    takes_ours = gpus.split()[:1] == ["0" if taken == "0-0" else taken]
    if not rest or "--no_ssh" in flags:
        return
    if nnodes > 1:
        why = "deepspeed is a launcher too, and would start a separate run on each node"
    elif gpus and _CHOOSING & flags.keys() and not takes_ours:
        why = f"deepspeed would choose GPUs by itself, and not keep to this job's ({gpus})"
    else:
        return
    words = ["--gpu" if gpus else "--nproc-per-node", number] if number else []
    words += ["--per-rank"] * ("--no_python" in flags) + ["-m"] * ("--module" in flags) + rest
    raise Refused(
        why,
        f"keep your other options, and use: sshlaunch run {shlex.join(words)}\n"
        "deepspeed.initialize works there as it is. The script gets LOCAL_RANK, not --local_rank",
    )
