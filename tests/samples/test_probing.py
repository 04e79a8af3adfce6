"""Sizes that are guessed or derived are sizes that the model runs."""

from contextlib import closing

import numpy as np
import pytest

from precbisect import export_plan, find_culprit_layers
from precbisect.backends import reference as reference_module
from precbisect.backends import sessions
from precbisect.backends.base import Setup
from precbisect.backends.reference import Reference, UnknownOperator, run_reference
from precbisect.common.signature import ShapeRange
from precbisect.errors import SampleError
from precbisect.graph.interface import input_specs
from precbisect.graph.load import load_model
from precbisect.samples import load_samples, require_in_profile
from tests.helpers.graphs import BOOL, INT64, Builder, normal


def probed(source, samples=None, most_runs=64, **options):
    """The samples, once it is checked that they and each corner of their profile run."""
    model, feeds = load_model(source), []
    with closing(Reference(model, Setup())) as reference:

        def probe(feed):
            feeds.append(feed)
            return reference.probe(feed)

        loaded = load_samples(samples, input_specs(model), probe=probe, **options)
        reference.run(loaded.items)
    assert len(feeds) <= most_runs
    assert [warning for warning in loaded.warnings if "did not run" in warning] == []
    require_in_profile(loaded.items, loaded.profile, "the engine")
    return loaded


def corners(samples, axis=1):
    return [
        tuple(getattr(limits, bound)[axis] for limits in samples.profile.values())
        for bound in ("min", "opt", "max")
    ]


def decoder(length="length", past="past_length", total="past_length + length", batch="batch"):
    g = Builder()
    x = g.input("x", [batch, length, 4])
    keys = g.op("Concat", "keys", g.input("past", [batch, past, 4]), x, axis=1)
    scores = g.op("MatMul", "scores", x, g.op("Transpose", "flip", keys, perm=[0, 2, 1]))
    masked = g.op("Add", "masked", scores, g.op("Unsqueeze", "spread", g.input("mask", [batch, total]), [1]))
    return g.model(g.op("MatMul", "mix", g.op("Softmax", "weights", masked), keys), keys)


def decoding_steps(*pairs, batch=2):
    return [
        {"x": normal(batch, new, 4), "past": normal(batch, old, 4), "mask": normal(batch, new + old)}
        for new, old in pairs
    ]


SPELLINGS = [{}, {"total": "total"}, {"length": "?", "past": "?", "total": "?", "batch": "?"}]


@pytest.mark.parametrize("symbols", SPELLINGS)
def test_a_decoder_with_a_cache(symbols):
    samples = probed(decoder(**symbols), decoding_steps((9, 0), (1, 9), (1, 10), (1, 11)), most_runs=10)
    assert corners(samples) == [(1, 0, 1), (1, 11, 12), (9, 11, 20)]
    assert corners(samples, axis=0) == [(1, 1, 1), (2, 2, 2), (2, 2, 2)]


@pytest.mark.parametrize("symbols", SPELLINGS)
def test_one_step_of_a_decoder_is_enough(symbols):
    assert corners(probed(decoder(**symbols), decoding_steps((1, 9)))) == [(1, 0, 1), (1, 9, 10), (1, 9, 10)]


@pytest.mark.parametrize("symbols", SPELLINGS[:2])
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"max_shapes": {"past": (2, 100, 4)}}, [(1, 0, 1), (1, 9, 10), (7, 100, 107)]),
        ({"max_shapes": {"mask": (2, 128)}}, [(1, 0, 1), (1, 9, 10), (7, 121, 128)]),
        ({"min_shapes": {"mask": (1, 1)}}, [(1, 0, 1), (1, 9, 10), (7, 9, 16)]),
        ({"opt_shapes": {"x": (2, 3, 4)}}, [(1, 0, 1), (3, 9, 12), (7, 9, 16)]),
    ],
)
def test_sizes_that_were_given_carry_over_to_those_that_follow_from_them(symbols, bounds, expected):
    assert corners(probed(decoder(**symbols), decoding_steps((7, 0), (1, 9), (1, 9)), **bounds)) == expected


def test_a_mask_that_the_model_crops_to_size():
    g = Builder()
    keys = g.op("Concat", "keys", g.input("past", ["?", "?", 4]), g.input("x", ["?", "?", 4]), axis=1)
    ends = g.op("Shape", "ends", keys, start=1, end=2)
    mask = g.op("Slice", "crop", g.input("mask", ["?", "?"]), [0], ends, [1])
    model = g.model(g.op("Mul", "masked", keys, g.op("Unsqueeze", "spread", mask, [2])))
    assert corners(probed(model, decoding_steps((9, 0), (1, 11))))[2] == (11, 9, 20)


