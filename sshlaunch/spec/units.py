"""Durations and sizes, as people type and read them."""

from __future__ import annotations

import re

from sshlaunch.wire.errors import InputError

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b?)|(b))?")
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_duration(value: str | float) -> float:
    """Return the seconds in `90`, `90s`, `1.5m`, `2h`, `3d` or `1h30m`."""
    text = _as_text(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise InputError(
            f"{value!r} is not a duration", "give seconds, or a unit: 90s, 5m, 2h, 1h30m, 3d"
        )
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(value: str | float, *, bare_unit: int = 1) -> int:
    """Return the bytes in `512M`, `1.5G` or `200GiB`. Units are powers of 1024, as in Slurm."""
    match = _SIZE.fullmatch(_as_text(value))
    if not match:
        raise InputError(f"{value!r} is not a size", "give a number and a unit: 512M, 200G, 1.5T")
    number, prefix, in_bytes = match.groups()
    unit = 1024 ** " kmgt".index(prefix) if prefix else 1 if in_bytes else bare_unit
    return int(float(number) * unit)


def format_duration(seconds: float) -> str:
    """Return `0.4s`, `45s`, `5m`, `1h30m` or `3d2h`: two units at most."""
    if seconds < 10:
        return f"{round(max(seconds, 0), 1 if seconds >= 1 else 2):g}s"
    whole = round(seconds)
    for large, large_name, small, small_name in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_name}" + (f"{rest}{small_name}" if rest else "")
    return f"{whole}s"


def format_size(size: float) -> str:
    """Return `512 B`, `1.5 KiB` or `200 GiB`."""
    power = 0
    while round(size, 1) >= 1024 and power < len(_SIZE_UNITS) - 1:
        size /= 1024
        power += 1
    return f"{size:.1f}".removesuffix(".0") + " " + _SIZE_UNITS[power]


def _as_text(value: str | float) -> str:
    return f"{value:f}" if isinstance(value, float) else str(value).strip().lower()
