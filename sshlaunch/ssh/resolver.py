"""Finds each host's settings, with as few runs of `ssh -G` as is safe."""

from __future__ import annotations

import asyncio
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.ssh import reasons
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import capture
from sshlaunch.ssh.config_files import Line, Values, evaluate, matches, read_config
from sshlaunch.ssh.limits import ConcurrencyLimit
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings, Target
from sshlaunch.wire.errors import LoginRefused

# A `%h` in these settings reaches us unexpanded, or (for ControlPath) does not matter to us.
_SAME_DESPITE_TOKENS = {
    *("proxycommand", "identityfile", "certificatefile", "controlpath"),
    *("knownhostscommand", "localcommand", "remotecommand"),
}
# Names go into ProxyCommand and `Match exec`, which a shell reads. Newer ssh refuses these too.
_UNSAFE = re.compile(r"""^-|[\x00-\x1f'`"$;&<>|(){}]""")


class Resolver:
    def __init__(self, config: str | None) -> None:
        self._config = config
        self._answers: dict[object, tuple[str, Values]] = {}
        self._locks: dict[object, ConcurrencyLimit] = defaultdict(lambda: ConcurrencyLimit(1))
        self._limit = ConcurrencyLimit(8, lease=1.0)

    @functools.cached_property
    def ssh(self) -> list[str] | None:
        """The start of a command line for the system's ssh, if there is one."""
        program = caller().which("ssh")
        if not program:
            return None
        return [program, "-F", self._config] if self._config else [program]

    async def resolve(self, pipe: CommandPipe, target: Target) -> Settings:
        if _UNSAFE.search(target.name) or re.search(r"[\s\\]", target.name):
            raise LoginRefused("not a valid host name", "check the host list")
        if _UNSAFE.search(target.user or ""):
            raise LoginRefused("not a valid user name", "check the host list and --user")
        blocks = tuple(
            index
            for index, (under, _) in enumerate(self._blocks)
            if all(line.keyword == "match" or matches(target.name, line.words) for line in under)
        )
        lines = [line for index in blocks for line in self._blocks[index][1]]
        alike = self._has_no_selective_match and _is_same_for_all_hosts(target.name, lines)
        key = (blocks, *target.flags()) if alike else target

        async with self._locks[key].slot(pipe.deadline):
            if key not in self._answers:
                async with self._limit.slot(pipe.deadline):
                    self._answers[key] = target.name, await self._ask(pipe, target)
        asked_for, values = self._answers[key]
        if asked_for != target.name:
            values = {**values, "hostname": [target.name]}
        written = {line.keyword: line.words[0] for line in reversed(lines)}
        return Settings(target, values, written, self._quiet)

    async def outcome_of_matches(self, host: Host, options: SshOptions) -> str:
        """Return text that changes when an unchanged Match line affects the host differently."""
        if self._has_no_selective_match:
            return ""
        pipe = CommandPipe(options.connect_timeout)
        target = Target(host.host, host.user or options.user, host.port or options.port)
        never = asyncio.get_running_loop().create_future()
        try:
            return repr((await pipe.establish(self.resolve(pipe, target), never)).values)
        finally:
            pipe.close()
            await pipe.gone()

    async def _ask(self, pipe: CommandPipe, target: Target) -> Values:
        if not self.ssh:
            return await evaluate(pipe, self._lines, target)
        argv = [*self.ssh, "-G", "-T", *target.flags(), "--", target.name]
        status, output, errors = await capture(pipe, argv)
        if status != 0:
            if "Could not resolve" in errors:
                raise reasons.unknown_name()
            complaints = [line for line in errors.splitlines() if "terminating" not in line]
            message = f"ssh cannot use its config: {reasons.last_line(chr(10).join(complaints))}"
            raise LoginRefused(message, "fix it so that `ssh -G HOST` works")
        values: Values = {}
        for line in output.splitlines():
            keyword, _, value = line.partition(" ")
            values.setdefault(keyword.lower(), []).append(value)
        if "user" not in values:
            raise LoginRefused(f"{self.ssh[0]} is not OpenSSH", "put OpenSSH's ssh first on PATH")
        return values

    @functools.cached_property
    def _lines(self) -> list[Line]:
        return read_config(self._config)

    @functools.cached_property
    def _quiet(self) -> bool:
        levels = {line.words[0].upper() for line in self._lines if line.keyword == "loglevel"}
        return bool(levels & {"QUIET", "SILENT"})

    @functools.cached_property
    def _blocks(self) -> list[tuple[tuple[Line, ...], list[Line]]]:
        return [(under, list(lines)) for under, lines in groupby(self._lines, lambda it: it.under)]

    @functools.cached_property
    def _has_no_selective_match(self) -> bool:
        """Red Hat's stock `Match final all` treats all hosts alike; any other Match may not."""
        conditions = (line.words for line in self._lines if line.keyword == "match")
        return all({word.lower() for word in words} <= {"all", "final"} for words in conditions)


def _is_same_for_all_hosts(name: str, lines: Sequence[Line]) -> bool:
    """Whether these lines give every matching host the same settings, apart from its name."""
    octet = r"(0|[1-9]\d{0,2})"
    if not re.fullmatch(rf"[a-z][a-z0-9._-]*|({octet}\.){{3}}{octet}", name):
        return False  # ssh would rewrite the name
    return not any(
        line.keyword in ("hostname", "canonicalizehostname")
        or (line.keyword not in _SAME_DESPITE_TOKENS and re.search("[%$]", " ".join(line.words)))
        for line in lines
    )
