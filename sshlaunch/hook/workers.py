"""Observes a rank: its GPUs, its process group, and the processes that it starts."""

from __future__ import annotations

import functools
import os
import sys

from ..wire.hook import JoinedGroup, Leaving, Met, Unblocked, Unwinding, Waiting
from . import errors, progress, reporter, training, wiring
from .process import quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.status import Meeting


def watch_cuda(call_at_start: Any) -> Any:
    """Report CUDA_VISIBLE_DEVICES when CUDA starts, because only its value then has an effect."""
    if "_SSHLAUNCH_PARENT" in os.environ or "_SSHLAUNCH_GPUS" in os.environ:
        call_at_start(lambda: quietly(reporter.mention_gpus))
    return call_at_start


def watch_spawned(run_worker: Any) -> Any:
    """Report a spawned worker's exception, which torch.multiprocessing keeps to itself."""

    @functools.wraps(run_worker)
    def run_reporting_worker(function: Any, *rest: Any) -> Any:
        def reporting(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                quietly(reporter.report, error)
                raise
            finally:
                quietly(training.look_again)

        return run_worker(reporting, *rest)

    return run_reporting_worker


def watch_loader(run_worker: Any) -> Any:
    """Let the agent ask a DataLoader's worker for its stack."""

    def connect(*_: Any, **__: Any) -> None:
        reporter.connect(None, loads_for=sys.modules["multiprocessing"].parent_process().pid)

    return surround(run_worker, connect)


def watch_rendezvous(meet: Any) -> Any:
    return surround(meet, _joining, unless=training.is_in_ray)


def watch_meeting(meet: Any) -> Any:
    return surround(meet, after=lambda _: reporter.tell(Met()))


def watch_default_group(update: Any) -> Any:
    return surround(update, _changed)


def watch_teardown(destroy: Any) -> Any:
    return surround(destroy, _leaving, lambda _: reporter.tell(Unblocked()))


def _joining(url: str, rank: int = -1, size: int = -1, **_: Any) -> None:
    store = wiring.locate_store(url)
    size = size if size >= 0 else int(os.environ["WORLD_SIZE"])
    rank = rank if rank >= 0 else int(os.environ["RANK"])
    about: Meeting = {"backend": "worker", "sizes": [size, size], "rank": rank}
    reporter.tell(Waiting(meeting={**about, **store, **reporter.about_program()}))
    reporter.mention_gpus()


def _changed(group: Any) -> None:
    training.begin_anew()
    quietly(progress.begin_anew, group is None)
    if group is None:
        reporter.tell(Leaving())
    elif not training.is_in_ray():
        reporter.tell(JoinedGroup(rank=group.rank(), size=group.size()))


def _leaving(group: object = None) -> None:
    """Report an error in flight, because NCCL's teardown may deadlock with the other ranks."""
    quietly(training.look_again)
    if group is None:
        reporter.tell(Leaving())
    error = sys.exc_info()[1]
    has_failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
    if error and has_failed and not reporter.will_be_retried():
        reporter.tell(Unwinding(error={**errors.describe(error), "in_flight": True}))
