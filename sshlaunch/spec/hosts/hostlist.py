"""Host lists: recognise the dialect, count before expanding, and merge repeats in order."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from sshlaunch.spec.files.textfile import read_text
from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.hosts.entry import Entry, parse_line, parse_settings
from sshlaunch.spec.model import Host
from sshlaunch.spec.ranges import count_names, expand_names
from sshlaunch.spec.values import MAX_HOSTS
from sshlaunch.wire.errors import InputError

_CONTENT_LINE = re.compile(r"(?m)^[^\S\n]*([^\s#].*)")
# None of these can begin a host line: `ash:8` and `ash: 8` end in a number, `[::1]` has colons.
_YAML_START = re.compile(
    r"""---|%YAML|\{|-(\s|$)|\[(?![^\]\s"']*:)(?![0-9,-]+\])|["']?[\w-]+["']?\s*:(\s+[^\s0-9]|\s*$)"""
)
_INI_SECTION = re.compile(r"(?m)^[^\S\n]*\[ ?\w[\w.-]*(:\w+)? ?\][^\S\n]*([#;].*)?$")
_ANSIBLE_KEY = re.compile(r"(?mi)^[^#\n]*[^\S\n]ansible_\w+ ?=")
_Login = tuple[str, str | None, int | None]


def read_hostfile(source: Given) -> tuple[Host, ...]:
    text, path = _read(source), source.path()
    text = re.sub("\x1b\\[[0-9;]*[mK]", "", text)  # colours, as `grep --color=always` leaves them
    lines = [found[1] for found in islice(_CONTENT_LINE.finditer(text), 2)]
    is_yaml = bool(lines and _YAML_START.match(lines[0]))
    if is_yaml:  # `[gpu]` begins an inventory, but alone it is a YAML list of one host
        is_alone = lines[1:] in ([], ["---"], ["..."])
        inventory_sign = None if is_alone else _INI_SECTION.match(lines[0])
    else:
        inventory_sign = _INI_SECTION.search(text) or _ANSIBLE_KEY.search(text)
    if inventory_sign:
        from sshlaunch.spec.hosts.ansible import read_inventory

        return read_inventory(text, path)
    if is_yaml:
        from sshlaunch.spec.files.yamlfile import parse_yaml

        return parse_hosts(parse_yaml(text, path))
    return _expand(_file_entries(text, path), Given(None, file=path))


def _read(source: Given) -> str:
    try:
        return read_text(source)
    except InputError as error:
        # mpirun's -H takes hosts, and ours takes a file.
        text = source.text()
        if "/" not in text and not os.path.lexists(source.path()):
            inline = f"to name the hosts themselves, use {'`hosts:`' if source.file else '-w'}"
            if re.search(r"[,:@\[=]", text) or not (error.hint or "").startswith("did you mean"):
                error.hint = inline
        raise


def parse_hosts(given: Given) -> tuple[Host, ...]:
    """Read `--hosts`, or YAML: text, a list of hosts, or `defaults:` and `hosts:`."""
    if not given.is_mapping:
        return _expand(_listed_entries(given, {}), given)
    sections = {key.lower(): section for key, section in given.mapping().items()}
    for key, section in sections.items():
        if key not in ("defaults", "hosts"):
            hint = "a YAML host list has `hosts:` with a list under it, and may have `defaults:`"
            if key == "all":
                hint = "Ansible inventories are read only in their INI form; " + hint
            raise section.unlabelled().error(
                f"unknown key {key!r}", suggest(key, ("defaults", "hosts"), hint)
            )
    sections = {key: section for key, section in sections.items() if section.value is not None}
    defaults = parse_settings(sections["defaults"].mapping()) if "defaults" in sections else {}
    return _expand(_listed_entries(sections.get("hosts", given.part([])), defaults), given)


def _file_entries(text: str, path: str) -> Iterator[Entry]:
    parsed: dict[str, list[Entry]] = {}  # a PBS file has the same line for every core
    for number, line in enumerate(text.split("\n"), 1):
        line = line.partition("#")[0].strip()
        if not line:
            continue
        source = Given(line, file=path, line=number)
        if line in parsed:
            yield from (Entry(entry.pattern, entry.settings, source) for entry in parsed[line])
            continue
        parsed[line] = []
        for entry in parse_line(source, inline=False):
            parsed[line].append(entry)
            yield entry


def _listed_entries(hosts: Given, defaults: Mapping[str, Any]) -> Iterator[Entry]:
    if hosts.is_mapping:
        raise hosts.error("expected a list", "start each host with a dash: `- host: ash`")
    for item in hosts.items():
        name = item
        settings: dict[str, Any] = {}
        if item.is_mapping:
            pairs = {key.lower(): value for key, value in item.mapping().items()}
            name = pairs.pop("host", item.part(None))
            if name.value is None:
                raise item.error(
                    "this entry has no `host:`",
                    "write `- ash slots=8` or `- {host: ash, slots: 8}`",
                )
            settings = parse_settings(pairs)
        for line in name.text().split("\n"):
            for entry in parse_line(name.part(line), inline=True):
                yield _with_settings(entry, settings, defaults)


def _with_settings(entry: Entry, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> Entry:
    for key, value in entry.settings.items():
        if own.get(key, value) != value:
            raise entry.source.error(f"{key} is given twice, with different values", "keep one")
    settings = {**defaults, **entry.settings, **own}
    if "env" in defaults and "env" in own:
        settings["env"] = defaults["env"] | own["env"]
    defaulted = [key for key in defaults if key not in {*entry.settings, *own, "env"}]
    defaulted += [
        f"env.{name}" for name in defaults.get("env", ()) if name not in own.get("env", ())
    ]
    return replace(entry, settings=settings | ({"defaulted": tuple(defaulted)} if defaults else {}))


def without_defaults(host: Host, overridden: Collection[str]) -> Host:
    """Drop those of the host's settings that came from `defaults`, and that a flag overrides."""
    dropped = set(host.defaulted).intersection(overridden)
    unset: dict[str, Any] = {key: None for key in dropped if not key.startswith("env.")}
    env = {name: value for name, value in host.env.items() if f"env.{name}" not in dropped}
    return replace(host, **unset, env=env) if dropped else host


def _expand(entries: Iterable[Entry], whole: Given) -> tuple[Host, ...]:
    merged: dict[_Login, tuple[Entry, int]] = {}
    for entry, times in _counted(entries):
        for name in [entry.pattern] if ":" in entry.pattern else expand_names(entry.pattern):
            _merge(merged, name, entry, times)
    if not merged:
        raise whole.error("no hosts are listed", "name at least one, such as: gpu01 slots=8")
    return tuple(
        Host(name, **entry.settings)
        if times == 1
        else Host(name, **entry.settings, slots=times, slots_from_repeats=True)
        for (name, _, _), (entry, times) in merged.items()
    )


def _counted(entries: Iterable[Entry]) -> Iterable[tuple[Entry, int]]:
    """Merge equal patterns, and refuse too many hosts before any range is expanded."""
    merged: dict[_Login, tuple[Entry, int]] = {}
    total = 0
    for entry in entries:
        if _merge(merged, entry.pattern, entry, 1):
            total += 1 if ":" in entry.pattern else count_names(entry.pattern)
        if total > MAX_HOSTS:
            raise entry.source.error(
                f"more than {MAX_HOSTS:,} hosts", "check the ranges, or list only the job's hosts"
            )
    return merged.values()


def _merge(merged: dict[_Login, tuple[Entry, int]], name: str, entry: Entry, times: int) -> bool:
    """Count `times` more mentions of a host, and say whether it is new."""
    login = (name, entry.settings.get("user"), entry.settings.get("port"))
    first, earlier = merged.get(login, (entry, 0))
    if earlier and ("slots" in entry.settings or entry.settings != first.settings):
        also = f" (first on line {first.source.line})" if first.source.line else ""
        raise entry.source.error(
            f"{name} is listed twice{also}",
            "keep one entry with all its slots; two nodes on one host need different ports",
        )
    merged[login] = first, earlier + times
    return not earlier
