"""The table rows about the GPUs and their software."""

from __future__ import annotations

from collections import Counter
from typing import Any

from sshlaunch.check.findings.model import Cell, Cluster, Problem, Seen, Topic, warning
from sshlaunch.check.findings.software import SAME_TORCH
from sshlaunch.spec.ranges import fold_numbers

LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def _said(node: Seen, key: str) -> list[Any]:
    return [word.get(key) for word in node.part.words.values()] if node.part else []


def _cuda(node: Seen, cluster: Cluster) -> Cell | None:
    if not (node.details and node.has_torch):
        return None
    cuda, wanted = node.details.cuda, cluster.wants_gpus and node.details.gpus
    if cuda is None:
        text = "it has GPUs, but its torch was built without CUDA"
        return Cell("none", warning(text, "install a CUDA build of torch") if wanted else [])
    if wanted and False in _said(node, "has_gpu"):
        fix = "`python -c 'import torch; torch.cuda.init()'` there says why"
        return Cell(f"{cuda}, unusable", [Problem("error", "torch cannot use its GPUs", fix)])
    return Cell(cuda)


def _nccl(node: Seen, cluster: Cluster) -> Cell | None:
    if not (node.details and node.has_torch):
        return None
    version = next(filter(None, _said(node, "nccl")), node.details.nccl)
    if version and node.details.cuda:
        return Cell(version)
    return None if node.details.cuda else Cell("none")


def _driver(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details or node.details.gpus is None:
        return None
    if not node.details.gpus:
        return Cell("none")
    driver, cuda = node.details.gpus[0].driver_version, node.details.cuda or ""
    least, major = LEAST_DRIVER.get(cuda.partition(".")[0], 0), driver.partition(".")[0]
    # A forward-compatibility package lets an old driver work. The ranks then report `has_gpu`.
    if major.isdigit() and int(major) < least and True not in _said(node, "has_gpu"):
        text = f"torch is built for CUDA {cuda}, which needs driver {least} or later, not {driver}"
        return Cell(driver, warning(text, "install a torch for an older CUDA, or a newer driver"))
    return Cell(driver)


def _gpus(node: Seen, cluster: Cluster) -> Cell | None:
    if not (node.details and node.facts):
        return None
    if node.facts.devices:
        kind = f"{node.facts.devices} x {node.facts.vendor}"
        if False not in _said(node, "has_gpu"):
            return Cell(kind)
        text = f"torch counts {kind} devices, but has no backend for collectives on them"
        return Cell(kind, [Problem("error", text, "install the vendor's build of torch")])
    gpus = node.details.gpus
    if gpus is None:
        return Cell("nvidia-smi fails")
    kinds = Counter(gpu.name.removeprefix("NVIDIA ") for gpu in gpus)
    parts = [f"{number} x {name}" for name, number in kinds.items()] or ["none"]
    problems: list[Problem] = []
    if busy := [gpu.index for gpu in gpus if not (gpu.is_free or gpu.fault)]:
        parts.append(f"{len(busy)} busy")
        fix = "see who has them with `sshlaunch gpus`, or queue with `run --wait`"
        problems += warning(f"{_name(busy)} {'are' if busy[1:] else 'is'} in use", fix)
    faults = [gpu.fault for gpu in gpus if gpu.fault]
    if faults:
        parts.append(f"{len(faults)} unusable")
    for fault in dict.fromkeys(faults):
        which = _name([gpu.index for gpu in gpus if gpu.fault == fault])
        fix = "ask the node's administrator; until then, jobs get its other GPUs"
        problems += warning(f"no job can have {which}: {fault}", fix)
    if hidden := sum(not gpu.visible for gpu in gpus):
        parts.append(f"{hidden} hidden by CUDA_VISIBLE_DEVICES")
    if not gpus and any(one.details and one.details.gpus for one in cluster.nodes):
        fix = "leave it out with -e, put nvidia-smi on its PATH, or use --gpu none"
        problems += warning("it has no GPU, and other nodes do", fix)
    return Cell(", ".join(parts), problems if cluster.wants_gpus else [])


def _name(indices: list[int]) -> str:
    return f"GPU{'s' if indices[1:] else ''} {fold_numbers(indices)}"


def _request(node: Seen, cluster: Cluster) -> Cell | None:
    refusal = cluster.trial.gpu_refusal
    if not (refusal and node.part):
        return None
    return Cell("refused", [Problem.of(refusal, "ask for fewer GPUs", of_all=True)])


CUDA = Topic("CUDA", _cuda)
NCCL = Topic("NCCL", _nccl, SAME_TORCH)
DRIVER = Topic("driver", _driver)
GPUS = Topic("GPUs", _gpus)
REQUEST = Topic("GPU request", _request)
