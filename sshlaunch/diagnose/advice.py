"""Advice on how to start a job so that all its ranks form one world."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sshlaunch.diagnose.model import NodeState
from sshlaunch.plan.build import starts_ranks
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec

Processes = Sequence[tuple[NodeState, Mapping[str, Any]]]  # each is a Trainer or a Meeting

MUTE_ADVICE = {
    "transformers.trainer": "on CPUs, give the Trainer --use_cpu true (use_cpu=True in Python).",
    "accelerate": "on CPUs, use Accelerator(cpu=True), or add -x ACCELERATE_USE_CPU=true.",
    "": "wrap the model in DistributedDataParallel or FSDP, which exchange its gradients.",
}
_READ_VARIABLES = "let init_process_group read RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"


def advise(plan: Plan, spec: JobSpec | None, processes: Processes, has_group: bool) -> str:
    """`has_group` says that the processes called init_process_group, or are torchruns."""
    process = processes[-1][1]
    wrong = [] if starts_ranks(plan) else list(_wrong_flags(plan, processes))
    flags, library = process.get("flags", ""), process.get("library", "")
    program = process.get("program") or "train.py"
    if "lightning" in library and not wrong:
        has_own_ranks = has_group and not (flags or starts_ranks(plan))
        each = process.get("size") or process["sizes"][1] if has_own_ranks else plan.nodes[0].nproc
        return (
            f"give Lightning's Trainer or Fabric num_nodes={len(plan.nodes)}, devices={each},"
            ' strategy="ddp".'
        )
    if flags.startswith("accelerate launch --"):
        return f"leave those flags out, and we fill them in: accelerate launch {program}"
    if wrong:
        return f"{'; '.join(wrong)}. Or leave the wiring to us: `torchrun {program} ...`"
    if process.get("backend", "worker") != "worker":
        return "no flag of torchrun is wrong, so see whether the script sets a PET_* variable."
    if not (flags or starts_ranks(plan)):
        also = f"\nIn Python, {_READ_VARIABLES}." if has_group else ""
        return start_ranks(spec, program, library) + also
    if has_group:
        return f"in Python, {_READ_VARIABLES}."
    if library and library in MUTE_ADVICE:
        return MUTE_ADVICE[library]
    return f"call torch.distributed.init_process_group() in {program}, and {MUTE_ADVICE['']}"


def _wrong_flags(plan: Plan, processes: Processes) -> Iterator[str]:
    """Name each flag of the script's torchruns that does not fit the job, with its right form."""
    typed: dict[str, dict[int, str]] = {}  # by the flag's name, then by the node's rank
    for node, process in processes:
        for name, value in re.findall(r" --([\w-]+) ?((?!--)\S*)", process.get("flags", "")):
            typed.setdefault(name.replace("-", "_"), {})[node.plan.rank] = value
    size = len(plan.nodes)
    if "standalone" in typed:
        yield "take out --standalone, which keeps torchrun to one node"
        return
    sizes = [value for value in typed.get("nnodes", {}).values() if not _admits(value, size)]
    if sizes:
        yield f"--nnodes {sizes[0]} is wrong for this job's {size}: write --nnodes $nnodes"
    is_static = set(typed.get("rdzv_backend", {0: "static"}).values()) == {"static"}
    ranks = [value for rank, value in typed.get("node_rank", {}).items() if value != str(rank)]
    if ranks and is_static:
        yield f"--node_rank {ranks[0]} is wrong: write --node_rank $node_rank"
    if not (is_static or "rdzv_endpoint" in typed):
        yield "--rdzv_backend needs --rdzv_endpoint $master_addr:$master_port"
    right = {
        "master_addr": ("$master_addr", plan.master_addr),
        "rdzv_endpoint": ("$master_addr:$master_port", plan.master_addr),
        "master_port": ("$master_port", None),
        "rdzv_id": ("$SSHLAUNCH_JOB_ID", None),
    }
    for name, (form, address) in right.items():
        values = sorted(set(typed.get(name, {}).values()))
        masters = (address, plan.nodes[0].host)
        others = [one for one in values if address and re.sub(r":\d+$", "", one) not in masters]
        if others or (values[1:] and not (is_static and name == "rdzv_id")):
            fault = f"{others[0]} is wrong" if others else "differs between the nodes"
            yield f"--{name} {fault}: write --{name} {form}"


def _admits(nnodes: str, size: int) -> bool:
    """`nnodes` is a number, or MIN:MAX."""
    bounds = [int(one) for one in nnodes.split(":") if one.isdigit()]
    return bool(bounds) and bounds[0] <= size <= bounds[-1]


def start_ranks(spec: JobSpec | None, program: str, library: str = "") -> str:
    """Return advice for a command that runs once on each node, and starts Python directly."""
    command = spec.command if spec else None
    lead = "the command runs once on each node, and starts no ranks"
    if library == "deepspeed":
        return f"start {program} with `torchrun`, in place of `deepspeed` or `python`."
    is_one_line = command and command.kind == "text" and not set(command.argv[0]) & set(";&\n")
    if command and (command.kind == "program" or is_one_line) and command.argv[0][:2] != "./":
        words = shlex.join(["-c"] * (command.kind == "text") + list(command.argv))
        return f"{lead}. Keep your other options, and use: sshlaunch run --per-rank {words}"
    return f"{lead}. In the script, use `torchrun {program}` in place of `python {program}`."
