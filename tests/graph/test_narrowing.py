"""FP64 nodes are searched as the FP32 nodes that TensorRT's parser makes of them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from precbisect import find_culprit_layers
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.backend import RTX
from precbisect.graph.load import load_model
from precbisect.graph.narrowing import NARROWS_FROM_RULES
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import FLOAT, Builder, names, normal
from tests.helpers.rtx import builds
from tests.helpers.searching import holds, search

DOUBLE = TensorProto.DOUBLE
SHAPE = [8, 32]


def double(g, values, name):
    g.initializers.append(numpy_helper.from_array(np.asarray(values, np.float64), name))
    return name


def double_norm(edge=FLOAT):
    """In FP16, `square` and `mean` overflow. Inputs and outputs have the type `edge`."""
    g = Builder()
    x = g.input("x", SHAPE, edge)
    x = x if edge == DOUBLE else g.op("Cast", "up", x, to=DOUBLE)
    x = g.op("Mul", "grow", x, double(g, np.full(SHAPE, 500), "gain"))
    root = g.op("Sqrt", "root", g.op("ReduceMean", "mean", g.op("Mul", "square", x, x), axes=[-1]))
    y = g.op("Div", "scale", x, root)
    y = y if edge == DOUBLE else g.op("Cast", "down", y, to=FLOAT)
    return g.model((y, SHAPE, edge)), {
        "x": normal(*SHAPE).astype(np.float64 if edge == DOUBLE else np.float32)
    }


def narrowed(source):
    return load_model(source, rules=NARROWS_FROM_RULES)


@pytest.mark.parametrize("edge", [FLOAT, DOUBLE])
def test_an_overflow_in_an_fp64_node_shows_and_can_be_pinned(edge):
    source, sample = double_norm(edge)
    model = narrowed(source)
    [exact] = Interpreter(model.with_fp64).run(sample, None).values()
    for pins, is_right in (((), False), (("square", "mean", "root"), True)):
        typing = decide(model, pins)
        [found] = Interpreter(model).run(sample, typing).values()
        assert (found.dtype, np.allclose(found, exact, atol=1e-2)) == (exact.dtype, is_right)
        mixed = with_weights(*typed_graph(model, typing))
        onnx.checker.check_model(mixed, full_check=True)
        assert (mixed.graph.input, mixed.graph.output) == (source.graph.input, source.graph.output)


@pytest.mark.slow
@pytest.mark.parametrize("edge", [FLOAT, DOUBLE])
def test_the_narrowed_model_builds(edge):
    assert builds(pytest.importorskip(RTX), narrowed(double_norm(edge)[0]), NARROWS_FROM_RULES, ["square"])


def test_older_rules_leave_fp64_as_authored():
    source, _ = double_norm()
    old, new = load_model(source, rules=2), narrowed(source)
    assert (old.pinnable, old.with_fp64) == (set(), None)
    assert (old.identity, old.nodes.keys()) == (new.identity, new.nodes.keys())


def test_a_constant_that_fp32_cannot_hold_stays_finite():
    g = Builder()
    y = g.op("Max", "floor", g.input("x", [3], DOUBLE), double(g, [-1e300, -np.inf, 2], "low"))
    values = narrowed(g.model((y, [3], DOUBLE))).constants["low"]
    assert list(values) == [np.finfo(np.float32).min, -np.inf, 2]


def test_an_fp64_input_that_is_only_cast_changes_nothing():
    g = Builder()
    y = g.op("Tanh", "tanh", g.op("Cast", "down", g.input("x", [3], DOUBLE), to=FLOAT))
    assert narrowed(g.model(y)).with_fp64 is None


def test_a_plugin_keeps_its_fp64_input():
    g = Builder()
    y = g.op("Mine", "plugin", g.op("Exp", "exp", g.input("x", [3], DOUBLE)), domain="me")
    assert narrowed(g.model(y, domains=["me"])).with_fp64 is None


@pytest.mark.slow
@pytest.mark.parametrize("edge", [FLOAT, DOUBLE])
def test_the_search_finds_the_overflow(edge):
    source, sample = double_norm(edge)
    result = search(source, sample, rewrites=False)
    assert names(result)[0] == "square"
    assert holds(source, result.plan, sample)


@pytest.mark.slow
def test_an_older_plan_with_no_pins_still_holds():
    source, sample = double_norm()
    plan = search(source, sample).plan.model_copy(update={"fp32_nodes": (), "rewrites": ()})
    assert holds(source, plan.model_copy(update={"typing_rules": 2}), sample)
    assert not holds(source, plan, sample)


def test_what_only_fp64_resolves_is_a_miss():
    g = Builder()
    y = g.op("Sub", "elapsed", g.input("time", [8], DOUBLE), double(g, 1.7e9, "start"))
    sample = {"time": 1.7e9 + np.arange(8.0)}
    assert not find_culprit_layers(g.model((y, [8], DOUBLE)), sample, backend="emulator").target_met
