"""Finds the rank that caused a failure (the culprit).

The culprit is often not the first to die. When it destroys its process group in a `finally`,
another rank raises and exits while the culprit is still unwinding. So the suspects are sorted by
evidence, and time only breaks ties.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from sshlaunch.diagnose.model import NodeState
from sshlaunch.diagnose.stacks import Frame, read_frames
from sshlaunch.diagnose.symptoms import is_communication_error, is_timeout
from sshlaunch.wire.status import Error, Rank

_TORCHRUN_LINE = r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)"
_TORCHRUN_SUMMARY = r"Root Cause.*?rank +: \d+ \(local_rank: (\d+)\)\s+exitcode +: (-?\d+)"


class Evidence(IntEnum):
    """The evidence against a rank, strongest first."""

    OWN_FAILURE = 0  # the rank failed, and not with a communication error
    IN_FLIGHT = 1  # the rank was destroying its process group because of its own exception
    LEFT_EARLY = 2  # the rank left, without failing, while others still needed it
    ABSENT = 3  # the rank was elsewhere while others timed out in a collective
    HANDLING = 4  # the rank was in an `except` block, which may be harmless
    COMMUNICATION = 5


@dataclass(frozen=True)
class Suspect:
    node: NodeState
    rank: int | None  # None means the node's command as a whole
    evidence: Evidence
    time: float
    code: int | None  # negative for a signal; None if the rank did not exit by itself
    error: Error | None
    tail: str
    out_of_memory: bool = False
    stack: tuple[Frame, ...] = ()
    alarm: str = ""  # why it was aborted

    @property
    def words(self) -> str:
        return self.error["traceback"] if self.error else self.alarm or self.tail


def find_suspects(nodes: Sequence[NodeState]) -> list[Suspect]:
    """Return the suspects, with the culprit first."""
    suspects = [suspect for node in nodes for suspect in _suspects_on(node)]
    complaints = [one.time for one in suspects if one.evidence == Evidence.COMMUNICATION]
    if any(map(_has_timed_out, suspects)):
        suspects += _absentees(nodes, len(complaints))
    # Leaving early is a fault only if another rank had a communication error afterwards.
    return sorted(
        (
            one
            for one in suspects
            if one.evidence != Evidence.LEFT_EARLY or (complaints and one.time <= max(complaints))
        ),
        key=lambda one: (one.evidence, one.time),
    )


def all_were_waiting(nodes: Sequence[NodeState], suspects: Sequence[Suspect]) -> bool:
    """Whether a collective timed out, though no rank was missing from it."""
    timed_out = {one.rank for one in suspects if _has_timed_out(one)}
    stacks = _stacks_of_timeouts(nodes)
    records = _records(nodes)
    return (
        len(records) > 1
        and _has_timed_out(suspects[0])
        and all(node.status.get("ranks") for node in nodes)
        and all(one["rank"] in timed_out or _is_waiting(node, one, stacks) for node, one in records)
    )


def _has_timed_out(suspect: Suspect) -> bool:
    return suspect.evidence == Evidence.COMMUNICATION and is_timeout(suspect.words)


def _stack_of(node: NodeState, record: Rank) -> tuple[Frame, ...]:
    frames, loaders = record.get("where", []), record.get("loaders", [])
    return read_frames({"rank": None, "frames": frames, "loaders": loaders}, node.plan.workdir)


def _records(nodes: Sequence[NodeState]) -> list[tuple[NodeState, Rank]]:
    return [(node, record) for node in nodes for record in node.status.get("ranks", [])]


def _stacks_of_timeouts(nodes: Sequence[NodeState]) -> set[tuple[Frame, ...]]:
    timed_out = [(node, one) for node, one in _records(nodes) if is_timeout(one.get("alarm", ""))]
    return {_stack_of(node, one) for node, one in timed_out} - {()}


def _is_waiting(node: NodeState, record: Rank, stacks: set[tuple[Frame, ...]]) -> bool:
    """Return whether the rank was in a collective. Under NCCL, its stack alone cannot show it."""
    if is_timeout(record.get("alarm", "")):
        return True
    known = record.get("is_waiting")
    return _stack_of(node, record) in stacks if known is None else known


def _absentees(nodes: Sequence[NodeState], timed_out: int) -> list[Suspect]:
    """Return the few stopped ranks with an unusual stack. The rest were waiting for them too."""
    groups: dict[tuple[Frame, ...], list[Suspect]] = {}
    stacks = _stacks_of_timeouts(nodes)
    for node in nodes:
        for record in node.status.get("ranks", []):
            error = record.get("error")
            harmless = not error or (
                error.get("in_flight") and not is_communication_error(error["traceback"])
            )
            if not (record.get("signalled") and "where" in record and harmless):
                continue
            if _is_waiting(node, record, stacks):
                timed_out += 1
                continue
            stack, tail = _stack_of(node, record), _tail_of(node, record)
            one = Suspect(node, record["rank"], Evidence.ABSENT, 0, None, None, tail, stack=stack)
            groups.setdefault(stack, []).append(one)
    outside = [
        group
        for stack, group in groups.items()
        if not (stack and stack[-1].file.startswith("torch/distributed/"))
    ]
    fewest = min(map(len, outside), default=0)
    odd = [one for group in outside if len(group) == fewest for one in group]
    return odd if 2 * len(odd) <= timed_out + sum(map(len, groups.values())) else []


def _suspects_on(node: NodeState) -> Iterator[Suspect]:
    status = node.status
    records = status.get("ranks", [])
    stop = status.get("stop")
    for record in records:
        suspect = _judge_rank(node, record)
        if suspect:
            yield suspect
    rank_failed = any(one.get("code") and not one.get("signalled") for one in records)
    if status.get("code") and not rank_failed:
        yield _judge_command(node, (stop.get("at", 0.0) if stop else 0.0) + node.clock)


def _tail_of(node: NodeState, record: Rank) -> str:
    """Return the rank's last output, or the node's: behind `| tee`, a rank has no own pipes."""
    return str(record.get("tail") or node.status.get("tail", ""))


def _alarm_of(node: NodeState, record: Rank) -> str:
    """Return the message of an abort, without its C++ stack frames."""
    alarm = record.get("alarm") or node.status.get("alarm", "")
    cause = re.split(r"\n(?:Exception raised from|frame #|Fatal Python error)", alarm)[0]
    return re.sub(r"^(?:what\(\):|terminated with exception:)\s*", "", cause).strip()


def _judge_rank(node: NodeState, record: Rank) -> Suspect | None:
    error, tail = record.get("error"), _tail_of(node, record)
    code = None if record.get("signalled") else record.get("code")
    alarm = _alarm_of(node, record) if code == -signal.SIGABRT else ""
    if error and "code" in error:  # the rank was handling a SystemExit
        code, error = error["code"] if code is None else code, None
    moments = [error.get("at") if error else None, record.get("left"), record.get("ended")]
    time = min((one for one in moments if one is not None), default=float("inf")) + node.clock
    if error and code != 0:
        if is_communication_error(error["traceback"]):
            evidence = Evidence.COMMUNICATION
            time = error.get("at", record.get("ended", float("inf"))) + node.clock
        elif error.get("in_flight") and code is None:
            leaving = any("destroy_process_group" in frame for frame in record.get("where", []))
            leaving = leaving or "left" in record
            evidence = Evidence.IN_FLIGHT if leaving else Evidence.HANDLING
        else:
            evidence = Evidence.OWN_FAILURE
    elif code:
        # A victim may have no exception: NCCL's watchdog aborts it, or its script prints and exits.
        complained = code in (1, -signal.SIGABRT) and is_communication_error(alarm or tail)
        evidence = Evidence.COMMUNICATION if complained else Evidence.OWN_FAILURE
    elif record.get("is_waiting") or is_timeout(record.get("alarm", "")):
        return None  # the rank's teardown waits for a collective that the rank did join
    elif code == 0 or "left" in record:
        evidence, error = Evidence.LEFT_EARLY, None
    else:
        return None
    oom = bool(record.get("oom"))
    return Suspect(node, record["rank"], evidence, time, code, error, tail, oom, alarm=alarm)


def _judge_command(node: NodeState, time: float) -> Suspect:
    """Judge by torchrun's own output, which is all that we have without the hook."""
    tail, code, rank = node.status.get("tail", ""), node.status["code"], None
    if found := re.search(_TORCHRUN_SUMMARY, tail, re.DOTALL):
        code, rank = int(found[2]), node.plan.first_rank + int(found[1])
    elif found := re.search(_TORCHRUN_LINE, tail):
        code, rank = int(found[1]), node.plan.first_rank + int(found[2])
    error = node.status.get("error") if rank is None else None
    words = error["traceback"] if error else tail
    complained = code in (1, -signal.SIGABRT) and is_communication_error(words)
    evidence = Evidence.COMMUNICATION if complained else Evidence.OWN_FAILURE
    return Suspect(node, rank, evidence, time, code, error, tail)
