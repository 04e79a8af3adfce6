"""Weights that FP16 cannot hold are listed by layer, and judged by measurement."""

import numpy as np
import pytest

from precbisect import find_culprit_layers, trace_layers
from tests.helpers import faults
from tests.helpers.graphs import Builder, normal


def traced(model, sample):
    return trace_layers(model, sample, backend="emulator").weights


def weights_after_search(model, sample):
    return find_culprit_layers(model, sample, backend="emulator").trace.weights


both_ways = pytest.mark.parametrize("notes", [traced, weights_after_search])


def projection(weight):
    g = Builder()
    y = g.op("MatMul", "project", g.input("x", [4, 64]), g.constant(weight, "weight"))
    return g.model(y), {"x": normal(4, 64, seed=1)}


def ordinary_weight():
    weight = normal(64, 64)
    return weight + np.copysign(np.float32(0.01), weight)


@both_ways
def test_ordinary_weights_and_zeros_are_not_listed(notes):
    weight = ordinary_weight()
    weight[0] = 0
    assert notes(*projection(weight)) == ()


@both_ways
def test_a_few_tiny_weights_are_counted_and_do_not_matter(notes):
    weight = ordinary_weight()
    weight[0, :5], weight[1, :3] = 1e-6, -1e-9
    (note,) = notes(*projection(weight))
    assert (note.name, note.layer, note.size) == ("weight", "project", 4096)
    assert (note.overflow, note.subnormal, note.vanished, note.matters) == (0, 5, 3, False)
    assert note.layer_error < 1e-6


@pytest.mark.parametrize(("scale", "matters"), [(3e-5, False), (2e-7, True)])
def test_a_wholly_subnormal_weight_matters_only_once_its_digits_run_out(scale, matters):
    (note,) = traced(*projection(np.random.default_rng(0).uniform(scale / 2, scale, (64, 64))))
    assert (note.subnormal, note.vanished, note.matters) == (4096, 0, matters)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize(
    ("make", "layer", "overflow", "vanished", "matters"),
    [
        (faults.tiny_weights, "shrink", 0, 4087, True),
        (faults.huge_weight, "project", 1, 0, True),
        (faults.mask_constant, "bias", 1, 0, True),
        (faults.saturating_mask, "bias", 1, 0, False),
        (faults.saturating_mask_with_masked_row, "bias", 1, 0, True),
        (faults.epsilon_underflow, "floor", 0, 1, True),
        (faults.epsilon_underflow_in_rms_norm, "shift", 0, 1, True),
        (faults.square_in_rms_norm, "shift", 0, 0, False),
    ],
)
def test_a_weight_matters_where_it_does_harm(notes, make, layer, overflow, vanished, matters):
    (note,) = notes(*make())
    assert (note.layer, note.overflow, note.vanished, note.matters) == (layer, overflow, vanished, matters)


@both_ways
def test_a_vanished_epsilon_that_no_sample_needs_does_not_matter(notes):
    (note,) = notes(faults.epsilon_underflow()[0], {"x": normal(4, 64)})
    assert (note.vanished, note.matters) == (1, False)


def test_a_shared_weight_is_listed_for_each_layer():
    g = Builder()
    tiny = g.constant(np.full(64, 1e-9), "tiny")
    x = g.input("x", [4, 64])
    model = g.model(g.op("Add", "shift", x, tiny), g.op("Mul", "shrink", x, tiny))
    notes = traced(model, {"x": normal(4, 64)})
    assert [(note.name, note.layer, note.matters) for note in notes] == [
        ("tiny", "shift", False),
        ("tiny", "shrink", True),
    ]


def test_tiny_weights_are_found_throughout_a_large_tensor():
    weight = np.ones((64, 4096), np.float32)
    weight[[0, 32, 63], [0, 0, 4095]] = 1e-9
    (note,) = traced(*projection(weight))
    assert (note.overflow, note.subnormal, note.vanished) == (0, 0, 3)