def test_a_declared_sum_needs_no_probe():
    samples = load_samples(decoding_steps((9, 0), (1, 11)), input_specs(load_model(decoder())))
    assert corners(samples) == [(1, 0, 1), (1, 11, 12), (9, 11, 20)]


def test_a_planned_profile_stands_or_is_stretched_as_a_whole():
    planned = probed(decoder(), decoding_steps((4, 0), (1, 20))).profile
    assert probed(decoder(), decoding_steps((2, 5)), most_runs=0, planned=planned).profile == planned
    assert corners(probed(decoder(), decoding_steps((8, 0)), planned=planned)) == [
        (1, 0, 1),
        (1, 20, 21),
        (8, 20, 28),
    ]
    narrowed = probed(
        decoder(), decoding_steps((2, 5)), planned=planned, max_shapes={"past": (2, 6, 4), "mask": (2, 10)}
    )
    assert corners(narrowed) == [(1, 0, 1), (1, 6, 7), (4, 6, 10)]


def convolution(*kernel, shape=None, **attributes):
    g = Builder()
    x = g.input("x", shape or ["batch", 1, *[None] * len(kernel)])
    return g.model(g.op("Conv", "conv", x, normal(2, 1, *kernel), **attributes))


def test_most_models_reach_down_to_one_in_a_single_run():
    samples = probed(convolution(3, pads=[1, 1]), [normal(2, 1, 55), normal(4, 1, 55)], most_runs=1)
    assert samples.profile["x"] == ShapeRange((1, 1, 1), (4, 1, 55), (4, 1, 55))


def test_each_dimension_stops_at_its_own_smallest_size():
    assert probed(convolution(5, 100), normal(2, 1, 40, 300)).profile["x"].min == (1, 1, 5, 100)


def test_a_given_min_is_kept():
    samples = probed(convolution(1), normal(4, 1, 9), min_shapes={"x": (2, 1, 3)})
    assert samples.profile["x"].min == (2, 1, 3)


def test_a_model_that_needs_a_multiple():
    g = Builder()
    y = g.op("SpaceToDepth", "patches", g.input("x", ["batch", 3, "height", "width"]), blocksize=16)
    assert probed(g.model(y), normal(2, 3, 96, 96)).profile["x"].min == (1, 3, 16, 16)


def test_pooling_stops_where_its_window_no_longer_fits():
    g = Builder()
    y = g.input("x", ["batch", 3, "length"])
    for level in range(3):
        y = g.op("MaxPool", f"pool{level}", y, kernel_shape=[2], strides=[2])
    assert probed(g.model(y), normal(1, 3, 50)).profile["x"].min == (1, 3, 8)


def test_an_output_that_is_empty_for_lack_of_detections_is_no_obstacle():
    g = Builder()
    found = g.op("NonZero", "found", g.op("Greater", "high", g.input("x", ["batch", "length"]), 99.0))
    assert probed(g.model((found, None, INT64)), normal(2, 9)).profile["x"].min == (1, 1)


def test_an_input_that_is_a_multiple_of_another():
    g = Builder()
    frames = g.op("AveragePool", "pool", g.input("audio", [1, 1, "samples"]), kernel_shape=[4], strides=[4])
    y = g.op("Concat", "join", frames, g.input("pitch", [1, 1, "frames"]), axis=1)
    samples = probed(g.model(y), {"audio": normal(1, 1, 48), "pitch": normal(1, 1, 12)})
    assert corners(samples, axis=2)[0] == (4, 1)


def test_lengths_follow_the_axis_that_they_count_along():
    g = Builder()
    x, lengths = g.input("x", ["batch", "time"]), g.input("lengths", ["batch"], INT64)
    y = g.op("ReverseSequence", "reverse", x, lengths, batch_axis=0, time_axis=1)
    assert probed(g.model(y), {"x": normal(2, 30), "lengths": [30, 17]}).profile["x"].min == (1, 1)


def test_a_corner_that_cannot_run_gets_a_warning():
    g = Builder()
    model = load_model(g.model(g.op("Reshape", "flat", g.input("x", ["rows", "columns"]), [12])))
    with closing(Reference(model, Setup())) as reference:
        samples = load_samples([normal(3, 4), normal(4, 3)], input_specs(model), probe=reference.probe)
    (warning,) = samples.warnings[-1:]
    assert "max shapes, 'x' (4, 4)" in warning
    assert "--max-shapes" in warning


@pytest.mark.slow
def test_a_loop_that_never_ends_at_a_small_size_is_given_up(monkeypatch):
    monkeypatch.setattr(reference_module, "_LOOP_SECONDS", 0.2)
    g, body = Builder(), Builder("body")
    x = g.input("x", ["length"])
    body.input("trip", [], INT64), body.input("going", [], BOOL)
    stuck = body.op("Less", "stuck", g.op("Size", "size", x), 2)
    state = body.op("Neg", "neg", body.input("state", None))
    model = g.model(g.op("Loop", "loop", "", True, x, body=body.graph((stuck, [], BOOL), state)))
    assert probed(model, normal(8)).profile["x"].min == (2,)


