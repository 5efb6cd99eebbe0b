"""The checks that refuse or fail a job whose result could be wrong. `--allow` turns one off.

Code that finds such a fault, here or on a node, only describes it as an Objection. This module
decides what comes of it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sshlaunch.wire.errors import LaunchError, Refused

# Each check's name, and what --allow then does.
CHECKS = {
    "unexpanded": "pass it on as written",
    "gpu-index": "use that one GPU",
    "host-is-file": "connect to a host of that name",
    "inventory": "log in without them",
    "unsent-input": "give it an empty input",
    "lost-variable": "run without it",
    "unused-sweep": "run the same job for each value",
    "same-machine": "run there once for each name",
    "other-code": "run what is there",
    "other-python": "run with what each node has",
    "other-pythonpath": "run with what each node has",
    "other-image": "run what each node has",
    "activation": "run it as it is",
    "line-ends": "run it as it is",
    "setup-only": "run without it",
    "env-secret": "send it all the same",
    "dead-link": "send the link as it is",
    "no-git": "send what the ignore files leave",
    "left-outputs": "go on without them",
    "overwritten": "go on with what is there",
    "different-saves": "let each node keep its own",
    "queued-job": "take the folder from another machine's queued job",
    "unmounted": "run without it",
    "port-taken": "forward to that server",
    "gpu-list": "let it see all GPUs",
    "busy-gpu": "use the busy GPUs too",
    "queue-jump": "go ahead of the waiting jobs",
    "apart": "skip only this check",
    "unguarded": "run without that guard",
    "background": "have it ended at once",
    "unsaved-files": "let them go",
    "lost-output": "accept the loss",
}
# These are about what was there at one moment, so `rerun` does not allow them again.
FOR_ONE_LAUNCH = ("left-outputs", "overwritten", "queued-job", "lost-variable")


class Objection(NamedTuple):
    """The texts are stored with the job, so they must never hold a variable's value."""

    check: str
    text: str
    fix: str

    @property
    def hint(self) -> str:
        return f"{self.fix}, or {how_to_allow(self.check)}"


def how_to_allow(check: str) -> str:
    return f"{CHECKS[check]} with --allow {check}"


def enforce(
    objections: Iterable[Objection], allowed: Collection[str], kind: type[LaunchError] = Refused
) -> None:
    """Raise one error for all objections that are not allowed."""
    if standing := [one for one in objections if one.check not in allowed]:
        texts = list(dict.fromkeys(one.text for one in standing))
        hints = {one.check: one.hint for one in reversed(standing)}
        shown = [*texts[:8], *([f"and {len(texts) - 8:,} more"] if texts[8:] else [])]
        raise kind("\n  ".join(shown), "\n  ".join(reversed(hints.values())))
