"""Asks a node where and with what the job would run, and describes its answer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from sshlaunch.diagnose.symptoms import LOGIND, NO_TORCH_HINT
from sshlaunch.hosts.node import Node
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.plan import folders
from sshlaunch.plan.build import Member, is_python
from sshlaunch.plan.model import Facts
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.options.environment import is_for_libraries
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.prepare import CodeRequest, ContainerRequest, PathNeeds, Survey


async def survey(spec: JobSpec, node: Node, request: Survey) -> Facts:
    facts = Facts.from_json(await node.agent.call(request))
    refuse_unfit_python(spec, facts)
    return facts


def refuse_unfit_python(spec: JobSpec, facts: Facts) -> None:
    if not facts.is_surveyed:
        return
    if is_python(spec.command) and facts.python is None:
        if spec.image:
            hint = "use an image that has one; if it is not on the image's PATH, give --python"
            raise Refused(f"found no Python in the image {spec.image}", hint)
        raise Refused("found no Python for the job", "name one with --python")
    if spec.function and facts.python_version not in ("", ours := spec.function.python):
        raise Refused(
            f"{facts.python} is Python {facts.python_version}, so it cannot run a function of this"
            f" program's Python {ours}",
            f"name a Python {ours} of the nodes with python=PATH, let deps=FILE build one there,"
            f" or run this program in Python {facts.python_version}",
        )
    if not spec.dry_run:
        refuse_without_torch(spec, facts)


def refuse_without_torch(spec: JobSpec, facts: Facts, lead: str = "") -> None:
    if _needs_torch(spec) and _lacks_torch(facts):
        causes = [text for check, text, _ in facts.objections if check == "other-python"]
        text = "\n  ".join([f"{facts.python} has no torch, so there is no torchrun", *causes])
        if spec.image:
            hint = f"use an image that has it, or {NO_TORCH_HINT}"
            raise Refused(f"{lead}in the image, {text}", hint)
        raise Refused(lead + text, no_torch_hint(spec))


def no_torch_hint(spec: JobSpec) -> str:
    if spec.deps:
        return f"add torch to {os.path.basename(spec.deps)}, or choose its extra with --deps-arg"
    if spec.function:
        return "name a Python that has it with python=, or a file of packages with deps="
    for name in ("uv.lock", "pylock.toml", "requirements.txt", "pyproject.toml"):
        if os.path.isfile(os.path.join(spec.origin.folder, name)):
            return f"add --deps {name}, which installs it on every node; or use --python"
    return NO_TORCH_HINT


def survey_request(
    spec: JobSpec,
    host: Host,
    copy: str | None = None,
    workdir: str | None = None,
    links: Sequence[str] = (),
    *,
    code: CodeRequest | None = None,
    for_launch: bool = False,
) -> Survey:
    """`copy` is the folder that --sync has filled, and `workdir` is that of an earlier attempt.

    `links` are symlinks in the copy whose targets the node should have. With `for_launch`, the node
    also holds a master port.
    """
    is_counted = spec.nproc_per_node or (host.slots and not host.slots_from_repeats)
    command = spec.command
    pythons = () if spec.image else spec.origin.pythons
    if spec.sync and spec.dry_run:  # there is no job folder to look in
        workdir = "~"
    return Survey(
        container=_container(spec, for_launch),
        workdirs=[workdir] if workdir else folders.workdirs(spec, host, copy),
        to_make=[],
        forwarded=dict(spec.environment.forwarded),
        paths=_paths(spec),
        explicit={**spec.environment.explicit, **host.env},
        setup=None if spec.dry_run else host.setup or spec.setup,
        python=host.python or spec.python,
        environment=None if spec.dry_run or not spec.deps else spec.deps_name,
        environments_root=host.sync_root or spec.sync_root,
        import_paths=list(spec.import_paths) if spec.deps else [],
        pythons=[path for one in pythons for path in folders.python_paths(spec, one)],
        kind=command.kind,
        argv=[*command.argv, *(spec.function.files if spec.function else ())],
        torchrun=_needs_torch(spec),
        unsent=list(spec.environment.unsent),
        launcher_machine=_launcher_machine(spec),
        if_launcher_machine=dict(spec.environment.this_machine),
        skips_setup=spec.dry_run and bool(host.setup or spec.setup),
        lenient=spec.dry_run
        and bool(spec.sync or spec.deps or spec.after or host.setup or spec.setup),
        master_addr=spec.master_addr,
        addr=host.addr,
        loopback_only=spec.local,
        logind=spec.detach,
        job=None,
        is_restart=False,
        may_restart=spec.max_restarts > 0,
        has_hook=for_launch and spec.hook,
        holds_port=for_launch and spec.master_port is None,
        links=list(links),
        code=code,
        counts_devices=for_launch and spec.gpu == "auto" and not is_counted,
        ports=[remote for _, remote in spec.forward],
    )


def remarks(spec: JobSpec, members: Sequence[Member]) -> Iterator[Notice]:
    """Yield notices about the survey. They show the names of variables, never the values."""
    environment = spec.environment
    if environment.forwarded:
        yield Notice("verbose", f"forwarding {', '.join(sorted(environment.forwarded))}")
    reasons: dict[str, list[str]] = {}
    launcher = _launcher_machine(spec)
    here = [member.host.host for member in members if member.facts.machine == launcher]
    if here and environment.this_machine:
        text = f"forwarding {', '.join(environment.this_machine)} to {fold_names(here)}"
        yield Notice("verbose", f"{text}: the values fit only this machine")
    for name, reason in sorted(environment.withheld.items()):
        if not (here and name in environment.this_machine):
            reasons.setdefault(reason, []).append(name)
    for reason, names in reasons.items():
        yield Notice("verbose", f"not forwarding {', '.join(names)}: {reason}")
    where = "in its container; see --mount" if spec.image else "there"
    lacking = [
        (
            member.host.host,
            f"leaving out the paths in {', '.join(member.facts.lacking)} that do not exist {where}",
        )
        for member in members
        if member.facts.lacking
    ]
    yield from (Notice("verbose", line) for line in fold_by_text(lacking))
    for hazard, (effect, fix) in LOGIND.items():
        hosts = [member.host.host for member in members if hazard in member.facts.logind]
        if hosts:
            yield Notice("warning", f"{fold_names(hosts)}: {effect} ({hazard})", fix)
    hosts = [member.host.host for member in members if _lacks_torch(member.facts)]
    if hosts and _needs_torch(spec) and not spec.deps:
        text = f"{fold_names(hosts)}: its Python has no torch"
        yield Notice("warning", text, no_torch_hint(spec))


def taken_ports(spec: JobSpec, host: Host, facts: Facts) -> Iterator[Objection]:
    for local, remote in spec.forward:
        is_ours = local == remote and facts.machine == _launcher_machine(
            spec
        )  # we hold it for the job
        if remote in facts.taken_ports and not is_ours:
            yield Objection(
                "port-taken",
                f"--forward: port {remote} on {host.host} is taken, so it would lead to a"
                " server that is not the job's",
                f"let the job listen on another port and forward that, as in {local}:{remote + 1}",
            )


def _container(spec: JobSpec, for_launch: bool) -> ContainerRequest | None:
    if not spec.image:
        return None
    return {
        "image": spec.image,
        "runtime": spec.runtime,
        "mounts": list(spec.mount),
        "arguments": list(spec.runtime_arg),
        "may_lease": for_launch and spec.gpu != "none",
        "only_looks": spec.dry_run,
        "lacks_copy": spec.dry_run and spec.sync,
        "is_early": spec.dry_run and bool(spec.after),
    }


def _lacks_torch(facts: Facts) -> bool:
    return facts.is_surveyed and not facts.has_torch


def _launcher_machine(spec: JobSpec) -> str | None:
    """Return this machine's id, or None if it does not matter which nodes are this machine."""
    if not (spec.environment.this_machine or spec.forward):
        return None
    from sshlaunch.files.proc import machine_id

    return machine_id()


