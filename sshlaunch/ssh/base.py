"""What every transport offers: a byte pipe to one command on one node."""

from __future__ import annotations

from typing import Protocol

from sshlaunch.notice import Say
from sshlaunch.spec.model import Host


class Receiver(Protocol):
    """Takes the command's stdout as it arrives, on the event loop, with no buffer between."""

    def received(self, data: bytes) -> None: ...

    def pipe_closed(self, stderr_tail: str) -> None:
        """The pipe has ended, for whatever reason. Called once, after the last data."""


class Pipe(Protocol):
    def write(self, data: bytes) -> None:
        """Queue bytes for the command's stdin. Does nothing once the pipe has ended."""

    def close(self) -> None:
        """End the pipe and its connection at once, without waiting for the other side."""


class Dialer(Protocol):
    """Opens pipes. One dialer serves one job, and shares keys and jump hosts between its pipes."""

    say: Say  # tells the user what a login waits for, if there is no terminal

    async def open(self, host: Host, command: str, receiver: Receiver) -> Pipe:
        """Run `command` in the host's login shell.

        Raises Unreachable, or LoginRefused where a retry is pointless. The message gives the
        reason without the host's name, so that callers can fold equal ones.
        """

    def warm_server_of(self, host: Host) -> str | None:
        """With --warm, the folder of the warm server on a host that has been opened."""

    def has_asked_for_secret(self) -> bool:
        """Whether a login has needed a password, a passphrase or a code from the user."""

    @property
    def is_asking(self) -> bool:
        """Whether a login has a question on the terminal just now."""

    def stop_prompting(self) -> None:
        """From now on, fail rather than ask: the terminal belongs to the job, or is gone."""

    async def close(self) -> None:
        """Close every pipe, and return when no process or connection of ours is left."""
