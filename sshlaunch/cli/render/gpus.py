"""The table and the JSON of `sshlaunch gpus`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sshlaunch.plan.inventory import Gpu, Inventory
    from sshlaunch.spec.model import Host

UNFOLDED_GPUS = 24


def listed_gpus(host: Host, inventory: Inventory) -> list[Gpu]:
    """Leave out the GPUs that the host list's `gpus=` does not name."""
    return [gpu for gpu in inventory.gpus if host.gpus is None or gpu.index in host.gpus]


def memory_cell(gpu: Gpu) -> str:
    used, total = (f"{(size or 0) / 2**30:.0f}" for size in (gpu.memory_used, gpu.memory))
    return f"{used:>{len(total)}}/{total} GiB" if gpu.memory else ""


def each_gpu(seen: list[tuple[Host, Inventory]]) -> list[tuple[str, Inventory, Gpu]]:
    return [
        (host.host, inventory, gpu)
        for host, inventory in seen
        for gpu in listed_gpus(host, inventory)
    ]


def _fault(gpu: Gpu) -> str | None:
    return gpu.fault or (None if gpu.visible else "outside CUDA_VISIBLE_DEVICES")


def _is_free(gpu: Gpu) -> bool:
    return gpu.is_free and gpu.visible


def describe_gpu(host: str, inventory: Inventory, gpu: Gpu) -> dict[str, object]:
    return {
        "host": host,
        "index": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.name,
        "memory_bytes": gpu.memory,
        "memory_used_bytes": gpu.memory_used,
        "utilization_percent": gpu.utilization,
        "free": _is_free(gpu),
        "unusable": _fault(gpu),
        "lease": gpu.lock,
        "jobs": [
            {"id": job.job, "name": job.name or None, "user": job.user}
            for job in inventory.jobs_on(gpu)
        ],
        "processes": [
            {"pid": pid, "name": name, "user": user, "memory_bytes": memory, "job": job}
            for pid, name, user, memory, job in (*gpu.desktop, *gpu.processes)
        ],
    }


def _cells(host: str, inventory: Inventory, gpu: Gpu) -> dict[str, str]:
    users = [*filter(None, [_fault(gpu)]), *inventory.users_of(gpu)]
    return {
        "HOST": host,
        "GPU": str(gpu.index),
        "MODEL": gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce "),
        "MEMORY": memory_cell(gpu) or "-",
        "LOAD": "   -" if gpu.utilization is None else f"{gpu.utilization:>3}%",
        "USED BY": "\n".join(users) or "free",
    }


def print_gpus(seen: list[tuple[Host, Inventory]]) -> None:
    from sshlaunch.cli.render.tables import print_table
    from sshlaunch.notice import count
    from sshlaunch.spec.ranges import fold_names, fold_numbers

    every = each_gpu(seen)
    rows = [_cells(*each) for each in every]
    if len(rows) > UNFOLDED_GPUS:
        folded = [{**row, "GPU": fold_numbers(map(int, all_))} for row, all_ in _alike(rows, "GPU")]
        rows = [{**row, "HOST": fold_names(all_)} for row, all_ in _alike(folded, "HOST")]
    if rows:
        # Print one line for each user, even when the output is a pipe.
        lines = [
            {**(dict.fromkeys(row, "") if position else row), "USED BY": user}
            for row in rows
            for position, user in enumerate(row["USED BY"].split("\n"))
        ]
        print_table(lines)
        print(f"{sum(_is_free(gpu) for _, _, gpu in every)} of {count(len(every), 'GPU')} free")
    if without := [host.host for host, inventory in seen if not inventory.gpus]:
        print(f"no GPUs on {fold_names(without)}")


def _alike(rows: list[dict[str, str]], column: str) -> list[tuple[dict[str, str], list[str]]]:
    """Group rows that differ only in `column`. Return each group's first row and its values."""
    groups: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}
    for row in rows:
        rest = tuple(cell for name, cell in row.items() if name != column)
        groups.setdefault(rest, (row, []))[1].append(row[column])
    return list(groups.values())
