"""Observes torchrun: its flags, its rendezvous, and each worker's exit.

torchrun itself reports a worker's death up to 30 s late, and always as status 1.
"""

from __future__ import annotations

import os
import sys

from ..wire.hook import (
    HoldWorkers,
    LeaveWorkers,
    Met,
    TorchrunBegan,
    TorchrunRefused,
    Waiting,
    WorkerEnded,
    WorkerSpawned,
)
from . import reporter, wiring
from .process import claim, quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.status import Meeting

OTHER_FLAGS = ("standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id")

is_running = False  # other programs may use torchrun's classes too
is_holding = False  # the agent is stopping the job
running: dict[int, tuple[int, bool]] = {}  # by pid: the rank, and whether torchrun would retry it
reported: set[int] = set()  # the workers whose exit is final


def watch_flag(read_flag: Any) -> Any:
    def note(action: Any, parser: Any, flags: Any, value: Any, name: str) -> None:
        if action.dest in wiring.NAMES + OTHER_FLAGS:
            wiring.typed.append(name if action.dest == "standalone" else f"{name} {value}")

    return surround(read_flag, note)


def watch_refusal(refuse: Any) -> Any:
    def note(parser: Any, message: str) -> None:
        modules = {type(action).__module__ for action in parser._actions}
        if "torch.distributed.argparse_util" in modules and "--version" not in sys.argv:
            reporter.tell(TorchrunRefused(text=message))

    return surround(refuse, note)


def watch_launch(launch: Any) -> Any:
    return surround(launch, _begin, lambda _: reporter.tell(Met()))


def watch_workers(start_worker: Any) -> Any:
    started: dict[str, str] = {}

    def note(handler: Any, args: Any, env: dict[str, str]) -> None:
        count, most = env["TORCHELASTIC_RESTART_COUNT"], env["TORCHELASTIC_MAX_RESTARTS"]
        env[reporter.RETRIED] = "1" * (int(count) < int(most))
        started.update(env)

    return surround(
        start_worker, note, lambda worker: _watch_worker(worker, started), lambda: not is_running
    )


def poll(worker: Any) -> int | None:
    """Return a worker's exit code, and report it unless torchrun is to try again."""
    code: int | None = type(worker).poll(worker)
    if code is not None and worker.pid in running:
        rank, will_be_retried = running.pop(worker.pid)
        if code == 0 or is_holding or not will_be_retried:
            reported.add(worker.pid)
            quietly(lambda: reporter.tell(WorkerEnded(rank=rank, code=code)))
    return code


def _begin(config: Any, entry: object, words: list[object], *_: Any, **__: Any) -> None:
    global is_running
    is_running = True
    claim("")  # torchrun is not a rank, even if it inherited RANK; its workers are
    reporter.orders.add(
        HoldWorkers.heard_by(lambda _: _hold()), LeaveWorkers.heard_by(lambda _: os._exit(1))
    )
    reporter.tell(TorchrunBegan(flags=os.environ.pop("_SSHLAUNCH_TYPED", " ".join(wiring.typed))))
    scripts = (word for word in map(str, words) if word.endswith(".py"))
    meeting: Meeting = {
        "backend": config.rdzv_backend,
        "sizes": [config.min_nodes, config.max_nodes],
        "rank": config.rdzv_configs.get("rank"),
        "run_id": config.run_id if config.rdzv_backend != "static" else "",
        "program": f"-m {words[2]}" if list(words[1:2]) == ["-m"] else next(scripts, ""),
        **wiring.locate(config.rdzv_endpoint),
    }
    reporter.tell(Waiting(meeting=meeting))


def _hold() -> None:
    global is_holding
    is_holding = True


def _watch_worker(worker: Any, env: dict[str, str]) -> None:
    running[worker.pid] = int(env["RANK"]), reporter.will_be_retried(env)
    reporter.tell(WorkerSpawned(rank=int(env["RANK"]), pid=worker.pid))
    vars(worker).setdefault("poll", lambda: poll(worker))  # unless `repairs.hide_exits` calls it
