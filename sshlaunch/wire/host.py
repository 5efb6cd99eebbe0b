"""The requests about a host as a whole, which need no job."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .gpus import Resources
    from .status import Pace, Status


class Listing(TypedDict):
    folder: str
    path: str
    manifest: str  # in hex
    status: Status | None
    live: bool


class Listings(TypedDict):
    jobs: list[Listing]


class ListJobs(Request[Listings]):
    pass


class Summary(TypedDict):
    """How a job is getting on at one node."""

    paces: list[Pace]
    line: str  # the end of the latest output
    silence: float | None  # seconds since the latest output


class Summarise(Request[Summary]):
    """From a session to an agent on the same host."""


class NodeOverview(TypedDict):
    resources: Resources | None
    problem: str | None  # why `resources` is None
    temperatures: dict[str, float]  # in degrees Celsius, by UUID
    ages: dict[str, float]  # in seconds, by a lease's file name or by pid
    jobs: list[Listing]  # this user's jobs that have a live agent
    summaries: dict[str, Summary]  # by folder


class ReadOverview(Request[NodeOverview]):
    pass


class Forgotten(TypedDict):
    running: list[str]  # the jobs that are still running here


class Forget(Request[Forgotten]):
    jobs: list[str]


class Voted(TypedDict):
    agrees: bool


class Vote(Request[Voted]):
    """Asks whether spares may replace all nodes of the job but these, by their listed indexes."""

    job: str
    attempt: int
    staying: list[int]


class Terminate(Request[Done]):
    """Stops a job with SIGTERM to its agents, whatever their version, and awaits its end."""

    job: str
    code: int  # the job's exit status
