"""Subprocesses whose output goes to callbacks.

asyncio's subprocesses cost one more thread or descriptor each, and they do not end while a daemon
holds their pipes.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import STDERR_TAIL_BYTES, CommandPipe

_READ_BYTES = 1 << 18


class Sink(Protocol):
    def got_stdout(self, data: bytes) -> None: ...

    def got_stderr(self, data: bytes) -> None: ...

    def close(self) -> None:
        """Stdout has ended."""


class Collector:
    """A Sink that keeps the end of stderr, for a child whose stdout is read elsewhere."""

    stderr = ""

    def got_stdout(self, data: bytes) -> None: ...

    def got_stderr(self, data: bytes) -> None:
        self.stderr = (self.stderr + data.decode(errors="replace"))[-STDERR_TAIL_BYTES:]

    def close(self) -> None: ...


class Child:
    """Runs in a session of its own, out of reach of the terminal's Ctrl-C and hang-up.

    With `over`, both stdin and stdout are that socket, and the caller looks after its other end.
    `one_socket` saves a descriptor, but then stdout ends only when stdin is closed too.
    """

    def __init__(
        self,
        argv: Sequence[str],
        sink: Sink,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        *,
        one_socket: bool = False,
        over: socket.socket | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sink = sink
        self._unsent = bytearray()
        self._input = self._output = -1
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def own(pair: Sequence[int]) -> tuple[int, int]:
                ours.callback(os.close, pair[0])
                theirs.callback(os.close, pair[1])
                os.set_blocking(pair[0], False)
                return pair[0], pair[1]

            if over:
                stdin = stdout = over.fileno()
            elif one_socket:
                self._input, stdin = own([end.detach() for end in socket.socketpair()])
                self._output, stdout = self._input, stdin
            else:
                self._input, stdin = own(os.pipe()[::-1])
                self._output, stdout = own(os.pipe())
            self._errors, stderr = own(os.pipe())
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=caller().env if env is None else env,
                cwd=cwd or caller().folder,
                start_new_session=True,
            )
            self._descriptors = ours.pop_all()
        self._loop.add_reader(self._errors, self.read_stderr)
        self.resume_reading()

    def write(self, data: bytes) -> None:
        if self._input < 0:
            return
        idle = not self._unsent
        self._unsent += data
        if idle:
            self._flush()
            if self._unsent:
                self._loop.add_writer(self._input, self._flush)

    def hold(self, held: bool) -> None:
        (self.pause_reading if held else self.resume_reading)()

    def pause_reading(self) -> None:
        if self._output >= 0:
            self._loop.remove_reader(self._output)

    def resume_reading(self) -> None:
        if self._output >= 0:
            self._loop.add_reader(self._output, self._read_stdout)

    def read_stderr(self) -> None:
        if self._errors >= 0 and self._read(self._errors, self._sink.got_stderr):
            self._loop.remove_reader(self._errors)

    def close_pipes(self) -> None:
        self.pause_reading()
        if self._input >= 0:
            self._loop.remove_writer(self._input)
        if self._errors >= 0:
            self._loop.remove_reader(self._errors)
        self._input = self._output = self._errors = -1
        self._descriptors.close()

    def kill(self, *, group: bool) -> None:
        if self._process.returncode is None:  # not reaped, so no other process has its pid
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if group else os.kill)(self._process.pid, signal.SIGKILL)

    def end(self, owner: CommandPipe, *, group: bool = True) -> None:
        """Kill the child now. `owner.gone()` waits until the child has been reaped."""
        self.kill(group=group)
        self.close_pipes()
        owner.tasks.start(self.reap(5.0))

    async def reap(self, patience: float) -> int | None:
        """Its exit status, or None if it still runs after `patience` seconds."""
        give_up, pause = time.monotonic() + patience, 0.001
        while self._process.poll() is None and time.monotonic() < give_up:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        return self._process.returncode

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            return
        except OSError:  # the child has stopped reading, but its output must still be delivered
            self._unsent.clear()
        if not self._unsent:
            self._loop.remove_writer(self._input)

    def _read_stdout(self) -> None:
        if self._read(self._output, self._sink.got_stdout):
            self.pause_reading()
            self.read_stderr()
            self._sink.close()

    @staticmethod
    def _read(descriptor: int, deliver: Callable[[bytes], None]) -> bool:
        """Returns whether the stream has ended."""
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            return True
        if data:
            deliver(data)
        return not data


async def capture(pipe: CommandPipe, argv: Sequence[str]) -> tuple[int | None, str, str]:
    """Run a short command with an empty stdin. Returns its exit status, stdout and stderr."""
    collector, stdout = Collector(), b""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            child = Child(argv, collector, over=theirs)
        try:
            ours.setblocking(False)
            ours.shutdown(socket.SHUT_WR)
            while data := await asyncio.get_running_loop().sock_recv(ours, 1 << 16):
                stdout += data
            status = await child.reap(math.inf)
            child.read_stderr()
        finally:
            child.end(pipe)
    return status, os.fsdecode(stdout), collector.stderr
