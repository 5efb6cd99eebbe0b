"""Inside torchrun: reports each worker's end at once, and holds torchrun's reaction back.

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

_holding = False


def watch(launcher: Any) -> None:
    surround(launcher, "launch_agent", _begin, lambda _: reporter.tell("met"))
    surround(launcher.LocalElasticAgent, "_start_workers", lambda *_: reporter.tell("met"))


def _begin(config: Any, entry: object, words: list[object], *_: Any, **__: Any) -> None:
    claim("")  # its workers are ranks, whatever it was taken for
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
            lambda handler, args, env: started.update(env),
            lambda worker: _watch_worker(worker, started),
        )
    scripts = (word for word in map(str, words) if word.endswith(".py"))
    reporter.tell(
        "waiting",
        backend=config.rdzv_backend,
        sizes=[config.min_nodes, config.max_nodes],
        rank=config.rdzv_configs.get("rank"),
        run_id=config.run_id if config.rdzv_backend != "static" else "",
        program=f"-m {words[2]}" if list(words[1:2]) == ["-m"] else next(scripts, ""),
        **wiring.locate(config.rdzv_endpoint),
    )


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
