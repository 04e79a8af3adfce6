"""Pins that a builder refuses: those that split a kernel."""

import pytest

from precbisect.graph.load import load_model
from precbisect.precision.kernels import kernels
from tests.helpers.graphs import names, normal
from tests.helpers.graphs_rewritten import Net, feed
from tests.helpers.searching import search


def faint_conv():
    """The Conv's weights vanish in FP16."""
    g = Net()
    x = g.Conv(g.Mul(g.input("x", [1, 4, 8, 8]), 1e3), g.weight(4, 4, 3, 3, scale=1e-8), name="conv")
    x = g.Relu(g.Mul(x, g.weight(4, 1, 1, scale=1e4), name="gain"), name="act")
    return g.done(g.Conv(x, g.weight(4, 4, 1, 1), name="next"))


def test_a_kernel_ends_at_a_second_reader_or_a_second_input():
    g = Net()
    x = g.input("x", [8, 32])
    shared = g.dense(x, name="shared")
    alone = g.Add(g.dense(g.Add(shared, g.weight(32)), name="alone"), g.weight(32), name="bias")
    model = load_model(g.done(g.Add(g.dense(g.Relu(alone), name="last"), shared)))
    assert [[node.id for node in kernel] for kernel in kernels(model)] == [["alone", "bias"]]


def test_a_pinned_conv_takes_its_activation_with_it(no_pin_is_free):
    model = faint_conv()
    result = search(model, feed(model), rewrites=False, edges="none")
    assert names(result) == ["conv", "gain", "act"]
    assert "in one kernel with 'conv'" in result.culprits[-1].reason


@pytest.mark.slow
def test_after_a_failed_build_a_pinned_bias_takes_its_product_with_it(find_on_engine, no_pin_is_free):
    g = Net()
    model = g.done(g.Tanh(g.Add(g.dense(g.input("x", [8, 32]), name="dense"), normal(32), name="bias")))
    faults = {"one_kernel": ("dense", "bias")}
    result = find_on_engine((model, feed(model)), faults, force_fp32=["bias"], measure_latency=False)
    assert (result.target_met, set(names(result))) == (True, {"dense", "bias"})
    assert result.plan.engine_builds <= 3
