"""Readers that turn one given value, of an option or of a host's setting, into a field."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable

from sshlaunch.spec.files.textfile import unreadable
from sshlaunch.spec.given import Given
from sshlaunch.spec.units import parse_size

MAX_HOSTS = 10_000
MAX_SLOTS = 65536
MAX_GPU_INDEX = 1023
MAX_RANK = 999_999
_DCGM_PORT = 5555

Reader = Callable[[Given], object]


def integer(lowest: int, highest: int, hint: str | None = None) -> Reader:
    return lambda given: given.integer(lowest, highest, hint)


def choice(*choices: str) -> Reader:
    return lambda given: given.choice(*choices)


def ranks(given: Given) -> frozenset[int]:
    return frozenset(given.numbers(MAX_RANK))


class BareGpuNumber(tuple[int, ...]):
    """The value of `gpus=4`, which means GPU 4, but which people also write for four GPUs."""


def gpu_numbers(given: Given) -> tuple[int, ...]:
    numbers = given.numbers(MAX_GPU_INDEX)
    return BareGpuNumber(numbers) if not given.is_list and given.text().isdigit() else numbers


def time_limit(given: Given) -> float:
    seconds = given.duration()
    if not seconds:
        raise given.error("the duration is zero", "give a longer one, or leave the option out")
    return seconds


def hang_limit(given: Given) -> float:
    seconds = time_limit(given)
    if seconds < 2:
        raise given.error("progress is not measured that finely", "give 2s or more, such as 10m")
    return seconds


def existing_file(given: Given) -> str:
    try:
        with open(given.path(), "rb"):
            return os.path.abspath(given.path())
    except OSError as error:
        raise unreadable(given, error) from None


def ssh_config(given: Given) -> str:
    return os.devnull if given.text() == "none" else existing_file(given)  # as with `ssh -F none`


def new_or_existing_folder(given: Given) -> str:
    path = os.path.abspath(given.path())
    if os.path.exists(path) and not os.path.isdir(path):
        raise given.error(f"{given.path()} is not a folder", "name a folder; it may be a new one")
    return path


def is_ipv6(text: str) -> bool:
    if text.count(":") < 2:
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def user_name(given: Given) -> str:
    name = given.text()
    if not re.fullmatch(r"\w[\w.@\\+-]{0,255}\$?", name):
        # Do not show the name, because the text before an @ may be `user:password`.
        raise given.error(
            "the user name is not valid",
            "use letters, digits and . _ - @; passwords are never read, so log in with a key",
        )
    return name


def address(given: Given) -> str:
    """Return one host name or IP address."""
    text = given.text()
    bare = text.removeprefix("[").removesuffix("]")
    if is_ipv6(bare):
        return bare
    if not re.fullmatch(r"\w[\w.-]{0,252}", text):
        raise given.error(
            f"{text!r} is not an address", "give one host name or IP address, without a port"
        )
    return text


def split_suffix(word: str) -> tuple[str, str | None]:
    """Split `ash:4` or `[2001:db8::1]:4`. A bare IPv6 address is not split."""
    bracketed = re.fullmatch(r"\[([^\]]*)\](?::(.*))?", word)
    if bracketed and is_ipv6(bracketed[1]):
        return bracketed[1], bracketed[2]
    if is_ipv6(word) or ":" not in word:
        return word, None
    name, _, suffix = word.partition(":")
    return name, suffix


def network(given: Given) -> str:
    text = given.text()
    if "/" in text:
        try:
            return str(ipaddress.ip_network(text, strict=False))
        except ValueError:
            pass
    elif re.fullmatch(r"\w[\w.:-]{0,14}", text) and not (
        re.fullmatch(r"[0-9.]+", text) or is_ipv6(text)
    ):
        return text
    raise given.error(
        f"{text!r} is neither a network nor an interface's name",
        "give one network with its prefix length, such as 192.0.2.0/24, or a name such as ib0",
    )


def job_name(given: Given) -> str:
    name = given.text()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise given.error(
            f"{name!r} is not a valid job name",
            "use up to 64 letters, digits and . _ -, starting with a letter or a digit",
        )
    return name


def modules(given: Given) -> tuple[str, ...]:
    names = [name.strip() for item in given.items() for name in item.text().split(",")]
    for name in names:
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            hint = "name it as you would after `import`, such as transformers"
            raise given.error(f"{name!r} is not a module's name", hint)
    return tuple(dict.fromkeys(names))


def memory(given: Given) -> int:
    text = given.text()
    with given.blamed():
        size = parse_size(text)
    if size < 2**20:
        raise given.error(f"{text} is less than 1 MiB", "give a unit, such as 200G")
    return size


def forwarded_ports(given: Given) -> tuple[tuple[int, int], ...]:
    """Pairs of the launcher's port and the node's."""
    ports: dict[int, int] = {}
    for item in given.items():
        match = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", item.text())
        if not match:
            hint = "give the node's port, as in 6006, or first your own, as in 7007:6006"
            raise item.error(f"{item.text()!r} is not [LOCAL:]PORT", hint)
        local, remote = item.part(match[1] or match[2]).port(), item.part(match[2]).port()
        if ports.setdefault(local, remote) != remote:
            raise item.error(f"local port {local} is named twice", "give each port its own LOCAL")
    return tuple(ports.items())


def dcgm_address(given: Given) -> str:
    text = given.text()
    host, port = ("localhost", text) if text.isdigit() else split_suffix(text)
    host = address(given.part(host or "localhost"))
    number = _DCGM_PORT if port is None else given.part(port).port()
    return f"[{host}]:{number}" if is_ipv6(host) else f"{host}:{number}"


def shared_paths(given: Given) -> tuple[str, ...]:
    paths = tuple(one.text() for one in given.items())
    if "none" in paths and paths[1:]:
        raise given.error(
            "none cannot stand beside a path", "for a folder named none, write ./none"
        )
    for one in given.items():
        if not os.path.normpath(one.text()).strip("/~"):
            raise given.error(f"{one.text()} would share too much", "name a folder inside it")
    return paths


def deps_file(given: Given) -> str | None:
    return None if given.text() == "none" else existing_file(given)
