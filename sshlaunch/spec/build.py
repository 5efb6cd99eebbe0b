"""Builds a validated job spec from options. A mistake is an InputError. No host is contacted."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sshlaunch.spec.checks import CHECKS, FOR_ONE_LAUNCH, enforce
from sshlaunch.spec.given import Given
from sshlaunch.spec.hosts import selection
from sshlaunch.spec.hosts.hostlist import parse_hosts, read_hostfile, without_defaults
from sshlaunch.spec.injob import inherit, with_deps_of, without_overruled
from sshlaunch.spec.model import Host, JobSpec, Origin, SshOptions
from sshlaunch.spec.options import container, projectfile, slips, sweep
from sshlaunch.spec.options.command import build_command, with_arguments
from sshlaunch.spec.options.environment import (
    about_lacking,
    add_beside_earlier,
    add_own_variables,
    build_environment,
    joined,
)
from sshlaunch.spec.options.jobfile import Options, gather_options
from sshlaunch.spec.options.lostvalues import refuse_lost_values
from sshlaunch.spec.options.table import (
    RUN_OPTIONS,
    SSH_OPTIONS,
    SUBMIT_OPTIONS,
    Option,
    needs_the_queue,
)
from sshlaunch.spec.secrets import is_secret
from sshlaunch.spec.values import job_name
from sshlaunch.wire.errors import InputError

_MAX_LOCAL = 256
_OF_THE_JOB = ("command", "module", "shell", "timeout", "stdin", "only")
_HOST_SOURCES = [option for option in RUN_OPTIONS if option.names == "hosts"]
_OWN_FIELDS = [option for option in SUBMIT_OPTIONS if option not in SSH_OPTIONS]
_HOST_FLAGS = [flag for option in _HOST_SOURCES for flag in option.flags]
# Each option that a host list's `defaults` can set too, with its name there.
_SETTINGS = {key: key for key in ("user", "python", "workdir", "setup", "sync_root")}
_SETTINGS["ssh_port"] = "port"


def _no_jobs(wanted: str) -> JobSpec:
    raise InputError("only run, exec and push can use another job's hosts")


def build_spec(
    options: Mapping[str, object],
    find_job: Callable[[str], JobSpec] = _no_jobs,
    table: Iterable[Option] = SUBMIT_OPTIONS,
    values: Iterable[tuple[str, str]] = (),
) -> JobSpec:
    """Build a job from the options of `submit`, named with underscores. None means not given.

    `command` holds the words of the command, `module` stands for -m, `shell` for -c and `job`
    for -f. Values are text as typed, or numbers, lists, mappings and paths.

    `find_job` gives the job that --in names, as it was placed. A job file's keys that are not in
    `table` are passed over, so that one file can serve several commands. `values` are those that
    the job of --in had in its sweep.
    """
    origin = _origin()
    keys = {"command", *(option.key for option in table)}
    options, added = _without_added_words(options)
    given = {key: value for key, value in gather_options(options).items() if key in keys}
    if is_unasked := isinstance(options.get("job"), projectfile.Unasked):
        projectfile.refuse_unsafe_keys(given)
        if "detach" not in keys:  # the project's command is the job's, and not that of `exec`
            given = {k: one for k, one in given.items() if not (one.file and k in _OF_THE_JOB)}
    earlier = None
    if "in" in given:
        _refuse_two_host_sources(given)
        given, wanted = without_overruled(given), given["in"].text()
        with given["in"].blamed():
            earlier = find_job(wanted)
    name = given.pop("name", None) if "sweep" in given or values else None
    fields = _read_fields(given, _OWN_FIELDS)
    own_sweep = fields.get("sweep", ())
    if values:
        fields["sweep"] = sweep.with_fixed(own_sweep, values)
    if name:
        job_name(sweep.without_placeholders(name, fields["sweep"]))
        fields["name"] = name.text()
    command, python = build_command(given.get("command"), given.get("module"), given.get("shell"))
    command = with_arguments(command, added)
    refuse_lost_values(command)
    if python:
        _refuse_two_pythons(given, python)
        fields["python"] = python
    if "local" in given or (earlier and earlier.local):
        fields.setdefault("gpu", "none")
    if os.environ.get("SSHLAUNCH_WARM"):
        fields.setdefault("warm", Given(os.environ["SSHLAUNCH_WARM"], "$SSHLAUNCH_WARM").flag())
    environment, objections = build_environment(_all(given, "env_file"), _all(given, "env"))
    has_typed_file = any(not one.file for one in _all(given, "env_file"))
    typed = [
        f"env.{name}" for name in (environment.explicit if has_typed_file else environment.named)
    ]
    typed += ["python"] if python and not given["command"].file else []
    hosts = _hosts(given, earlier.hosts if earlier else (), typed)
    if is_unasked:
        projectfile.refuse_secrets(environment, hosts, given)
        projectfile.refuse_this_machine(hosts, given)
        fields["deps_may_build"] = not ("deps" in given and given["deps"].file)
    job_file = os.path.abspath(Given(options["job"]).path()) if options.get("job") else None
    environment = replace(environment, job_file=job_file, hostfile=_hostfile(given))
    if earlier:
        environment = joined(earlier.environment, environment)
        objections += about_lacking(environment) if "detach" in keys else []  # exec is no job
    else:
        objections += slips.about_hosts(hosts, counts_gpus="gpu" in keys)
    objections += sweep.about_unused(own_sweep, command)
    objections += slips.about_job_file(command, given)
    objections += slips.about_the_hook(fields)
    enforce(objections, fields.get("allow", ()), InputError)
    spec = JobSpec(
        command=command,
        hosts=hosts,
        origin=origin,
        local="local" in given,
        keeps_order="rank_order" not in given,
        environment=environment,
        ssh=SshOptions(**_read_fields(given, SSH_OPTIONS)),
        **fields,
    )
    if earlier:
        spec = inherit(spec, earlier, _read_fields(given, SSH_OPTIONS))
        if "deps" not in given and not (spec.image or python or "python" in given):
            spec = with_deps_of(spec, earlier)
    if "image" in keys:  # push works on the node's own files
        spec = container.settle(spec, given, earlier)
    _refuse_conflicts(spec, given)
    spec = replace(spec, warnings=(*spec.warnings, *sweep.doubts(spec)))
    if "env" in keys:
        spec = add_beside_earlier(spec) if earlier else add_own_variables(spec)
    return _aim_at_copy(spec) if spec.sync else spec


def build_viewer_spec(options: Mapping[str, object]) -> JobSpec:
    """Build the spec of a command that only looks at the hosts, and so has no result to guard."""
    table = [option for option in RUN_OPTIONS if option.key != "env"]
    return build_spec({**options, "command": ["true"], "allow": list(CHECKS)}, table=table)


def change_options(spec: JobSpec, options: Mapping[str, object]) -> JobSpec:
    """Return a stored job with `options` applied, for `rerun`. Variables are not handled here."""
    given = gather_options(options)
    fields = {"quiet": False, "fresh": False, "forward": (), **_read_fields(given, _OWN_FIELDS)}
    if spec.sync or given.keys() & {"deps", "deps_arg", "python"}:  # it takes the files as they are
        fields["deps_name"] = None
    fields["deps_may_build"] = spec.deps_may_build or "deps" in given
    lasting = [check for check in spec.allow if check not in FOR_ONE_LAUNCH]
    fields["allow"] = tuple(dict.fromkeys([*lasting, *fields.get("allow", ())]))
    typed = [f"env.{name}" for name in spec.environment.named]
    if any(option.key in given for option in _HOST_SOURCES):
        if spec.in_job:
            raise InputError(f"the job runs --in {spec.in_job}, so it cannot have other hosts")
        if spec.gpu == ("none" if spec.local else "auto"):  # the job had the default
            fields.setdefault("gpu", "none" if "local" in given else "auto")
        environment = replace(spec.environment, hostfile=_hostfile(given))
        hosts = _hosts(given, (), typed)
        enforce(slips.about_hosts(hosts), fields["allow"], InputError)
        fields |= {"hosts": hosts, "local": "local" in given, "environment": environment}
    else:
        fields["hosts"] = _hosts(given, spec.hosts, typed)
    if spec.in_job and (clash := next((k for k in ("fresh", "workdir") if k in given), None)):
        raise given[clash].error(f"the job runs --in {spec.in_job}, in that job's folder")
    fields["keeps_order"] = spec.keeps_order and "rank_order" not in given
    spec = replace(spec, ssh=replace(spec.ssh, **_read_fields(given, SSH_OPTIONS)), **fields)
    enforce(slips.about_the_hook(vars(spec)), spec.allow, InputError)
    spec = container.settle(spec, given, None)
    stored = {one.key: Given(None, f"the job's {one.flags[-1]}") for one in _OWN_FIELDS if one.read}
    _refuse_conflicts(spec, {**stored, **given})
    return _aim_at_copy(spec) if spec.sync else spec


def refuse_queue_options(spec: JobSpec) -> None:
    """Refuse --sweep and --after outside the queue. They may have come from a job file."""
    if spec.sweep or spec.after:
        raise needs_the_queue("`sweep`" if spec.sweep else "`after`")
    if spec.awaits_place:
        raise InputError(
            f"--in: job {spec.in_job} has not started, so it has no hosts and no folder",
            "`sshlaunch ps --all` shows its state",
        )


def build_hosts(options: Mapping[str, object]) -> tuple[Host, ...]:
    """Return the hosts in the order written, after --include and --exclude."""
    return _hosts(gather_options(options))


def build_ssh(options: Mapping[str, object]) -> SshOptions:
    return SshOptions(**_read_fields(gather_options(options), SSH_OPTIONS))


def _without_added_words(options: Mapping[str, object]) -> tuple[Mapping[str, object], list[str]]:
    """With a job file's command, words that start with an option are added to it."""
    words = options.get("command")
    if not (isinstance(words, list) and words and options.get("job")) or str(words[0])[:1] != "-":
        return options, []
    others = {key: value for key, value in options.items() if key != "command"}
    is_typed = options.get("module") or options.get("shell")
    if is_typed or not gather_options(others).keys() & {"command", "module", "shell"}:
        return options, []
    return others, list(map(str, words))