def test_without_inputs_larger_sizes_are_tried():
    samples = probed(convolution(400, shape=["batch", 1, "sequence"]))
    assert samples.profile["x"] == ShapeRange((1, 1, 400), (1, 1, 512), (1, 1, 512))


def test_without_inputs_one_side_may_have_to_be_smaller():
    g = Builder()
    columns = g.op("Transpose", "columns", g.input("x", ["batch", 3, "height", "width"]), perm=[0, 1, 3, 2])
    samples = probed(g.model(g.op("MatMul", "read", columns, normal(48, 5))))
    assert samples.items[0]["x"].shape == (1, 3, 48, 224)


def test_a_guess_that_fails_is_called_a_guess():
    g = Builder()
    model = g.model(g.op("MatMul", "read", g.input("x", ["batch", "features"]), normal(77, 5)))
    with pytest.raises(SampleError, match=r"the guess at them, 'x' \(1, 32\), fails: .*'read'.*--opt-shapes"):
        probed(model)
    assert probed(model, opt_shapes={"x": (2, 77)}).profile["x"].min == (1, 77)
    with (
        closing(Reference(load_model(model), Setup())) as reference,
        pytest.raises(SampleError, match=r"inputs that were guessed.*--opt-shapes"),
    ):
        reference.run([{"x": normal(1, 32)}], synthetic=True)


def test_the_probe_and_the_reference_share_a_session(monkeypatch):
    opened, open_session = [], sessions.cpu_session
    monkeypatch.setattr(sessions, "cpu_session", lambda *given: opened.append(1) or open_session(*given))
    probed(convolution(5), normal(2, 1, 40))
    assert len(opened) == 1


def test_a_model_with_a_plugin_keeps_the_range_of_its_samples():
    g = Builder()
    model = load_model(g.model(g.op("Own", "own", g.input("x", ["n"]), domain="plugin"), domains=["plugin"]))
    with closing(Reference(model, Setup())) as reference:
        samples = load_samples([normal(3), normal(5)], input_specs(model), probe=reference.probe)
        assert load_samples(None, input_specs(model), probe=reference.probe).items[0]["x"].shape == (32,)
    assert (samples.profile["x"], samples.warnings) == (ShapeRange((3,), (5,), (5,)), ())
    with pytest.raises(UnknownOperator):
        run_reference(model, samples.items, Setup())


def test_a_sample_outside_an_engines_profile():
    profile = {"x": ShapeRange((2, 4), (2, 4), (4, 8))}
    require_in_profile([{"x": np.zeros((2, 8))}], profile, "'a.engine'")
    for shape in ((1, 4), (4, 9), (2,)):
        with pytest.raises(
            SampleError, match=r"sample 2.*'x'.*'a.engine': \(2, 4\) to \(4, 8\).*--min-shapes"
        ):
            require_in_profile([{"x": np.zeros((2, 4))}, {"x": np.zeros(shape)}], profile, "'a.engine'")


def test_without_inputs_a_mask_may_span_the_cache_and_the_new_tokens():
    (sample, *_) = probed(decoder("n", "p", "t")).items
    length, past, total = sorted(array.shape[1] for array in sample.values())
    assert total == length + past > length > 1


@pytest.mark.parametrize("symbols", SPELLINGS[:2])
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({}, [(1, 0, 1), (1, 20, 21), (4, 20, 24)]),
        ({"max_shapes": {"past": (2, 100, 4)}}, [(1, 0, 1), (1, 20, 21), (4, 100, 104)]),
        ({"opt_shapes": {"past": (2, 5, 4)}}, [(1, 0, 1), (1, 5, 6), (4, 20, 24)]),
    ],
)
def test_without_inputs_a_planned_profile_changes_only_as_asked(symbols, bounds, expected):
    planned = probed(decoder(**symbols), decoding_steps((4, 0), (1, 20))).profile
    assert corners(probed(decoder(**symbols), planned=planned, **bounds)) == expected


def test_an_export_warns_of_bounds_that_contradict_each_other(tmp_path):
    plan = find_culprit_layers(decoder(), decoding_steps((4, 0), (1, 20)), backend="emulator").plan
    bounds = {"x": (2, 16, 4), "past": (2, 100, 4), "mask": (2, 50)}
    (warning,) = export_plan(decoder(), plan, tmp_path, formats="trtexec", max_shapes=bounds).warnings
    assert warning.startswith("The model did not run at the profile's max shapes")
