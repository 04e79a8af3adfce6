"""Whole numbers that floats work out from constants and static shapes are stored, not left to a builder."""

import numpy as np
import pytest

from precbisect import verify_plan
from precbisect.errors import PlanError
from tests.helpers.graphs import FLOAT, INT64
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
