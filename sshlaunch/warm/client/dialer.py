"""Pipes through the connections that the daemon of --warm keeps.

For each pipe we hand the daemon one end of a socket pair. It answers there in lines of JSON, and
after the last of them the socket is the pipe. Without the daemon, we log in as a cold launch does.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from sshlaunch import errors
from sshlaunch.files import proc
from sshlaunch.notice import Notice
from sshlaunch.paths import code_stamp, daemon_path
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.tasks import in_thread, join
from sshlaunch.warm import forking
from sshlaunch.warm.client.daemon_link import ask_daemon, kill_daemon, start_daemon
from sshlaunch.wire import Refusal

FAREWELL_SECONDS = 1.0


class _Relayed(asyncio.Protocol):
    def __init__(self, pipe: CommandPipe, say: Callable[[Notice], None]) -> None:
        self.answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self.heard = time.monotonic()
        self._pipe = pipe
        self._say = say
        self._unread = b""

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        while not self.answer.done() and data:
            line, newline, data = (self._unread + data).partition(b"\n")
            self._unread = b"" if newline else line
            message = json.loads(line) if newline else {}
            if "say" in message:
                self._say(Notice(*message["say"]))
            elif message:
                self.answer.set_result(message)
        if data:
            self._pipe.got_stdout(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.answer.done():
            self.answer.set_result({})
        elif self.answer.result().get("is_relayed"):
            self._pipe.close()


class KeptDialer(BaseDialer):
    def __init__(self, spec: JobSpec, make_direct: Callable[[], BaseDialer]) -> None:
        super().__init__(spec.ssh.connect_timeout)
        self._spec = spec
        self._make_direct = make_direct
        self._direct: BaseDialer | None = None
        self._joining: asyncio.Task[None] | None = None
        self._daemon: socket.socket | None = None
        self._holders: dict[Host, str] = {}
        self._may_prompt = True
        self._has_given_up_a_login = False

    def holder_of(self, host: Host) -> str | None:
        return self._holders.get(host)

    def stop_prompting(self) -> None:
        self._may_prompt = False
        self._tell({"op": "stop_prompting"})
        if self._direct:
            self._direct.stop_prompting()

    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        with pipe.deadline.paused():  # the daemon has deadlines of its own
            self._joining = self._joining or self._tasks.start(self._join())
            await join(self._joining)
            self._holders.pop(host, None)
            answer = await self._ask_for(pipe, host, command) if self._daemon else {}
        if self._daemon and self._may_prompt and not answer:
            self._daemon.close()
            self._daemon = None
            self.say(Notice("info", "runs cold: the daemon has ended, or does not answer"))
        if "error" in answer:
            error: errors.LaunchError = getattr(errors, answer["kind"])(*answer["error"])
            error.temporary = answer["temporary"]
            raise error
        if answer.get("holder"):
            self._holders[host] = answer["holder"]
        if not answer.get("is_relayed"):
            await self._direct_dialer().connect(pipe, host, command)

    async def _ask_for(self, pipe: CommandPipe, host: Host, command: str) -> dict[str, Any]:
        """Ask the daemon for a pipe, and return its answer. Empty if the daemon has gone."""
        ours, theirs = socket.socketpair()
        with theirs:
            request = {
                "host": (host.host, host.user, host.port),
                "pythons": self._spec.agent_pythons(host),
            }
            self._tell({"op": "open", "command": command, **request}, theirs.fileno())
        relayed = _Relayed(pipe, lambda notice: self.say(notice))
        try:
            transport, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: relayed, sock=ours
            )
            pipe.on_close(transport.abort)
            while not (await asyncio.wait([relayed.answer], timeout=forking.FIRST_WAIT))[0]:
                self._check_on_daemon(time.monotonic() - relayed.heard)
        except asyncio.CancelledError:
            self._has_given_up_a_login = True
            raise
        pipe.send = transport.write
        return relayed.answer.result()

    def _check_on_daemon(self, silence: float) -> None:
        if self._daemon:
            with contextlib.suppress(OSError):
                is_stopped = proc.is_stopped(forking.peer_of(self._daemon))
                if is_stopped or silence > forking.PATIENCE:
                    kill_daemon(self._daemon)

    async def _join(self) -> None:
        spec, me = self._spec, caller()
        if sys.platform != "linux":
            self.say(Notice("info", "runs cold: --warm needs Linux"))
            return
        terminal = me.open_terminal()
        request = {
            "op": "launch",
            "stamp": code_stamp(),
            "surroundings": forking.surroundings("self"),
            "env": dict(me.env),
            "folder": os.getcwd() if os.path.exists("/proc/self/cwd/.") else None,
            "pid": me.pid or os.getpid(),
            "ssh": asdict(spec.ssh),
            "is_local": spec.local,
            "warm_for": spec.warm_for,
        }

        reasons: list[str] = []

        def find() -> socket.socket | None:
            for attempt in range(3):
                if attempt:
                    start_daemon()
                if answer := ask_daemon(request, [] if terminal is None else [terminal]):
                    if answer[1]["is_welcome"]:
                        return answer[0]
                    answer[0].close()  # that daemon is shutting down
                    reasons.append(answer[1]["why"])
            raise OSError(f"see {daemon_path('log')}")

        try:
            self._daemon = await in_thread(find)
            if reasons:
                self.say(Notice("info", f"runs cold: {reasons[0]}"))
        except (OSError, Refusal, subprocess.TimeoutExpired) as error:
            self.say(Notice("info", f"runs cold: the daemon does not start ({error})"))
        finally:
            if terminal is not None:
                os.close(terminal)

    def _tell(self, message: dict[str, Any], *fds: int) -> None:
        try:
            if self._daemon:
                forking.send(self._daemon, message, fds)
        except OSError as error:
            if self._daemon and isinstance(error, TimeoutError):
                kill_daemon(self._daemon)

    def _direct_dialer(self) -> BaseDialer:
        if self._direct is None:
            self._direct = self._make_direct()
            self._direct.say = lambda notice: self.say(notice)
            if not self._may_prompt:
                self._direct.stop_prompting()
        return self._direct

    async def _release(self) -> None:
        if self._direct:
            await self._direct.close()
        if daemon := self._daemon:
            self._daemon = None
            with daemon, contextlib.suppress(OSError):
                daemon.shutdown(socket.SHUT_WR)
                # If a prompt was open, wait for the daemon to turn the terminal's echo back on.
                if self._has_given_up_a_login:
                    daemon.settimeout(FAREWELL_SECONDS)
                    await in_thread(lambda: daemon.recv(1))
