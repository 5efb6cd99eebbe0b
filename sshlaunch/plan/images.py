"""Notices about the container image that each node would run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.plan.model import Facts
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names

_PULL_AGAIN = "pull it again on each node, name it by its digest, as in NAME@sha256:..."
_WAYS_OUT = {
    "file": "copy one file to all nodes with `sshlaunch push`",
    "pull": "name it by its digest, as in NAME@sha256:..., remove the files in"
    " ~/.apptainer/sshlaunch there so that it is pulled again",
}


def about_images(
    spec: JobSpec, nodes: Sequence[tuple[str, Facts]], *, leases_none: bool = False
) -> Iterator[Notice]:
    found = [(host, facts.container) for host, facts in nodes if facts.container]
    runtimes = [(host, f"runs in {spec.image}, with {one['runtime']}") for host, one in found]
    yield from (Notice("verbose", line) for line in fold_by_text(runtimes))
    asks_for_gpus = re.search(r"--gpus|--nv|nvidia", " ".join(spec.runtime_arg))
    unused = [host for host, facts in nodes if facts.has_nvidia_smi]
    if unused and leases_none and not asks_for_gpus:
        text = f"{fold_names(unused)}: the container has no GPUs, since none are leased"
        yield Notice("info", f"{text}; --runtime-arg can pass them in")
    if missing := [host for host, one in found if one["is_missing"]]:
        text = "the image is not there yet, so its Python is not known"
        yield Notice("info", f"{fold_names(missing)}: {text}")


def other_images(spec: JobSpec, nodes: Sequence[tuple[str, Facts]]) -> Iterator[Objection]:
    kinds: dict[str, dict[str, list[str]]] = {}
    for host, facts in nodes:
        if (one := facts.container) and one["identity"]:
            kinds.setdefault(one["kind"], {}).setdefault(one["identity"], []).append(host)
    for kind, groups in kinds.items():
        if len(groups) > 1:
            first, *others = map(fold_names, groups.values())
            text = f"the image {spec.image} differs between {first} and {' and '.join(others)}"
            yield Objection("other-image", text, _WAYS_OUT.get(kind.split()[0], _PULL_AGAIN))
