"""Ansible's INI inventories: `[group]`, `[group:children]` and `[group:vars]`.

Ansible's own parser is under the GPL and is a large install, so the format is read here.
"""

from __future__ import annotations

import graphlib
import itertools
import math
import re
import shlex
import string
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sshlaunch.spec.files.textfile import INVISIBLE, MAX_FILE_BYTES
from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.hosts.entry import MAX_LINE, parse_settings
from sshlaunch.spec.model import Host
from sshlaunch.spec.values import MAX_HOSTS, address, is_ipv6

_MAX_GROUPS = 1000
_MAX_LINES = 100_000
_SHORTEN = "copy the job's hosts to a file of their own"
_SECTION = re.compile(r"\[ ?([^\s:\]]+)(?::(\w+))? ?\] ?(?:[#;].*)?")
_RANGE = re.compile(r"\[([0-9]{0,9}|[a-zA-Z]):([0-9]{1,9}|[a-zA-Z])(?::([1-9][0-9]{0,8}))?\]")
_OUR_KEYS = {
    **{f"ansible_{key}": key for key in ("host", "user", "port")},
    **{f"ansible_ssh_{key}": key for key in ("host", "user", "port")},
    **{key: key for key in ("slots", "gpus", "addr")},
}
# These change how Ansible logs in. Other variables are for playbooks, and mean nothing here.
_LOGIN_KEY = re.compile(r"ansible_(ssh_)?(private_key(_file)?|pass(word)?|(common_|extra_)?args)")
# Arguments of ssh that lead to another machine or account.
_REDIRECTS = re.compile(r"(^|[\s\"'])-[JplF]|(?i:proxy|\b(hostname|port|user)\b)")

_Variables = dict[str, Given]


def read_inventory(text: str, path: str) -> tuple[Host, ...]:
    """Return every host once, in the order of first mention."""
    if text.count("\n") > _MAX_LINES:
        raise Given(None, file=path).error(f"more than {_MAX_LINES:,} lines", _SHORTEN)
    inventory = _Inventory(path)
    for number, line in enumerate(text.split("\n"), 1):
        line = " ".join(re.sub(f"[{INVISIBLE}]", "", line).split())
        if line and line[0] not in "#;":
            inventory.read(Given(line, file=path, line=number))
    return inventory.hosts()


class _Inventory:
    def __init__(self, path: str) -> None:
        self._file = Given(None, file=path)
        self._group, self._kind = "all", "hosts"
        self._declared = {"all", "ungrouped"}
        self._mentioned: dict[str, Given] = {}  # groups that must be declared somewhere
        self._parents: defaultdict[str, set[str]] = defaultdict(set)
        self._group_variables: defaultdict[str, _Variables] = defaultdict(dict)
        self._names: dict[str, Given] = {}  # the hosts' names
        self._host_variables: defaultdict[str, _Variables] = defaultdict(dict)
        self._host_groups: defaultdict[str, set[str]] = defaultdict(set)
        self._mentions = 0

    def read(self, source: Given) -> None:
        line = str(source.value)  # its comment may hold any bytes
        if len(line) > MAX_LINE:
            raise source.error(f"the line has more than {MAX_LINE:,} characters", "shorten it")
        if section := _SECTION.fullmatch(line):
            self._begin_section(section[1], section[2] or "hosts", source)
        elif self._kind == "vars":
            self._group_variables[self._group] |= _variable(re.split(" [#;]", line)[0], source)
        elif self._kind == "children":
            child = re.split(" ?[#;]", line)[0]
            self._parents[child].add(self._group)
            self._mentioned.setdefault(child, source)
        else:
            self._add_hosts(source)

    def _begin_section(self, group: str, kind: str, source: Given) -> None:
        self._group, self._kind = group, source.part(kind).choice("hosts", "children", "vars")
        if self._kind == "vars":
            self._mentioned.setdefault(group, source)
        else:
            self._declared.add(group)
        if len(self._declared) > _MAX_GROUPS:
            raise source.error(f"more than {_MAX_GROUPS:,} groups", _SHORTEN)

    def _add_hosts(self, source: Given) -> None:
        try:
            line = re.sub(" ?= (?![^ ]*=)| =", "=", str(source.value))
            pattern, *words = shlex.split(line, comments=True)
        except ValueError:
            raise source.error("a quote is not closed", "close it, or remove it") from None
        variables: _Variables = {}
        defaults: _Variables = {}
        name, _, port = pattern.rpartition(":")
        if name and port.isdecimal() and not is_ipv6(pattern):
            pattern, defaults["ansible_port"] = name, source.part(port)
            if defaults["ansible_port"].port() <= 16:
                raise source.error(
                    f"{port} after {name} is an ssh port in an inventory, but looks like slots",
                    f"write '{name} slots={port}' or '{name} ansible_port={port}'",
                )
        names = list(_expand(source.part(pattern).raw(), source))
        for word in itertools.takewhile(lambda word: word[:1] != ";", words):
            variables |= _variable(word, source)
        for name in names:
            self._names.setdefault(name, source.part(name))
            self._host_variables[name] = defaults | self._host_variables[name] | variables
            self._host_groups[name].add(self._group)
            self._mentions += 1
        if len(self._names) > MAX_HOSTS:
            raise source.error(f"more than {MAX_HOSTS:,} hosts", _SHORTEN)
        if self._mentions > _MAX_LINES:
            raise source.error(f"more than {_MAX_LINES:,} lines, with ranges written out", _SHORTEN)

    def hosts(self) -> tuple[Host, ...]:
        lineage, depth = self._family_tree()
        unread_folders = tuple(_folders_with_logins(self._file.file or ""))
        hosts: dict[tuple[str, str | None, int | None], Host] = {}
        for name, source in self._names.items():
            direct = self._host_groups[name] - {"all"} or {"ungrouped"}
            groups = set().union(*(lineage[group] for group in direct))
            variables = {"ansible_host": source}
            for group in sorted(groups, key=lambda one: (depth[one], self._priority(one), one)):
                variables |= self._group_variables[group]
            host = _host(variables | self._host_variables[name], unread_folders)
            # Two names for one login are one node.
            first = hosts.setdefault((host.host, host.user, host.port), host)
            if (first.slots, first.gpus, first.addr) != (host.slots, host.gpus, host.addr):
                raise source.error(
                    f"{host.host} is listed twice, with different settings", "keep one entry"
                )
            names = dict.fromkeys([*first.aliases, name, *sorted(groups - {"all"})])
            aliases = tuple(one for one in names if one != host.host)
            hosts[host.host, host.user, host.port] = replace(first, aliases=aliases)
        if not hosts:
            raise self._file.error("no hosts are listed", "name at least one under a [group]")
        return tuple(hosts.values())

    def _family_tree(self) -> tuple[dict[str, set[str]], dict[str, int]]:
        """Return each group with all groups above it, and its distance from `all`."""
        for group, source in self._mentioned.items():
            if group not in self._declared:
                hint = suggest(group, self._declared, f"add a section [{group}]")
                raise source.error(f"there is no group {group!r}", hint)
        parents = {group: self._parents[group] | ({"all"} - {group}) for group in self._declared}
        lineage: dict[str, set[str]] = {}
        depth: dict[str, int] = {}
        try:
            for group in graphlib.TopologicalSorter(parents).static_order():
                lineage[group] = {group}.union(*(lineage[one] for one in parents[group]))
                depth[group] = max((depth[one] + 1 for one in parents[group]), default=0)
        except graphlib.CycleError as error:
            circle = ", ".join(error.args[1][1:])
            raise self._file.error(
                f"groups are their own children: {circle}", "remove one from its :children section"
            ) from None
        return lineage, depth

    def _priority(self, group: str) -> int:
        given = self._group_variables[group].get("ansible_group_priority")
        return given.integer(-(10**9), 10**9) if given else 1