def _all(given: Options, name: str) -> list[Given]:
    return given[name].items() if name in given else []


def _read_fields(given: Options, options: Iterable[Option]) -> dict[str, Any]:
    return {
        option.field or option.key: option.read(given[option.key])
        for option in options
        if option.read and option.key in given
    }


def _hosts(
    given: Options, of_job: tuple[Host, ...] = (), typed: Iterable[str] = ()
) -> tuple[Host, ...]:
    """`typed` names further settings that were given on the command line."""
    hosts = listed = of_job or _listed_hosts(given)
    if "include" in given:
        hosts = selection.include(hosts, given["include"])
    if "exclude" in given:
        hosts = selection.exclude(hosts, given["exclude"], listed)
    flags = (name for key, name in _SETTINGS.items() if key in given and not given[key].file)
    overridden = {*typed, *flags}
    return tuple(without_defaults(host, overridden) for host in hosts)


def _hostfile(given: Options) -> str | None:
    if any(option.key in given for option in _HOST_SOURCES):
        return os.path.abspath(given["hostfile"].path()) if "hostfile" in given else None
    return os.path.abspath(Given(os.environ["SSHLAUNCH_HOSTFILE"]).path())


def _refuse_two_host_sources(given: Options) -> None:
    sources = [given[option.key] for option in _HOST_SOURCES if option.key in given]
    if len(sources) > 1:
        raise sources[1].error(
            f"cannot be used with {sources[0].label}",
            "name the hosts in one way; --include picks some from a hostfile",
        )


