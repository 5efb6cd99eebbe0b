"""Runs inside a worker: wraps torch's functions, and reports what happens in them."""

from __future__ import annotations

import itertools
import os
import sys

from . import exceptions, loopback, progress, reporter, training, wiring
from .process import quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_cuda(cuda: Any) -> None:
    """Report CUDA_VISIBLE_DEVICES when CUDA starts, because only its value then has an effect."""
    if "_SSHLAUNCH_PARENT" in os.environ or "_SSHLAUNCH_GPUS" in os.environ:
        cuda._lazy_call(lambda: quietly(reporter.mention_gpus))


def watch_spawn(spawn: Any) -> None:
    """Reports a spawned worker's exception, which torch.multiprocessing keeps to itself."""
    import functools

    run_worker = spawn._wrap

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

    spawn._wrap = run_reporting_worker


def watch_process_group(c10d: Any) -> None:
    """Reports the process group that this process asks for, gets and leaves."""
    _keep_groups_apart(c10d)
    surround(c10d, "rendezvous", _joining)
    surround(c10d, "init_process_group", after=lambda _: reporter.tell("met"))
    surround(c10d, "_update_default_pg", _changed)
    surround(c10d, "destroy_process_group", _leaving, _has_left)
    training.watch_exchanges(c10d)
    reporter.orders["watch"] = progress.watch
    if loopback.is_wanted() or "_SSHLAUNCH_PARENT" in os.environ:  # a warm one serves any launch
        loopback.confine_store()


def _keep_groups_apart(c10d: Any) -> None:
    """Give each new process group its own keys in the store, as a Hydra multirun needs.

    torchrun's store outlives a group, and the next group would hang on the old addresses in it.
    """
    meet, rounds = c10d.rendezvous, itertools.count()

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        meetings = meet(url, rank, world_size, **options)
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_everyone = url == "env://" and str(world_size) in ("-1", os.environ.get("WORLD_SIZE"))
        turn = is_torchruns and is_everyone and next(rounds)
        if not turn:
            return meetings
        return ((c10d.PrefixStore(f"round{turn}", store), *rest) for store, *rest in meetings)

    c10d.rendezvous = rendezvous


def _joining(url: str, rank: int = -1, size: int = -1, **_: Any) -> None:
    scheme, _slashes, place = url.partition("?")[0].partition("://")
    if scheme == "env":
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    elif scheme != "tcp":
        return
    size = size if size >= 0 else int(os.environ["WORLD_SIZE"])
    rank = rank if rank >= 0 else int(os.environ["RANK"])
    store = wiring.locate(place)
    reporter.tell(
        "waiting",
        backend="worker",
        sizes=[size, size],
        rank=rank,
        **store,
        **reporter.about_program(),
    )
    reporter.mention_gpus()
    if reporter.is_fork and rank and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        from .warm.waits import wait_for_store

        wait_for_store(store["host"], store["port"])


def _changed(group: Any) -> None:
    training.begin_anew()
    quietly(progress.begin_anew)
    if group is None:
        reporter.tell("left")
    else:
        reporter.tell("world", rank=group.rank(), size=group.size())


_is_unwinding = False


def _leaving(group: object = None) -> None:
    """Report a fatal error before NCCL's teardown, which may deadlock with the other ranks."""
    global _is_unwinding
    quietly(training.look_again)
    if group is None:
        reporter.tell("left")
    error = sys.exc_info()[1]
    has_failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
    if error and has_failed and not reporter.will_be_retried() and exceptions.is_fatal(error):
        _is_unwinding = True
        reporter.tell("error", **exceptions.describe(error), in_flight=True, is_fatal=True)


def _has_left(_: object) -> None:
    global _is_unwinding
    if _is_unwinding:
        _is_unwinding = False
        reporter.tell("unblocked")
