"""Reports who steps an optimizer, in which process group, and whether anything is exchanged.

In a healthy job, all of this is known after the first step. Later steps are only counted.
"""

from __future__ import annotations

import atexit
import sys

from ..wire.hook import Stepped, SteppedElsewhere
from . import reporter
from .process import quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..wire.status import Trainer

# These exchange gradients without torch's process group.
OTHER_CHANNELS = ("horovod", "torchft", "hivemind", "mpi4py")

all_steps = 0
_replays = 0
_is_compiling: Callable[[], bool] = (
    bool  # torch.compile traces our code, which must then do nothing
)
_is_settled = False
_steps = 0
_has_exchanged = False
_barriers = 0  # how many of the collectives were barriers, which carry no data
_told: Trainer = {}


def watch_compiler(is_compiling: Any) -> Any:
    global _is_compiling
    _is_compiling = is_compiling
    return is_compiling


def count_steps(register: Any) -> Any:
    def after_step(optimizer: object, arguments: object, options: object) -> None:
        global all_steps
        if not _is_compiling():
            all_steps += 1
            if not _is_settled:
                quietly(_count_step)

    register(after_step)
    atexit.register(quietly, look_again)
    return register


def count_replays(replay: Any) -> Any:
    def count(_: object) -> None:
        global _replays
        _replays += 1

    return surround(replay, after=count, unless=lambda: _is_compiling())


def count_barriers(barrier: Any) -> Any:
    def count(sign: int) -> None:
        global _barriers
        if not _has_exchanged:
            _barriers += sign * _count_collectives()

    return surround(
        barrier, lambda *_, **__: count(-1), lambda _: count(1), lambda: _is_compiling()
    )


def watch_first_exchange(check_tensors: Any) -> Any:
    """Each function that moves tensors checks them. That is the only sign of send and recv."""

    def note(*_: Any, **__: Any) -> None:
        global _has_exchanged
        setattr(_c10d(), check_tensors.__name__, check_tensors)
        _has_exchanged = True
        look_again()

    return surround(check_tensors, note, unless=lambda: _is_compiling())


def count_work() -> int:
    """A CUDA graph may replay a whole step, and then the optimizer is not called."""
    return all_steps + _replays


def begin_anew() -> None:
    """Start counting again, because the default process group has changed."""
    global _is_settled, _steps
    _is_settled, _steps = False, 0


def look_again() -> None:
    """Report again. Not every step is checked, so the latest steps may have exchanged data."""
    if _steps and not _is_settled:
        _report()


def is_grouped() -> bool:
    return bool(_c10d() and _c10d().is_initialized())


def is_in_ray() -> bool:
    """Ray's driver decides how its actors work together, and they may well train apart."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return bool(getattr(worker, "connected", False))


def world_size() -> int:
    return int(_c10d().get_world_size())


def backends() -> list[Any]:
    """Return the backends of all groups that move data, once for each kind of device."""
    groups = [group for group, (name, *_) in list(_c10d()._world.pg_map.items()) if name != "fake"]
    return [group._get_backend(device) for group in groups for device in group._device_types]


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def _count_step() -> None:
    global _steps
    _steps += 1
    if _steps & (_steps - 1) == 0:
        _report()


def _report() -> None:
    global _is_settled, _has_exchanged, _told
    rank, size = (_c10d().get_rank(), world_size()) if is_grouped() else (0, 1)
    rpc = sys.modules.get("torch.distributed.rpc.api")
    has_channel = any(name in sys.modules for name in OTHER_CHANNELS) or is_in_ray()
    if has_channel or (rpc and rpc._is_current_rpc_agent_set()):
        _is_settled = True
        reporter.tell(SteppedElsewhere())
        return
    if size > 1 and not _has_exchanged:
        _has_exchanged = True  # stays True for a backend that does not count its calls
        quietly(_look_for_exchanges)
    _is_settled = size == 1 or _has_exchanged
    facts: Trainer = {"rank": rank, "size": size, "is_grouped": is_grouped()}
    # One step without an exchange may be a trial, unless accelerate says it is not distributed.
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    is_sure = bool(state and state._shared_state.get("distributed_type") == "NO")
    facts.update({"is_mute": not _is_settled and (is_sure or _steps > 1), "is_sure": is_sure})
    if facts != _told:
        _told = facts
        reporter.tell(Stepped(trainer={**facts, **reporter.about_program()}))
        reporter.mention_gpus()


def _look_for_exchanges() -> None:
    global _has_exchanged
    _has_exchanged = _count_collectives() > _barriers


def _count_collectives() -> int:
    found = backends()
    if not found:
        raise NotImplementedError
    return sum(backend._get_sequence_number_for_group() for backend in found)
