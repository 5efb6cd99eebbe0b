"""Our side of one asyncssh handshake: which host key to trust, and what to log in with."""

from __future__ import annotations

import re
from collections.abc import Sequence

import asyncssh

from sshlaunch.ssh import reasons
from sshlaunch.ssh.asyncssh.host_keys import HostKeyCheck
from sshlaunch.ssh.asyncssh.keyring import KeyFile, Offer
from sshlaunch.ssh.banners import Banner
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings
from sshlaunch.ssh.terminal import Terminal


class Client(asyncssh.SSHClient):
    def __init__(
        self,
        pipe: CommandPipe,
        settings: Settings,
        check: HostKeyCheck,
        terminal: Terminal,
        banner: Banner,
    ) -> None:
        self.offers: list[Offer] = []
        self.refusal = reasons.login_refused(settings.user)  # the error to raise if the login fails
        self._pipe = pipe
        self._settings = settings
        self._check = check
        self._terminal = terminal
        self._who = f"{settings.user}@{settings.hostname}"
        self.banner = banner
        self._locked_key = False
        self._tried: set[str] = set()
        self._batch = settings.enabled("batchmode")
        tries = 0 if self._batch else int(settings.get("numberofpasswordprompts") or 3)
        self._tries = {"password": tries, "challenge": tries}
        self._logged_in = False
        self._connection: asyncssh.SSHClientConnection | None = None
        self.saw_host_key = self.saw_busy_notice = False

    @property
    def server_version(self) -> str:
        """Empty until the server has sent it."""
        connection = self._connection
        return str(connection.get_extra_info("server_version", "")) if connection else ""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        def first_data_received(data: bytes, datatype: int | None = None) -> None:
            del conn.data_received
            self.saw_busy_notice = bool(reasons.BUSY_NOTICE.match(data))
            conn.data_received(data, datatype)

        self._connection = conn
        # asyncssh does not show us the lines that come before the server's version.
        conn.data_received = first_data_received  # type: ignore[method-assign]

    def connection_lost(self, exc: Exception | None) -> None:
        if self._logged_in:
            if exc:
                self._pipe.got_stderr(f"{reasons.last_line(str(exc)).lower()}\n".encode())
            self._pipe.close()

    def auth_completed(self) -> None:
        self._logged_in = True

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.saw_host_key = True
        return self._check.accepts(key)

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.saw_host_key = True
        return self._check.accepts_authority(key)

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self.banner.add(f"{msg.rstrip()}\n")

    async def public_key_auth_requested(self) -> list[asyncssh.SSHKeyPair] | None:
        while self.offers:
            offer = self.offers.pop(0)
            if not isinstance(offer, KeyFile):
                self._prefer_sha2(offer)
                return [offer]
            if key := await self.unlock(offer):
                return list(asyncssh.load_keypairs([key]))
        return None

    async def unlock(self, file: KeyFile) -> asyncssh.SSHKey | None:
        key = file.private if self._batch else await file.unlock(self._pipe, self._terminal)
        if key is None:
            self._locked_key = True
            self.refusal = reasons.cannot_ask_passphrase(self._settings.user, file.path)
        return key

    async def password_auth_requested(self) -> str | None:
        prompt = f"{self._who}'s password: "
        return await self._ask("", prompt, echo=False) if self._may_try("password") else None

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._may_try("challenge") else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        preamble, answers = f"{name}\n{instructions}".strip(), []
        if preamble and not prompts:
            self._terminal.tell(f"({self._who}) {preamble}")
        for prompt, echo in prompts:
            answer = await self._ask(preamble, f"({self._who}) {prompt}", echo)
            if answer is None:
                return None
            answers.append(answer)
            preamble = ""
        return answers

    def _prefer_sha2(self, pair: asyncssh.SSHKeyPair) -> None:
        """Offer an RSA certificate as SHA-2. asyncssh uses SHA-1, which only old sshds accept."""
        old = re.search(r"OpenSSH_([1-6]\.|7\.[0-7])", self.server_version)
        if pair.algorithm == b"ssh-rsa-cert-v01@openssh.com" and not old:
            pair.algorithm = b"rsa-sha2-512-cert-v01@openssh.com"
            pair.sig_algorithms = (b"rsa-sha2-512",)

    def _may_try(self, method: str) -> bool:
        self._tries[method] -= 1
        # A host whose key has changed may be an impostor.
        return self._tries[method] >= 0 and not self._check.changed

    async def _ask(self, preamble: str, prompt: str, echo: bool) -> str | None:
        lines = [self.banner.take(), preamble, prompt]  # the banner may explain the question
        text = "\n".join(filter(None, lines))
        server = (self._who, self._settings.port, self._settings.first_hop)
        answer = await self._terminal.login_answer(self._pipe, text, server, self._tried, echo)
        if answer is None:
            self._tries = dict.fromkeys(self._tries, 0)
            if not self._locked_key and not self._tried:
                self.refusal = reasons.cannot_ask_password(self._settings.user)
        return answer
