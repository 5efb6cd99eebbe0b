"""Restores the full spec of a stored job, for `rerun` or a resumed queue.

A record has the names of the job's variables, but not their values. The values come from the job's
files, which are read again, and from the command that is being typed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sshlaunch.spec.build import build_hosts, change_options
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.codec import spec_from_json
from sshlaunch.spec.files.envfile import read_env_file
from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Environment, Host, JobSpec
from sshlaunch.spec.options.environment import add_own_variables, build_environment, read_variables
from sshlaunch.spec.options.jobfile import gather_options
from sshlaunch.wire.errors import InputError


class Restored(NamedTuple):
    spec: JobSpec
    lacking: list[str]  # variables that have no value
    taken: list[str]  # variables taken from this command's environment
    files: list[str]  # files that were read again
    dropped: tuple[str, ...] = ()  # variables that were forwarded automatically, but are unset now


def restore(
    stored: Mapping[str, Any], supplied: Mapping[str, str], varying: Collection[str] = ()
) -> Restored:
    """The same job, with each variable that it had.

    `supplied` values win. The `varying` variables are never taken from this shell.
    """
    spec, names = spec_from_json(stored), stored.get("environment", {})
    was, lacking, taken, files = spec.environment, list[str](), list[str](), list[str]()

    def find(name: str, known: Mapping[str, str]) -> dict[str, str]:
        if name in supplied or name in known:
            return {name: supplied[name] if name in supplied else known[name]}
        is_here = name in os.environ and name not in (*was.differing, *varying)
        (taken if is_here else lacking).append(name)
        return {name: os.environ[name]} if is_here else {}

    def fill(wanted: list[str], known: Mapping[str, str]) -> dict[str, str]:
        return {name: value for one in wanted for name, value in find(one, known).items()}

    from_files = _read_files(was, files)
    explicit = {**from_files, **fill(names.get("explicit", []), from_files), **supplied}
    others = {key: fill(names.get(key, []), {}) for key in ("forwarded", "this_machine")}
    environment = replace(
        was, explicit=explicit, forwarded=others["forwarded"], this_machine=others["this_machine"]
    )
    hosts = list(spec.hosts)
    if any(host.get("env") for host in stored["hosts"]):
        listed = _read_hosts(was, files)
        for position, host in enumerate(stored["hosts"]):
            own = {**supplied, **listed.get(host["host"], Host("")).env}
            lacking += [name for name in host["env"] if name not in own]
            env = {name: own[name] for name in host["env"] if name in own}
            hosts[position] = replace(hosts[position], env=env)
    spec = replace(spec, environment=environment, hosts=tuple(hosts))
    return Restored(spec, sorted(set(lacking)), sorted(set(taken)), list(dict.fromkeys(files)))


def read_supplied(options: Mapping[str, object]) -> Environment:
    """What -x and --env-file say."""
    given = gather_options(options)
    files, variables, allowed = (
        given[key].items() if key in given else [] for key in ("env_file", "env", "allow")
    )
    environment, objections = build_environment(files, variables)
    enforce(objections, [one.text() for one in allowed], InputError)
    return environment


def for_rerun(stored: Mapping[str, Any], options: Mapping[str, object]) -> Restored:
    """`options` override the job's. As in any launch, NCCL_* and the like come from this shell."""
    names, supplied = stored.get("environment", {}), read_supplied(options)
    named = {**stored, "environment": {**names, "forwarded": [], "this_machine": []}}
    if {"hosts", "hostfile", "local"} & options.keys():
        named["hosts"] = [{**host, "env": []} for host in stored["hosts"]]
    restored = restore(named, supplied.explicit)
    was = restored.spec.environment
    environment = replace(
        was,
        files=tuple(dict.fromkeys([*was.files, *supplied.files])),
        named=(*(name for name in was.named if name not in supplied.explicit), *supplied.named),
        differing=(*was.differing, *supplied.differing),
    )
    spec = change_options(replace(restored.spec, environment=environment), options)
    spec = add_own_variables(spec)
    has = {*spec.environment.explicit, *spec.environment.forwarded, *spec.environment.unsent}
    return restored._replace(
        spec=spec,
        dropped=tuple(name for name in names.get("forwarded", []) if name not in has),
    )


def _read_files(was: Environment, read: list[str]) -> dict[str, str]:
    """Read the job's variables from its files. Those of an unreadable file will be missing."""
    values: dict[str, str] = {}
    for path in was.files:
        with contextlib.suppress(InputError):
            values |= read_env_file(Given(path, "--env-file"))[0]
            read.append(path)
    with contextlib.suppress(InputError):
        if was.job_file and (env := gather_options({"job": was.job_file}).get("env")):
            values |= read_variables(env)
            read.append(was.job_file)
    return {name: value for name, value in values.items() if name not in was.named}


def _read_hosts(was: Environment, read: list[str]) -> dict[str, Host]:
    key, path = ("hostfile", was.hostfile) if was.hostfile else ("job", was.job_file)
    with contextlib.suppress(InputError):
        if path:
            hosts = build_hosts({key: path})
            read.append(path)
            return {host.host: host for host in hosts}
    return {}
