"""Decides on a server's key by ssh's rules."""

from __future__ import annotations

from collections.abc import Sequence

import asyncssh

from sshlaunch.errors import LoginRefused
from sshlaunch.transport import reasons
from sshlaunch.transport.asyncssh.known_hosts import KnownHosts
from sshlaunch.transport.pipe import CommandPipe
from sshlaunch.transport.settings import Settings
from sshlaunch.transport.terminal import Terminal

_POLICIES = {"true": "strict", "yes": "strict", "false": "no", "off": "no"}


class HostKeyCheck:
    """asyncssh wants a verdict at once, so a question to the user costs a second handshake."""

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
        # ssh also accepts, but never holds against a host, what is known of it without the port.
        has_port = self._name != self._bare_name
        self._portless = known.find(self._files, self._bare_name) if has_port else []
        self._use_certificates = bool(self._keys("@cert-authority"))
        self._rejected: asyncssh.SSHKey | LoginRefused | None = None
        self._started_over = False
        self.changed = False  # and let through, by `StrictHostKeyChecking no`

    def order(self, algorithms: Sequence[str]) -> list[str]:
        """Ask first for the kinds of key that we could recognise."""
        known = {entry.algorithm for entry in self._entries or self._portless if not entry.marker}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        certificates = [name for name in algorithms if "-cert-" in name]
        plain = sorted(
            (it for it in algorithms if "-cert-" not in it), key=lambda it: it not in known
        )
        return certificates + plain if self._use_certificates or not plain else plain

    def revoked(self) -> list[asyncssh.SSHKey]:
        """For asyncssh to hold against the key inside a certificate, which we are not shown."""
        keys = []
        for key in self._keys("@revoked") if self._use_certificates else ():
            try:
                keys.append(asyncssh.public_key.decode_ssh_public_key(key))
            except asyncssh.KeyImportError:
                continue
        return keys

    def accepts_authority(self, key: asyncssh.SSHKey) -> bool:
        return key.public_data in self._keys("@cert-authority") - self._keys("@revoked")

    def accepts(self, key: asyncssh.SSHKey) -> bool:
        forewarned = self.changed
        self._rejected = self._objection(key)
        # A changed key that is let through calls for a new handshake, with no agent forwarded.
        return self._rejected is None and self.changed == forewarned

    async def reconsider(self, pipe: CommandPipe, terminal: Terminal, reason: str) -> None:
        """After a refusal: return if another handshake is worth it, or else raise."""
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
        """None to accept, or the key itself if the user should be asked."""
        settings = self._settings
        if key.public_data in self._keys("@revoked"):
            return reasons.revoked_host_key()
        least_bits = int(settings.get("requiredrsasize") or 1024)
        if key.algorithm == b"ssh-rsa" and key.pyca_key.key_size < least_bits:  # type: ignore[union-attr]
            return LoginRefused(
                "its RSA host key is too short", "see RequiredRSASize in ssh_config"
            )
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
        self._known.add(
            self._own_files[0], self._name, key.get_algorithm(), key.public_data, hashed
        )
        self._entries = self._known.find(self._files, self._name)
