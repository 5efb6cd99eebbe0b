"""Passes the launcher's input on: to a rank at a breakpoint, else to the rank of --stdin.

Nothing is read while nobody wants it, so a job in the background is not stopped for reading.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import select
import termios
import threading
import time
from typing import Any, Protocol

from sshlaunch.output.printer import Printer
from sshlaunch.ssh.caller import caller

READ_SIZE = 1 << 16

_terminal_settings: list[Any] = []  # saved while a line is being edited


def restore_terminal() -> None:
    """The job may end while the line editor has echo turned off."""
    with contextlib.suppress(termios.error, IndexError):
        termios.tcsetattr(0, termios.TCSANOW, _terminal_settings.pop())
        os.write(1, b"\n")


class TakesInput(Protocol):
    async def send_input(self, data: bytes, debugger: tuple[int, int] | None) -> None: ...


class Keyboard:
    def __init__(self, handle: TakesInput, printer: Printer) -> None:
        self._handle = handle
        self._printer = printer
        self._loop = asyncio.get_running_loop()
        self._caller = caller()
        self._forwarding = False
        self._wanted = threading.Event()
        printer.on_prompt = self._wanted.set
        if os.isatty(0) and printer.stdout.is_terminal and printer.stderr.is_terminal:
            printer.prompt = b""
        threading.Thread(target=self._pump, daemon=True).start()

    def forward_everything(self) -> None:
        self._forwarding = True
        self._wanted.set()

    def _pump(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            while self._forwarding or self._printer.prompting:
                is_edited = self._printer.prompting and self._printer.prompt is not None
                if self._must_wait():
                    time.sleep(0.1)
                elif is_edited or _has_input():
                    self._pass_on()

    def _must_wait(self) -> bool:
        """With --warm, the kernel would let a background job read input meant for the shell."""
        typed = self._caller
        return typed.terminal is not None and os.isatty(0) and not typed.is_in_foreground(0)

    def _pass_on(self) -> None:
        debugger = self._printer.debugger
        if debugger and self._printer.prompting:
            if (prompt := self._printer.prompt) is None:
                data = _read_line()
            else:
                self._printer.prompt = b""
                data = _edit_line(prompt)
            self._printer.prompting = False
            self._send(data, (debugger.node, debugger.rank))
        elif debugger:
            self._wanted.wait(0.05)  # the user typed before the next prompt appeared
        elif self._forwarding:
            data = _read(READ_SIZE)
            self._forwarding = bool(data)
            if os.isatty(0) and data.endswith(b"\n"):
                self._printer.user_pressed_enter()
            self._send(data, None)

    def _send(self, data: bytes, debugger: tuple[int, int] | None) -> None:
        sending = self._handle.send_input(data, debugger)
        try:
            asyncio.run_coroutine_threadsafe(sending, self._loop).result()
        except (RuntimeError, concurrent.futures.CancelledError):  # the job has ended
            self._forwarding = False


def _edit_line(prompt: bytes) -> bytes:
    """With readline loaded, `input` has history and the usual keys."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    try:
        _terminal_settings.append(termios.tcgetattr(0))
        return os.fsencode(input(os.fsdecode(prompt)) + "\n")
    except (EOFError, OSError, termios.error):
        return b""
    finally:
        _terminal_settings.clear()


def _read_line() -> bytes:
    """Read only one line per prompt, so that piped commands remain for a later breakpoint."""
    data = _read(1)
    while data and not data.endswith(b"\n") and (more := _read(1)):
        data += more
    return data


def _has_input() -> bool:
    try:
        return bool(select.select([0], [], [], 0.1)[0])
    except OSError:
        return True


def _read(size: int) -> bytes:
    try:
        return os.read(0, size)
    except OSError:
        return b""
