"""What `ssh -G` would print, for a launcher that has no ssh.

asyncssh has a reader of its own, but it rejects files that ssh accepts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sshlaunch.errors import LoginRefused
from sshlaunch.transport.account import account
from sshlaunch.transport.child import capture
from sshlaunch.transport.config_files import Line, matches
from sshlaunch.transport.pipe import CommandPipe
from sshlaunch.transport.settings import Settings, Target

_ADD_UP = {"identityfile", "certificatefile", "sendenv"}
_RIVAL = {"proxyjump": "proxycommand", "proxycommand": "proxyjump"}
_RENAMED = {
    "challengeresponseauthentication": "kbdinteractiveauthentication",
    "pubkeyacceptedkeytypes": "pubkeyacceptedalgorithms",
}
_DEFAULTS = {
    "identityfile": ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"],
    "userknownhostsfile": ["~/.ssh/known_hosts ~/.ssh/known_hosts2"],
    "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2"],
}


async def evaluate(
    pipe: CommandPipe, lines: Sequence[Line], target: Target
) -> dict[str, list[str]]:
    given = {
        "user": target.user,
        "port": target.port,
        "identityfile": target.identity,
        "proxyjump": target.jump,
    }
    values = {keyword: [str(value)] for keyword, value in given.items() if value}
    await _apply(pipe, lines, target, values, final=False)
    if any(line.keyword == "match" and "final" in map(str.lower, line.words) for line in lines):
        values.setdefault("hostname", [target.name.lower()])
        await _apply(pipe, lines, target, values, final=True)
    if not re.fullmatch(r"\d{1,5}", values.get("port", ["22"])[0]):
        raise LoginRefused(f"bad Port in the ssh config: {values['port'][0]}", "give a number")
    return {"user": [account().name], **_DEFAULTS, **values}


async def _apply(
    pipe: CommandPipe,
    lines: Sequence[Line],
    target: Target,
    values: dict[str, list[str]],
    final: bool,
) -> None:
    holding: set[int] = set()
    for line in lines:
        if not all(id(condition) in holding for condition in line.under):
            continue
        keyword = _RENAMED.get(line.keyword, line.keyword)
        if keyword in ("host", "match"):
            so_far = Settings(target, {"user": [account().name], **values}, {})
            if await _holds(pipe, line, so_far, final):
                holding.add(id(line))
        elif keyword in _ADD_UP:
            known = values.setdefault(keyword, [])
            known += [word for word in line.words if word not in known]
        elif keyword == "hostname":
            values.setdefault(keyword, [line.words[0].replace("%h", target.name).lower()])
        elif _RIVAL.get(keyword) not in values:
            words = list(line.words)
            values.setdefault(keyword, words if keyword == "setenv" else [" ".join(words)])


async def _holds(pipe: CommandPipe, line: Line, so_far: Settings, final: bool) -> bool:
    if line.keyword == "host":
        return matches(so_far.hostname if final else so_far.target.name, line.words)
    subjects = {
        "host": so_far.hostname,
        "originalhost": so_far.target.name.lower(),
        "user": so_far.user,
        "localuser": account().name,
        "tagged": so_far.get("tag") or "",
    }
    words = iter(line.words)
    for word in words:
        negated, criterion = word.startswith("!"), word.lstrip("!").lower()
        if criterion in ("all", "final", "canonical"):
            holds = final or criterion == "all"
        elif criterion == "exec":
            argv = [os.environ.get("SHELL") or "/bin/sh", "-c", so_far.expand(next(words, ""))]
            holds = (await capture(pipe, argv))[0] == 0
        elif criterion in subjects:
            patterns = next(words, "")
            patterns = patterns.lower() if criterion.endswith("host") else patterns
            holds = matches(subjects[criterion], patterns.split(","))
        else:
            raise LoginRefused(f"`Match {criterion}` needs OpenSSH", "install the ssh client")
        if holds == negated:
            return False
    return True
