"""Runs inside torchrun: reports each worker's exit at once, and stops torchrun from reacting.

Left alone, torchrun reports a death up to 30 s late and as status 1, signals the other workers a
second time, and cuts their checkpoints short.
"""

from __future__ import annotations

import os
import sys

from . import reporter, wiring
from .process import claim, quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from typing import Any

LEAVING_SECONDS = 1.0

_holding = False
_clock: Any = None


def watch(launcher: Any) -> None:
    surround(launcher, "launch_agent", _begin, lambda _: reporter.tell("met"))
    agents: list[Any] = []
    surround(
        launcher.LocalElasticAgent,
        "_exit_barrier",
        agents.append,
        lambda _: _see_others_leave(agents.pop()),
    )
    surround(launcher.LocalElasticAgent, "_start_workers", lambda *_: reporter.tell("met"))


def _begin(config: Any, entry: object, words: list[object], *_: Any, **__: Any) -> None:
    claim("")  # torchrun is not a rank, even if it inherited RANK; its workers are
    reporter.orders.update(hold=_hold, leave=lambda: os._exit(1))
    typed = os.environ.pop("_SSHLAUNCH_TYPED", " ".join(wiring.typed))
    reporter.tell("torchrun", flags=typed)
    quietly(wiring.fit_c10d, config)
    handler = sys.modules["torch.distributed.elastic.multiprocessing.api"].SubprocessHandler
    if not hasattr(handler._popen, "__wrapped__"):
        started: dict[str, str] = {}
        surround(
            handler,
            "_popen",
            lambda handler, args, env: started.update(_count_restarts(env)),
            lambda worker: _watch_worker(worker, started),
        )
    scripts = (word for word in map(str, words) if word.endswith(".py"))
    place = wiring.locate(config.rdzv_endpoint)
    reporter.tell(
        "waiting",
        backend=config.rdzv_backend,
        sizes=[config.min_nodes, config.max_nodes],
        rank=config.rdzv_configs.get("rank"),
        run_id=config.run_id if config.rdzv_backend != "static" else "",
        program=f"-m {words[2]}" if list(words[1:2]) == ["-m"] else next(scripts, ""),
        **place,
    )
    if reporter.is_fork:
        _shorten_waits(config, place)


def _count_restarts(env: dict[str, str]) -> dict[str, str]:
    """Add our restarts to torchrun's, since a script may resume only if the count is above 0."""
    names = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")
    count, most = (int(env.get(name, 0)) for name in names)
    attempt, most_attempts = map(int, env.get("_SSHLAUNCH_RESTARTS", "0 0").split())
    env[reporter.RETRIED] = "1" * (count < most)
    counts = attempt * (most + 1) + count, most_attempts * (most + 1) + most
    env.update(zip(names, map(str, counts)))
    return env


def _shorten_waits(config: Any, place: dict[str, Any]) -> None:
    global _clock
    from .warm import waits

    _clock = waits.WakingClock()
    vars(sys.modules["torch.distributed.elastic.agent.server.api"])["time"] = _clock
    is_static = config.rdzv_backend == "static"
    if place["port"] and (config.rdzv_configs.get("rank") if is_static else not place["is_here"]):
        waits.wait_for_store(place["host"], place["port"])


def _see_others_leave(agent: Any) -> None:
    """Let the node with the store leave last. Otherwise the other nodes log a long error."""
    import time

    group, store = agent._worker_group, agent._store
    if group.spec.rdzv_handler.get_backend() != "static":
        time.sleep(LEAVING_SECONDS / 10 * reporter.is_fork)  # any node may have the store
    elif group.group_rank:
        store.set(f"sshlaunch/left/{group.group_rank}", "")
    elif reporter.is_fork:  # only a fork needs to wait; a cold process exits slowly enough
        keys = [f"sshlaunch/left/{rank}" for rank in range(1, group.group_world_size)]
        deadline = time.monotonic() + LEAVING_SECONDS
        while keys and not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.001)


def _hold() -> None:
    global _holding
    _holding = True


def _watch_worker(worker: subprocess.Popen[bytes], env: dict[str, str]) -> None:
    rank = int(env["RANK"])
    restarts_left = reporter.will_be_retried(env)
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
    if _clock:
        _clock.watch(worker.pid)
