"""How a launch behaves towards the queue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sshlaunch.spec.model import JobSpec

Manner = Literal[
    "jump",  # takes free GPUs at once, whoever waits for them: --allow queue-jump
    "wait",  # waits for its turn
    "try",  # leaves earlier jobs their GPUs, but is refused rather than kept waiting
    "check",  # asks only whether the job would fit if all other jobs left
]


def manner_of(spec: JobSpec) -> Manner:
    may_jump = "queue-jump" in spec.allow and not spec.queued
    return "wait" if spec.wait else "jump" if may_jump else "try"


@dataclass
class Waiting:
    manner: Manner
    ticket: int | None = None  # the launch sets it, if the job has none yet
    on_waiting: Callable[[str], None] = lambda reason: None
