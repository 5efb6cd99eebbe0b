"""Shows a server's banner if the login then waits, as when Tailscale SSH asks to open a link.

Most banners are legal notices, which nobody wants to read once for each host. So a banner is shown
only when no login has made progress for a while. A launcher that is only busy shows none.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Iterator

from sshlaunch.notice import Notice, Say
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.reasons import LINK, printable
from sshlaunch.ssh.terminal import Terminal

QUIET_SECONDS = 2.0
BROWSER_SECONDS = 120.0  # added to the timeout, for the user to follow a link
LONGEST = 2000  # characters
_NOTE_OF_SSH = re.compile(r"Warning: Permanently added .*\n")


class Banner:
    """What the server has said during one login."""

    def __init__(self, owner: Banners, pipe: CommandPipe, host: str) -> None:
        self.pipe = pipe
        self.host = host
        self.unseen = ""
        self._owner = owner
        self._ended = self._extended = False
        self._extension = contextlib.ExitStack()

    def add(self, text: str) -> None:
        if text and not self._ended:
            self.unseen = (self.unseen + printable(text))[-LONGEST:]
            self.pipe.banner = self.unseen.strip() or self.pipe.banner
            self._owner.start_over()

    def add_stderr(self, data: bytes) -> None:
        self.add(_NOTE_OF_SSH.sub("", data.decode(errors="replace")))

    def take(self) -> str:
        """The text that has not been shown yet. The caller shows it."""
        text, self.unseen = self.unseen.strip(), ""
        return text

    def allow_time_for_browser(self) -> None:
        """Extend the timeout only once, so a server cannot keep a login open with more links."""
        if not self._extended:
            self._extended = self.pipe.prompted = True
            self._extension.enter_context(self.pipe.deadline.paused())
            timer = asyncio.get_running_loop().call_later(BROWSER_SECONDS, self._extension.close)
            self._extension.callback(timer.cancel)

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self.unseen = self.pipe.banner = ""
            self._extension.close()
            self._owner.start_over()


class Banners:
    """The banners of all of a dialer's logins that are under way."""

    def __init__(self, terminal: Terminal, say: Say) -> None:
        self._terminal = terminal
        self._say = say
        self._banners: list[Banner] = []
        self._shown: set[tuple[str, ...]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False

    @contextlib.contextmanager
    def watching(self, pipe: CommandPipe, host: str) -> Iterator[Banner]:
        banner = Banner(self, pipe, host)
        self._banners.append(banner)
        try:
            yield banner
        finally:
            self._banners.remove(banner)
            banner.end()

    def stop(self) -> None:
        self._stopped = True

    def start_over(self) -> None:
        """Restart the quiet timer, because some login has made progress."""
        if self._timer:
            self._timer.cancel()
        if any(banner.unseen for banner in self._banners):
            self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, self._show)

    def _show(self) -> None:
        if self._terminal.is_asking:
            self.start_over()
            return
        for banner in self._banners:
            text = banner.take()
            links = tuple(LINK.findall(text))
            # The wording may differ between hosts. Show another banner only if its links are new.
            if not text or self._stopped or links in self._shown:
                continue
            self._shown.add(links)
            quoted = "".join(f"\n  | {line.rstrip()}" for line in text.splitlines())
            message = f"sshlaunch: the login to {banner.host} is waiting. The host says:{quoted}"
            if not self._terminal.tell(message):
                self._say(Notice("detail", message))
            elif links:
                banner.allow_time_for_browser()
