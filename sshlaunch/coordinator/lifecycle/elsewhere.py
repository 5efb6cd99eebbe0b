"""Tells a user whose job has failed on a missing file that another node has it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from sshlaunch.diagnose.model import Outcome
from sshlaunch.hosts.node import Node, try_on_all
from sshlaunch.plan.folders import shares_all
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.job import FindFiles

PATIENCE = 2.0
MOST_ASKED = 8


async def with_file_hint(spec: JobSpec, outcome: Outcome, nodes: Sequence[Node]) -> Outcome:
    missing = {name: node for node in nodes for name in node.status.get("missing", ())}
    if not missing or outcome.state != "failed":
        return outcome
    asked = [node for node in nodes if node.reachable][:MOST_ASKED]
    with contextlib.suppress(asyncio.TimeoutError):
        calls = try_on_all(asked, lambda node: node.agent.call(FindFiles(names=list(missing))))
        for node, answer in zip(asked, await asyncio.wait_for(calls, PATIENCE), strict=True):
            found = [] if isinstance(answer, LaunchError) else answer["found"]
            for name in (one for one in found if missing.get(one, node) is not node):
                *details, last = outcome.report
                hint = (
                    f"{node.name} has {name}, and {missing[name].name} does not. {_way(spec, name)}"
                )
                return replace(outcome, report=[*details, last._replace(hint=hint)])
    return outcome


def _way(spec: JobSpec, name: str) -> str:
    if shares_all(spec) and not os.path.isabs(name):
        return "Nodes get each other's outputs only at a start: launch again, or use --max-restarts"
    top = os.path.dirname(name) if os.path.isabs(name) else name.partition("/")[0]
    return f"To give every node that file at each start, add --share {top}"
