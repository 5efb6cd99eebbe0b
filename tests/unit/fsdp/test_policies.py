"""Which units a policy chooses, and what it refuses. The plan shows them without any ranks."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from sshlaunch import fsdp
from sshlaunch.fsdp import PolicyError, _tree, by_size, by_type, hybrid, per_expert, plan
from tests.unit.fsdp.models import Awkward, Block, Mixture, Stack, example


def units(model, policy):
    return [unit.path for unit in plan(model, policy, world_size=2).units[1:]]


def test_the_public_surface():
    public = {name for name in vars(fsdp) if not name.startswith("_")}
    assert public == set(fsdp.__all__)
    assert public == {
        *("Policy", "by_type", "by_size", "hybrid", "per_expert"),
        *("Plan", "Unit", "plan", "compare", "suggest_min_params"),
        *("PolicyError", "ExpertMismatch"),
    }
    assert {name for name in dir(fsdp.Policy) if not name.startswith("_")} == {
        "excluding",
        "fully_shard",
    }


def test_importing_it_loads_nothing_of_the_launcher():
    code = "import sys, sshlaunch.fsdp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncssh", "typer", "rich"}.intersection(loaded)
    ours = {name.split(".")[1] for name in loaded if name.startswith("sshlaunch.")}
    assert ours == {"fsdp", "wire"}


EXPERTS = ["moe.experts.0", "moe.experts.1", "moe.experts.2"]


# The experts have 144, 280 and 416 parameters, and each other Linear has 72.
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (by_type(Block), EXPERTS),
        (by_type("Block"), EXPERTS),
        (by_type("moe.*.[01]", "last"), [*EXPERTS[:2], "last"]),
        (by_type("*"), ["first", "moe", "last"]),
        (per_expert(), EXPERTS),
        (per_expert("moe.shared"), ["moe.shared"]),
        (by_size(280), EXPERTS[1:]),
        (by_size(281), ["moe", EXPERTS[2]]),
        (by_size(1e9), []),
        (hybrid("first", min_params=280), ["first", *EXPERTS[1:]]),
        (by_type("first") | per_expert(), ["first", *EXPERTS]),
        (per_expert() & by_size(400), [EXPERTS[2]]),
        (by_size(1).excluding("moe"), ["first", "last"]),
        (by_size(1).excluding(Block), ["first", "moe", "moe.shared", "last"]),
        (by_size(1).excluding("moe") | by_type("moe.shared"), ["first", "moe.shared", "last"]),
    ],
    ids=repr,
)
def test_choices(policy, expected):
    assert units(lambda: Mixture((8, 16, 24)), policy) == expected


def test_a_tie_stays_in_the_smallest_unit_that_holds_both_ends():
    made = plan(example.small, by_type(nn.Embedding, "decoder.head", "decoder"), world_size=1)
    assert [unit.path for unit in made.units] == ["", "decoder"]
    assert "decoder.embed.weight" in made.units[1].parameter_names
    assert made.warnings == (
        "decoder.embed is not a unit: decoder.embed.weight is tied to decoder.head.weight",
        "decoder.head is not a unit: decoder.head.weight is tied to decoder.embed.weight",
    )


def test_a_tie_across_branches_rules_out_every_module_between():
    model = nn.Sequential(nn.Sequential(Block(), Block()), Block())
    model[1].up.weight = model[0][0].up.weight
    assert units(model, by_type(Block, nn.Sequential)) == ["0.1"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tie_through_memory_alone_is_refused(device):
    model = Stack().to(device)
    model.layers[1].weight = nn.Parameter(model.layers[0].weight.data)
    with pytest.raises(PolicyError, match=r"layers.0.weight and layers.1.weight .* same memory"):
        units(model, by_size(1))


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("stacked", "it has no forward"),
        ("scales", "it has no forward"),
        ("read", "Awkward.project uses read.weight directly"),
        ("iterated", "Awkward.forward uses iterated.0 directly"),
        ("entered", "Awkward.forward uses entered.down directly"),
        ("codec", "Awkward.forward uses codec.encode directly"),
        ("by_forward", "Awkward.forward uses by_forward.forward directly"),
        ("stacked.1", "Awkward.forward uses stacked.1.weight directly"),
        ("repeated.0", "repeated.0.up.weight is tied to repeated.1.up.weight"),
        ("encoder.layers.0.self_attn.out_proj", "self_attn.out_proj.bias directly"),
    ],
)
def test_a_module_that_is_used_without_a_call_is_never_a_unit(path, reason):
    made = plan(Awkward, by_type(path), world_size=1)
    assert len(made.units) == 1
    (warning,) = made.warnings
    assert warning.startswith(f"{path} is not a unit: ")
    assert warning.endswith(reason)


@pytest.mark.parametrize(
    "path", ["plain", "plain.up", "iterated.0", "entered.up", "encoder", "encoder.layers.0"]
)
def test_a_module_that_is_only_called_or_inspected_can_be_a_unit(path):
    assert units(Awkward, by_type(path)) == [path]


def test_training_code_is_warned_when_a_named_module_is_refused():
    with pytest.warns(UserWarning, match="decoder.head is not a unit"):
        by_type("decoder.head")._run_policy(example.small(), set(), {})


def test_a_class_without_source_is_still_partitioned():
    scope = {"Block": Block}
    exec("class Typed(Block):\n def forward(self, x): return self.down(self.up(x))", scope)
    assert units(scope["Typed"], by_size(1)) == ["up", "down"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_type(), "needs at least one class"),
        (lambda: by_type({Block}), "not set"),
        (lambda: by_type(Block()), "not Block"),
        (lambda: by_type(int), "not <class 'int'>"),
        (lambda: by_size(0), "positive"),
        (lambda: by_size(float("nan")), "positive"),
        (lambda: by_size(float("inf")), "positive"),
        (lambda: by_size("1M"), "positive"),
        (lambda: by_type("Linaer"), "matches no module of the model\nhint: did you mean Linear?"),
        (lambda: by_size(1).excluding(nn.Conv2d), "its classes are Linear, ModuleList, Stack"),
        (lambda: per_expert(), "no ModuleList or ModuleDict whose name ends in 'experts'"),
        (lambda: lambda **_: True, "expected a policy"),
    ],
)
def test_bad_policies(make, message):
    with pytest.raises(PolicyError) as caught:
        units(Stack, make())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: (Stack(), "tokenizer"), "expected a torch.nn.Module, not tuple"),
        (nn.ReLU, "ReLU has no parameters"),
        (lambda: nn.LazyLinear(3), "weight is lazy"),
    ],
)
def test_bad_models(model, message):
    with pytest.raises(PolicyError, match=message):
        units(model, by_size(1))


def test_limits_of_size(monkeypatch):
    looped = Block()
    looped.up.owner = looped
    with pytest.raises(PolicyError, match="nest more than 200 deep"):
        units(looped, by_size(1))
    monkeypatch.setattr(_tree, "MAX_MODULES", 3)
    with pytest.raises(PolicyError, match="more than 3 modules"):
        units(Stack, by_size(1))


def test_a_factory_builds_on_the_meta_device():
    made = plan(lambda: nn.Linear(2**20, 2**20, False), by_size(1), world_size=1024)
    assert made.units[0].gathered_bytes == 2**42
    assert torch.empty(1).device.type == "cpu"
