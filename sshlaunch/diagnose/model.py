"""What is known about a node, and how a job ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sshlaunch.notice import Notice
from sshlaunch.plan.model import NodePlan
from sshlaunch.wire.status import JobState, Result, Status, World


@dataclass(frozen=True)
class NodeState:
    plan: NodePlan
    status: Status  # the last status that the agent sent
    clock: float = 0.0  # add to the node's times to get the coordinator's
    unreachable: str | None = None  # why we gave up on the node
    log: str | None = None
    gone: bool = False  # the node answered, but does not know the attempt

    @property
    def world(self) -> World:
        """Return an empty World for a status that has none, as before the start."""
        return self.status.get("world") or World(
            waiting=[], is_stuck=False, joined=[], trainers=[], impossible=None
        )

    @property
    def has_ended(self) -> bool:
        """Whether the node's command has ended. Processes that it left behind may still run."""
        return self.status.get("phase") == "finished" or self.status.get("is_lingering", False)


class Culprit(NamedTuple):
    rank: int
    host: str
    traceback: str


@dataclass(frozen=True)
class Outcome:
    state: JobState
    exit_code: int
    report: list[Notice]  # the last notice is the summary
    unreached: list[str] = field(default_factory=list)  # hosts where the job may still run
    restartable: bool = False  # whether --max-restarts applies to this kind of end
    faulty: int | None = None  # the culprit's node, if it has a symptom of bad hardware
    gpu_usage: list[dict[str, Any]] = field(default_factory=list)
    survivors: int = 0  # processes that could not be killed
    stacks: str = ""  # the stacks of all ranks, after a hang
    culprit: Culprit | None = None  # if the failure has been traced to a rank

    def to_json(self) -> Result:
        return {
            "state": self.state,
            "exit_code": self.exit_code,
            "report": [notice._asdict() for notice in self.report],
            "unreached": self.unreached,
            "gpu_usage": self.gpu_usage,
            "survivors": self.survivors,
            "stacks": self.stacks,
            "faulty": self.faulty,
            "culprit": self.culprit,
        }

    @classmethod
    def from_json(cls, data: Result) -> Outcome:
        report = [Notice(**notice) for notice in data["report"]]
        return cls(
            data["state"],
            data["exit_code"],
            report,
            data["unreached"],
            gpu_usage=data["gpu_usage"],
            survivors=data.get("survivors", 0),
            stacks=data.get("stacks", ""),
            faulty=data.get("faulty"),
            culprit=Culprit(*culprit) if (culprit := data.get("culprit")) else None,
        )
