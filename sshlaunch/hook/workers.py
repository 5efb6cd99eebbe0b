"""Inside a worker: reports what only torch's own functions get to see."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from . import reporter
from .process import quietly


def watch_spawn(spawn: ModuleType) -> None:
    """Reports a spawned worker's exception, which torch.multiprocessing keeps to itself."""
    run_worker = spawn._wrap

    @functools.wraps(run_worker)
    def run_reporting_worker(function: Any, *rest: Any) -> Any:
        def reporting(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                quietly(reporter.report, error)
                raise

        return run_worker(reporting, *rest)

    vars(spawn).update(_wrap=run_reporting_worker)


def watch_process_group(c10d: ModuleType) -> None:
    """Reports the process group that this process asks for, gets and leaves."""
    rendezvous, update_default_group = c10d.rendezvous, c10d._update_default_pg

    @functools.wraps(rendezvous)
    def reporting_rendezvous(*arguments: Any, **options: Any) -> Any:
        quietly(_joining, *arguments[:3])
        return rendezvous(*arguments, **options)

    @functools.wraps(update_default_group)
    def reporting_update(group: Any) -> Any:
        quietly(_changed, group)
        return update_default_group(group)

    vars(c10d).update(rendezvous=reporting_rendezvous, _update_default_pg=reporting_update)


def _joining(url: str, rank: int = -1, size: int = -1) -> None:
    if url.startswith("env://"):
        url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    reporter.tell(
        "joining",
        url=url.partition("?")[0],
        rank=rank if rank >= 0 else int(os.environ["RANK"]),
        size=size if size >= 0 else int(os.environ["WORLD_SIZE"]),
    )


def _changed(group: Any) -> None:
    if group is None:
        reporter.tell("left")
    else:
        reporter.tell("world", rank=group.rank(), size=group.size())
