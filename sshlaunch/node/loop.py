"""A small event loop. Importing asyncio would take longer than the rest of the agent's start."""

from __future__ import annotations

import _thread
import os
import select
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ..wire.link import Handler, Q, R, Reply


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], object]] = {}
        self._timers: list[tuple[float, Callable[[], object]]] = []
        self._posted: list[Callable[[], object]] = []
        self.running = True
        woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self.on_readable(woken, lambda: os.read(woken, 4096))

    def on_readable(self, fd: int, callback: Callable[[], object] | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callable[[], object] | None) -> None:
        self._watch(self._writers, fd, callback)

    def on_signal(self, number: int, callback: Callable[[], object]) -> None:
        signal.signal(number, lambda *_: self.post(callback))

    def later(self, delay: float, callback: Callable[[], object]) -> None:
        self._timers.append((time.monotonic() + delay, callback))

    def post(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the loop soon. Safe from threads and signal handlers."""
        self._posted.append(callback)
        try:
            os.write(self._wake, b"\0")
        except BlockingIOError:
            return

    def drive(self, steps: Iterator[float]) -> None:
        """Run a generator, which yields the seconds that it wants to sleep."""
        delay = next(steps, None)
        if delay is not None:
            self.later(delay, lambda: self.drive(steps))

    def in_thread(self, work: Callable[[], R], done: Reply[R]) -> None:
        """Call `done` on the loop with what `work` returns, or with the exception it raises."""
        _thread.start_new_thread(self.run_and_report, (work, done))

    def threaded(self, answer: Callable[[Q], R]) -> Handler[Q, R]:
        """Make a handler that answers each request from a thread of its own."""
        return lambda request, reply: self.in_thread(lambda: answer(request), reply)

    def run_and_report(self, work: Callable[[], R], done: Reply[R]) -> None:
        outcome: R | Exception
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        self.post(lambda: done(outcome))

    def stop(self) -> None:
        self.running = False

    def run(self) -> None:
        while self.running:
            wait = None
            if self._timers:
                wait = max(0.0, min(when for when, _ in self._timers) - time.monotonic()) * 1000
            for fd, events in self._poll.poll(wait):
                if events & ~select.POLLOUT and fd in self._readers:
                    self._readers[fd]()
                if events & ~select.POLLIN and fd in self._writers:
                    self._writers[fd]()
            now = time.monotonic()
            due = [callback for when, callback in self._timers if when <= now]
            self._timers = [timer for timer in self._timers if timer[0] > now]
            for callback in due:
                callback()
            while self._posted:
                self._posted.pop(0)()

    def _watch(
        self, table: dict[int, Callable[[], object]], fd: int, callback: Callable[[], object] | None
    ) -> None:
        if callback:
            table[fd] = callback
        elif table.pop(fd, None) is None:
            return
        events = select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers)
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)


class Worker:
    """A thread that answers requests one after the other, while the loop goes on."""

    def __init__(self, loop: Loop) -> None:
        from queue import SimpleQueue

        self._loop = loop
        self._waiting: SimpleQueue[tuple[Callable[[], Any], Reply[Any]]] = SimpleQueue()
        _thread.start_new_thread(self._run, ())

    def in_order(self, answer: Callable[[Q], R]) -> Handler[Q, R]:
        return lambda request, reply: self._waiting.put((lambda: answer(request), reply))

    def _run(self) -> None:
        while True:
            self._loop.run_and_report(*self._waiting.get())
