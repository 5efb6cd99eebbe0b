"""How a command ended on each host, and the one report and exit status for all. No I/O."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple

from sshlaunch.diagnose.verdict import TIMED_OUT
from sshlaunch.diagnose.withheld import hint_for_withheld
from sshlaunch.notice import Notice
from sshlaunch.remote.tally import describe_failed_hosts
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.status import Status

# Programs start these for their own later use, and start them again when they are missing.
_HELPERS = {"ssh", "ssh-agent", "git", "gpg-agent", "dirmngr", "keyboxd", "dbus-daemon", "sccache"}


class Ending(NamedTuple):
    code: int = 0
    text: str = ""
    hint: str | None = None

    @classmethod
    def from_error(cls, error: LaunchError) -> Ending:
        return cls(error.exit_code, error.message, error.hint)


def ending_of(status: Status, spec: JobSpec) -> Ending:
    stop, code = status.get("stop"), status.get("code", 0)
    reason = stop["reason"] if stop else None
    if survivors := status.get("survivors"):
        names = ", ".join(f"{one['name']} (pid {one['pid']})" for one in survivors)
        return Ending(max(code, 1), f"could not kill {names}")
    if stop and reason == "user":
        return Ending(stop["code"], "stopped")
    if reason == "timeout":
        return Ending(TIMED_OUT.exit_code, f"timed out after {format_duration(spec.timeout or 0)}")
    if stop and reason != "failure":
        return Ending(Unreachable.exit_code, f"lost: {stop.get('detail', reason)}")
    if code < 0:
        names_by_number = {one.value: one.name for one in signal.Signals}
        return Ending(128 - code, f"killed by {names_by_number.get(-code, f'signal {-code}')}")
    if code:
        return Ending(code, f"exited with {code}", hint_for_withheld(status.get("tail", ""), spec))
    objections = [Objection(*one) for one in status.get("objections", ())]
    # Such a process was most likely the purpose of the command.
    left = {one["name"] for one in status.get("leftovers", ())} - _HELPERS
    if left and "background" not in spec.allow:
        text = f"ended {', '.join(sorted(left))}, which the command left running"
        fix = "keep a program running with `sshlaunch run --detach`"
        objections.append(Objection("background", text, fix))
    return Ending(1, objections[0].text, objections[0].hint) if objections else Ending()


def summarise(endings: Sequence[tuple[str, Ending]]) -> tuple[int, list[Notice]]:
    """Return the highest exit status (255 if a host was not reached) and a report of failures."""
    failed = [(host, one.text, one.hint) for host, one in endings if one.code]
    highest = max((one.code for _, one in endings), default=0)
    return highest, describe_failed_hosts(failed, len(endings))
