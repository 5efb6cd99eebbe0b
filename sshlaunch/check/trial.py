"""The all-reduce: a job like any other, but with no file on the nodes and no record left here."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from sshlaunch.check import rank
from sshlaunch.check.findings.model import Part, Seen, Trial
from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs.launching import launch_job
from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.plan.model import Plan
from sshlaunch.spec.checks import CHECKS
from sshlaunch.spec.model import Command, Host, JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import LaunchError, Refused, Unreachable

SOURCE_VARIABLE = "_SSHLAUNCH_CHECK"
BOOT = f"import os; exec(compile(os.environ['{SOURCE_VARIABLE}'], 'all-reduce', 'exec'))"
GRACE_SECONDS = 2.0
PATIENCE_SECONDS = 30.0  # how long to wait for a node that falls silent
_WORD = re.compile(re.escape(rank.MARK) + r"(\{.*?\})")


async def run_trial(spec: JobSpec, nodes: Mapping[Host, Seen], limit: float) -> Trial:
    """Run the all-reduce, and set `part` on each node that takes part."""
    trial = await _attempt(_as_job(spec, nodes, limit), nodes, limit)
    refused = isinstance(trial.failure, Refused) and not trial.world_size
    if refused and spec.gpu != "none":
        # Perhaps only the GPUs are busy. The network can be tested without them.
        second = await _attempt(_as_job(replace(spec, gpu="none"), nodes, limit), nodes, limit)
        if second.world_size:
            return replace(second, gpu_refusal=trial.failure)
    return trial


def _as_job(spec: JobSpec, hosts: Iterable[Host], limit: float) -> JobSpec:
    # Python's options end at -c, so the module's name is only a label for whoever runs ps.
    label = ("sshlaunch-check", "cpu" if spec.gpu == "none" else "gpu")
    explicit = {**spec.environment.explicit, SOURCE_VARIABLE: Path(rank.__file__).read_text()}
    chosen = tuple(hosts)
    return replace(
        spec,
        command=Command("module", label, python_flags=("-c", BOOT)),
        hosts=chosen,
        nnodes=spec.nnodes and min(spec.nnodes, len(chosen)),
        rank_order="hostfile",
        # The report has the objections already. Other people's GPUs stay theirs.
        allow=(*spec.allow, *(CHECKS.keys() - {"busy-gpu", "queue-jump"})),
        environment=replace(spec.environment, explicit=explicit),
        timeout=limit,
        grace=GRACE_SECONDS,
        orphan_timeout=PATIENCE_SECONDS,
        idle_warning=0,
    )


async def _attempt(spec: JobSpec, nodes: Mapping[Host, Seen], limit: float) -> Trial:
    handle = await launch_job(spec, with_feed=True, is_trial=True)
    assert handle.feed is not None
    try:
        # The job's own --timeout counts from its start, so it does not cover the preparation.
        await asyncio.wait_for(handle.until_underway(), limit + spec.ssh.connect_timeout)
        outcome = await asyncio.wait_for(handle.wait(), limit + 2 * PATIENCE_SECONDS)
        plan = (await handle.load()).manifest.plan
        if plan is None:
            return Trial(failure=_as_error(outcome))
        _hand_out(plan, handle.feed, nodes)
    except asyncio.TimeoutError:
        text = f"the all-reduce did not get going within {format_duration(limit)}"
        return Trial(failure=Refused(text, "raise --timeout"))
    except LaunchError as error:
        return Trial(failure=error)
    finally:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(handle.stop(hurry=True), PATIENCE_SECONDS)
        shutil.rmtree(handle.record.folder, ignore_errors=True)
    if outcome.unreached:  # a timeout on the other nodes would only be a consequence
        text = f"{fold_names(outcome.unreached)}: lost during the all-reduce"
        return Trial(plan.world_size, failure=Unreachable(text, "look at its link, and at dmesg"))
    if outcome.state == "timed-out":
        return Trial(plan.world_size, timed_out=limit)
    return Trial(plan.world_size, failure=_as_error(outcome) if outcome.exit_code else None)


def _as_error(outcome: Outcome) -> LaunchError:
    """Turn the failure report into an error. Omit the log file, which is about to be removed."""
    *details, last = outcome.report
    kept = [one.text.strip() for one in details if one.level == "detail"]
    lines = [last.text, *(text for text in kept if not text.startswith("log: "))]
    lost = outcome.state == "lost" or outcome.exit_code == Unreachable.exit_code
    return (Unreachable if lost else Refused)("\n".join(lines), last.hint)


def _hand_out(plan: Plan, entries: Iterable[Entry | None], nodes: Mapping[Host, Seen]) -> None:
    streams: dict[tuple[int, int, int], bytearray] = {}
    for entry in entries:
        if isinstance(entry, Chunk):
            streams.setdefault(entry.source, bytearray()).extend(entry.data)
    by_login = {(host.host, host.user, host.port): seen for host, seen in nodes.items()}
    for node in plan.nodes:
        own = (data for source, data in streams.items() if source[0] == node.rank)
        text = b"\n".join(own).decode(errors="replace")
        lines = [line for line in text.splitlines() if "NCCL INFO" in line]
        part = Part(range(node.first_rank, node.first_rank + node.nproc), {}, lines)
        for word in map(json.loads, _WORD.findall(text)):
            part.words.setdefault(word["rank"], {}).update(word)
        by_login[node.host, node.user, node.port].part = part
