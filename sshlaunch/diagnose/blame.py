"""The report on a failed job: the culprit's error, what happened to other ranks, and a hint."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from sshlaunch.diagnose.advice import advise, start_ranks
from sshlaunch.diagnose.culprit import Evidence, Suspect, all_were_waiting
from sshlaunch.diagnose.model import Culprit, NodeState, Outcome
from sshlaunch.diagnose.stacks import describe_location, read_traceback
from sshlaunch.diagnose.symptoms import hint_for, is_hardware_fault, lacks_rank
from sshlaunch.diagnose.withheld import hint_for_withheld
from sshlaunch.notice import Notice, name_ranks
from sshlaunch.plan.build import starts_ranks
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.errors import ignored_hint
from sshlaunch.wire.status import Error

TAIL_LINES = 12
_NOBODY_MISSING = Notice(
    "error",
    "a collective timed out, although every rank was waiting in one",
    "the network may have failed: run `sshlaunch check`. If that finds nothing, the ranks may have"
    " called different collectives, which `sshlaunch stacks JOB` shows while the job hangs",
)
# torch raises a worker's error again in the rank, with the worker's traceback as its message.
_FROM_LOADER = r"(?s).*in DataLoader worker process \d+\.\nOriginal (Traceback.*)"
_PREFIX = r"^(\[[^]]*\] )*(Process group watchdog thread terminated with exception: )?(\[[^]]*\] )?"


def blame(
    plan: Plan, suspects: Sequence[Suspect], nodes: Sequence[NodeState], spec: JobSpec | None
) -> Outcome:
    culprit, code = suspects[0], suspects[0].code or 1
    status = code if code > 0 else 128 - code
    if all_were_waiting(nodes, suspects):
        words = Notice("detail", culprit.words.strip().rpartition("\n")[2][:500])
        return Outcome("failed", status, [words, _NOBODY_MISSING], restartable=True)
    host, node = culprit.node.plan.host, culprit.node.plan.rank
    who = f"{host} (node {node})" if culprit.rank is None else f"rank {culprit.rank} on {host}"
    if culprit.error:
        title, lines = "traceback", culprit.error["traceback"].splitlines()
    elif culprit.alarm:
        title, lines = "last words", culprit.alarm.splitlines()[:TAIL_LINES]
    elif culprit.stack:
        title, lines = "stack", [str(frame) for frame in culprit.stack]
    else:
        drawn = [line.rstrip("\r").rpartition("\r")[2] for line in culprit.tail.split("\n")]
        title, lines = "last output", [line[-500:] for line in drawn if line][-TAIL_LINES:]
    report = []
    if lines:
        report.append(Notice("detail", "\n  ".join([f"\n{title} of {who}:", *lines])))
    report += [Notice("detail", line) for line in _others(suspects, nodes)]
    if culprit.node.log:
        report.append(Notice("detail", f"log: {culprit.node.log}"))
    ending = _ending(culprit)
    evidence = "\n".join([*lines, ending])
    report.append(Notice("error", f"{who} {ending}", _hint(plan, culprit, evidence, spec)))
    faulty = culprit.node.plan.rank if is_hardware_fault(evidence) else None
    trace = culprit.error["traceback"] if culprit.error else ""
    blamed = None if culprit.rank is None else Culprit(culprit.rank, host, trace)
    return Outcome("failed", status, report, restartable=True, faulty=faulty, culprit=blamed)


def _hint(plan: Plan, culprit: Suspect, words: str, spec: JobSpec | None) -> str | None:
    if culprit.out_of_memory:
        return "the node ran out of memory: use fewer DataLoader workers, or fewer ranks on it"
    # Search only the last error, because a job may well survive some other missing file.
    last = culprit.error["message"] if culprit.error else "\n".join(words.split("\n")[-4:])
    ignored = culprit.node.status.get("ignored", {})
    if named := [word for word in ignored if word in last]:
        return ignored_hint(ignored[max(named, key=len)])
    if re.search(r"torchrun: error: argument --node.rank|\bRANK: unbound variable", words):
        return "a script gets its node's rank in $node_rank; RANK is set only in the workers"
    if impossible := culprit.node.world["impossible"]:
        return advise(plan, spec, [(culprit.node, impossible)], has_group=True)
    if lacks_rank(words) and not starts_ranks(plan):
        script = re.search(r'File "(?:.*/)?(.*\.py)", line', words)
        return start_ranks(spec, script[1] if script else "train.py")
    has_dashes = (
        spec and spec.command.kind in ("script", "module") and "--" in spec.command.argv[1:2]
    )
    if has_dashes and culprit.code in (1, 2) and re.search(r"(?i)usage:|argument|option", words):
        return (
            "leave out the `--`: it reached your program, which then ignores the options after it"
        )
    return (spec and hint_for_withheld(words, spec)) or hint_for(words)


def _ending(culprit: Suspect) -> str:
    if culprit.evidence == Evidence.LEFT_EARLY:
        how = "exited with code 0" if culprit.code == 0 else "left the process group"
        return f"{how} early, while other ranks still needed it"
    if culprit.evidence == Evidence.ABSENT:
        where = f": it was at {describe_location(culprit.stack)}" if culprit.stack else ""
        return f"never arrived where other ranks timed out waiting for it{where}"
    if culprit.alarm:
        cause = re.sub(_PREFIX, "", culprit.alarm.partition("\n")[0])[:200]
        return f"was aborted: {cause}"
    if culprit.error and not culprit.error["type"]:
        return f"failed: {culprit.error['message']}"
    raised = ""
    if culprit.error:
        verb = "was handling" if culprit.evidence == Evidence.HANDLING else "raised"
        raised = f"{verb} {_summarise(culprit.error, culprit.node.plan.workdir)}"
    if culprit.code is None or (culprit.code == 1 and raised.startswith("raised")):
        return raised
    if culprit.code > 0:
        return f"exited with code {culprit.code}" + (f"; it {raised}" if raised else "")
    names = {one.value: one.name for one in signal.Signals}
    by = " (the kernel's out-of-memory killer)" if culprit.out_of_memory else ""
    return f"was killed by {names.get(-culprit.code, f'signal {-culprit.code}')}{by}"


def _summarise(error: Error, workdir: str) -> str:
    if found := re.match(_FROM_LOADER, error["traceback"]):
        last = found[1].rpartition("Traceback (most recent call last):\n")[2]
        line = next((one for one in last.splitlines() if one[:1].strip()), error["type"])
        frames = read_traceback(last, workdir)
        return line[:200] + (f", at {describe_location(frames)}" if frames else "")
    message = error["message"].strip().partition("\n")[0][:200]
    return error["type"] + (f": {message}" if message else "")


def _others(suspects: Sequence[Suspect], nodes: Sequence[NodeState]) -> list[str]:
    """One line for the ranks that failed as well, and one for those that died as a consequence."""
    culprit = suspects[0]
    own = {one.rank for one in suspects if one.evidence == Evidence.OWN_FAILURE}
    groups: dict[str, list[tuple[int, str]]] = {}
    for node in nodes:
        for record in node.status.get("ranks", []):
            if record["rank"] == culprit.rank and node is culprit.node:
                continue
            if record["rank"] in own:
                groups.setdefault("also failed", []).append((record["rank"], node.plan.host))
            elif record.get("code") != 0 or record.get("signalled"):
                entry = (record["rank"], node.plan.host)
                groups.setdefault("ended as a consequence", []).append(entry)
    return [
        f"{name_ranks(rank for rank, _ in members)} on "
        f"{fold_names(sorted({host for _, host in members}))} {fate}"
        for fate, members in groups.items()
    ]
