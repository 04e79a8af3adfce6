"""Whole numbers that floats work out from constants and static shapes are stored, not left to a builder."""

import numpy as np
import pytest

from precbisect import verify_plan
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.errors import PlanError
from precbisect.graph.load import load_model
from tests.helpers.graphs import FLOAT, INT64, normal
from tests.helpers.graphs_rewritten import Net, assert_sound, feed
from tests.helpers.searching import kinds, search


def distances(g, length):
    places = g.Range(0, length, 1)
    return g.Abs(g.Sub(g.Unsqueeze(places, [0]), g.Unsqueeze(places, [1])))


def length_of(g, x):
    return g.Gather(g.Shape(x), 0)


def reshaped_by_its_own_shape(g, x):
    return g.Reshape(x, g.Concat(g.Unsqueeze(length_of(g, x), [0]), [-1], axis=0))


LENGTHS = {
    "a constant": lambda g, x: 40,
    "an input's shape": length_of,
    "a shape that is computed": lambda g, x: length_of(g, g.Tanh(reshaped_by_its_own_shape(g, x))),
}


def bucketed(length, rows=40):
    """As in T5, the distances 1, 3, 7 and so on lie exactly on a step."""
    g = Net()
    x = g.input("x", [rows, 32])
    far = g.Add(g.Cast(distances(g, length(g, x)), to=FLOAT), 1.0)
    steps = g.Cast(g.Div(g.Log(far, name="log"), np.log(2)), to=INT64, name="bucket")
    return g.done((g.MatMul(g.Softmax(g.Gather(g.weight(16), steps)), x), [rows, 32]))


@pytest.mark.parametrize("length", LENGTHS)
def test_no_builder_gets_to_work_out_the_buckets(length, tmp_path):
    model = bucketed(LENGTHS[length])
    result = search(model, feed(model))
    assert [(r.kind, r.parameters) for r in result.plan.rewrites] == [
        ("fold_constants", {"nodes": ["bucket"]})
    ]
    assert "log" not in result._deliverables.model.nodes
    assert_sound(model, result, feed(model, 1), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_annotated", [False, True])
def test_what_depends_on_a_dynamic_shape_stays(is_annotated):
    model = bucketed(LENGTHS["a shape that is computed"], rows="rows")
    if is_annotated:
        model.graph.value_info.extend(Net().graph(("graph/Tanh1_out", [8, 32])).output)
    assert kinds(search(model, feed(model), edges="none")) == []


def test_a_size_is_left_to_the_host():
    g = Net()
    x = g.input("x", [8, 32])
    half = g.Cast(g.Floor(g.Mul(g.Cast(g.Shape(x), to=FLOAT), 0.5)), to=INT64)
    model = g.done((g.Tanh(g.Slice(x, [0, 0], half)), [4, 16]))
    assert kinds(search(model, feed(model))) == []


def test_a_plan_that_names_a_varying_node_is_refused():
    model = bucketed(length_of)
    plan = search(model, feed(model)).plan
    edited = plan.rewrites[0].model_copy(update={"parameters": {"nodes": ["graph/MatMul1"]}})
    with pytest.raises(PlanError, match="does not follow from constants and static shapes"):
        verify_plan(model, plan.model_copy(update={"rewrites": (edited,)}), feed(model), backend="emulator")


def test_a_static_length_beside_a_dynamic_batch_is_folded(tmp_path):
    g = Net()
    x = g.input("x", ["batch", 32])
    steps = g.Floor(g.Log(g.Cast(g.Gather(g.Shape(x), 1), to=FLOAT)))
    rows = g.Floor(g.Sqrt(g.Cast(g.Gather(g.Shape(x), 0), to=FLOAT)))
    model = g.done(g.Tanh(g.Div(g.Mul(x, steps), rows)))
    result = search(model, feed(model), edges="none")
    assert result.plan.rewrites[0].parameters == {"nodes": ["graph/Floor1"]}
    assert_sound(model, result, feed(model, 1, length=4), tmp_path)


@pytest.mark.parametrize(
    ("size_of", "given"),
    [
        (lambda g, x: g.Resize(x, "", np.float32([1, 1, 0.7])), {}),
        (lambda g, x: g.MaxPool(x, kernel_shape=[3], strides=[3], pads=[2, 2], ceil_mode=1), {}),
        (
            lambda g, x: g.TopK(x, g.constant([4], g.input("k", [1], INT64)), outputs=["top", "at"])[0],
            {"k": [8]},
        ),
    ],
    ids=["resize", "pool", "default input"],
)
def test_a_size_that_inference_gets_wrong_is_not_stored(size_of, given):
    g = Net()
    x = g.input("x", [2, 16, 10])
    limit = g.Floor(g.Cast(g.Gather(g.Shape(size_of(g, x)), 2), to=FLOAT))
    model, values = g.done(g.Min(x, limit)), normal(2, 16, 10)
    built = search(model, {"x": values / 10}, edges="none")._deliverables.model
    loud = {"x": values * 10} | {name: np.array(value) for name, value in given.items()}
    expected, got = (Interpreter(each).run(loud, None) for each in (load_model(model), built))
    np.testing.assert_array_equal(*(next(iter(outputs.values())) for outputs in (got, expected)))


def test_a_table_that_would_need_pins_is_stored(tmp_path):
    g = Net()
    x = g.input("x", [8, 32])
    places = g.Cast(g.Range(5000, 5032, 1), to=FLOAT)
    table = g.Sin(g.Mul(places, 0.737, name="angle"), name="wave")
    model = g.done((g.Mul(x, g.Unsqueeze(table, [0])), [8, 32]))
    assert "angle" in search(model, feed(model), rewrites=False).pinned
    result = search(model, feed(model))
    assert [(r.kind, r.parameters) for r in result.plan.rewrites] == [("fold_constants", {"nodes": ["wave"]})]
    assert not result.pinned
    assert_sound(model, result, feed(model, 1), tmp_path)
