"""Objections to the nodes that a job would run on: each node's own, and how they differ."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from sshlaunch.notice import fold_by_text, some_of
from sshlaunch.plan.folders import python_paths
from sshlaunch.plan.images import other_images
from sshlaunch.plan.model import Facts
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.options.environment import chooses_devices
from sshlaunch.spec.ranges import fold_names

Surveyed = Sequence[tuple[Host, Facts]]


def objections_to(spec: JobSpec, nodes: Surveyed) -> Iterator[Objection]:
    yield from fold_objections(
        (host.host, Objection(*one)) for host, facts in nodes for one in facts.objections
    )
    yield from same_machines(spec, nodes)
    yield from _unkept_gpu_lists(spec, nodes)
    yield from other_images(spec, [(host.host, facts) for host, facts in nodes])
    if spec.dry_run and (
        spec.has_setup or spec.deps or spec.after
    ):  # these may change all the rest
        return
    nodes = [(host, facts) for host, facts in nodes if facts.is_surveyed]
    yield from _other_pythons(spec, [(host, facts) for host, facts in nodes if facts.uses_python])
    yield from _other_paths(nodes)


def fold_objections(found: Iterable[tuple[str, Objection]]) -> Iterator[Objection]:
    """From (host, objection) pairs, yield each objection once, with its hosts in front."""
    hosts: dict[Objection, list[str]] = {}
    for host, objection in found:
        hosts.setdefault(objection, []).append(host)
    for one, names in hosts.items():
        yield one._replace(text=f"{fold_names(dict.fromkeys(names))}: {one.text}")


def same_machines(spec: JobSpec, nodes: Surveyed) -> Iterator[Objection]:
    logins: dict[tuple[str, str], list[Host]] = {}
    for host, facts in nodes:
        logins.setdefault((facts.machine, facts.ssh_port), []).append(host)
    for same in logins.values():
        names = sorted({host.host for host in same})
        if len(names) > 1 and not spec.local and not all(host.gpus for host in same):
            text = f"{' and '.join(names)} are the same machine, on the same ssh port"
            yield Objection("same-machine", text, "list it once, with slots=N for several ranks")


def _unkept_gpu_lists(spec: JobSpec, nodes: Surveyed) -> Iterator[Objection]:
    """Only a lease keeps a job to the GPUs that its host's entry names."""
    hosts = [
        host.host
        for host, facts in nodes
        if host.gpus and (spec.gpu == "none" if facts.has_nvidia_smi else facts.vendor)
        if not any(map(chooses_devices, {*spec.environment.explicit, *host.env}))
    ]
    if hosts:
        text = f"{fold_names(hosts)}: no GPUs are leased, so the job cannot keep to those listed"
        fix = "choose them with a variable, as in -x CUDA_VISIBLE_DEVICES=0,2"
        yield Objection("gpu-list", text, fix)


def other_code(spec: JobSpec, nodes: Surveyed, outputs: Collection[str]) -> Iterator[Objection]:
    """Compare the nodes' files with each other, except for `outputs`."""
    first_seen: dict[str, tuple[str, int | None]] = {}
    odd: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for host, facts in nodes:
        names: dict[str, list[str]] = {}
        for name, checksum in facts.checksums.items():
            if name in outputs or (checksum is None and not is_needed(name)):
                continue
            other, theirs = first_seen.setdefault(name, (host.host, checksum))
            if checksum != theirs:
                names.setdefault(other, []).append(name)
        for other, differing in names.items():
            odd.setdefault((other, tuple(differing)), []).append(host.host)
    has_workdir = spec.workdir or any(host.workdir for host, _ in nodes)
    fix = (
        "make the nodes alike with `sshlaunch push`"
        if has_workdir
        else "send your code with --sync"
    )
    for (other, files), hosts in odd.items():
        text = f"{fold_names(hosts)} has another version of {some_of(files)} than {other}"
        yield Objection("other-code", text, fix)


def is_needed(name: str) -> bool:
    """A node may well have only the launch folder, and not the whole repository."""
    return not name.startswith("../")


def _other_pythons(spec: JobSpec, nodes: Surveyed) -> Iterator[Objection]:
    chosen = [(host, facts) for host, facts in nodes if not host.python]
    ours = () if spec.python or spec.has_setup or spec.image or spec.deps else spec.origin.pythons
    # A node that lacks the launcher's environment has fallen back on another.
    endings = [tuple(path.lstrip("~") for path in python_paths(spec, one)) for one in ours]
    sources = {tuple((facts.python or "").endswith(one) for one in endings) for _, facts in chosen}
    pythons = {facts.python_version for _, facts in nodes if facts.python_version}
    torches = {facts.torch_version for _, facts in nodes if facts.torch_version}
    if len(sources) > 1 or len(pythons) > 1 or len(torches) > 1:
        lines = fold_by_text((host.host, facts.describe_python()) for host, facts in nodes)
        what = "torch differs" if len(torches) > 1 else "Python differs"
        yield Objection(
            "other-python",
            f"{what} between the nodes: {'; '.join(lines)}",
            "install the same environment on each, name one with --python",
        )


def _other_paths(nodes: Surveyed) -> Iterator[Objection]:
    """Only positions are named, since the value of a variable is never shown."""
    lacking = {host.host: set(facts.lacking.get("PYTHONPATH", ())) for host, facts in nodes}
    everywhere = set.intersection(*lacking.values()) if lacking else set()
    fix = "copy it there with `sshlaunch push`, take it out of PYTHONPATH"
    text = "lacks path number {} of your PYTHONPATH, which other nodes have"
    yield from fold_objections(
        (host, Objection("other-pythonpath", text.format(n + 1), fix))
        for host, positions in lacking.items()
        for n in sorted(positions - everywhere)
    )