def _variable(text: str, source: Given) -> _Variables:
    """Return the variable if it matters here. Errors do not quote it, as it may be a password."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise source.error(
            "expected NAME=VALUE", "put each host on its own line, under a [group] without :vars"
        )
    key = key.lower()
    if key not in _OUR_KEYS and not key.startswith("ansible_"):
        return {}
    return {key: source.part(re.sub(r"""^(["'])(.*)\1$""", r"\2", value), key)}


def _host(variables: _Variables, unread_folders: tuple[str, ...]) -> Host:
    pairs = {ours: variables[key] for key, ours in _OUR_KEYS.items() if key in variables}
    for given in pairs.values():
        if "{{" in given.raw():
            raise given.error("templates are not filled in", "write the value itself")
    name = address(pairs.pop("host"))
    logins = [key for key in variables if _LOGIN_KEY.fullmatch(key)]
    unread = [key for key in logins if "args" in key and _REDIRECTS.search(variables[key].raw())]
    connection = variables.get("ansible_connection")
    kind = connection.raw().rpartition(".")[2] if connection else "ssh"
    if kind == "local":
        name = "localhost"
    elif kind not in ("ssh", "smart", "paramiko", "paramiko_ssh"):
        unread.append("ansible_connection")
    settings = parse_settings(pairs)
    return Host(name, **settings, unread=(*unread, *unread_folders), unread_keys=tuple(logins))


def _expand(pattern: str, source: Given) -> Iterator[str]:
    """Yield the names of `gpu[01:08:2]` or `rack[a:c]`, whose ranges include both ends."""
    if is_ipv6(pattern.strip("[]")):
        yield pattern.strip("[]")
        return
    plain = _RANGE.sub("0", pattern)
    if len(pattern) > 1000 or not re.fullmatch(r"\w[\w.-]*", plain):
        shown = pattern.partition("=")[0].rpartition("@")[2]  # without a value or a password
        raise source.error(
            f"expected a [group] or a host's name at {shown!r}",
            "in an inventory, a range is gpu[01:04], and a login is ansible_user=kim",
        )
    ranges = [_range(found, source) for found in _RANGE.finditer(pattern)]
    if math.prod(map(len, ranges)) > MAX_HOSTS:
        raise source.error(f"more than {MAX_HOSTS:,} hosts", "check the ranges")
    for choice in itertools.product(*ranges):
        yield _RANGE.sub("{}", pattern).format(*choice)


def _range(found: re.Match[str], source: Given) -> list[str]:
    first, last, step = found[1] or "0", found[2], int(found[3] or 1)
    width = len(first) if first.startswith("0") else 1
    names = []
    if first.isalpha() and last.isalpha():
        letters = string.ascii_letters
        names = list(letters[letters.index(first) : letters.index(last) + 1 : step])
    elif (first + last).isdigit() and width in (1, len(last)):
        numbers = range(int(first), int(last) + 1, step)[: MAX_HOSTS + 1]
        names = [str(number).zfill(width) for number in numbers]
    if not names:
        raise source.error(f"{found[0]} is not a valid range", "write [1:12], [01:12] or [a:f]")
    return names


def _folders_with_logins(path: str) -> Iterator[str]:
    """Ansible also takes variables from these folders beside the inventory."""
    for name in ("group_vars", "host_vars"):
        for file in (Path(path).parent / name).rglob("*"):
            try:
                small = file.is_file() and file.stat().st_size < MAX_FILE_BYTES
                text = file.read_text(errors="replace") if small else ""
            except OSError:
                continue
            if re.search(r"(?m)^\W*ansible_(ssh_)?(host|user|port)\b", text):
                yield f"{name}/"
                break
