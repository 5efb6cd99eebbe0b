"""The plan's figures, warnings and drawing."""

import pytest
import torch
from torch import nn

from sshlaunch.fsdp import PolicyError, by_size, by_type, compare, plan, suggest_min_params
from tests.unit.fsdp.models import Mixture, Stack, example

LAYERS = by_type(nn.Linear)


def test_figures_of_five_units_of_256_bytes():
    made = plan(Stack, LAYERS, world_size=4)
    assert [(unit.parameters, unit.gathered_bytes) for unit in made.units] == [(64, 256)] * 5
    assert (made.all_gathers, made.reduce_scatters) == (9, 5)
    assert made.sharded_bytes == 5 * 256 / 4
    assert made.peak_bytes == made.sharded_bytes + 3 * 256  # the root, a layer and the next


def test_mixed_precision_shrinks_what_is_gathered_but_not_the_shards():
    made = plan(Stack, LAYERS, world_size=4, param_dtype=torch.bfloat16)
    assert (made.sharded_bytes, made.peak_bytes) == (320, 320 + 3 * 128)


@pytest.mark.parametrize(("version", "padded"), [(1, 66), (2, 72)])
def test_padding(version, padded):
    made = plan(Stack, LAYERS, world_size=3, fsdp_version=version)
    assert made.units[1].gathered_bytes == padded * 4


def test_a_frozen_unit_scatters_nothing_and_one_rank_sends_nothing():
    model = Stack()
    model.layers[0].requires_grad_(False)
    assert plan(model, LAYERS, world_size=2).reduce_scatters == 4
    alone = plan(model, LAYERS, world_size=1)
    assert (alone.all_gathers, alone.reduce_scatters, alone.warnings) == (0, 0, ())


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (example.POLICY, []),
        (by_type("ImageBlock"), ["too coarse: the root gathers 89% of the model at once"]),
        (example.POLICY | by_type(nn.LayerNorm), ["too fine: 49 of 291 units move less than 128"]),
    ],
)
def test_warnings_of_grain(policy, expected):
    warnings = plan(example.large, policy, world_size=16).warnings
    assert len(warnings) == len(expected)
    assert all(map(str.startswith, warnings, expected))


def test_warnings_of_what_fsdp_refuses():
    model = Mixture()
    model.first.bias = nn.Parameter(torch.zeros(8).half())
    model.last.bias.requires_grad_(False)
    model.temperature = nn.Parameter(torch.tensor(1.0))
    types, frozen, scalar = plan(model, LAYERS, world_size=1).warnings
    assert types.startswith("first mixes parameter types")
    assert frozen.startswith("last mixes frozen and trained parameters")
    assert scalar.startswith("the root has a scalar parameter")


def test_the_suggestion_is_the_largest_threshold_that_fits():
    model = nn.Sequential(Mixture((8, 40, 24)), Mixture((4, 4, 64)))
    total = sum(parameter.numel() for parameter in model.parameters())
    sizes = range(1, total + 2, 4)  # every module's size is a multiple of 4
    peaks = {size: plan(model, by_size(size), world_size=4).peak_bytes for size in sizes}
    assert len(set(peaks.values())) > 3
    for budget in set(peaks.values()):
        suggested = suggest_min_params(model, world_size=4, budget_bytes=budget)
        assert plan(model, by_size(suggested), world_size=4).peak_bytes <= budget
        assert all(peak > budget for size, peak in peaks.items() if size > suggested)
    with pytest.raises(PolicyError, match="no size threshold fits"):
        suggest_min_params(model, world_size=4, budget_bytes=min(peaks.values()) - 1)


@pytest.mark.parametrize(
    "options",
    [
        {"world_size": 0},
        {"world_size": 2.0},
        {"world_size": 10**7},
        {"world_size": 2, "param_dtype": "bfloat16"},
        {"world_size": 2, "fsdp_version": 3},
    ],
)
def test_bad_options(options):
    with pytest.raises(PolicyError, match="must be"):
        plan(Stack, LAYERS, **options)


def test_the_drawing_folds_units_that_differ_only_in_number():
    policy = by_type("Routed", "Block", "last")
    lines = str(plan(lambda: Mixture((8, 8, 16, 8)), policy, world_size=2)).splitlines()
    assert lines[:8] == [
        "by_type('Routed', 'Block', 'last'), world size 2",
        "",
        "unit                   type             count  parameters  gathered",
        "(root)                 Mixture              1          72     288 B",
        "├─ moe                 Routed               1          72     288 B",
        "│  ├─ experts.[0-1,3]  Idler (guarded)      3         144     576 B",
        "│  └─ experts.2        Idler (guarded)      1         280   1.1 KiB",
        "└─ last                Linear               1          72     288 B",
    ]


def test_plans_side_by_side():
    table = compare(plan(Stack, LAYERS, world_size=4), plan(Stack, by_size(1000), world_size=4))
    rows = [" ".join(line.split()) for line in table.splitlines()]
    assert rows[:2] == ["[1] by_type(Linear), world size 4", "[2] by_size(1_000), world size 4"]
    assert "all-gathers per step 9 1" in rows
    assert "peak parameters per rank 1.1 KiB 1.6 KiB" in rows
