"""Brings the questions of the system's ssh to our terminal.

ssh runs in a session of its own, because Ctrl-C would otherwise kill the pipe that we need to stop
the job. So ssh has no terminal, and asks through SSH_ASKPASS, which reaches us over a socket that
only this user can open.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sshlaunch.service import channel_on
from sshlaunch.ssh import reasons
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings, account
from sshlaunch.ssh.terminal import Terminal, password_question
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.control import Answer, AskUser
from sshlaunch.wire.errors import LoginRefused, Unreachable

_CLIENT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "askpass_client.py")
_PLAIN_SSH = r"(\S*/)?ssh (?!(.* )?-\w*[qEyF]|.*(?i:loglevel))"
_CLOSED = "Connection (closed|reset)|Broken pipe"
CLOSED_BEFORE_VERSION = f"exchange_identification.*({_CLOSED})"


@dataclass
class Asker:
    """One process that may ask questions, together with its children."""

    pipe: CommandPipe
    settings: Settings
    env: dict[str, str] = field(repr=False)
    refusal: asyncio.Future[Unreachable]  # set when the login cannot go on
    locked_key: str | None = None
    would_ask_again: bool = False  # the user gave an answer that works only once
    tried: dict[str, set[str]] = field(default_factory=dict, repr=False)

    def explain(self, stderr: str) -> Unreachable:
        """Why the process failed, from what it printed."""
        if self.refusal.done():
            return self.refusal.result()
        if self.locked_key and "Permission denied" in stderr:
            error: Unreachable = reasons.cannot_ask_passphrase(self.settings.user, self.locked_key)
        else:
            said = reasons.complaint(stderr)
            unknown = Unreachable(said, reasons.TRY_SSH) if said else reasons.hung_up()
            error = reasons.from_text(stderr) or unknown
        return self.blame(error, stderr)

    def raise_if_proxy_was_turned_away(self, stderr: str, busy: bool) -> None:
        """Raise TurnedAway, if that is why a proxy ended before the host sent its version.

        A proxy also ends after a refused key or at a closed port, so we need a clear sign. `stderr`
        is what the proxy printed, and `busy` says that the host sent sshd's BUSY_NOTICE.
        """
        if self.refusal.done() or self.would_ask_again or reasons.from_text(stderr):
            return
        if busy:
            raise reasons.TurnedAway
        jumps, command = self.settings.get("proxyjump"), self.settings.get("proxycommand") or ""
        # Newer versions of ssh, which know this keyword, do not say at which step a server hung up.
        terse = "obscurekeystroketiming" in self.settings.values and not self.tried
        if re.search(CLOSED_BEFORE_VERSION, stderr) or (terse and re.search(_CLOSED, stderr)):
            raise reasons.TurnedAway(f"jump host {jumps}" if jumps else "ProxyCommand")
        # Unless it is silenced, ssh prints a message when it fails. Other proxies may not.
        would_say = (jumps or re.match(_PLAIN_SSH, command)) and not self.settings.quiet
        if would_say and not reasons.complaint(stderr) and not re.search(_CLOSED, stderr):
            raise reasons.TurnedAway

    def blame(self, error: Unreachable, text: str) -> Unreachable:
        """Name the jump host in the error, if ssh's `text` is about that host."""
        settings, name = self.settings, reasons.host_named_in(text)
        own = (settings.hostname, settings.get("hostkeyalias"))
        if name and name not in own and settings.get("proxyjump"):
            return reasons.at(f"jump host {name}", error)
        return error


