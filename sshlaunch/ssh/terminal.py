"""Questions to the user, on the controlling terminal, one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import termios
from collections.abc import AsyncIterator

from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.reasons import printable

_POLL_SECONDS = 0.02  # kqueue cannot watch /dev/tty on macOS


class Terminal:
    """Asks the user. An answer is None if there is no terminal on which the user would see it."""

    def __init__(self) -> None:
        self.has_asked_for_secret = False
        self._turn = asyncio.Lock()
        self._stopped = False
        self._trust_all = False
        self._trusted: set[str] = set()
        self._secrets: dict[object, str] = {}

    @property
    def is_asking(self) -> bool:
        return self._turn.locked()

    def stop(self) -> None:
        self._stopped = True

    def tell(self, text: str) -> bool:
        """Print the text on the terminal. Return whether there was one."""
        descriptor = self._open()
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.write(descriptor, f"{printable(text).strip()}\n".encode())
            os.close(descriptor)
        return descriptor is not None

    async def ask(self, pipe: CommandPipe, prompt: str, echo: bool = False) -> str | None:
        async with self._my_turn(pipe):
            return await self._read(prompt, echo)

    async def secret(
        self, pipe: CommandPipe, prompt: str, about: object, tried: set[str]
    ) -> str | None:
        """Ask for a secret once, and remember it. Ask again if `tried` already holds the answer."""
        self.has_asked_for_secret = True
        async with self._my_turn(pipe):
            answer = self._secrets.get(about)
            if answer is None or (answer and answer in tried):
                self._secrets.pop(about, None)
                answer = await self._read(prompt, echo=False)
            if answer is not None:
                self._secrets[about] = answer
                tried.add(answer)
            return answer

    async def login_answer(
        self, pipe: CommandPipe, prompt: str, server: object, tried: set[str], echo: bool = False
    ) -> str | None:
        """Ask a login question. Remember a password for this server, but not a one-time code."""
        self.has_asked_for_secret = True
        if question := password_question(prompt):
            return await self.secret(pipe, prompt, (server, question), tried)
        return await self.ask(pipe, prompt, echo)

    async def trusts(self, pipe: CommandPipe, description: str, fingerprint: str) -> bool:
        """Ask about an unknown host key."""
        async with self._my_turn(pipe):
            prompt = f"{description}\nTrust it? (yes, no, or all for each new host of this job) "
            while not (self._trust_all or description in self._trusted):
                answer = await self._read(prompt, echo=True)
                word = (answer or "no").strip().lower()
                if word == "no":
                    return False
                if word == "yes" or answer == fingerprint:
                    self._trusted.add(description)
                self._trust_all = word == "all"
                prompt = "Please type yes, no or all: "
            return not self._stopped

    @contextlib.asynccontextmanager
    async def _my_turn(self, pipe: CommandPipe) -> AsyncIterator[None]:
        pipe.prompted = True
        with pipe.deadline.paused():
            async with self._turn:
                yield

    def _open(self) -> int | None:
        """The terminal, if we are its foreground job."""
        if self._stopped:
            return None
        descriptor = caller().open_terminal()
        if descriptor is None or caller().is_in_foreground(descriptor):
            return descriptor
        os.close(descriptor)
        return None

    async def _read(self, prompt: str, echo: bool) -> str | None:
        descriptor = self._open()
        if descriptor is None:
            return None
        line = b""
        try:
            before = termios.tcgetattr(descriptor)
            mode = list(before)
            mode[0] |= termios.ICRNL
            mode[3] = mode[3] & ~termios.ECHO | termios.ICANON | (termios.ECHO if echo else 0)
            termios.tcsetattr(descriptor, termios.TCSANOW, mode)
            try:
                # Drop what was typed before the question.
                termios.tcflush(descriptor, termios.TCIFLUSH)
                os.write(descriptor, printable(prompt).encode())
                line = await self._line(descriptor)
            finally:
                if caller().is_in_foreground(descriptor):
                    if not line:  # half a password must not reach the shell
                        termios.tcflush(descriptor, termios.TCIFLUSH)
                    termios.tcsetattr(descriptor, termios.TCSANOW, before)
                    if not (echo and line):
                        os.write(descriptor, b"\n")
        except (OSError, termios.error):
            return None
        finally:
            os.close(descriptor)
        return line.removesuffix(b"\n").decode(errors="replace") if line else None

    async def _line(self, descriptor: int) -> bytes:
        while not self._stopped and caller().is_in_foreground(descriptor):
            try:
                return os.read(descriptor, 4096)
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)
        return b""


def password_question(prompt: str) -> str | None:
    """The prompt's last line, if it asks for a password that can be used again."""
    question = prompt.rpartition("\n")[2].strip().lower()
    lasting = question.endswith("password:") and not re.search(r"one.time|\botp\b|new ", question)
    return question if lasting else None
