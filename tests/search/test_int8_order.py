"""Lifting groups in unbroken runs, because each border between INT8 and FP16 costs a conversion."""

import numpy as np
import pytest

from precbisect.cures.lift import Lift
from precbisect.diagnose.findings import Fault, Finding
from precbisect.precision.conversions import Handover, handovers
from precbisect.precision.placement import place
from precbisect.search.int8_order import in_runs
from precbisect.search.moves import Move
from tests.helpers.graphs import normal
from tests.helpers.graphs_int8 import conv, images, residual_net, three_products
from tests.helpers.graphs_rewritten import Net
from tests.helpers.searching import search, surveyed


def between(source, sample):
    stats = surveyed(source, sample)
    found = handovers(stats.model, place(stats.model, stats.shapes, ()), stats.shapes)
    return {(each.maker, each.readers) for each in found}


def lifts(*gains):
    return [
        Move({str(at): Lift(Finding(str(at), Fault.OUTLIERS))}, gain, 100) for at, gain in enumerate(gains)
    ]


def in_a_row(*sizes):
    """The tensors before, between and after the groups."""
    places = [None, *range(len(sizes) - 1), None]
    return [Handover(size, places[at], frozenset({places[at + 1]})) for at, size in enumerate(sizes)]


def test_a_skip_makes_its_adds_group_a_reader():
    found = between(residual_net(), images()[0])
    assert found >= {(None, frozenset({0})), (0, frozenset({1, 2})), (1, frozenset({2})), (2, frozenset({3}))}
    assert (4, frozenset({None})) in found


def test_matrix_products_have_no_conversions():
    model, samples = three_products()
    assert between(model, samples[0]) == set()


def test_only_a_tensor_that_stays_in_int8_or_out_of_it_is_free():
    tensor = Handover(1, 0, frozenset({1, 2}))
    one_way = tensor.cost({1, 2})
    assert one_way > 0
    assert [tensor.cost(each) / one_way for each in ({0, 1, 2}, set(), {0}, {0, 1})] == [0, 0, 1, 2]


def test_without_conversions_each_group_is_a_move_and_the_worst_comes_first():
    assert [list(move.cures) for move in in_runs(lifts(1, 9, 0, 4), [])] == [["1"], ["3"], ["0"], ["2"]]


def test_a_culprit_takes_the_layers_up_to_the_nearest_small_tensor():
    first, *_ = in_runs(lifts(0, 9, 0, 0, 0, 0), in_a_row(1, 50, 50, 1, 50, 50, 1))
    found = {name: cure.finding.fault for name, cure in first.cures.items()}
    assert found == {"0": Fault.CONVERSIONS, "1": Fault.OUTLIERS, "2": Fault.CONVERSIONS}


@pytest.mark.parametrize("seed", range(20))
def test_every_group_is_lifted_once(seed):
    random = np.random.default_rng(seed)
    moves = in_runs(lifts(*random.random(20)), in_a_row(*random.integers(0, 9, 21)))
    assert sorted(int(name) for move in moves for name in move.cures) == list(range(20))
    assert all(move.cost > 0 for move in moves)


def uneven_convs(width, depth):
    """The second Conv reads three channels that are 200 times the others."""
    g, gains = Net(), np.where(np.arange(width) < 3, 200, 1).astype(np.float32)[:, None, None]
    x = g.Mul(conv(g, g.input("x", [4, width, 4, 4]), "conv0", (width, width)), gains)
    x = g.Conv(x, normal(width, width, 3, 3, scale=0.02) / gains, name="conv1", pads=[1] * 4)
    for at in range(2, depth):
        x = conv(g, x, f"conv{at}", (width, width))
    return g.done(x), [{"x": normal(4, width, 4, 4, seed=seed)} for seed in range(8)]


@pytest.mark.slow
def test_a_layer_that_would_be_left_alone_in_int8_goes_with_the_culprit_and_is_not_blamed():
    result = search(*uneven_convs(160, 7), precision="int8", target="rel_l2=0.08")
    causes = {each.name: each.cause for each in result.lifted}
    assert causes == {"conv0": "costly_conversions", "conv1": "uneven_channels"}
    summary = " ".join(str(result).split())
    assert summary.index("1 Conv node (uneven channels") < summary.index("It is not at fault.")


@pytest.mark.slow
def test_where_no_run_is_expected_to_pay_only_the_culprit_is_lifted():
    result = search(*uneven_convs(16, 3), precision="int8", target="rel_l2=0.08")
    assert set(result.plan.int8.nodes) == {"conv0", "conv2"}
