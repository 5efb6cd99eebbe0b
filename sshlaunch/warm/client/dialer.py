"""Pipes through the connections that the daemon of --warm keeps.

For each pipe we hand the daemon one end of a socket pair. Without the daemon, we log in as a cold
launch does.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import asdict

from sshlaunch.notice import Notice
from sshlaunch.paths import code_stamp, daemon_path
from sshlaunch.service import channel_on
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.tasks import ask, in_thread, join
from sshlaunch.warm import forking
from sshlaunch.warm.client.daemon_link import ask_daemon, kill_daemon
from sshlaunch.wire import local, warm
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.errors import Refused

FAREWELL_SECONDS = 1.0


class _Relayed(asyncio.Protocol):
    def __init__(self, pipe: CommandPipe) -> None:
        self._pipe = pipe

    def data_received(self, data: bytes) -> None:
        self._pipe.got_stdout(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipe.close()


class KeptDialer(BaseDialer):
    def __init__(self, spec: JobSpec, make_direct: Callable[[], BaseDialer]) -> None:
        super().__init__(spec.ssh.connect_timeout)
        self._spec = spec
        self._make_direct = make_direct
        self._direct: BaseDialer | None = None
        self._joining: asyncio.Task[None] | None = None
        self._daemon: LocalChannel | None = None
        self._warm_servers: dict[Host, str] = {}
        self._may_prompt = True
        self._has_given_up_a_login = False

    def warm_server_of(self, host: Host) -> str | None:
        return self._warm_servers.get(host)

    def stop_prompting(self) -> None:
        self._may_prompt = False
        if self._daemon:
            self._daemon.send(warm.StopPrompting())
        if self._direct:
            self._direct.stop_prompting()

    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        with pipe.deadline.paused():  # the daemon has deadlines of its own
            self._joining = self._joining or self._tasks.start(self._join())
            await join(self._joining)
            self._warm_servers.pop(host, None)
            answer = (
                await self._ask_for(self._daemon, pipe, host, command) if self._daemon else None
            )
        if self._daemon and self._may_prompt and not answer:
            self._daemon.close()
            self._daemon = None
            self.say(Notice("info", "runs cold: the daemon has ended, or does not answer"))
        if answer and answer["warm_server"]:
            self._warm_servers[host] = answer["warm_server"]
        if not (answer and answer["is_relayed"]):
            await self._direct_dialer().connect(pipe, host, command)

    async def _ask_for(
        self, daemon: LocalChannel, pipe: CommandPipe, host: Host, command: str
    ) -> warm.Opened | None:
        """Ask the daemon for a pipe. Return None if the daemon has gone."""
        ours, theirs = socket.socketpair()
        login, pythons = (host.host, host.user, host.port), list(self._spec.agent_pythons(host))
        with theirs:
            request = warm.OpenPipe(
                host=login, pythons=pythons, command=command, fds=[theirs.fileno()]
            )
            answer, asked = ask(daemon, request), time.monotonic()
        with contextlib.ExitStack() as unused:
            unused.enter_context(ours)
            try:
                while not (await asyncio.wait([answer], timeout=local.LOOK_SECONDS))[0]:
                    _end_if_frozen(daemon, time.monotonic() - max(asked, daemon.heard))
            except asyncio.CancelledError:
                self._has_given_up_a_login = True
                raise
            if daemon.closed:
                return None
            if answer.result()["is_relayed"]:
                loop = asyncio.get_running_loop()
                transport, _ = await loop.create_unix_connection(lambda: _Relayed(pipe), sock=ours)
                pipe.on_close(transport.abort)
                pipe.send = transport.write
                unused.pop_all()
        return answer.result()

    async def _join(self) -> None:
        spec, me = self._spec, caller()
        if sys.platform != "linux":
            self.say(Notice("info", "runs cold: --warm needs Linux"))
            return
        terminal = me.open_terminal()
        request = warm.BeginLaunch(
            stamp=code_stamp(),
            surroundings=forking.surroundings("self"),
            env=dict(me.env),
            folder=os.getcwd() if os.path.exists("/proc/self/cwd/.") else None,
            pid=me.pid or os.getpid(),
            ssh=asdict(spec.ssh),
            is_local=spec.local,
            warm_for=spec.warm_for,
            fds=[] if terminal is None else [terminal],
        )
        reasons: list[str] = []

        def find() -> socket.socket:
            for _ in range(3):
                if found := ask_daemon(request, may_start=True):
                    link, welcome = found
                    if welcome["refusal"] is None:
                        return link.socket
                    link.socket.close()  # that daemon is shutting down
                    reasons.append(welcome["refusal"])
            raise OSError(f"see {daemon_path('log')}")

        try:
            self._daemon = channel_on(await in_thread(find))
            self._daemon.dispatcher.add(warm.Tell.heard_by(lambda it: self.say(Notice(*it.notice))))
            if reasons:
                self.say(Notice("info", f"runs cold: {reasons[0]}"))
        except (OSError, Refused) as error:
            self.say(Notice("info", f"runs cold: the daemon does not start ({error})"))
        finally:
            for fd in request.fds:
                os.close(fd)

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
            # If a prompt was open, wait for the daemon to turn the terminal's echo back on.
            if self._has_given_up_a_login and not daemon.closed:
                ended = asyncio.Event()
                daemon.on_close = ended.set
                daemon.send(warm.EndLaunch())
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(ended.wait(), FAREWELL_SECONDS)
            daemon.close()


def _end_if_frozen(daemon: LocalChannel, silence: float) -> None:
    with contextlib.suppress(OSError):
        if silence > forking.PATIENCE or local.is_stopped(local.peer_of(daemon.socket)):
            kill_daemon(daemon.socket)
