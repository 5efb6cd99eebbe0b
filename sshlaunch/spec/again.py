"""Restores the full spec of a stored job, for `rerun`, --in or a resumed queue.

A job gets only its own values. One that its record does not have is looked for in the job's files
and in this shell, and is taken if its hash matches.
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
from sshlaunch.spec.kept import Kept, keys_in, matches, name_of, with_values
from sshlaunch.spec.model import Environment, JobSpec
from sshlaunch.spec.options.environment import (
    about_lacking,
    add_own_variables,
    build_environment,
    is_for_libraries,
    joined,
    read_variables,
)
from sshlaunch.spec.options.jobfile import gather_options
from sshlaunch.wire.errors import InputError


class Restored(NamedTuple):
    spec: JobSpec
    unchecked: list[str]  # variables that were taken on trust, since the record has no hashes


def restore(
    stored: Mapping[str, Any],
    kept: Kept | None,
    supplied: Environment | None = None,
    varying: Collection[str] = (),
) -> Restored:
    """Return the same job. Its `environment.lacking` names what has not been found.

    A record of the last release, or of a job that another machine launched, has no `kept`. It then
    gets what the files and this shell have, unless a variable is known to be `varying`.
    """
    spec, given = spec_from_json(stored), supplied.explicit if supplied else {}
    values = dict(kept["values"] if kept else {})
    wanted = [key for key in keys_in(stored) if key not in values and key not in given]
    of_files = _read_files(spec.environment) if wanted else {}
    doubtful = {*varying, *stored.get("environment", {}).get("differing", ())}
    for key in wanted:
        found = [one[key] for one in (of_files, os.environ) if key in one]
        if kept:
            found = [value for value in found if matches(kept, key, value)]
        elif key in doubtful and key not in of_files:
            found = []
        if found or name_of(key) in given:
            values[key] = found[0] if found else given[name_of(key)]
    unchecked = [] if kept else sorted({name_of(key) for key in values} - given.keys())
    spec = with_values(stored, {**values, **given})
    if supplied:
        spec = replace(spec, environment=joined(spec.environment, supplied))
    return Restored(spec, unchecked)


def read_supplied(options: Mapping[str, object]) -> Environment:
    """What -x and --env-file say."""
    given = gather_options(options)
    files, variables, allowed = (
        given[key].items() if key in given else [] for key in ("env_file", "env", "allow")
    )
    environment, objections = build_environment(files, variables)
    enforce(objections, [one.text() for one in allowed], InputError)
    return environment


def for_rerun(
    stored: Mapping[str, Any], kept: Kept | None, options: Mapping[str, object]
) -> Restored:
    """`options` override the job's. Of this shell, it gets only new NCCL_* and the like."""
    if stored["command"]["kind"] == "function":
        raise InputError("the job ran a function, which is not stored", "call it again in Python")
    if {"hosts", "hostfile", "local"} & options.keys():
        stored = {**stored, "hosts": [{**host, "env": []} for host in stored["hosts"]]}
    restored = restore(stored, kept, read_supplied(options))
    spec = change_options(restored.spec, options)
    own, here = spec.environment, add_own_variables(spec).environment
    enforce(about_lacking(own), spec.allow, InputError)
    new = {name: value for name, value in here.forwarded.items() if is_for_libraries(name)}
    environment = replace(
        here,
        forwarded={**new, **own.forwarded},
        this_machine={**here.this_machine, **own.this_machine},
        unsent={},
        lacking=(),
    )
    return restored._replace(spec=replace(spec, environment=environment))


def passed_over(spec: JobSpec) -> list[str]:
    """Return the variables that a new launch would take from this shell, and this job does not."""
    own, here = spec.environment.forwarded, add_own_variables(spec).environment.forwarded
    return [name for name, value in here.items() if own.get(name) != value]


def _read_files(was: Environment) -> dict[str, str]:
    """Read the job's variables from its files. Those of an unreadable file will be missing."""
    values: dict[str, str] = {}
    for path in was.files:
        with contextlib.suppress(InputError):
            values |= read_env_file(Given(path, "--env-file"))[0]
    with contextlib.suppress(InputError):
        if was.job_file and (env := gather_options({"job": was.job_file}).get("env")):
            values |= read_variables(env)
    values = {name: value for name, value in values.items() if name not in was.named}
    key, path = ("hostfile", was.hostfile or "") if was.hostfile else ("job", was.job_file or "")
    with contextlib.suppress(InputError):
        for host in build_hosts({key: path}) if path else ():
            values |= {f"{host.login} {name}": value for name, value in host.env.items()}
    return values
