"""The default profile takes the inputs that come after the samples."""

import numpy as np
import pytest

from precbisect import find_culprit_layers, verify_plan
from tests.helpers import faulty
from tests.helpers.graphs import INT64, normal
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.searching import search


def encoder(positions, first=0):
    """Attention over tokens, with a table of so many positions, if any, of which it skips the `first`."""
    g = Net()
    ids = g.input("ids", ["batch", "length"], INT64)
    x = g.Gather(g.weight(1000, WIDTH), ids)
    if positions:
        end = g.Add(g.Gather(g.Shape(ids), np.array(1)), np.array(first))
        x = g.Add(x, g.Gather(g.weight(positions, WIDTH), g.Range(np.array(first), end, np.array(1))))
    weights = g.Softmax(g.MatMul(g.dense(x, 0.1), g.Transpose(x, perm=[0, 2, 1])))
    return g.done(g.MatMul(weights, x)), [{"ids": g.rng.integers(1000, size=(2, n))} for n in (9, 20)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "first", "longest"), [(384, 0, 384), (130, 2, 128), (20, 0, 20), (0, 0, 512)]
)
def test_a_length_reaches_the_models_limit_and_the_plan_is_proved_there(positions, first, longest):
    result = search(*encoder(positions, first))
    limits = result.plan.shapes["ids"]
    assert (limits.min, limits.opt, limits.max) == ((1, 1), (2, 20), (16, longest))
    assert ("the largest shapes" in result.beyond, result.warnings) == (True, ())


@pytest.mark.slow
def test_given_shapes_a_plans_shapes_and_no_shapes_get_no_room():
    model, samples = encoder(384)
    given = search(model, samples, max_shapes={"ids": (2, 40)}).plan
    assert (
        given.shapes["ids"].max == search(model, samples, from_plan=given).plan.shapes["ids"].max == (2, 40)
    )
    assert search(model, samples, edges="no-shapes").plan.shapes["ids"].max == (2, 20)


def image_model(channels):
    g = Net()
    y = g.Conv(g.input("x", ["batch", 3, "height", "width"]), g.weight(channels, 3, 1, 1))
    return g.done(g.GlobalMaxPool(y)), {"x": normal(1, 3, 32, 48)}


@pytest.mark.slow
def test_an_image_doubles_its_sides_and_the_batch_stops_at_a_bound_on_memory():
    assert search(*image_model(8)).plan.shapes["x"].max == (8, 3, 64, 96)
    assert search(*image_model(4096)).plan.shapes["x"].max == (2, 3, 64, 96)


def test_a_dimension_that_is_dynamic_only_by_name_stays():
    g = Net()
    model = g.done(g.dense(g.input("x", ["batch", "width"])))
    assert search(model, {"x": normal(2, WIDTH)}).plan.shapes["x"].max == (16, WIDTH)


def test_the_engine_runs_at_the_very_corner(monkeypatch):
    faulty.install(monkeypatch)
    shapes, run = set(), faulty.FaultyBackend.run
    monkeypatch.setattr(
        faulty.FaultyBackend, "run", lambda self, feed: shapes.add(feed["ids"].shape) or run(self, feed)
    )
    result = find_culprit_layers(*encoder(384), backend="faulty", measure_latency=False)
    assert (result.target_met, {(1, 1), (16, 384)} <= shapes) == (True, True)


def test_a_corner_that_is_too_large_to_try_is_a_warning():
    result = search(*image_model(8), max_shapes={"x": (1, 3, 4096, 4096)})
    assert "No sample reaches the largest shape of input 'x', (1, 3, 4096, 4096)" in result.warnings[0]


def test_an_input_of_positions_shows_the_limit_too():
    g = Net()
    ids, places = (g.input(name, [1, "length"], INT64) for name in ("ids", "position_ids"))
    model = g.done(g.Add(g.Gather(g.weight(100, WIDTH), ids), g.Gather(g.weight(1024, WIDTH), places)))
    assert search(model, {"ids": [[7, 3, 9]], "position_ids": [[0, 1, 2]]}).plan.shapes["ids"].max == (
        1,
        1024,
    )


def test_verify_says_when_a_sample_lies_outside_the_plans_profile():
    model, samples = encoder(384)
    plan = search(model, samples[:1], edges="none").plan
    checked = verify_plan(model, plan, samples, backend="emulator")
    assert checked.warnings[0].startswith("A sample lies outside the plan's shapes for input 'ids'")
