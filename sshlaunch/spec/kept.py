"""What a job's record keeps of its variables: harmless values, and a salted hash of each other one.

A variable's key is its name. For one host's own, it is that host's login, a space and the name.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypedDict

from sshlaunch.spec.codec import spec_from_json
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options.environment import is_for_libraries
from sshlaunch.spec.secrets import is_secret

SHELL_KINDS = ("forwarded", "this_machine")
_KINDS = ("explicit", *SHELL_KINDS)


class Kept(TypedDict):
    salt: str
    values: dict[str, str]
    hashes: dict[str, str]


def values_of(spec: JobSpec) -> dict[str, str]:
    environment = spec.environment
    of_hosts = {f"{host.login} {k}": value for host in spec.hosts for k, value in host.env.items()}
    return {**environment.this_machine, **environment.forwarded, **environment.explicit, **of_hosts}


def keep(spec: JobSpec) -> Kept:
    environment, nothing = spec.environment, Kept(salt=os.urandom(16).hex(), values={}, hashes={})
    by_prefix = filter(is_for_libraries, (*environment.forwarded, *environment.this_machine))
    values, is_in_job_file = values_of(spec), environment.job_file and not environment.hostfile
    of_hosts = (key for key in values if " " in key and is_in_job_file)
    written = (key for key in of_hosts if os.environ.get(name_of(key)) != values[key])
    return keep_more(nothing, values, {*environment.written, *by_prefix, *written})


def keep_more(kept: Kept, values: Mapping[str, str], storable: Collection[str]) -> Kept:
    salt = kept["salt"]
    plain = {
        k: value
        for k, value in values.items()
        if k in storable and not is_secret(name_of(k), value)
    }
    hashes = {key: _hash(salt, key, value) for key, value in values.items() if key not in plain}
    return {
        "salt": salt,
        "values": {key: one for key, one in kept["values"].items() if key not in values} | plain,
        "hashes": {key: one for key, one in kept["hashes"].items() if key not in values} | hashes,
    }


def matches(kept: Kept, key: str, value: str) -> bool:
    return kept["hashes"].get(key) == _hash(kept["salt"], key, value)


def keys_in(stored: Mapping[str, Any]) -> list[str]:
    """`stored` is a spec as a record has it, with the names of its variables."""
    hosts = zip(spec_from_json(stored).hosts, stored["hosts"], strict=True)
    of_hosts = [f"{host.login} {name}" for host, row in hosts for name in row.get("env", ())]
    names = stored.get("environment", {})
    return [*(name for kind in _KINDS for name in names.get(kind, ())), *of_hosts]


def name_of(key: str) -> str:
    return key.rpartition(" ")[2]


def lacking_in(stored: Mapping[str, Any], values: Mapping[str, str]) -> list[str]:
    return sorted({name_of(key) for key in keys_in(stored) if key not in values})


def with_values(stored: Mapping[str, Any], values: Mapping[str, str]) -> JobSpec:
    """A value that the job did not have counts as given with -x."""
    spec, names = spec_from_json(stored), stored.get("environment", {})
    forwarded, this_machine = (
        {name: values[name] for name in names.get(kind, ()) if name in values}
        for kind in SHELL_KINDS
    )
    others = (key for key in values if " " not in key and key not in (*forwarded, *this_machine))
    environment = replace(
        spec.environment,
        explicit={name: values[name] for name in others},
        forwarded=forwarded,
        this_machine=this_machine,
        lacking=tuple(lacking_in(stored, values)),
    )
    hosts = (
        replace(host, env={name_of(k): values[k] for k in values if k.startswith(f"{host.login} ")})
        for host in spec.hosts
    )
    return replace(spec, environment=environment, hosts=tuple(hosts))


def _hash(salt: str, key: str, value: str) -> str:
    return hashlib.sha256(os.fsencode(f"{salt} {name_of(key)}={value}")).hexdigest()