class Askpass:
    def __init__(self, terminal: Terminal, host_keys: str | None) -> None:
        self._terminal = terminal
        self._host_keys = host_keys
        self._askers: dict[str, Asker] = {}
        self._tasks = TaskOwner(logs=True)
        self._folder = ""
        self._listener: socket.socket | None = None

    @contextlib.contextmanager
    def answering(self, pipe: CommandPipe, settings: Settings) -> Iterator[Asker]:
        """Answer one login's questions.

        The temporary folder exists only during logins, so a later kill leaves nothing behind.
        """
        ticket = os.urandom(8).hex()
        try:
            self._listen()
            env = {
                "DISPLAY": "none",  # before OpenSSH 8.4 this is what turns SSH_ASKPASS on
                **caller().env,
                "SSH_ASKPASS": f"{self._folder}/askpass",
                "SSH_ASKPASS_REQUIRE": "force",
                "SSHLAUNCH_ASKPASS_TICKET": ticket,
            }
            refusal = asyncio.get_running_loop().create_future()
            self._askers[ticket] = Asker(pipe, settings, env, refusal)
            yield self._askers[ticket]
        finally:
            self._askers.pop(ticket, None)
            if not self._askers:
                self._stop_listening()

    async def close(self) -> None:
        await self._tasks.close()

    def _stop_listening(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = ""

    def _listen(self) -> None:
        if self._listener:
            return
        self._folder = _install_client()
        self._listener = listener = socket.socket(socket.AF_UNIX)
        listener.setblocking(False)
        listener.bind(f"{self._folder}/socket")
        listener.listen(128)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            link = channel_on(listener.accept()[0])

            def serve(question: AskUser, reply: Callable[[Answer], object]) -> None:
                self._tasks.start(self._serve(question, reply)).add_done_callback(
                    lambda _: link.close()
                )

            link.dispatcher.add(AskUser.served_by(serve))

    async def _serve(self, question: AskUser, reply: Callable[[Answer], object]) -> None:
        asker, kind, prompt = self._askers.get(question.ticket), question.kind, question.prompt
        if asker is None:  # its login is over
            return
        task = asyncio.current_task()
        assert task is not None
        asker.pipe.on_close(lambda: asker.pipe.tasks.start(asyncio.wait([task])))
        asker.pipe.on_close(task.cancel)
        if kind == "none":  # "touch your key"; ssh ends the client when that is done
            asker.would_ask_again = True
            self._terminal.tell(prompt)
            return
        try:
            answer = await self._answer(asker, kind, prompt)
        except LoginRefused as refusal:
            # Do not reply: after any reply, even a failure, ssh would send an empty password.
            if not asker.refusal.done():
                asker.refusal.set_result(asker.blame(refusal, prompt))
            await asyncio.wait([asker.pipe.ended])
            return
        reply({"answer": answer})

    async def _answer(self, asker: Asker, kind: str, prompt: str) -> str:
        pipe, tried = asker.pipe, asker.tried.setdefault(prompt, set())
        if "authenticity of host" in prompt:
            if await self._trusts(pipe, prompt):
                return "yes"
            raise reasons.unknown_host_key()
        if kind == "confirm" or "(yes/no" in prompt:
            asker.would_ask_again = True
            return await self._terminal.ask(pipe, f"{prompt.rstrip()} ", echo=True) or "no"
        if key := re.match(r"Enter passphrase for (?:key )?'?(.*?)'?: $", prompt):
            answer = await self._terminal.secret(pipe, prompt, key[1], tried)
            if answer is None:
                asker.locked_key = key[1]
            return answer or ""  # an empty answer makes ssh try its next key
        asker.would_ask_again |= not password_question(prompt)
        # The prompt does not identify the server: it lacks the port, and in old ssh even the name.
        answer = await self._terminal.login_answer(pipe, prompt, asker.settings.target, tried)
        if answer is None:
            user = asker.settings.user
            if asker.locked_key:
                raise reasons.cannot_ask_passphrase(user, asker.locked_key)
            raise reasons.cannot_ask_password(user)
        return answer

    async def _trusts(self, pipe: CommandPipe, prompt: str) -> bool:
        if self._host_keys:  # ssh does not pass this option to the ssh for a jump host
            return self._host_keys == "accept-new"
        fingerprint = re.search(r"SHA256:[\w+/]+", prompt)
        description = prompt.rpartition("\n")[0]
        return await self._terminal.trusts(pipe, description, fingerprint[0] if fingerprint else "")


def _install_client() -> str:
    """SSH_ASKPASS takes no arguments, so it names a script, in a folder where scripts may run."""
    command = shlex.join([sys.executable, "-I", "-S", _CLIENT])
    for parent in (None, "/tmp", "/var/tmp", account().home):
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="sshlaunch-", dir=parent)
            with open(f"{folder}/askpass", "w") as script:
                script.write(f'#!/bin/sh\nexec {command} "$@"\n')
            os.chmod(script.name, 0o700)
            if os.access(script.name, os.X_OK) and len(folder) < 90:  # socket paths are limited
                return folder
            shutil.rmtree(folder)
    raise Unreachable(
        "programs cannot be run from any temporary folder",
        "set TMPDIR to a folder that is not mounted noexec",
    )
