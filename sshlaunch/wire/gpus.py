"""The requests about GPUs, CPUs and memory, and the rules that both ends apply to them.

The coordinator decides, and each request is one step. The first three need no job.
"""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


IDLE_MEMORY = 1 << 30  # more unexplained memory means that a container hides a process


class LeaseRecord(TypedDict):
    job: str
    name: str
    gpus: list[str]
    exclusive: bool
    gmem: int
    cpus: list[int]
    memory: int
    mps: str
    ticket: int  # the job's number in the queue. Lower ones go first


class Place(LeaseRecord):
    """The resources that later jobs must leave free for a waiting job, in the form of a lease."""

    count: int  # how many jobs wait here: this job, and the jobs with the next tickets


class Resources(TypedDict):
    """`plan.inventory.Inventory` explains these fields, and the fields of a GPU and of a job."""

    gpus: list[dict[str, Any]]
    jobs: list[dict[str, Any]]
    cpus: list[int]
    memory: int
    memory_available: int
    found_no_devices: bool
    machine_key: str
    places: list[dict[str, object]]
    stamp: int  # changes when a lease or a place comes or goes


class Look(Request[Resources]):
    gpus: bool
    cpus: bool
    memory: bool


class HoldPlaces(Request[Done]):
    """Replaces the agent's earlier places. Places expire unless they are sent again."""

    owner: str  # lets the sender recognise its own places
    places: list[Place]


class AwaitChange(Request[Done]):
    """Waits until a lease or a place has changed."""

    stamp: int
    timeout: float


class GpuName(TypedDict):
    index: int
    uuid: str
    name: str


class Health(TypedDict):
    verdicts: dict[str, list[str]]  # UUID -> "Warning" or "Failure", and the reason


class CheckHealth(Request[Health]):
    dcgm: str
    gpus: list[GpuName]


class Taken(TypedDict):
    taken: bool


class Take(Request[Taken]):
    """Leases a share, unless another job was quicker."""

    lease: LeaseRecord
    seen: list[str]  # the lease files that the coordinator knew when it chose


class GiveBack(Request[Done]):
    """Releases the share, because another node could not take its own."""


class Settled(TypedDict):
    pipes: list[str]  # the folders of the MPS daemons


class Settle(Request[Settled]):
    """Starts MPS and DCGM, and sets the limits, once every node has its share."""

    has_lease: bool  # a dry run has none, and only checks that the programs exist
    may_restart: bool  # if so, a place in the queue keeps the GPUs until the next attempt
    gpus: list[GpuName]
    daemons: list[tuple[str, list[str]]]
    dcgm: str | None
    cpus: list[int]
    memory: int
    allowance: str  # the memory limit in words


# Between an agent and its keeper.


class BeginKeeping(Request["Any"]):
    """The answer is that of the request for which the keeper was started."""


class EndKeeping(Request[Done]):
    pass


class Measured(Request[Done]):
    usage: list[dict[str, Any]]


class KeeperWarned(Request[Done]):
    text: str


def visible_uuids(gpus: list[dict[str, Any]], setting: str | None) -> list[str]:
    """Return the UUIDs that CUDA_VISIBLE_DEVICES selects. CUDA stops at the first bad entry."""
    if setting is None:
        return [gpu["uuid"] for gpu in gpus]
    found: list[str] = []
    for entry in (word.strip() for word in setting.split(",")):
        if entry.startswith("MIG-"):
            return found + [gpu["uuid"] for gpu in gpus if gpu["mig"]]
        named = [
            gpu["uuid"]
            for gpu in gpus
            if entry == str(gpu["index"])
            or (entry[:4] == "GPU-" and gpu["uuid"].replace("GPU-", "").startswith(entry[4:]))
        ]
        if len(named) != 1:
            break
        found += named
    return found
