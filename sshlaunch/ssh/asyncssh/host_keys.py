"""Reads known_hosts, and decides on a server's key by ssh's rules."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import hmac
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import asyncssh

from sshlaunch.ssh import reasons
from sshlaunch.ssh.config_files import matches
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings
from sshlaunch.ssh.terminal import Terminal
from sshlaunch.wire.errors import LoginRefused

_POLICIES = {"true": "strict", "yes": "strict", "false": "no", "off": "no"}


class HostKeyCheck:
    """Checks a host key. asyncssh cannot wait for the user, so a question needs a new handshake."""

    def __init__(self, known: KnownHosts, settings: Settings, policy: str | None) -> None:
        self._known = known
        self._settings = settings
        written = (settings.get("stricthostkeychecking") or "ask").lower()
        self._policy = policy or _POLICIES.get(written, written)
        self._own_files = settings.paths("userknownhostsfile")
        self._files = self._own_files + settings.paths("globalknownhostsfile")
        alias = settings.get("hostkeyalias")
        self._bare_name = self._name = (alias or settings.hostname).lower()
        if settings.port != 22 and not alias:
            self._name = f"[{self._bare_name}]:{settings.port}"
        self._entries = known.find(self._files, self._name)
        # Like ssh, accept a key that is listed without the port, but never call it changed.
        has_port = self._name != self._bare_name
        self._portless = known.find(self._files, self._bare_name) if has_port else []
        self._use_certificates = bool(self._keys("@cert-authority"))
        self._rejected: asyncssh.SSHKey | LoginRefused | None = None
        self._started_over = False
        self.changed = False  # the key has changed; only `StrictHostKeyChecking no` goes on

    @property
    def has_plain_key(self) -> bool:
        """Whether known_hosts lists a key for the host, and no authority for its certificate."""
        return bool(self._keys("")) and not self._use_certificates

    def order(self, algorithms: Sequence[str]) -> list[str]:
        """Ask first for the kinds of key that we could recognise."""
        known = {entry.algorithm for entry in self._entries or self._portless if not entry.marker}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        certificates = [name for name in algorithms if "-cert-" in name]
        plain = [name for name in algorithms if "-cert-" not in name]
        plain.sort(key=lambda name: name not in known)
        return certificates + plain if self._use_certificates or not plain else plain

    def revoked(self) -> list[asyncssh.SSHKey]:
        """Return the revoked keys for asyncssh, since only it sees the key inside a certificate."""
        keys = []
        for key in self._keys("@revoked") if self._use_certificates else ():
            with contextlib.suppress(asyncssh.KeyImportError):
                keys.append(asyncssh.public_key.decode_ssh_public_key(key))
        return keys

    def accepts_authority(self, key: asyncssh.SSHKey) -> bool:
        return key.public_data in self._keys("@cert-authority") - self._keys("@revoked")

    def accepts(self, key: asyncssh.SSHKey) -> bool:
        knew_of_change = self.changed
        self._rejected = self._objection(key)
        # If a changed key is accepted, start a new handshake, without agent forwarding.
        return self._rejected is None and self.changed == knew_of_change

    async def reconsider(self, pipe: CommandPipe, terminal: Terminal, reason: str) -> None:
        """After a host key was refused, return if another handshake may work. Otherwise raise."""
        rejected, self._rejected = self._rejected, None
        if isinstance(rejected, LoginRefused):
            raise rejected
        if "revoked" in reason:
            raise reasons.revoked_host_key()
        if rejected is None and self.changed and not self._started_over:
            self._started_over = True
            return
        if rejected is None:
            if not self._use_certificates:
                raise reasons.unknown_host_key()
            self._use_certificates = False  # like ssh, judge a bad certificate by its plain key
            return
        fingerprint = rejected.get_fingerprint()
        description = (
            f"The host key of {self._name} is not known.\n"
            f"Its {rejected.get_algorithm()} fingerprint is {fingerprint}"
        )
        if not await terminal.trusts(pipe, description, fingerprint):
            raise reasons.unknown_host_key()
        self._remember(rejected)

    def _objection(self, key: asyncssh.SSHKey) -> asyncssh.SSHKey | LoginRefused | None:
        """Return None to accept the key, the key itself to ask the user, or the error to raise."""
        settings = self._settings
        if key.public_data in self._keys("@revoked"):
            return reasons.revoked_host_key()
        least_bits = int(settings.get("requiredrsasize") or 1024)
        if key.algorithm == b"ssh-rsa" and key.pyca_key.key_size < least_bits:  # type: ignore[union-attr]
            hint = "see RequiredRSASize in ssh_config"
            return LoginRefused("its RSA host key is too short", hint)
        listed = [entry.key for entry in self._entries if not entry.marker]
        if key.public_data in (listed or self._keys("")):
            return None
        loopback = settings.hostname in ("localhost", "127.0.0.1", "::1") and not settings.proxied
        if loopback and settings.enabled("nohostauthenticationforlocalhost"):
            return None
        if listed:
            self.changed = True
            return None if self._policy == "no" else reasons.changed_host_key()
        if self._policy in ("no", "accept-new") and self._own_files:
            self._remember(key)
            return None
        if self._policy == "ask" and self._own_files and not settings.enabled("batchmode"):
            return key
        return reasons.unknown_host_key()

    def _keys(self, marker: str) -> set[bytes]:
        return {entry.key for entry in self._entries + self._portless if entry.marker == marker}

    def _remember(self, key: asyncssh.SSHKey) -> None:
        hashed = self._settings.enabled("hashknownhosts")
        path = self._own_files[0]
        self._known.add(path, self._name, key.get_algorithm(), key.public_data, hashed)
        self._entries = self._known.find(self._files, self._name)


class Entry(NamedTuple):
    marker: str  # "", "@cert-authority" or "@revoked"
    algorithm: str
    key: bytes


class KnownHosts:
    """Reads each known_hosts file once.

    asyncssh's reader would parse every key, stop at a damaged line, and trust a key that is listed
    only for the host's address.
    """

    def __init__(self) -> None:
        self._file = functools.cache(_File)

    def find(self, paths: Iterable[str], name: str) -> list[Entry]:
        return [entry for path in paths for entry in self._file(path).find(name)]

    def add(self, path: str, name: str, algorithm: str, key: bytes, hashed: bool) -> None:
        """Save a key. Like ssh, go on if the file cannot be written; this job still trusts it."""
        if hashed:
            salt = os.urandom(20)
            name = f"|1|{_base64(salt)}|{_base64(hmac.digest(salt, name.encode(), 'sha1'))}"
        line = f"{name} {algorithm} {_base64(key)}"
        self._file(path).read_line(line)
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path) or ".", 0o700, exist_ok=True)
            with open(path, "ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                unfinished = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * unfinished + f"{line}\n".encode())


class _File:
    def __init__(self, path: str) -> None:
        self._by_name: dict[str, list[Entry]] = {}
        self._by_test: list[tuple[Callable[[str], bool], Entry]] = []
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            for line in file:
                self.read_line(line)

    def find(self, name: str) -> list[Entry]:
        return self._by_name.get(name, []) + [entry for test, entry in self._by_test if test(name)]

    def read_line(self, line: str) -> None:
        words = line.split()
        if not words or words[0].startswith("#"):
            return
        marker = words.pop(0) if words[0] in ("@cert-authority", "@revoked") else ""
        with contextlib.suppress(ValueError):
            names, algorithm, text = words[:3]
            entry = Entry(marker, algorithm, base64.b64decode(text, validate=True))
            if not entry.key[4:].startswith(algorithm.encode()):
                return
            if names.startswith("|1|"):
                salt, digest = map(base64.b64decode, names[3:].split("|"))
                self._by_test.append((_hash_test(salt, digest), entry))
            elif any(wild in names for wild in "*?!"):
                patterns = names.lower().split(",")
                self._by_test.append((lambda name: matches(name, patterns), entry))
            else:
                for name in names.lower().split(","):
                    self._by_name.setdefault(name, []).append(entry)


_INNER_PAD = bytes(byte ^ 0x36 for byte in range(256))
_OUTER_PAD = bytes(byte ^ 0x5C for byte in range(256))


def _hash_test(salt: bytes, digest: bytes) -> Callable[[str], bool]:
    """HMAC-SHA1 with its key prepared, since every host is tried against every hashed line."""
    block = salt.ljust(64, b"\0")
    inner = hashlib.sha1(block.translate(_INNER_PAD))
    outer = hashlib.sha1(block.translate(_OUTER_PAD))

    def test(name: str) -> bool:
        first, second = inner.copy(), outer.copy()
        first.update(name.encode())
        second.update(first.digest())
        return second.digest() == digest

    return test


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
