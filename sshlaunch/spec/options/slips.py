"""Finds input that is valid, but probably does not mean what the user thinks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from sshlaunch.spec.checks import Objection
from sshlaunch.spec.files.envfile import SECOND_ASSIGNMENT
from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Command, Host
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.values import BareGpuNumber

# A name in lower case is left alone in arguments, since ${run_dir}/x is Hydra's own syntax.
_IN_ARGUMENT = re.compile(r"(^|[=:])~(/|$)|(^|[=:/_-])\$\{?[A-Z][A-Z0-9_]*\}?([/._-]|$)")
_IN_TYPED_VALUE = re.compile(r"(^|:)(~|\$\w+|\$\{\w+\})/")
_IN_FILE_VALUE = re.compile(r"(^|:)~(/|$)|\$[A-Za-z_{(]")
_ENVIRONMENT_FLAGS = ("--sync", "--python", "--setup", "--workdir")


def about_hosts(hosts: Sequence[Host], *, counts_gpus: bool = True) -> Iterator[Objection]:
    names: dict[Objection, list[str]] = {}
    for host in hosts:
        for objection in _about_host(host, counts_gpus):
            names.setdefault(objection, []).append(host.host)
    for one, concerned in names.items():
        yield one._replace(text=f"{fold_names(concerned)}: {one.text}")


def _about_host(host: Host, counts_gpus: bool) -> Iterator[Objection]:
    has_slots = host.slots and not host.slots_from_repeats
    if counts_gpus and isinstance(host.gpus, BareGpuNumber) and host.gpus[0] and not has_slots:
        number = host.gpus[0]
        yield Objection(
            "gpu-index",
            f"gpus={number} means GPU {number} only, and is not a number of GPUs",
            f"write slots={number} for that many GPUs, add slots=1 for GPU {number} alone",
        )
    if re.fullmatch(r"host(s|file)|.*\.(txt|ini|ya?ml)", host.host) and os.path.isfile(host.host):
        text = "this is taken as a host's name, but is a file"
        yield Objection("host-is-file", text, "read a file with -H")
    if host.unread:
        yield Objection(
            "inventory",
            f"sshlaunch does not read the inventory's {', '.join(host.unread)}, and so may reach"
            " another machine or account than Ansible does",
            "list the hosts without these settings and put them in ~/.ssh/config",
        )
    for name, value in host.env.items():
        if value != os.environ.get(name):
            yield from about_variable(name, value, is_from_file=True)


def about_variable(name: str, value: str, *, is_from_file: bool) -> Iterator[Objection]:
    """Check a value from -x or from YAML, which no shell on the nodes will read."""
    if (_IN_FILE_VALUE if is_from_file else _IN_TYPED_VALUE).search(value):
        yield Objection(
            "unexpanded",
            f"the value of {name} has a ~ or a $, which is not expanded",
            f"write the final value, set it on the nodes with --setup 'export {name}=...'",
        )
    elif is_from_file and SECOND_ASSIGNMENT.search(value):
        text = f"a second assignment would become part of the value of {name}"
        yield Objection("unexpanded", text, "give each variable a line of its own")


def about_job_file(command: Command, given: Mapping[str, Given]) -> Iterator[Objection]:
    """Check the words of a job file that would become paths."""
    arguments = [word for before, word in pairwise(command.argv) if before != "-c"]
    words = {"command": arguments}
    if "log_dir" in given:
        words["log_dir"] = [given["log_dir"].path()]
    for key, texts in words.items():
        if key in given and given[key].file and any(map(_IN_ARGUMENT.search, texts)):
            yield Objection(
                "unexpanded",
                f"{given[key].location}: a path has a ~ or a $, which is not expanded",
                "write the whole path" + ", put the command under `shell`" * (key == "command"),
            )


def about_the_hook(fields: Mapping[str, object]) -> Iterator[Objection]:
    if fields.get("hang_timeout") and fields.get("hook") is False:
        text = "--hang-timeout cannot see progress, because of --no-hook"
        fix = "leave out --no-hook, limit the whole job with --timeout instead"
        yield Objection("unguarded", text, fix)


def about_late_options(command: Command) -> str | None:
    """Return a hint for a refused launch. A script may well have its own options of these names."""
    flags = (word.partition("=")[0] for word in command.argv[1:])
    late = dict.fromkeys(one for one in flags if one in (*_ENVIRONMENT_FLAGS, "--allow"))
    if not late:
        return None
    return (
        f"You typed {' and '.join(late)} after the command, where all words go to your job."
        " Options for sshlaunch must come before the command"
    )
