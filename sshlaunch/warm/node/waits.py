"""Shortens two of torch's own waits, each of which would take longer than a whole warm launch."""

from __future__ import annotations

import _socket
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STORE_SECONDS = 1.0


def wait_for_store(host: str, port: str) -> None:
    """Wait until rank 0 listens. torch itself would sleep up to a second between its tries."""
    family, _, _, _, address = _socket.getaddrinfo(host.encode(), port, 0, _socket.SOCK_STREAM)[0]
    deadline = time.monotonic() + STORE_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        trial = _socket.socket(family)
        try:
            trial.settimeout(left)
            trial.connect(address)
            return
        except ConnectionRefusedError:
            time.sleep(0.003)
        finally:
            trial.close()


class WakingClock:
    """Replaces `time` in torchrun's polling loop, so that a sleep ends when a worker exits."""

    def sleep(self, seconds: float) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            signal.sigtimedwait([signal.SIGCHLD], seconds)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)