def _listed_hosts(given: Options) -> tuple[Host, ...]:
    _refuse_two_host_sources(given)
    if "hostfile" in given:
        return read_hostfile(given["hostfile"])
    if "hosts" in given:
        return parse_hosts(given["hosts"])
    if "local" in given:
        count = given["local"].integer(1, _MAX_LOCAL, "give a number of nodes, as in --local 2")
        return tuple(Host(f"local{number}") for number in range(count))
    if path := os.environ.get("SSHLAUNCH_HOSTFILE"):
        return read_hostfile(Given(path, "$SSHLAUNCH_HOSTFILE"))
    hint = "give -H FILE or -w 'gpu[01-04]', or set SSHLAUNCH_HOSTFILE"
    if "command" in given or "module" in given or "shell" in given:
        hint += "; --local 2 tries it on this machine"
    for word in _all(given, "command"):
        if (flag := word.raw().partition("=")[0]) in _HOST_FLAGS:
            hint = f"move {flag} before the command: the words after it belong to the job"
    raise InputError("no hosts are given", hint, about="missing option")


def _refuse_two_pythons(given: Options, in_command: str) -> None:
    option, command = given.get("python"), given["command"]
    overridden = option is not None and option.file and not command.file
    if option and option.text() != in_command and not overridden:
        raise option.error(
            f"the command names another interpreter, {in_command}",
            "keep one: start the command with plain `python`, or drop this option",
        )


