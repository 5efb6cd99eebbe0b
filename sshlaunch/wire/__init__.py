"""All that the launcher and the agent share. Standard library only.

frames     how messages and output become bytes
rules      when a node refuses a start or a verdict
messages   the type of every request, reply and report
queue      the types of the messages about leases and the queue
status     the type of what a node knows about a job
healing, hook, transfer, tunnels   the types for spares and `top`, the hook, copies, and --forward

The types are read by mypy and by the launcher. They are not sent to the nodes, where importing
`typing` would slow every launch, so the agent imports them under TYPE_CHECKING only.
"""

from __future__ import annotations

# A job may outlive an upgrade, so fields and requests are only ever added. The hello lists the
# requests that an agent knows.
VERSION = 1


class Refusal(Exception):
    """A request that the node turns down, with a reason meant for the user.

    `about` tells code which setting is at fault, so that nothing depends on the message's words:
    setup, python, devices, missing folder, closed folder, missing command, master_addr or addr.
    With lost, no setting is at fault: the node counts as lost.
    """

    def __init__(
        self, message: str, hint: str | None = None, temporary: bool = False, about: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.temporary = temporary  # the same request may work later
        self.about = about


def ignored_hint(name: str) -> str:
    """Return the hint for a setup or a job that fails on a path that --sync left out."""
    return (
        f"--sync left out {name}, since it is ignored or holds a secret. To send it, add the line"
        f" !{name} to .sshlaunchignore"
    )


BLOCK = 1 << 18
ABANDONED_SECONDS = 60.0
