"""The requests about the folder in which a job runs. Its files travel as in any other copy.

A job and the jobs that continue it, by `rerun` or --in, are a series. It has its first job's id.
"""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    # What becomes of a job folder when nobody uses it: the project's stays as it is, a job's own
    # gives its code to the node's store, and a trial's is removed.
    Kind = Literal["project", "own", "trial"]


class Code(TypedDict):
    """One snapshot of a project. All paths are relative to it."""

    files: dict[str, str]  # path -> digest, for links too
    links: dict[str, str]  # path -> target
    folders: dict[str, int]  # path -> mode
    ignored: list[str]
    origins: list[str]  # where a node may have the project itself


class Order(TypedDict):
    """The ranks of one start."""

    time: list[float]  # the job's first start and the attempt. Later starts in a folder sort later
    series: str
    logins: list[str]  # by rank
    writers: list[int]  # the ranks whose hosts are known to have outputs that others lack
    has_outputs: bool  # at this start, if only such as all hosts have


class Run(TypedDict):
    """What a node notes about a job that starts in one of its folders."""

    job: str
    name: str
    series: str
    is_synced: bool  # the order is that of a job folder
    order: Order | None  # None if the job must not affect the order of later launches
    sharers: list[str]  # those of the order's logins that have this very folder


class Hold(TypedDict):
    """Keeps other code out of a folder that queued jobs will use."""

    id: str  # of their `submit`
    jobs: list[str]
    name: str
    continues: str  # the job whose folder it is
    queue: str
    time: float


class FolderState(TypedDict):
    """A job folder, or else a plain working folder, which has no name."""

    name: str
    path: str
    is_there: bool  # if not, only its record is left, or a hold
    has_outputs: bool | None  # None if nobody has looked
    has_only_copies: bool  # no job has written any of those outputs here
    order: Order | None
    sharers: list[str]
    is_project: bool
    is_elsewhere: bool  # it is not under the --sync-root that was asked for
    used: int  # when a job last had it as the project's folder, by the node's clock
    is_in_use: bool  # a job runs there, or is being launched
    brought_by: str  # the job that has brought its code
    latest: dict[str, str]  # id -> name, for the jobs that have run there last
    holds: list[Hold]
    overwritten: dict[str, str]  # an output of the series -> the job that has replaced it


class Looked(TypedDict):
    folders: list[FolderState]


class LookAtFolder(Request[Looked]):
    """Changes nothing. A project may have several folders, if an earlier version numbered them."""

    name: str
    root: str | None
    is_project: bool
    series: str | None


class Taken(TypedDict):
    is_busy: bool  # another job has been quicker
    path: str
    staging: str  # the folder to write the wanted contents in
    wanted: list[str]  # by their hashes


class TakeFolder(Request[Taken]):
    """Takes a job folder for a job that brings code. `CommitCode` follows the copy."""

    name: str
    root: str | None
    kind: Kind
    job: str
    code: Code
    sizes: dict[str, int]  # by hash
    pulled: list[str]  # files that `pull` has brought, so they are no edits
    stores_code: bool  # the node keeps the code whatever the job does to it, for a spare
    later_holds: list[str]  # these do not bind this job
    void_holds: list[str]  # these are to be dropped


class Committed(TypedDict):
    changed: int  # how many files
    set_aside: dict[str, str]  # an output that was in the way -> its new path


class CommitCode(Request[Committed]):
    pass


class LeaveFolder(Request[Done]):
    pass


class StoredCode(TypedDict):
    name: str
    kind: Kind
    inside: str  # the workdir's path in the job folder
    code: Code
    sizes: dict[str, int]
    store: str  # the folder that has the contents, named by their hashes


class ReadCode(Request[StoredCode]):
    workdir: str


class SetHold(Request[Done]):
    """A hold with no jobs ends the earlier one of its id."""

    name: str
    root: str | None
    hold: Hold


class Usage(TypedDict):
    name: str  # empty for the store of code
    root: str
    path: str
    bytes: int
    used: float  # a Unix time
    jobs: dict[str, str]  # id -> name
    is_in_use: bool
    holds: list[Hold]


class Usages(TypedDict):
    folders: list[Usage]


class ListFolders(Request[Usages]):
    root: str | None


class Removed(TypedDict):
    kept: str | None  # why something stays
    may_pass: bool  # another try may remove it
    holds: list[Hold]  # those that are in the way


class RemoveFolder(Request[Removed]):
    path: str  # the folder, or a path inside it
    jobs: list[str] | None  # if set, only what these jobs alone have made goes
    is_shared_with_unnoted: bool  # another job has run there, which the node may not know of
    void_holds: list[str]


ENVIRONMENT = "env-"  # how the name of each starts


class Platform(TypedDict):
    arch: str
    glibc: int  # its minor version, or 0 for musl
    pythons: dict[str, str]  # for 3.11 and for 3.11.2, the whole version that a build would use
    named: str | None  # the version of --python
    built: list[str]  # the environments that are whole


class LookAtPlatform(Request[Platform]):
    root: str | None
    python: str | None


class BuildFacts(TypedDict):
    tools: str  # the folder of what launchers have sent
    files: list[str]  # what is in it
    staging: str  # where this launcher is to put more
    reached: list[str]


class PrepareBuild(Request[BuildFacts]):
    root: str | None
    urls: list[str]  # to try


class BuildEnvironment(Request[Done]):
    root: str | None
    name: str
    version: str
    python: str | None
    pylock: str  # the packages that the node fetches itself
    files: list[str]  # among the tools or in `staging`: uv, and then perhaps a Python and wheels
    staging: str
