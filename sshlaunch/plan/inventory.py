"""What a node has and who is on it, as its agent saw it. Sizes are bytes; None is unknown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from sshlaunch.spec.units import format_size
from sshlaunch.wire.gpus import IDLE_MEMORY, Resources


class Occupant(NamedTuple):
    """A process on a GPU."""

    pid: int | None
    name: str = ""
    user: str | None = None
    memory: int | None = None
    job: str | None = None  # the sshlaunch job that the process belongs to


@dataclass(frozen=True)
class Holder:
    """A job with a lease on the node, or with a place in its queue."""

    job: str
    user: str = ""
    name: str = ""
    gpus: tuple[str, ...] = ()  # UUIDs
    exclusive: bool = False
    gmem: int = 0
    cpus: tuple[int, ...] = ()
    memory: int = 0
    mps: str = ""  # equal for requests that may share a daemon
    mine: bool = False  # owned by the user that we log in as
    settled: bool = True  # if false, the job is still reserving other nodes and may give way
    file: str = ""  # the name of its lease record
    ticket: int = 0
    waits: bool = False  # if true, this is a place in the queue, and the resources are claims
    owner: str = ""  # for a place in the queue: the launcher that holds it
    count: int = 1  # the waiting jobs that a place stands for


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory: int | None = None
    memory_used: int | None = None
    memory_free: int | None = None
    utilization: int | None = None
    driver_version: str = ""
    compute_mode: str = "Default"
    mig: bool = False
    needs_reset: bool = False
    visible: bool = True  # within the node's CUDA_VISIBLE_DEVICES
    lock: Literal["shared", "exclusive"] | None = None
    near_cpus: tuple[int, ...] = ()
    processes: tuple[Occupant, ...] = ()  # the processes that make the GPU busy
    desktop: tuple[Occupant, ...] = ()  # compute processes that leave it free, such as a compositor
    desktop_memory: int = 0  # the part of memory_used that a desktop accounts for
    cached_memory: int = 0  # the part that the system gives back when a job needs it
    hidden_load: bool = False  # the GPU is working for a process that we cannot see
    failure: str | None = None  # DCGM's reason

    @property
    def fault(self) -> str | None:
        """Why no job can use this GPU."""
        if self.failure:
            return f"failed DCGM's health check: {self.failure}"
        if self.needs_reset:
            return "needs a reset"
        if self.mig:
            return "split by MIG"
        return "in compute mode Prohibited" if self.compute_mode == "Prohibited" else None

    @property
    def is_free(self) -> bool:
        return not (self.fault or self.lock or self.processes or self.has_hidden_process)

    @property
    def has_hidden_process(self) -> bool:
        """Whether a process that we cannot see uses the GPU. Valid only without `processes`."""
        unexplained = (self.memory_used or 0) - self.desktop_memory - self.cached_memory
        return self.hidden_load or unexplained > IDLE_MEMORY


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    jobs: tuple[Holder, ...] = ()
    cpus: tuple[int, ...] = ()  # the CPUs that we may use, ordered by core
    memory: int = 0
    memory_available: int = 0
    found_no_devices: bool = False
    machine_key: str = ""  # equal for nodes that are one machine
    places: tuple[Holder, ...] = ()
    stamp: int = 0  # changes when a lease or a place comes or goes

    @classmethod
    def from_json(cls, data: Resources) -> Inventory:
        gpus = tuple(map(_read_gpu, data["gpus"]))
        return cls(
            gpus,
            tuple(map(_read_holder, data["jobs"])),
            tuple(data["cpus"]),
            data["memory"],
            data["memory_available"],
            data["found_no_devices"],
            data["machine_key"],
            tuple(map(_read_holder, data["places"])),
            data["stamp"],
        )

    def jobs_on(self, gpu: Gpu) -> list[Holder]:
        return [job for job in self.jobs if gpu.uuid in job.gpus]

    def strangers_on(self, gpu: Gpu) -> list[Occupant]:
        """Processes that belong to no job with a lease on this GPU."""
        holders = {job.job for job in self.jobs_on(gpu)}
        return [process for process in gpu.processes if process.job not in holders]

    def has_others_on(self, gpu: Gpu) -> bool:
        """Whether anything but the user's own jobs is on a GPU."""
        jobs = [job for job in self.jobs_on(gpu) if not job.waits]
        if not jobs:
            return bool(gpu.processes or gpu.has_hidden_process)
        # A process without a user is hidden from us, and may well belong to those jobs.
        is_visited = any(process.user for process in self.strangers_on(gpu))
        return is_visited or not all(job.mine for job in jobs)

    def users_of(self, gpu: Gpu) -> list[str]:
        """Everyone who is on a GPU, in words."""
        jobs = self.jobs_on(gpu)
        users = [describe_holder(job) for job in jobs if not job.waits]
        if gpu.lock and not jobs:
            users.append("a lock on its lease file")
        users += map(_describe_process, self.strangers_on(gpu))
        if gpu.has_hidden_process and not users:
            sign = f"{format_size(gpu.memory_used)} in use" if gpu.memory_used else "it is working"
            users.append(f"a hidden process ({sign})")
        return users or [describe_holder(job) for job in jobs]

    def with_job(self, job: Holder) -> Inventory:
        lock: Literal["shared", "exclusive"] = "exclusive" if job.exclusive else "shared"
        gpus = tuple(
            replace(gpu, lock=lock) if gpu.uuid in job.gpus and gpu.lock != "exclusive" else gpu
            for gpu in self.gpus
        )
        return replace(self, gpus=gpus, jobs=(*self.jobs, job))

    def within(self, devices: str | None) -> Inventory:
        """Return the inventory as a job with CUDA_VISIBLE_DEVICES=`devices` sees it."""
        if devices is None:
            return self
        from sshlaunch.wire.gpus import visible_uuids

        uuids = visible_uuids([vars(gpu) for gpu in self.gpus], devices)
        return replace(self, gpus=tuple(replace(g, visible=g.uuid in uuids) for g in self.gpus))

    def emptied(self) -> Inventory:
        """Return the inventory with no jobs. A job that does not fit it has no reason to wait."""
        return replace(self, gpus=tuple(map(_emptied, self.gpus)), jobs=())


def describe_holder(job: Holder) -> str:
    how = "ahead in the queue" if job.waits else "" if job.exclusive or not job.gpus else "shared"
    return f"job {job.job} ({', '.join(filter(None, [job.user, job.name, how]))})"


def _describe_process(process: Occupant) -> str:
    notes = ", ".join(filter(None, [process.user, process.name]))
    return (f"pid {process.pid}" if process.pid else "a process") + (f" ({notes})" if notes else "")


def _emptied(gpu: Gpu) -> Gpu:
    # This is less than the total memory, since the driver keeps some for itself.
    free = None if gpu.memory_free is None else gpu.memory_free + (gpu.memory_used or 0)
    gpu = replace(gpu, memory_used=0, memory_free=free, cached_memory=0)
    return replace(gpu, lock=None, processes=(), hidden_load=False)


def _read_gpu(data: Mapping[str, Any]) -> Gpu:
    lists = {key: [Occupant(**one) for one in data[key]] for key in ("processes", "desktop")}
    return Gpu(**_frozen({**data, **lists}))


def _read_holder(data: Mapping[str, Any]) -> Holder:
    return Holder(**{key: value for key, value in _frozen(data).items() if key != "pid"})


def _frozen(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