def _refuse_conflicts(spec: JobSpec, given: Options) -> None:
    if spec.nnodes is not None and spec.nnodes > len(spec.hosts):
        filtered = " after --include and --exclude" if {"include", "exclude"} & set(given) else ""
        raise given["nnodes"].error(
            f"{spec.nnodes} nodes are asked for, but the list has {len(spec.hosts)}{filtered}",
            "list more hosts, or ask for fewer",
        )
    if spec.sync and spec.in_job and not (spec.continues and spec.continues.folder):
        raise given["sync"].error(
            f"job {spec.in_job} ran without --sync, so it has no job folder",
            "send new files there with `sshlaunch push --in JOB FILE ./`",
        )
    if spec.deps and spec.image:
        raise given.get("deps", Given(None, "the job's --deps")).error(
            "cannot be used with --image, which has its own Python",
            "install the packages in the image, or leave out one of the two",
        )
    if spec.deps_arg and not spec.deps and "deps" not in given:
        raise given["deps_arg"].error("needs --deps", "name the file with --deps FILE")
    if any(is_secret("", word) for word in spec.deps_arg):
        hint = "put the index and its login in the variable UV_DEFAULT_INDEX or UV_INDEX"
        raise InputError("--deps-arg has a password, which the job's record would keep", hint)
    request, ranks = spec.gpu, spec.nproc_per_node
    if not isinstance(request, str) and request.rank_each and ranks not in (None, request.num):
        raise given["gpu"].error(
            f"it asks for one rank on each GPU, so {request.num} on each node,"
            f" but {given['nproc_per_node'].location} is {ranks}",
            f"drop one of them; for both, use --gpu num={request.num}:j_exclusive=yes",
        )
    if spec.stdin is not None and spec.detach:
        raise given["stdin"].error(
            f"cannot be used with {given['detach'].label}",
            "a detached job has no terminal; let the job read a file",
        )
    if spec.forward and spec.detach:
        raise given["forward"].error(
            f"cannot be used with {given['detach'].label}",
            "start the job, and then use `sshlaunch attach JOB --forward PORT`",
        )


def _aim_at_copy(spec: JobSpec) -> JobSpec:
    """With --sync, paths inside the working folder mean the same places in a node's copy."""
    root = spec.origin.folder

    def inside(path: str) -> str | None:
        relative = os.path.relpath(os.path.join(root, os.path.expanduser(path)), root)
        return None if relative.split("/")[0] == ".." else relative

    def workdir(path: str | None) -> str | None:
        if path and not inside(path):
            hint = "launch from the folder to copy; the workdir may name a folder inside it"
            raise InputError(f"--sync copies {root}, which does not hold the workdir {path}", hint)
        return path and inside(path)

    if spec.in_job:  # each host has its folder already
        return spec
    start = workdir(spec.workdir)
    entry, *arguments = spec.command.argv
    if spec.command.kind != "text" and os.path.isabs(entry) and inside(entry):
        in_environment = any(entry.startswith(os.path.dirname(one)) for one in spec.origin.pythons)
        if not in_environment:  # --sync does not copy a virtual environment
            entry = os.path.join(".", os.path.relpath(entry, os.path.join(root, start or "")))
    return replace(
        spec,
        command=replace(spec.command, argv=(entry, *arguments)),
        workdir=start,
        hosts=tuple(replace(host, workdir=workdir(host.workdir)) for host in spec.hosts),
    )


def _origin() -> Origin:
    try:
        folder = os.getcwd()
    except OSError:
        raise InputError("the current folder no longer exists", "cd to one that does") from None
    # The path the user sees, such as /home/kim, is likelier to exist on the nodes than its target.
    logical = os.environ.get("PWD", "")
    with suppress(OSError):
        is_plain = os.path.isabs(logical) and logical == os.path.normpath(logical)
        if is_plain and os.path.samefile(logical, folder):
            folder = logical
    prefixes = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    pythons = [os.path.join(prefix, "bin", "python") for prefix in prefixes if prefix]
    return Origin(
        folder,
        os.path.expanduser("~"),
        tuple(dict.fromkeys(filter(None, [*pythons, sys.executable]))),
    )
