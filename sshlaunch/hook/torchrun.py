"""Inside torchrun: reports each worker's end at once, and holds torchrun's reaction back.

Left alone, torchrun reports a death up to 30 s late and as status 1, signals the other workers a
second time, and cuts their checkpoints short.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from types import ModuleType
from typing import Any

from . import reporter
from .process import claim, quietly

_holding = False


def watch(launcher: ModuleType) -> None:
    launch_agent = launcher.launch_agent

    @functools.wraps(launch_agent)
    def reporting_launch_agent(config: Any, *arguments: Any, **options: Any) -> Any:
        quietly(_begin, config)
        return launch_agent(config, *arguments, **options)

    launcher.launch_agent = reporting_launch_agent  # type: ignore[attr-defined]


def _begin(config: Any) -> None:
    claim("")  # its workers are ranks, whatever it was taken for
    reporter.orders.update(hold=_hold, leave=lambda: os._exit(1))
    reporter.tell(
        "torchrun",
        nnodes=[config.min_nodes, config.max_nodes],
        nproc=config.nproc_per_node,
        backend=config.rdzv_backend,
        endpoint=config.rdzv_endpoint,
        node_rank=config.rdzv_configs.get("rank"),
    )
    handler = sys.modules["torch.distributed.elastic.multiprocessing.api"].SubprocessHandler
    if not hasattr(handler._popen, "__wrapped__"):
        handler._popen = _watching(handler._popen)


def _hold() -> None:
    global _holding
    _holding = True


def _watching(start_worker: Any) -> Any:
    @functools.wraps(start_worker)
    def start_and_watch(handler: Any, args: Any, env: dict[str, str]) -> Any:
        worker = start_worker(handler, args, env)
        quietly(_watch_worker, worker, env)
        return worker

    return start_and_watch


def _watch_worker(worker: subprocess.Popen[bytes], env: dict[str, str]) -> None:
    rank = int(env["RANK"])
    restarts_left = int(env["TORCHELASTIC_RESTART_COUNT"]) < int(env["TORCHELASTIC_MAX_RESTARTS"])
    reporter.tell("spawned", rank=rank, pid=worker.pid)
    real_poll = worker.poll
    reported = False

    def poll() -> int | None:
        nonlocal reported
        code = real_poll()
        if code is None or (code != 0 and restarts_left and not _holding):
            return code  # the user has asked torchrun itself to retry
        if not reported:
            reported = True
            quietly(lambda: reporter.tell("ended", rank=rank, code=code))
        return None if code != 0 or _holding else 0

    worker.poll = poll  # type: ignore[method-assign]