def _needs_torch(spec: JobSpec) -> bool:
    return is_python(spec.command) and not spec.per_rank


def _paths(spec: JobSpec) -> dict[str, list[PathNeeds]]:
    """For each forwarded variable that holds paths, list what a node must have for each path."""
    paths = {}
    for name, value in spec.environment.forwarded.items():
        if name == "PYTHONPATH" or value.startswith("/"):
            entries = value.split(":") if name.endswith("PATH") else [value]
            paths[name] = [_describe_path(spec, entry) for entry in entries]
            if not is_for_libraries(name):  # without the value, the job would take its default
                paths[name] = [{**one, "needs": None} for one in paths[name]]
    return paths


def _describe_path(spec: JobSpec, path: str) -> PathNeeds:
    if not path.startswith("/"):
        return {"path": path, "needs": None, "inside": None}
    if spec.image and re.search(r"/(site|dist)-packages\b", path):  # would hide the image's own
        return {"path": path, "needs": "", "inside": None}
    # A file that the job is yet to write, such as NCCL_DEBUG_FILE, needs only its folder.
    needs = path if os.path.exists(path) else os.path.dirname(path.rstrip("/"))
    if needs == "/" and path != "/":
        needs = path
    moves = spec.sync or not (spec.workdir or any(host.workdir for host in spec.hosts))
    inside = folders.relative(path, spec.origin.folder) if moves else None
    return {"path": path, "needs": needs, "inside": inside}
