"""The requests that take leases, wait in the queue, and remove what ended jobs have left.

They go only to an agent of our own release, before any start.
"""

from typing import Literal, TypedDict

from . import messages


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


class Resources(messages.Resources):
    places: list[dict[str, object]]
    stamp: int  # changes when a lease or a place comes or goes


class HoldPlaces(TypedDict):
    """Replaces the agent's earlier places. Places expire unless they are sent again."""

    op: Literal["hold_places"]
    owner: str  # lets the sender recognise its own places
    places: list[Place]


class AwaitChange(TypedDict):
    op: Literal["await_change"]
    stamp: int
    timeout: float


class Take(TypedDict):
    op: Literal["take"]
    lease: LeaseRecord
    seen: list[str]  # the lease files that the coordinator knew when it chose


class Settle(messages.Settle):
    may_restart: bool  # if so, a place in the queue keeps the GPUs until the next attempt


class Forget(TypedDict):
    op: Literal["forget"]
    jobs: list[str]
    copies: list[str]  # synced copies to remove


class Forgotten(TypedDict):
    running: list[str]  # the jobs that are still running here
    kept: dict[str, str]  # a copy -> why it was not removed
