"""The errors that users see: what happened, what to do, and an exit status."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

_KINDS: dict[str, type[LaunchError]] = {}


class LaunchError(Exception):
    """Something the user can act on. Both texts are plain, never markup.

    `about` tells code which setting is at fault, so that nothing depends on the message's words:
    setup, python, devices, missing folder, closed folder, missing command, master_addr, addr,
    records, hardware, code version or missing option.
    """

    exit_code = 1
    hosts: tuple[str, ...] = ()  # the hosts at fault, if known
    temporary = False  # the same step may work later

    def __init__(
        self, message: str, hint: str | None = None, temporary: bool = False, about: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.temporary = self.temporary or temporary
        self.about = about

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            _KINDS[cls.__name__] = cls


class InputError(LaunchError):
    """Bad options or input files. Nothing was contacted."""

    exit_code = 2


class Refused(LaunchError):
    """The other side has answered, but cannot do what was asked."""

    exit_code = 125


class NoRoom(Refused):
    """The job would fit if other jobs left."""


class FolderBusy(NoRoom):
    """Another job has the job folder."""


class DiskFull(Refused):
    """A copy has no room for a file."""


class OtherVersion(Refused):
    """A process of another version of sshlaunch has the socket that we wanted."""

    pid = 0  # known only on the machine of that process


class Unreachable(LaunchError):
    """A host could not be reached, or was lost."""

    exit_code = 255


class LoginRefused(Unreachable):
    """Our key or the host's key was rejected. A retry would only earn a penalty from sshd."""


class RankError(LaunchError):
    """A rank of `sshlaunch.call` has failed. `__cause__` is its exception, if that has arrived."""

    rank: int
    host: str
    traceback: str  # empty if the rank has raised nothing, as when it was killed


def describe(error: Exception) -> dict[str, Any]:
    """Return an error as JSON. One that is not ours counts as a refusal."""
    if isinstance(error, OSError) and error.filename:
        error = Refused(f"{error.filename}: {error.strerror}")
    if not isinstance(error, LaunchError):
        error = Refused(f"{type(error).__name__}: {error}")
    kind = next((one for one in type(error).__mro__ if one in _KINDS.values()), LaunchError)
    fields = ("message", "hint", "temporary", "about")
    return {"kind": kind.__name__, **{name: getattr(error, name) for name in fields}}


def revive(described: Mapping[str, Any]) -> LaunchError:
    fields = dict(described)
    return _KINDS.get(fields.pop("kind"), LaunchError)(**fields)


CHANGED = "code version"  # what an error is about if a sweep's code has changed
SAVES = "saves"  # and if the nodes would resume from different saves of a checkpoint
ROOM_HINT = (
    "put job folders on another volume with --sync-root DIR, or make room: `sshlaunch folders`"
    " shows what takes it"
)


def ignored_hint(name: str) -> str:
    """Return the hint for a setup or a job that fails on a path that --sync left out."""
    if name == ".git":
        return (
            "--sync leaves out .git, so git does not work in the job's folder. Give the job what it"
            " needs from git, as in -x GIT_COMMIT=$(git rev-parse HEAD)"
        )
    return (
        f"--sync left out {name}, since it is ignored or holds a secret. To send it, add the line"
        f" !{name} to .sshlaunchignore. For large data, copy it once with `sshlaunch push {name}"
        " DIR/`, and give the job that path"
    )
