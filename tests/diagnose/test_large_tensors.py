"""Large tensors are measured in blocks and on a few rows, with the same findings."""

import numpy as np
import pytest

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.emulator.sketches import stand_ins, summaries
from precbisect.common.formats import FP16
from precbisect.diagnose import thinning
from precbisect.diagnose.measures import BLOCK, NOTABLE_ERROR, output_error
from precbisect.diagnose.stats import accumulated_errors, look_closer
from precbisect.precision.typing_rules import decide
from precbisect.targets import relative_l2
from tests.helpers.graphs import Builder, normal
from tests.helpers.searching import surveyed

SHAPE = (1, 2048, 512)


def layer():
    g = Builder()
    product = g.op("MatMul", "product", g.input("x", list(SHAPE)), normal(512, 512, seed=1) / 16)
    return g.model(g.op("Softmax", "over_rows", g.op("Tanh", "tanh", product), axis=1)), {"x": normal(*SHAPE)}


@pytest.mark.slow
@pytest.mark.parametrize("in_range", [False, True])
@pytest.mark.parametrize("scale", [0, 1e-25, 1, 3e4])
def test_an_error_in_blocks_is_that_of_the_whole(scale, in_range):
    random, special = np.random.default_rng(0), [1, 1e5, 1e25, -3e38, np.inf, -np.inf, np.nan]
    exact = normal(2 * BLOCK + 6) * np.float32(scale)
    for _ in range(40):
        expected, found = exact.copy(), exact * np.float32(1.001)
        for sides in ([expected], [found], [found], [expected, found]):
            place, value = random.integers(exact.size), random.choice(special)
            for side in sides * (random.random() < 0.4):
                side[place] = value
        kept = np.abs(expected) <= FP16.largest if in_range else ...
        whole = relative_l2(expected[kept], found[kept])
        assert output_error([expected], [found], in_range=in_range) == pytest.approx(whole, 1e-3, nan_ok=True)


@pytest.mark.slow
def test_a_few_rows_give_the_local_errors_of_all(monkeypatch):
    few = surveyed(*layer())
    monkeypatch.setattr(thinning, "LARGE", 1 << 30)
    whole = surveyed(*layer())
    assert (few.estimated, whole.estimated) == ({"product", "tanh"}, set())
    assert (few.peak, few.floor, few.accumulated) == (whole.peak, whole.floor, whole.accumulated)
    for name, errors in whole.local.items():
        assert few.local[name].raw == pytest.approx(errors.raw, 0.1)


def one_faint_row(after_overflow):
    """Only one row underflows, and it holds no extreme of any tensor."""
    g, x = Builder(), np.abs(normal(2048, 512)) + 1
    y = x * normal(2048, 512, seed=1)
    x[5], y[5], x[9] = 1e-9, 1e-9, -1
    top = g.input("y", [2048, 512])
    if after_overflow:
        top = g.op("Div", "down", g.op("Mul", "up", top, 2.0**20), 2.0**20)
    return g.model(g.op("Div", "ratio", top, g.input("x", [2048, 512]))), {"x": x, "y": y}


def test_a_fault_in_one_row_is_measured():
    assert "ratio" in surveyed(*one_faint_row(after_overflow=False)).underflows


def test_a_closer_look_finds_the_row_that_an_earlier_fault_hid():
    proto, sample = one_faint_row(after_overflow=True)
    stats = surveyed(proto, sample)
    assert stats.local["ratio"].raw < NOTABLE_ERROR
    assert "ratio" in look_closer(stats, [sample], {"ratio"}).underflows


def test_errors_under_a_plan_come_from_the_runs_already_made(monkeypatch):
    proto, sample = layer()
    stats = surveyed(proto, sample)
    model, interpreter = stats.model, stats.interpreter
    plain = decide(model, ())
    interpreter.run(sample, decide(model, ["product"]))
    afresh = accumulated_errors(stats, model, plain)
    for name, errors in stats.accumulated.items():
        assert afresh[name].raw == pytest.approx(errors.raw, 0.1)
    monkeypatch.delattr(Interpreter, "evaluate")
    assert accumulated_errors(stats, model, plain) == afresh


def test_a_sketch_shows_an_error_that_one_value_makes():
    exact = normal(*SHAPE)
    rounded = exact.copy()
    rounded[0, 600, 3] += 50
    estimate = output_error(*stand_ins(summaries([exact]), summaries([rounded])))
    assert estimate == pytest.approx(relative_l2(exact, rounded), 0.1)
