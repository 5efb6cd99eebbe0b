"""A sound GPU cluster as the check would have seen it, for tests to spoil."""

from dataclasses import replace

from sshlaunch.check.findings.model import (
    Clock,
    Cluster,
    Details,
    Part,
    RdmaPort,
    Room,
    Seen,
    Trial,
)
from sshlaunch.plan.inventory import Gpu
from sshlaunch.plan.model import Facts, Interface

GIB = 1 << 30
OVER_RDMA = ["gpu:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA"]


def healthy(size=3, gpus=2):
    world = size * gpus
    return Cluster([_node(index, gpus, world) for index in range(size)], trial=Trial(world))


def h100(**values):
    return replace(Gpu(0, "GPU-0", "NVIDIA H100 80GB HBM3", driver_version="590.48.01"), **values)


def spoil(node, **values):
    """Change fields of the node's details, or else of its facts."""
    if "folder" in values and values["folder"].kind != node.details.folder.kind:
        node.sharer += 1  # a folder on another file system is not the shared one
    for name, value in values.items():
        part = "details" if hasattr(node.details, name) else "facts"
        setattr(node, part, replace(getattr(node, part), **{name: value}))


def _node(index, gpus, world):
    interface = Interface("ib0", f"10.1.0.{index + 1}", 24, 200_000)
    facts = Facts.from_json(
        dict.fromkeys(Facts.__dataclass_fields__)
        | {
            "workdir": "/home/kim/proj",
            "python": "/home/kim/venv/bin/python",
            "torch_version": "2.13.0+cu130",
            "interfaces": [],
        }
    )
    details = Details(
        user="kim",
        mtus={"ib0": "4092"},
        rdma_ports=[RdmaPort(f"mlx5_{n}:1", "ACTIVE", "200", "InfiniBand") for n in range(2)],
        rdma_usable=True,
        memlock=None,
        shm=Room("/dev/shm", (400 + index) * GIB, True, "tmpfs", "tmpfs"),
        folder=Room("/home/kim/proj", 900 * GIB, True, "nfs4", "store:/home"),
        spool=Room("/var/tmp/sshlaunch-1000", (50 + index) * GIB, True, "ext4", "/dev/sda1"),
        logind=[],
        container=False,
        python_version="3.12.3",
        cuda="13.0",
        nccl="2.28.9",
        gpus=[h100(index=n) for n in range(gpus)],
    )
    ranks = range(index * gpus, (index + 1) * gpus)
    total = sum(range(1, world + 1))
    said = {"stage": "done", "has_gpu": True, "backend": "nccl", "world": world}
    said |= {"sums": [total, total], "bytes": 300_000_000, "seconds": 0.02}
    part = Part(ranks, {rank: dict(said) for rank in ranks}, OVER_RDMA)
    return Seen(f"gpu{index + 1:02}", {}, facts, details, Clock(0.0, 0.01), interface, part, 0)
