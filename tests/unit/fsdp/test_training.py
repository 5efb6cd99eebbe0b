"""The policies under real FSDP1 and FSDP2, on two gloo ranks."""

import pytest
from torch import nn

from sshlaunch.fsdp import by_size, by_type, per_expert
from tests.unit.fsdp import training
from tests.unit.fsdp.ranks import Ranks

both_versions = pytest.mark.parametrize("version", [1, 2], ids=["fsdp1", "fsdp2"])
EQUAL, UNEQUAL = (16, 16, 16), (8, 16, 24)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.close()


def assert_same_weights(results):
    for from_one_process, from_start in results:
        assert from_one_process < 1e-10
        assert from_start > 1e-3


@both_versions
@pytest.mark.parametrize("case", training.CASES)
def test_weights_equal_those_of_one_process(ranks, case, version):
    assert_same_weights(ranks.run(training.train_case, case, version))


def test_the_comparison_notices_a_stock_policy_untying_weights(ranks):
    for from_one_process, _ in ranks.run(training.train_with_stock_policy):
        assert from_one_process > 1e-3


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (1, {"use_orig_params": True, "forward_prefetch": True}),
        (2, {"reshard_after_forward": False}),
    ],
)
def test_options_of_fsdp(ranks, version, options):
    assert_same_weights(ranks.run(training.train_case, "example", version, options))


@both_versions
def test_guarded_experts_with_activation_checkpoints(ranks, version):
    assert_same_weights(ranks.run(training.train_case, "example", version, None, True))


@both_versions
@pytest.mark.parametrize("case", training.CASES)
def test_the_plan_has_the_units_bytes_and_collectives_of_real_fsdp(ranks, case, version):
    for planned, real in ranks.run(training.planned_and_real, case, version):
        assert planned == real
        assert len(real[0]) > 1


@pytest.mark.parametrize("case", ["type", "size", "hybrid", "per expert", "example"])
def test_the_estimated_peak_is_a_close_upper_bound(ranks, case):
    for estimated, measured in ranks.run(training.estimated_and_real_peak, case):
        assert measured <= estimated <= 1.25 * measured


def test_an_fsdp2_that_cannot_reduce_unused_experts_earns_a_warning(ranks):
    for (warning,) in ranks.run(training.warnings_of_an_older_fsdp2):
        assert "mixes gradients" in warning


@both_versions
@pytest.mark.parametrize("routes", [([0], [1]), ([0, 2], [1])])
def test_ranks_may_call_different_experts_of_one_unit(ranks, version, routes):
    assert_same_weights(ranks.run(training.train_routed, by_type("Routed"), version, routes))


@both_versions
def test_ranks_may_all_skip_the_same_expert(ranks, version):
    assert_same_weights(ranks.run(training.train_routed, per_expert(), version, ([2, 0], [2, 0])))


@both_versions
@pytest.mark.parametrize(
    ("policy", "sizes", "calls", "rank0", "rank1"),
    [
        (per_expert(), EQUAL, ([[0]], [[1]]), "calls moe.experts.0", "calls moe.experts.1"),
        (per_expert(), UNEQUAL, ([[2]], [[0]]), "calls moe.experts.2", "calls moe.experts.0"),
        (per_expert(), EQUAL, ([[0, 1]], [[1, 0]]), "calls moe.experts.0", "calls moe.experts.1"),
        (per_expert(), EQUAL, ([[0, 1]], [[0]]), "calls moe.experts.1", "is done with moe"),
        (per_expert("Block"), EQUAL, ([[]], [[2]]), "is done with moe", "calls moe.experts.2"),
        (
            per_expert() | by_type("Routed", "moe.shared"),
            EQUAL,
            ([[0, 1]], [[0]]),
            "calls moe.experts.1",
            "calls moe.shared",
        ),
        (
            per_expert(),
            EQUAL,
            ([[0, 1], []], [[0, 1], [1]]),
            "is done with moe",
            "will have no gradient for moe.experts.1",
        ),
        (
            per_expert(),
            EQUAL,
            ([[0, 1], [], [0]], [[0, 1]]),
            "will have no gradient for moe.experts.0",
            "is done with moe",
        ),
        (by_size(200), EQUAL, ([[0]], [[1]]), "calls moe.experts.0", "calls moe.experts.1"),
        (
            by_type(nn.Linear),
            EQUAL,
            ([[0]], [[1]]),
            "calls moe.experts.0.up",
            "calls moe.experts.1.up",
        ),
    ],
    ids=[
        "equal sizes",
        "unequal sizes",
        "order",
        "fewer",
        "none",
        "another unit follows",
        "discarded",
        "returned early",
        "made by a size rule",
        "parts of experts",
    ],
)
def test_ranks_that_disagree_all_get_one_clear_error(
    ranks, version, policy, sizes, calls, rank0, rank1
):
    for message in ranks.run(training.mismatch, policy, version, sizes, calls):
        assert f"rank 0 {rank0} while rank 1 {rank1}\nhint: " in message


@both_versions
def test_the_guard_spans_replicas(ranks, version):
    for message in ranks.run(training.mismatch, per_expert(), version, EQUAL, ([[0]], [[1]]), True):
        assert "rank 0 calls moe.experts.0 while rank 1 calls moe.experts.1" in message


@both_versions
def test_ignored_parameters_make_no_unit(ranks, version):
    assert ranks.run(training.units_with_ignored, version) == [{"", "last"}] * 2


@both_versions
def test_a_sharded_model_is_refused(ranks, version):
    for message in ranks.run(training.shard_twice, version):
        assert "the model is already sharded" in message
