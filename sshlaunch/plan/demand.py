"""What a job asks of one node: how many ranks, and how many GPUs of which kind."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, replace
from itertools import combinations

from sshlaunch.plan.inventory import Gpu, Inventory
from sshlaunch.spec.model import GpuRequest, Host, JobSpec

MODEL_MEMORY_TOLERANCE = 0.08  # a "48 GB" A40 reports 45 GiB


@dataclass(frozen=True)
class Demand:
    request: GpuRequest | None  # None means no GPUs
    ranks: int | None  # None means one rank for each GPU
    gpus: int | None  # None means all free GPUs
    among: tuple[int, ...] | None = None
    cpus_per_gpu: int = 0
    mem_per_gpu: int = 0
    capped_from: int | None = None  # how often the host was listed, if its GPUs allow fewer ranks

    @property
    def is_exclusive(self) -> bool:
        return bool(self.request and self.request.j_exclusive)

    @property
    def mps_key(self) -> str:
        """A key that is equal for requests that may share an MPS daemon."""
        request = self.request
        if not (request and request.mps_shared):
            return ""
        # The key is stored in lease files, so it must match older keys, which had no `rank_each`.
        text = str(request).replace("rank_each=False, ", "")
        return hashlib.sha256(f"{text} {self.gpus}".encode()).hexdigest()[:16]


def demand_of(spec: JobSpec, host: Host, inventory: Inventory) -> Demand:
    ranks = spec.nproc_per_node or host.slots
    limits = Demand(None, ranks or 1, 0, host.gpus, spec.cpus_per_gpu or 0, spec.mem_per_gpu or 0)
    visible = [gpu for gpu in inventory.gpus if gpu.visible]
    if spec.gpu == "none" or (spec.gpu == "auto" and not visible):
        return limits
    request = GpuRequest(per_task=True, j_exclusive=True) if spec.gpu == "auto" else spec.gpu
    if "busy-gpu" in spec.allow:
        request = replace(request, joins_others=True)
    if request.rank_each:
        return replace(limits, request=request, ranks=request.num, gpus=request.num)
    usable = [g for g in visible if not g.fault and (host.gpus is None or g.index in host.gpus)]
    room = max(1, len(usable) // (request.num if request.per_task else 1))
    if host.slots_from_repeats and not spec.nproc_per_node and ranks and ranks > room:
        limits, ranks = replace(limits, capped_from=ranks), room
    if spec.gpu == "auto":
        return replace(limits, request=request, ranks=ranks, gpus=ranks)
    if request.per_task:
        return replace(limits, request=request, ranks=ranks or 1, gpus=(ranks or 1) * request.num)
    return replace(limits, request=request, ranks=ranks or request.num, gpus=request.num)


def needs_a_look(spec: JobSpec) -> bool:
    """Whether the job needs to know who else is using a node."""
    return bool(spec.gpu != "none" or spec.cpus_per_gpu or spec.mem_per_gpu)


def needs_cpus(spec: JobSpec) -> bool:
    return bool(spec.cpus_per_gpu or (not isinstance(spec.gpu, str) and spec.gpu.aff))


def is_model(gpu: Gpu, request: GpuRequest) -> bool:
    """Match gmodel against whole words of the GPU's name, so that A10 does not match A100."""
    if request.gmodel is None:
        return True
    words = _words(gpu.name)
    runs = {"".join(words[start:end]) for start, end in combinations(range(len(words) + 1), 2)}
    size = request.gmodel_memory
    if size and abs((gpu.memory or 0) - size) > size * MODEL_MEMORY_TOLERANCE:
        return False
    return "".join(_words(request.gmodel)) in runs


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())
