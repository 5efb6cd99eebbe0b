"""What nodes report, and what is decided for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from sshlaunch.wire.prepare import ContainerFacts, JobFacts, SurveyFacts
from sshlaunch.wire.status import Objection

VISIBLE, PIPES = "CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"
LAUNCHER = -1  # in place of a node's rank


class Interface(NamedTuple):
    name: str
    address: str
    prefix: int
    speed: int  # Mb/s, or 0 where unknown
    is_virtual: bool = False  # a tunnel or an overlay, whose speed is made up


@dataclass(frozen=True)
class Facts:
    """A node's answer to the survey."""

    workdir: str
    python: str | None
    torch_version: str | None  # None without torch; empty if the version is unknown
    launcher: list[str]  # the words that start a once-per-node command
    # For a forwarded variable, the positions of those of its paths that the node lacks.
    lacking: Mapping[str, Sequence[int]]
    has_nvidia_smi: bool
    machine: str
    interfaces: list[Interface]
    preset_interfaces: dict[str, str]
    master_addresses: list[str]  # what --master-addr resolves to there
    own_addresses: list[str]  # what the host's addr= resolves to there
    probe_port: int
    nonce: str
    logind: list[str]
    ssh_port: str = ""  # as its sshd sees it
    python_version: str = ""  # such as 3.11; empty if unknown
    uses_python: bool = False  # the command runs `python`, and no environment of its own choice
    objections: Sequence[Objection] = ()
    # Of its code, by relative path. None is for a file that git tracks and the node lacks.
    checksums: Mapping[str, int | None] = field(default_factory=dict)
    mentioned: Sequence[str] = ()  # the launcher's unsent variables that its scripts mention
    vendor: str | None = None  # AMD, Intel or Ascend, if its torch is built for their devices
    devices: int = 0  # how many of those its torch counts, if the job needs to know
    taken_ports: Sequence[int] = ()  # ports of --forward on which something listens already
    has_made_folder: bool = False
    held_port: int | None = None  # becomes the master port if the node is rank 0
    container: ContainerFacts | None = None

    @property
    def has_torch(self) -> bool:
        return self.torch_version is not None

    @property
    def is_surveyed(self) -> bool:
        """False while the job's container, and so its Python and command, are not known."""
        return self.container is None or self.container["is_surveyed"]

    def describe_python(self) -> str:
        versions = [("Python", self.python_version), ("torch", self.torch_version)]
        known = ", ".join(f"{name} {version}" for name, version in versions if version)
        return (self.python or "no Python") + (f" ({known})" if known else "")

    def updated(self, data: JobFacts) -> Facts:
        reply: Mapping[str, Any] = data
        return replace(self, **{name: reply[name] for name in JobFacts.__annotations__})

    @classmethod
    def from_json(cls, data: SurveyFacts) -> Facts:
        reply: Mapping[str, Any] = data
        values = {one.name: reply[one.name] for one in fields(cls)}
        return cls(**{**values, "interfaces": [Interface(**one) for one in data["interfaces"]]})


@dataclass(frozen=True)
class Share:
    """What a job has been given on one node."""

    nproc: int
    env: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    rank_env: tuple[Mapping[str, str], ...] = ()  # by local rank; makes a Python program per-rank
    gpus: str = ""  # the GPUs as text, for display
    devices: tuple[tuple[int, str], ...] = ()  # each GPU's index and UUID


@dataclass(frozen=True)
class NodePlan:
    rank: int
    host: str
    user: str | None
    port: int | None
    folder: str  # the agent's folder on the node
    address: str
    interface: str
    nproc: int
    first_rank: int
    gpus: str
    workdir: str
    argv: list[str]

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc)


class Replacement(NamedTuple):
    """A spare took over a node's rank, starting with this attempt."""

    attempt: int
    rank: int
    host: str  # the old node, with its user and port
    user: str | None
    port: int | None
    old: int  # the old node's index in the host list
    new: int  # the spare's index in the host list


@dataclass(frozen=True)
class History:
    """What is known about earlier attempts, so that any coordinator can continue the job."""

    ending: str = ""  # why the last attempt ended
    faulty: int | None = None  # the node that ended it with a symptom of bad hardware
    writers: Sequence[int] = ()  # the nodes that have outputs which the others lack
    # For each node, the first node that shared its folder at this start, or else LAUNCHER. This is
    # empty unless the job has spares.
    folders: Sequence[int] = ()
    replaced: Sequence[Replacement] = ()
    has_outputs: bool = False  # at this start, if only such as all nodes have
    job_folder: str | None = None  # its name
    is_shared: bool = False  # the nodes share the folder; or the only one does, with the launcher
    order_time: float | None = None  # as in `Order.time`. None if the job's order is not noted

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> History:
        known = {one.name: data[one.name] for one in fields(cls) if one.name in data}
        replaced = tuple(Replacement(*one) for one in data.get("replaced", ()))
        return cls(**{**known, "replaced": replaced})


def after_exchange(history: History, unique: Sequence[int]) -> History:
    """Now only the `unique` nodes have outputs that would be missed without them."""
    return replace(
        history, writers=unique, has_outputs=history.has_outputs or bool(history.writers)
    )


@dataclass(frozen=True)
class Plan:
    """One attempt of a job. It is stored, so it holds no value of the user's variables."""

    job_id: str
    attempt: int
    master_addr: str
    master_port: int
    per_rank: bool
    nodes: list[NodePlan]
    history: History = History()

    @property
    def world_size(self) -> int:
        return self.nodes[-1].first_rank + self.nodes[-1].nproc

    @property
    def folders(self) -> set[str]:
        return {node.folder for node in self.nodes}

    def nodes_in(self, attempt: int) -> list[NodePlan]:
        """The nodes, each with the host that had its rank in this earlier attempt."""
        nodes = list(self.nodes)
        for one in reversed(self.history.replaced):
            if one.attempt > attempt:
                nodes[one.rank] = replace(
                    nodes[one.rank], host=one.host, user=one.user, port=one.port
                )
        return nodes

    def to_json(self) -> dict[str, Any]:
        """Leave out the history, which a job's record keeps beside its plan."""
        own = {name: value for name, value in vars(self).items() if name != "history"}
        return {**own, "nodes": [vars(node) for node in self.nodes]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], history: Mapping[str, Any]) -> Plan:
        nodes = [NodePlan(**node) for node in data["nodes"]]
        return cls(**{**data, "nodes": nodes}, history=History.from_json(history))
