"""Errors measured over a region of nodes."""

import numpy as np

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.diagnose.regions import measure_regions
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import Builder


def test_a_harmless_overflow_in_a_region_is_not_taken_for_underflow():
    g = Builder()
    cube = g.op("Pow", "cube", g.input("x", [64]), 3.0)
    model = load_model(g.model(g.op("Tanh", "tanh", g.op("Mul", "damp", cube, 0.04))))
    sample = {"x": np.linspace(1, 50, 64, dtype=np.float32)}
    stats = collect_stats(TensorStats(Interpreter(model)), [sample], decide(model, ()), lambda _: None)
    (region,) = measure_regions(stats, [{"cube", "damp"}])
    assert 0 < region.errors["damp"].in_range < 2e-3
    assert not region.underflows_at("damp")
