"""The sessions of `push` and `pull`, and how long each tries to come back after a break."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sshlaunch.hosts.session import HostSession, Loss
from sshlaunch.notice import Notice, Say
from sshlaunch.remote.tally import Tally
from sshlaunch.wire.errors import LoginRefused, Unreachable

T = TypeVar("T")

SILENCE_SECONDS = 20.0
REDIAL_SECONDS = 30.0
MOST_BREAKS = 3  # in a row, with nothing copied between them


async def persist(
    session: HostSession, tally: Tally, say: Say, work: Callable[[], Awaitable[T]]
) -> T:
    """Run `work`. If the link breaks, connect again and run it again."""
    breaks, sent, give_up = 0, tally.sent, 0.0

    async def on_loss(loss: Loss) -> None:
        nonlocal breaks, sent, give_up
        error = loss.error
        if not (isinstance(error, Unreachable) and (loss.was_linked or breaks)):
            raise error
        if loss.was_linked:
            breaks, sent = (breaks + 1 if sent == tally.sent else 1), tally.sent
            if breaks > MOST_BREAKS:
                raise error
            say(Notice("info", f"{session.name}: {error.message}; connecting again"))
            give_up = time.monotonic() + REDIAL_SECONDS
        elif isinstance(error, LoginRefused) or time.monotonic() > give_up:
            hint = "run the same command again to resume the copy"
            raise Unreachable(f"lost: {error.message}", hint)
        else:
            await asyncio.sleep(1.0)

    return await session.persist(work, on_loss)
