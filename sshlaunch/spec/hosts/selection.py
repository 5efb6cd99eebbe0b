"""--include and --exclude: commas, ranges, and DeepSpeed's `ash@birch:0,2`."""

from __future__ import annotations

import re
from dataclasses import replace

from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.model import Host
from sshlaunch.spec.ranges import count_names, expand_names, fold_names, fold_numbers
from sshlaunch.spec.values import MAX_GPU_INDEX, MAX_HOSTS, is_ipv6, split_suffix

# A number after a comma continues a list of GPUs; no host's name is only a number.
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^\s,@])+(?:,\s*[0-9]+(?:-[0-9]+)?(?![^\s,@]))*")

_Choice = dict[str, set[int] | None]  # a host's GPUs, or None for the whole host


def include(hosts: tuple[Host, ...], given: Given) -> tuple[Host, ...]:
    """Keep the named hosts, in the list's own order."""
    choice = _parse(given, hosts, whole_ranges=True)
    kept = []
    for host in hosts:
        if (gpus := _chosen(host, choice)) != set():
            if gpus and host.gpus:
                _require_among(gpus, host.gpus, host, given)
            kept.append(_on_gpus(host, tuple(sorted(gpus))) if gpus else host)
    return tuple(kept)


def exclude(hosts: tuple[Host, ...], given: Given, known: tuple[Host, ...]) -> tuple[Host, ...]:
    """Drop the named hosts or GPUs. `known` is the list as it was before --include."""
    choice = _parse(given, known, whole_ranges=False)
    kept = []
    for host in hosts:
        gpus = _chosen(host, choice)
        if gpus == set():
            kept.append(host)
        elif gpus:
            pool = host.gpus or tuple(range(host.slots or 0))
            if not pool:
                raise given.error(
                    f"the host list does not say which GPUs {host.host} has",
                    f"give it slots= or gpus= there, or name the GPUs to use: -i {host.host}:1,2",
                )
            _require_among(gpus, pool, host, given)
            if rest := tuple(gpu for gpu in pool if gpu not in gpus):
                kept.append(_on_gpus(host, rest))
    if not kept:
        raise given.error("no host is left", "exclude fewer hosts")
    return tuple(kept)


def _chosen(host: Host, choice: _Choice) -> set[int] | None:
    """Return the GPUs named under any of the host's names, or None for the whole host."""
    named = [choice.get(name, set()) for name in (host.host, *host.aliases)]
    return None if None in named else {gpu for gpus in named for gpu in gpus or ()}


def _on_gpus(host: Host, gpus: tuple[int, ...]) -> Host:
    return replace(host, gpus=gpus, slots=host.slots and min(host.slots, len(gpus)))


def _require_among(gpus: set[int], pool: tuple[int, ...], host: Host, given: Given) -> None:
    if missing := gpus.difference(pool):
        raise given.error(
            f"GPU {fold_numbers(missing)} is not among those listed for {host.host}",
            f"its GPUs are {fold_numbers(pool)}; gpus= in the host list changes that",
        )


def _parse(given: Given, hosts: tuple[Host, ...], *, whole_ranges: bool) -> _Choice:
    known = dict.fromkeys(name for host in hosts for name in (host.host, *host.aliases))
    choice: _Choice = {}
    for item in _ITEM.findall(",".join(part.text() for part in given.items())):
        pattern, suffix = split_suffix(item)
        names = _names(pattern, given)
        missing = [name for name in names if name not in known]
        if missing and (whole_ranges or len(missing) == len(names)):
            raise given.error(
                f"{fold_names(missing)} is not in the host list",
                suggest(missing[0], known, f"the list has {fold_names(known)}"),
            )
        gpus = None if suffix is None else set(given.part(suffix).numbers(MAX_GPU_INDEX))
        for name in names:
            earlier = choice.get(name, set())
            choice[name] = None if gpus is None or earlier is None else earlier | gpus
    if not choice:
        raise given.error("names no host", "write ash,birch or gpu[01-04] or ash@birch:0,2")
    return choice


def _names(pattern: str, given: Given) -> list[str]:
    if is_ipv6(pattern):
        return [pattern]
    with given.blamed():
        if count_names(pattern) <= MAX_HOSTS:
            return expand_names(pattern)
    raise given.error(f"{pattern} names more than {MAX_HOSTS:,} hosts", "check the range")
