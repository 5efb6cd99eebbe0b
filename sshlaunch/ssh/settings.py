"""The settings with which ssh would log in to one host, and the local account that runs it."""

from __future__ import annotations

import functools
import hashlib
import os
import pwd
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sshlaunch.ssh.caller import caller
from sshlaunch.wire.errors import Unreachable


class Account(NamedTuple):
    name: str
    home: str  # from the password file, as for ssh, which ignores $HOME
    shell: str


@functools.cache
def account() -> Account:
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:  # a container whose uid has no account
        name = os.environ.get("USER") or str(os.getuid())
        return Account(name, os.environ.get("HOME") or "/", "/bin/sh")
    return Account(entry.pw_name, entry.pw_dir, entry.pw_shell or "/bin/sh")


def expand_home(path: str) -> str:
    if path == "~" or path.startswith("~/"):
        return account().home + path[1:]
    return os.path.expanduser(path)


@dataclass(frozen=True)
class Target:
    """What would be on ssh's command line."""

    name: str
    user: str | None = None
    port: int | None = None
    identity: str | None = None
    jump: str | None = None

    def flags(self) -> list[str]:
        given = {"-l": self.user, "-p": self.port, "-i": self.identity, "-J": self.jump}
        return [word for flag, value in given.items() if value for word in (flag, str(value))]


@dataclass(frozen=True)
class Settings:
    target: Target
    values: Mapping[str, Sequence[str]] = field(repr=False)  # as `ssh -G` prints them
    written: Mapping[str, str] = field(repr=False)  # from the config files, without defaults
    quiet: bool = False  # some host has LogLevel QUIET, so its ssh may fail silently

    def get(self, keyword: str) -> str | None:
        value = self.values.get(keyword, ["none"])[0]
        return None if value.lower() == "none" else value

    def enabled(self, keyword: str, default: bool = False) -> bool:
        value = self.get(keyword)
        return default if value is None else value.lower() not in ("no", "false", "off")

    @property
    def hostname(self) -> str:
        return self.get("hostname") or self.target.name.lower()

    @property
    def user(self) -> str:
        return self.values["user"][0]

    @property
    def port(self) -> int:
        return int(self.get("port") or 22)

    @property
    def family(self) -> int:
        families = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
        return families.get(self.get("addressfamily") or "", socket.AF_UNSPEC)

    @property
    def proxied(self) -> bool:
        return bool(self.get("proxyjump") or self.get("proxycommand"))

    @property
    def first_hop(self) -> object:
        """A key that is equal for hosts reached through the same first sshd, if we can tell."""
        if jumps := self.get("proxyjump"):
            return jumps.partition(",")[0]
        return self.get("proxycommand") or (self.hostname, self.port)

    @property
    def jump(self) -> Target | None:
        """The last jump host, which is itself reached through the others."""
        jumps = self.get("proxyjump")
        if not jumps:
            return None
        earlier, _, last = self.expand(jumps).rpartition(",")
        hop = re.fullmatch(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?/?", last)
        if not hop:
            raise Unreachable(f"cannot read ProxyJump {jumps}", "write it as user@host:port")
        port = int(hop[4]) if hop[4] else None
        return Target(hop[2] or hop[3], hop[1], port, jump=earlier or None)

    def paths(self, keyword: str) -> list[str]:
        texts = self.values.get(keyword, [])
        if keyword.endswith("knownhostsfile"):  # printed on one line, with no quotes
            texts = [path for text in texts for path in re.split(r" (?=[/~%$.])", text)]
        return [self.path(text) for text in texts if text.lower() != "none"]

    def path(self, text: str) -> str:
        text = self.expand(expand_home(text))
        text = re.sub(r"\$\{(\w+)\}", lambda name: caller().env.get(name[1], ""), text)
        return text and os.path.join(caller().folder or "", text)

    def expand(self, text: str) -> str:
        if "%" not in text:
            return text
        here = socket.gethostname()
        identity = f"{here}{self.hostname}{self.port}{self.user}".encode()
        tokens = {
            "%": "%",
            "C": hashlib.sha1(identity, usedforsecurity=False).hexdigest(),
            "d": account().home,
            "h": self.hostname,
            "i": str(os.getuid()),
            "j": self.get("proxyjump") or "",
            "k": self.get("hostkeyalias") or self.target.name,
            "L": here.partition(".")[0],
            "l": here,
            "n": self.target.name,
            "p": str(self.port),
            "r": self.user,
            "u": account().name,
        }
        return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)
