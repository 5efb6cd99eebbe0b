"""The user's keys, from files and from ssh-agent, loaded once for all hosts."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import asyncssh

from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.reasons import NeedsOpenssh
from sshlaunch.ssh.settings import Settings
from sshlaunch.ssh.terminal import Terminal
from sshlaunch.tasks import TaskOwner, in_thread, join

T = TypeVar("T")
_UNREADABLE = (OSError, asyncssh.KeyImportError, asyncssh.KeyEncryptionError)
_PASSPHRASE_TRIES = 3


class KeyFile:
    """An identity file. It may be missing, encrypted, or only the public half of an agent's key."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.private: asyncssh.SSHKey | None = None
        self.encrypted = False
        self.foreign = False  # a private key that only ssh can use
        self._data = b""
        self._unlocking = asyncio.Lock()
        self._given_up = False
        with contextlib.suppress(OSError), open(path, "rb") as file:
            self._data = file.read(1 << 20)
        if b"PRIVATE KEY" in self._data:
            try:
                self.private = self._decode(None)
            except _UNREADABLE as error:
                self.encrypted = "Passphrase" in str(error)
                self.foreign = not self.encrypted
        read = asyncssh.read_public_key
        self.public = self.private or _read(read, f"{path}.pub") or _read(read, path)
        if self.public and self.public.algorithm.startswith(b"sk-"):
            self.foreign = b"PRIVATE KEY" in self._data

    async def unlock(self, pipe: CommandPipe, terminal: Terminal) -> asyncssh.SSHKey | None:
        with pipe.deadline.paused():
            async with self._unlocking:
                prompt, tried = f"Enter passphrase for key '{self.path}': ", set[str]()
                for _ in range(_PASSPHRASE_TRIES):
                    if self.private or self._given_up:
                        break
                    passphrase = await terminal.secret(pipe, prompt, self.path, tried)
                    if not passphrase:
                        break
                    with contextlib.suppress(*_UNREADABLE):
                        self.private = await in_thread(functools.partial(self._decode, passphrase))
                self._given_up = True
        return self.private

    def _decode(self, passphrase: str | None) -> asyncssh.SSHKey:
        # RSA validation is for untrusted keys. It takes 0.1 s, and ssh skips it too.
        return asyncssh.import_private_key(
            self._data, passphrase, unsafe_skip_rsa_key_validation=True
        )


Offer = asyncssh.SSHKeyPair | KeyFile
Unlock = Callable[[KeyFile], Awaitable[asyncssh.SSHKey | None]]


class _LockedPair(asyncssh.SSHKeyPair):
    """An encrypted key. We offer its public half, and unlock it only if the server accepts that."""

    def __init__(self, file: KeyFile, public: asyncssh.SSHKey, unlock: Unlock) -> None:
        algorithm, signatures = public.algorithm, public.sig_algorithms
        super().__init__(algorithm, algorithm, signatures, signatures, public.public_data, None)
        self._file = file
        self._unlock = unlock

    async def sign_async(self, data: bytes) -> bytes:
        key = await self._unlock(self._file)
        if key is None:
            raise ValueError("no passphrase")  # asyncssh then tries the next key
        return key.sign(data, self.sig_algorithm)


class _SharedAgent(asyncssh.SSHAgentClient):
    def __init__(self, path: str, tasks: TaskOwner) -> None:
        super().__init__(path)
        self._tasks = tasks

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        """A cancelled login must still collect its signature, or the next login would get it."""
        return await join(self._tasks.start(super().sign(key_blob, data, flags), ValueError))


class Keyring:
    def __init__(self) -> None:
        self._file = functools.cache(KeyFile)
        self._certificate = functools.cache(lambda path: _read(asyncssh.read_certificate, path))
        self._agents: dict[str, Sequence[asyncssh.SSHKeyPair]] = {}
        self._clients = contextlib.ExitStack()
        self._signing = TaskOwner(logs=True)
        self._asking_agent = asyncio.Lock()

    async def offers(self, settings: Settings, unlock: Unlock) -> list[Offer]:
        """Return the keys in ssh's order, but --identity first. A KeyFile needs unlocking."""
        paths = settings.paths("identityfile")
        files = [self._file(path) for path in dict.fromkeys(paths)]
        in_agent = {pair.public_data: pair for pair in await self._agent_keys(settings)}
        first: list[Offer] = []
        last: list[Offer] = []
        for file in files:
            group = first if file.path == settings.target.identity else last
            if file.public and file.public.public_data in in_agent:
                first.append(in_agent.pop(file.public.public_data))
            elif file.foreign:
                raise NeedsOpenssh(f"the key {file.path}")
            elif file.private:
                group += asyncssh.load_keypairs([file.private])
            elif file.encrypted:
                group.append(_LockedPair(file, file.public, unlock) if file.public else file)
        if settings.enabled("identitiesonly"):
            in_agent = {}

        named = settings.paths("certificatefile") or [f"{path}-cert.pub" for path in paths]
        certificates = [found for path in named if (found := self._certificate(path))]
        offers: list[Offer] = []
        for offer in [*first, *in_agent.values(), *last]:
            if isinstance(offer, KeyFile):
                offers.append(offer)
                continue
            for certificate in certificates:
                if certificate.key.public_data == offer.key_public_data:
                    certified = copy.copy(offer)
                    certified.set_certificate(certificate)
                    offers.append(certified)
            # A copy, because a connection writes its choice of algorithm into it.
            offers.append(copy.copy(offer))
        return offers

    async def close(self) -> None:
        await self._signing.close()
        self._clients.close()

    async def _agent_keys(self, settings: Settings) -> Sequence[asyncssh.SSHKeyPair]:
        path = agent_socket(settings)
        if not path or not os.path.exists(path):  # a forwarded agent ends with its login
            return []
        async with self._asking_agent:
            if path not in self._agents:
                client = _SharedAgent(path, self._signing)
                self._clients.callback(client.close)
                try:
                    self._agents[path] = await client.get_keys()
                except (OSError, ValueError):  # the agent has ended, as is common in an old tmux
                    self._agents[path] = []
        return self._agents[path]


def agent_socket(settings: Settings, keyword: str = "identityagent") -> str | None:
    value = settings.values.get(keyword, ["SSH_AUTH_SOCK"])[0]
    if value.lower() == "none":
        return None
    if value == "SSH_AUTH_SOCK" or (value.startswith("$") and not value.startswith("${")):
        return caller().env.get(value.lstrip("$"))
    return settings.path(value)


def _read(read: Callable[[str], T], path: str) -> T | None:
    with contextlib.suppress(*_UNREADABLE):
        return read(path)
    return None
