"""The requests between an agent and the first process of its container, called init."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .prepare import JobFacts


class Namespaces(TypedDict):
    namespaces: dict[str, str]


class Greet(Request[Namespaces]):
    env: dict[str, str]
    umask: int


class Surveyed(TypedDict):
    facts: JobFacts
    env: dict[str, str]
    workdir: str


class SurveyInside(Request[Surveyed]):
    survey: dict[str, Any]  # the fields of a `Survey`
    workdir: str


class Inodes(TypedDict):
    inodes: dict[str, int]  # only for the paths that exist


class FindInodes(Request[Inodes]):
    paths: list[str]


class GpuIndexes(TypedDict):
    gpus: dict[str, int] | None  # by UUID. None if nvidia-smi is missing or fails


class ListGpus(Request[GpuIndexes]):
    pass


class Found(TypedDict):
    path: str | None


class Which(Request[Found]):
    name: str


class Spawned(TypedDict):
    pid: int
    errno: int  # 0 if it has started


class Spawn(Request[Spawned]):
    argv: list[str]
    env: dict[str, str]
    cpus: list[int]
    fds: list[int]  # its stdin, stdout and stderr


# What init reports, on a second connection.


class Reaped(Request[Done]):
    pid: int
    code: int  # its exit code, or its negated signal


class Terminated(Request[Done]):
    """Init itself has got a signal to end."""
