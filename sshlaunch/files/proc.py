"""Reads what Linux's /proc says about this machine and its processes."""

from __future__ import annotations

import os


def machine_id() -> str:
    """Return an id that is equal on nodes that share one network stack."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return os.uname().nodename


def read_sizes(path: str) -> dict[str, int]:
    """The `Name: N kB` lines of a file in /proc, in bytes. Repeated names are added up."""
    sizes: dict[str, int] = {}
    try:
        with open(path, errors="replace") as file:
            for words in map(str.split, file):
                if len(words) == 3 and words[2] == "kB" and words[1].isdigit():
                    sizes[words[0][:-1]] = sizes.get(words[0][:-1], 0) + int(words[1]) * 1024
    except OSError:
        return {}
    return sizes


def stat_of(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat, each at the index that proc(5) gives it."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return ["", "", "", *file.read().rpartition(b")")[2].decode().split()]


def name_process(name: str) -> None:
    with open("/proc/self/comm", "wb") as file:
        file.write(os.fsencode(name))


def open_terminal() -> int | None:
    """A new descriptor for this process's terminal, if it has one."""
    try:
        return os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
