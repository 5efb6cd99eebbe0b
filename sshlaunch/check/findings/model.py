"""The facts that `check` collects about a cluster, and the types of its findings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sshlaunch.plan.inventory import Gpu
from sshlaunch.plan.model import Facts, Interface
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.prepare import Inspection


class Room(NamedTuple):
    """A folder and its file system."""

    path: str
    free: int
    writable: bool
    kind: str
    source: str


class RdmaPort(NamedTuple):
    name: str
    state: str
    rate: str  # Gb/s
    layer: str


@dataclass(frozen=True)
class Details:
    """A node's answer to the inspection."""

    user: str
    mtus: Mapping[str, str]
    rdma_ports: Sequence[RdmaPort]
    rdma_usable: bool
    memlock: int | None  # None is unlimited
    shm: Room | None
    folder: Room | None
    spool: Room | None
    logind: Sequence[str]
    container: bool
    lacking: Mapping[str, str | None] | None = None  # None if process 1 cannot be read
    python_version: str | None = None
    cuda: str | None = None
    nccl: str | None = None
    gpus: Sequence[Gpu] | None = None  # None where nvidia-smi fails

    @classmethod
    def from_json(cls, reply: Inspection) -> Details:
        values: dict[str, Any] = {**reply, **reply["versions"], **reply["process_1"]}
        values["rdma_ports"] = [RdmaPort(**port) for port in reply["rdma_ports"]]
        values.update((name, room and Room(*room)) for name, room in reply["rooms"].items())
        return cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})


class Clock(NamedTuple):
    ahead: float  # seconds ahead of the launcher's clock
    doubt: float


@dataclass
class Part:
    """What one node did in the all-reduce."""

    ranks: range
    words: dict[int, dict[str, Any]]  # all that each rank said; see checkup/rank.py
    nccl_lines: Sequence[str] = ()


@dataclass
class Trial:
    """The all-reduce as a whole."""

    world_size: int = 0
    skipped: str | None = None  # why it did not run
    gpu_refusal: LaunchError | None = None  # why it ran without GPUs
    failure: LaunchError | None = None
    timed_out: float | None = None  # the time limit in seconds, if it ran out


@dataclass
class Seen:
    """One node. Whatever could not be learnt is None."""

    name: str
    errors: dict[str, LaunchError] = field(default_factory=dict)  # by the name of the table row
    facts: Facts | None = None
    details: Details | None = None
    clock: Clock | None = None
    interface: Interface | None = None
    part: Part | None = None
    sharer: int | None = None  # equal for nodes that share the job's folder

    @property
    def has_torch(self) -> bool:
        return self.facts is not None and self.facts.has_torch

    @property
    def could_run(self) -> bool:
        return self.has_torch and not self.errors


@dataclass
class Cluster:
    nodes: list[Seen]
    wanted: int | None = None  # --nnodes
    wants_gpus: bool = True
    network_error: LaunchError | None = None
    port_error: LaunchError | None = None
    trial: Trial = field(default_factory=Trial)
    objections: list[Problem] = field(default_factory=list)  # for which `run` would refuse a job


class Problem(NamedTuple):
    """An error would stop a job. A warning may slow it down, or hurt it later."""

    level: Literal["warning", "error"]
    text: str
    fix: str
    unreachable: bool = False
    of_all: bool = False  # the text is about the cluster, and names its own hosts

    @classmethod
    def of(cls, error: LaunchError, fix: str, *, of_all: bool = False) -> Problem:
        """`fix` is used if the error has no hint."""
        return cls("error", error.message, error.hint or fix, error.exit_code == 255, of_all)


class Cell(NamedTuple):
    """Nodes with equal `text` share a line, which shows the range of their sizes or addresses."""

    text: str
    problems: Sequence[Problem] = ()
    size: int | None = None
    address: str | None = None


class Topic(NamedTuple):
    """A row of the table."""

    name: str
    judge: Callable[[Seen, Cluster], Cell | None]
    if_unequal: str | None = None  # if set, a difference between nodes is a problem with this fix


def warning(text: str, fix: str) -> list[Problem]:
    return [Problem("warning", text, fix)]
