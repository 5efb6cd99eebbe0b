"""What the ranks do. Each function returns plain data, and the tests judge it."""

import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from sshlaunch.fsdp import ExpertMismatch, by_size, by_type, hybrid, per_expert, plan
from tests.unit.fsdp.models import WIDTH, Awkward, Mixture, example

STEPS = 3
CASES = {
    "type": (example.small, by_type(example.ImageBlock, example.DecoderBlock)),
    "size": (example.small, by_size(1000)),
    "smallest size": (example.small, by_size(1)),
    "hybrid": (example.small, hybrid(example.ImageBlock, min_params=2000)),
    "per expert": (example.small, per_expert()),
    "example": (example.small, example.POLICY),
    "both halves of a tie": (example.small, by_type(nn.Embedding, nn.Linear)),
    "half of a tie excluded": (example.small, by_size(500).excluding(nn.Embedding, "encoder")),
    "type and size": (example.small, by_type(nn.Conv2d, "Expert") & by_size(2200)),
    "awkward": (Awkward, by_size(1)),
    "awkward blocks": (Awkward, by_type("Block", nn.Sequential, nn.TransformerEncoderLayer)),
}


def seeded(factory):
    torch.manual_seed(0)
    return factory().double()


def shard(model, policy, version, **options):
    if version == 1:
        return FSDP(model, auto_wrap_policy=policy, device_id="cpu", **options)
    return policy.fully_shard(model, **options)


def batch(factory, step, rank):
    random = torch.Generator().manual_seed(10 * step + rank)
    if factory is example.small:
        # With five tokens for four experts, some expert is often idle on one rank only.
        images = torch.randn(1, 3, 4, 4, generator=random).double()
        return images, torch.randint(50, (1, 5), generator=random)
    return (torch.randn(2, 3, WIDTH, generator=random).double(),)


def train(model, loss_at):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        loss_at(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    if isinstance(model, FSDP):
        return model.state_dict()
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def against_one_process(factory, sharded, inputs):
    """The largest difference from a single process that sees every rank's inputs, and from the
    initial weights."""
    alone, world = seeded(factory), dist.get_world_size()
    train(alone, lambda step: sum(alone(*inputs(step, rank)) for rank in range(world)) / world)
    train(sharded, lambda step: sharded(*inputs(step, dist.get_rank())))
    found = weights(sharded)
    assert found.keys() == alone.state_dict().keys()
    return tuple(
        max((found[name] - value).abs().max().item() for name, value in other.state_dict().items())
        for other in (alone, seeded(factory))
    )


def train_case(name, version, options=None, checkpoint=False):
    factory, policy = CASES[name]
    model = shard(seeded(factory), policy, version, **options or {})
    if checkpoint:
        apply_activation_checkpointing(
            model, check_fn=lambda module: isinstance(module, example.DecoderBlock)
        )
    return against_one_process(factory, model, lambda step, rank: batch(factory, step, rank))


def train_with_stock_policy():
    model = shard(seeded(example.small), ModuleWrapPolicy({nn.Embedding}), 1)
    return against_one_process(example.small, model, lambda *at: batch(example.small, *at))


def train_routed(policy, version, routes):
    def inputs(step, rank):
        return *batch(Mixture, step, rank), routes[rank]

    return against_one_process(Mixture, shard(seeded(Mixture), policy, version), inputs)


def planned_and_real(name, version):
    """Units (path -> parameter names and gathered bytes) and collectives, both ways."""
    factory, policy = CASES[name]
    planned = plan(
        lambda: factory().double(), policy, world_size=dist.get_world_size(), fsdp_version=version
    )
    model = shard(seeded(factory), policy, version)
    with ExitStack() as stack:
        gathers, scatters = (
            [
                stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
                for name in names
                if hasattr(dist, name)
            ]
            for names in (
                ("all_gather", "all_gather_single", "all_gather_into_tensor"),
                ("reduce_scatter_single", "reduce_scatter_tensor"),
            )
        )
        model(*batch(factory, 0, dist.get_rank())).backward()
    counts = [sum(spy.call_count for spy in spies) for spies in (gathers, scatters)]
    units = {unit.path: (set(unit.parameter_names), unit.gathered_bytes) for unit in planned.units}
    return (units, [planned.all_gathers, planned.reduce_scatters]), (real_units(model), counts)


def real_units(model):
    units = {}
    for path, module in model.named_modules():
        if isinstance(module, FSDP):
            path = ".".join(part for part in path.split(".") if part != "_fsdp_wrapped_module")
            flat = module._flat_param
            names = {f"{path}.{name}".lstrip(".") for name in getattr(flat, "_fqns", ())}
            units[path] = names, 0 if flat is None else flat._full_param_padded.nbytes
        elif isinstance(module, FSDPModule):
            group = module._get_fsdp_state()._fsdp_param_group
            held = group.fsdp_params if group else []
            gathered = sum(parameter.all_gather_outputs[0].nbytes for parameter in held)
            units[path] = {parameter._param_fqn for parameter in held}, gathered
    return units


def estimated_and_real_peak(name):
    """The bytes that FSDP1 holds for parameters, which grow only just before an all-gather."""
    factory, policy = CASES[name]
    planned = plan(seeded(factory), policy, world_size=dist.get_world_size(), fsdp_version=1)
    model = shard(seeded(factory), policy, 1)
    flats = [unit._flat_param for unit in FSDP.fsdp_modules(model) if unit._has_params]
    held, all_gather = [], dist.all_gather

    def measure_and_gather(*args, **kwargs):
        tensors = [each for flat in flats for each in (flat._local_shard, flat._full_param_padded)]
        held.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
        return all_gather(*args, **kwargs)

    with mock.patch.object(dist, "all_gather", measure_and_gather):
        model(*batch(factory, 0, dist.get_rank())).backward()
    return planned.peak_bytes, max(held)


def warnings_of_an_older_fsdp2():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        patch.delattr(FSDPModule, "set_reduce_scatter_unused_params")
        by_type("Routed").fully_shard(Mixture())
    return [str(warning.message) for warning in caught]


def mismatch(policy, version, sizes, calls, replicated=False):
    """The guard's message in a second step, after a first in which the ranks agree."""
    options = {}
    if replicated:
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
        hybrid_shard = {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        options = hybrid_shard if version == 1 else {"mesh": mesh}
    model = shard(seeded(lambda: Mixture(sizes)), policy, version, **options)
    (x,) = batch(Mixture, 0, dist.get_rank())
    model(x, range(len(sizes))).backward()
    try:
        model(x, *calls[dist.get_rank()]).backward()
    except ExpertMismatch as error:
        return str(error)
    return None


def units_with_ignored(version):
    model = seeded(Mixture)
    ignored = set(model.first.parameters())
    options = {"ignored_modules": [model.first]} if version == 1 else {"ignored_params": ignored}
    model = shard(model, by_size(1).excluding("moe"), version, **options)
    model(*batch(Mixture, 0, 0), [0]).backward()
    return set(real_units(model))


def shard_twice(version):
    try:
        by_size(1).fully_shard(shard(seeded(Mixture), by_size(1), version))
    except ValueError as error:
        return str(error)
    return None
