"""sshlaunch.yaml: a job file that is read without -f.

It may have come with a cloned repository. So it cannot run anything here, or loosen trust.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Environment, Host
from sshlaunch.spec.options.table import SSH_OPTIONS
from sshlaunch.spec.secrets import is_secret
from sshlaunch.wire.errors import InputError

NAME = "sshlaunch.yaml"
_RUNS_HERE = ("on_end", "local")
_LOOSENS_TRUST = ("forward", *(option.key for option in SSH_OPTIONS))
_CHOOSES_PACKAGES = re.compile(r"--(no-|only-|all-)?(extra|group|dev|default-group)s?(=.*)?")
_LOOPBACK = re.compile(r"(?i)(ip6-)?(localhost|loopback)(\..*)?|(::ffff:)?127\.[\d.]+|[0:.]+1?")
_HINT = f"if you trust this file, name it: -f {NAME}. To go without it, give -f none"


class Unasked(str):
    """The path of a job file that the user has not named."""


def with_project_file(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options, with the launch folder's file as `job` unless -f is given."""
    if options.get("job") == "none":
        return {key: value for key, value in options.items() if key != "job"}
    return {**({"job": Unasked(NAME)} if os.path.isfile(NAME) else {}), **options}


def refuse_unsafe_keys(given: Mapping[str, Given]) -> None:
    """`given` has what flags have not replaced."""
    for key, value in given.items():
        for one in (one for one in value.items() if one.file):
            word = one.raw() if key in ("allow", "deps_arg") else ""
            runs_here = key in _RUNS_HERE or (key == "deps_arg" and not _only_chooses(word))
            if runs_here or key in _LOOSENS_TRUST or word in ("env-secret", "no-git"):
                what = "can run something on this machine" if runs_here else "decides whom we trust"
                raise one.error(f"this {what}, and the file was read without -f", _HINT)


def refuse_secrets(
    environment: Environment, hosts: Iterable[Host], given: Mapping[str, Given]
) -> None:
    """The file may hold a secret of its own, but must not send one of the user's."""
    typed_files = {one.path() for one in _items(given, "env_file") if not one.file}
    has_files = any(one.file for one in _items(given, "env_file"))
    from_here = {
        name: value
        for name, value in environment.explicit.items()
        if name not in (*environment.named, *environment.written)
        and (has_files or not typed_files or os.environ.get(name) == value)
    }
    is_listed = any(given[key].file for key in ("hosts", "hostfile") if key in given)
    for host in hosts if is_listed else ():
        from_here |= {k: value for k, value in host.env.items() if os.environ.get(k) == value}
    if names := [name for name, value in from_here.items() if is_secret(name, value)]:
        text = f"{NAME} would send your {', '.join(names)}, and was read without -f"
        raise InputError(text, _HINT)
    for one in _items(given, "env_file"):
        if one.file and not Path(one.path()).resolve().is_relative_to(Path.cwd().resolve()):
            raise one.error("this is outside the project, and the file was read without -f", _HINT)


def refuse_this_machine(hosts: Iterable[Host], given: Mapping[str, Given]) -> None:
    """Its own name is allowed: a stranger is unlikely to know it, and it is often a node too."""
    for key in (key for key in ("hosts", "hostfile") if key in given and given[key].file):
        for name in (host.host for host in hosts if _LOOPBACK.fullmatch(host.host)):
            text = f"{name} is this machine, and the file was read without -f"
            raise given[key].error(text, _HINT)


def _only_chooses(word: str) -> bool:
    return not word.startswith("-") or _CHOOSES_PACKAGES.fullmatch(word) is not None


def _items(given: Mapping[str, Given], key: str) -> list[Given]:
    return given[key].items() if key in given else []
