"""Nodes and jobs for the placement of GPUs."""

from dataclasses import replace

from sshlaunch.plan.demand import demand_of
from sshlaunch.plan.devices import mps_daemons, share_of
from sshlaunch.plan.inventory import Gpu, Holder, Inventory
from sshlaunch.plan.placement import place
from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Command, Host, JobSpec, Origin
from sshlaunch.spec.options.gpurequest import parse_gpu_request

GIB = 1 << 30
BARE = Host("ash")


def job(gpu="auto", **options):
    request = parse_gpu_request(Given(gpu, "--gpu"))
    command = Command("script", ("train.py",))
    return JobSpec(command, (BARE,), Origin("/", "/", ()), gpu=request, **options)


def node(count, name="ash", **changes):
    gpus = [
        Gpu(i, f"GPU-{name}{i}", "NVIDIA A100-SXM4-80GB", 80 * GIB, 0, 80 * GIB, 0)
        for i in range(count)
    ]
    gpus = [
        replace(g, near_cpus=tuple(range(g.index // 4 * 52, g.index // 4 * 52 + 52))) for g in gpus
    ]
    for index, values in changes.items():
        gpus[int(index[3:])] = replace(gpus[int(index[3:])], **values)
    return Inventory(tuple(gpus), (), tuple(range(104)), 1000 * GIB, machine_key=name)


def with_jobs(inventory, shared=(), exclusive=()):
    for number, index in enumerate([*shared, *exclusive]):
        uuids = (inventory.gpus[index].uuid,)
        holder = Holder(f"j{number}", gpus=uuids, exclusive=number >= len(shared))
        inventory = inventory.with_job(holder)
    return inventory


def placed(spec, inventory, host=BARE):
    return place(demand_of(spec, host, inventory), inventory)


def indices(grant):
    return [gpu.index for gpu in grant.gpus]


def share(spec, inventory, host=BARE):
    demand = demand_of(spec, host, inventory)
    grant = place(demand, inventory)
    pipes = [f"/pipe{number}" for number, _ in enumerate(mps_daemons(demand, grant, "job"))]
    return share_of(spec, host, demand, grant, pipes)
