"""Reads ssh's configuration files. asyncssh's own reader rejects some that ssh accepts.

`ssh -G` decides what the files mean. We read them to learn which hosts must get the same answer
from `ssh -G`, and to replace that command on a machine without ssh.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import capture
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings, Target, account, expand_home
from sshlaunch.wire.errors import LoginRefused

_MAX_INCLUDE_DEPTH = 16
_TAKE_THE_WHOLE_LINE = {"proxycommand", "knownhostscommand", "localcommand", "remotecommand"}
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
Values = dict[str, list[str]]


@dataclass(frozen=True)
class Line:
    keyword: str  # in lower case
    words: tuple[str, ...]
    under: tuple[Line, ...]  # the Host and Match lines that must all hold for this one to apply


def read_config(config: str | None) -> list[Line]:
    """Return all lines in order, with Include expanded. As with `ssh -F`, `config` replaces all."""
    own_folder = f"{account().home}/.ssh"
    if config:
        return list(_read(config, own_folder, (), 0))
    user = _read(f"{own_folder}/config", own_folder, (), 0)
    return [*user, *_read("/etc/ssh/ssh_config", "/etc/ssh", (), 0)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Match ssh's patterns: `*` and `?` are wildcards, and a matching `!pattern` rejects."""
    found = False
    for pattern in patterns:
        negated = pattern.startswith("!")
        bare = pattern[negated:]
        if _compile(bare).fullmatch(name) if "*" in bare or "?" in bare else bare == name:
            if negated:
                return False
            found = True
    return found


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."))


def _read(path: str, folder: str, outer: tuple[Line, ...], depth: int) -> Iterator[Line]:
    try:
        with open(path, errors="surrogateescape") as file:
            texts = file.readlines()
    except OSError:
        return
    under = outer
    for text in texts:
        parts = re.fullmatch(r'"?(\w+)"?(?:\s*=\s*|\s+)(.+)', text.strip())
        if not parts:
            continue
        keyword, rest = parts[1].lower(), parts[2]
        words = (rest,) if keyword in _TAKE_THE_WHOLE_LINE else _split(rest)
        if not words:
            continue
        if keyword in ("host", "match"):
            under = (*outer, Line(keyword, words, outer))
            yield under[-1]
            continue
        yield Line(keyword, words, under)
        if keyword == "include" and depth < _MAX_INCLUDE_DEPTH:
            for pattern in words:
                for included in sorted(glob.glob(os.path.join(folder, expand_home(pattern)))):
                    yield from _read(included, folder, under, depth + 1)


def _split(text: str) -> tuple[str, ...]:
    """A `#` starts a comment only at the start of an unquoted word."""
    words: list[str] = []
    for word in re.findall(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+""", text):
        if word.startswith("#"):
            break
        try:
            words += shlex.split(word) if re.search(r"""["'\\]""", word) else [word]
        except ValueError:
            words.append(word)
    return tuple(words)


async def evaluate(pipe: CommandPipe, lines: Sequence[Line], target: Target) -> Values:
    """What `ssh -G` would print."""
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
    pipe: CommandPipe, lines: Sequence[Line], target: Target, values: Values, final: bool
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
            argv = [caller().env.get("SHELL") or "/bin/sh", "-c", so_far.expand(next(words, ""))]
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
