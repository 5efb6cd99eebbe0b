"""The requests of --warm, between all of its processes."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


# From a command to the daemon.


class Welcome(TypedDict):
    refusal: str | None  # why this daemon cannot serve the launch, and so is ending


class BeginLaunch(Request[Welcome]):
    """The launch lasts for as long as this link."""

    stamp: int
    surroundings: list[str]
    env: dict[str, str]
    folder: str | None
    pid: int
    ssh: dict[str, Any]
    is_local: bool
    warm_for: float
    fds: list[int]  # the command's terminal, if it has one


class Opened(TypedDict):
    warm_server: str | None  # the warm server's folder
    is_relayed: bool  # if not, the launch has to log in by itself


class OpenPipe(Request[Opened]):
    host: tuple[str, str | None, int | None]
    pythons: list[str]
    command: str
    fds: list[int]  # a socket, which becomes the pipe


class StopPrompting(Request[Done]):
    pass


class EndLaunch(Request[Done]):
    """The daemon closes the link once it has left the command's terminal as it found it."""


class Tell(Request[Done]):
    """From the daemon to a launch: a notice about a login."""

    notice: tuple[Any, str, str | None]


class Kept(TypedDict):
    daemon: dict[str, int] | None
    hosts: list[dict[str, Any]]


class ListKept(Request[Kept]):
    pass


class Retired(TypedDict):
    hosts: dict[str, bool]  # whether each has answered
    jobs: int


class Retire(Request[Retired]):
    pass


# From the daemon to a node's session.


class Serving(TypedDict):
    folder: str


class StartServer(Request[Serving]):
    """Makes the session this node's warm server, for as long as the link is open."""


class ParentFacts(TypedDict):
    """A process that has imported torch."""

    pid: int
    python: str
    preload: list[str]
    is_ready: bool
    memory: int


class Parents(TypedDict):
    parents: list[ParentFacts]


class ListParents(Request[Parents]):
    pass


class Login(TypedDict):
    is_current: bool  # a new login would have the same groups, limits and variables


class CheckLogin(Request[Login]):
    pass


class EndParents(Request[Done]):
    """The session itself stays, since a job may still be using its connection."""


# On a node: from a job to the warm server, and from there to a parent.


class FoundParent(TypedDict):
    parent: int
    reason: str | None  # why it had to be started


class FindParent(Request[FoundParent]):
    """After the answer, a fork of that parent is at the other end of this link."""

    needs: dict[str, Any]  # the Python, its flags, variables and path, and the preloads


class ImportAhead(Request[Done]):
    """From an agent whose job has run no torch: start a parent for the next job."""

    needs: dict[str, Any]


class Imported(TypedDict):
    path: list[str]
    unfit: str | None  # why no fork may be used
    has_failed: bool
    sought: list[str]
    files: list[str]


class Import(Request[Imported]):
    first: list[str]  # goes in front of sys.path
    preload: list[str]


class MakeFork(Request[Done]):
    agent_socket: str
    late: list[str]  # the variables that the program sets after importing torch
    fds: list[int]  # the link to the stand-in


# Between a stand-in and the fork that takes its place.


class Ready(TypedDict):
    pid: int


class Replace(Request[Ready]):
    process: dict[str, Any]  # describes the stand-in
    fds: list[int]  # its folder, its open files, and any extra ones


class GoAhead(Request[Done]):
    pass


class ForkEnded(Request[Done]):
    status: int  # as `waitpid` gives it
