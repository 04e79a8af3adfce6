"""Models whose overall error is small on the samples, although they are broken or the samples show little."""

import numpy as np
import onnxruntime
import pytest

from precbisect import Metric, find_culprit_layers, verify_plan
from tests.helpers import faulty
from tests.helpers.graphs import BOOL, INT64, Builder, blamed, names, normal
from tests.helpers.graphs_beyond import broken_head, dense, draw
from tests.helpers.graphs_rewritten import LOWEST, WIDTH
from tests.helpers.plans import without_cures
from tests.helpers.searching import holds, kinds, search

# The head's norm overflows, so that FP16 gives it zeros.
HEAD = {"square", "mean", "shift", "root"}


def packed_boxes():
    g = Builder()
    x = g.input("x", [1, 300, WIDTH])
    boxes = g.op("Mul", "boxes", g.op("Sigmoid", "unit", dense(g, "corners", x, 4)), 640.0)
    scores = g.op("Sigmoid", "scores", g.op("Sub", "prior", broken_head(g, x, 80), 6.0))
    return g.model(g.op("Transpose", "last", g.op("Concat", "pack", boxes, scores, axis=-1), perm=[0, 2, 1]))


def offset_logits():
    g = Builder()
    return g.model(g.op("Add", "last", dense(g, "head", g.input("x", [32, WIDTH]), 500), 1000.0))


def masked_logits():
    g = Builder()
    logits = broken_head(g, g.input("x", [8, WIDTH]), 20)
    return g.model(g.op("Add", "last", logits, -1e4 * (np.arange(20) > 14)))


def wrong_labels():
    g = Builder()
    features = dense(g, "features", g.input("x", [8, WIDTH]))
    labels = g.op("ArgMax", "last", broken_head(g, features, 20), axis=-1, keepdims=0)
    return g.model(features, (labels, [8], INT64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "culprits"),
    [(packed_boxes, HEAD), (offset_logits, {"last"}), (masked_logits, HEAD), (wrong_labels, HEAD)],
)
def test_a_wrong_part_of_an_output_is_mended_for_unseen_inputs_too(make, culprits):
    model = make()
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    result, later = search(model, draw(*shape), rewrites=False), draw(*shape, seeds=(3, 4))
    assert set(blamed(result)) == culprits
    assert result.plan.error_before < 1e-2
    assert "Plain FP16 misses the target (last_out" in str(result)
    assert (holds(model, result.plan, later), holds(model, without_cures(result.plan), later)) == (
        True,
        False,
    )


def test_a_wrong_part_that_the_users_target_does_not_see_is_mended_too():
    result = search(masked_logits(), draw(8, WIDTH), target="rel_l2=1e-2")
    assert (result.figures["fp16"].met, result.warnings) == (True, ())
    assert holds(masked_logits(), result.plan, draw(8, WIDTH), target="guards=0.05")


def test_a_wrong_part_that_may_not_be_mended_is_in_the_headline():
    result = search(
        masked_logits(), draw(8, WIDTH), target="rel_l2=1e-2", force_fp16=["square"], edges="none"
    )
    assert "But the target leaves part of the outputs unchecked" in result.verdict
    assert result.advice == ("Do not ship yet.", "Deal with the warnings, and then search again.")


@pytest.mark.parametrize(("score", "is_warned"), [(0.0, True), (1.0, False)])
def test_a_metric_on_which_fp32_scores_nothing_proves_nothing(score, is_warned):
    metric = Metric(lambda outputs, reference, index: score, max_drop=0.01)
    result = search(masked_logits(), draw(8, WIDTH), target=metric, edges="none")
    assert any("FP32 itself scores 0" in warning for warning in result.warnings) == is_warned
    assert ("unchecked" in result.verdict) == is_warned


def two_rates():
    g, wide, narrow = Builder(), Builder("wide"), Builder("narrow")
    hidden = dense(g, "dense", g.input("x", [8, WIDTH]))
    small = narrow.op("Mul", "shrink", narrow.op("Tanh", "bend", hidden), 0.1)
    branches = {
        "then_branch": wide.graph((wide.op("Tanh", "act", hidden), [8, WIDTH])),
        "else_branch": narrow.graph(
            (narrow.op("Div", "down", narrow.op("Mul", "up", small, 1e5), 1e5), [8, WIDTH])
        ),
    }
    return g.model(g.op("If", "fork", g.op("Equal", "test", g.input("rate", [], INT64), 16000), **branches))


@pytest.mark.slow
def test_a_branch_that_never_ran_stays_in_fp32():
    model, (usual, other) = two_rates(), (draw(8, WIDTH, rate=np.array(rate)) for rate in (16000, 8000))
    result = search(model, usual)
    assert sorted(names(result)) == ["bend", "down", "shrink", "up"]
    assert (result.precautions, result.warnings) == (result.culprits, ())
    forced = search(model, usual, force_fp16=["bend"])
    assert "But part of the model never ran" in forced.verdict
    assert [warning.partition(",")[0] for warning in forced.warnings] == [
        "The else branch of 'fork' never ran on any sample"
    ]
    assert (holds(model, result.plan, other), holds(model, without_cures(result.plan), other)) == (
        True,
        False,
    )
    assert search(model, usual + other).warnings == ()


@pytest.mark.slow
@pytest.mark.parametrize("rewrites", [True, False])
def test_a_decoder_that_saw_only_right_padding_takes_left_padding(rewrites):
    g = Builder()
    x, mask = g.input("x", [2, 12, WIDTH]), g.input("mask", [2, 12], INT64)
    kept = g.op("Cast", "kept", g.op("Unsqueeze", "spread", mask, [1]), to=BOOL)
    bias = g.op("Where", "bias", g.op("And", "seen", kept, np.tri(12, dtype=bool)), 0.0, LOWEST)
    keys = g.op("Transpose", "turn", dense(g, "keys", x), perm=[0, 2, 1])
    scores = g.op("MatMul", "scores", dense(g, "queries", x, gain=0.2), keys)
    weights = g.op("Softmax", "softmax", g.op("Add", "masked", scores, bias))
    model = g.model(g.op("MatMul", "mix", weights, dense(g, "values", x)))
    right = (np.arange(12) < [[12], [9]]).astype(np.int64)
    result = search(model, draw(2, 12, WIDTH, mask=right), rewrites=rewrites)
    assert (result.figures["fp16"].met, kinds(result)) == (True, ["clamp_masks"] * rewrites)
    left = draw(2, 12, WIDTH, mask=right[:, ::-1].copy())
    assert (holds(model, result.plan, left), holds(model, without_cures(result.plan), left)) == (True, False)


def test_an_output_that_stays_zero_is_said_to_be_untested():
    g = Builder()
    model = g.model(
        g.op("Relu", "last", g.op("Sub", "sink", broken_head(g, g.input("x", [8, WIDTH]), 8), 50.0))
    )
    result = search(model, draw(8, WIDTH))
    assert "But the samples leave an output at zero, and so do not test it" in result.verdict
    assert result.warnings[0].startswith("The samples leave the output 'last_out' at zero")


def test_an_op_that_tensorrt_lacks_is_named_before_any_trial():
    g, lines = Builder(), []
    x, ones = g.input("x", [1, 8, WIDTH]), np.ones(WIDTH)
    y = g.op("SkipLayerNormalization", "norm", dense(g, "dense", x), x, ones, ones, domain="com.microsoft")
    result = search(g.model(y, domains=["com.microsoft"]), draw(1, 8, WIDTH), progress=lines.append)
    (warning,) = result.warnings
    assert warning.startswith("TensorRT's parser has no SkipLayerNormalization ('norm')")
    assert "Export the model with standard ops" in warning
    assert warning in lines[0]
    assert "But TensorRT cannot parse this model" in result.verdict


@pytest.mark.slow
def test_each_corner_of_a_decoders_profile_is_a_set_of_shapes_that_it_runs():
    g = Builder()
    x, past = g.input("x", ["batch", "length", WIDTH]), g.input("past", ["batch", "past_length", WIDTH])
    keys = g.op("Concat", "present", past, dense(g, "keys", x), axis=1)
    queries = dense(g, "queries", x, gain=0.2)
    scores = g.op("MatMul", "scores", queries, g.op("Transpose", "turn", keys, perm=[0, 2, 1]))
    kept = g.op("Unsqueeze", "spread", g.input("mask", ["batch", "past_length + length"]), [1])
    masked = g.op("Add", "masked", scores, g.op("Mul", "bias", g.op("Sub", "hidden", 1.0, kept), -1e4))
    model = g.model(g.op("MatMul", "mix", g.op("Softmax", "softmax", masked), keys), keys)
    samples = [
        {"x": normal(1, new, WIDTH), "past": normal(1, old, WIDTH, seed=1), "mask": np.ones((1, new + old))}
        for new, old in [(9, 0), (1, 9), (1, 10), (1, 11)]
    ]
    shapes, session = (
        search(model, samples).plan.shapes,
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    for corner, lengths in {"min": (1, 0, 1), "opt": (1, 11, 12), "max": (72, 2048, 2120)}.items():
        feed = {name: np.ones(getattr(shapes[name], corner), np.float32) for name in ("x", "past", "mask")}
        assert tuple(value.shape[1] for value in feed.values()) == lengths
        assert session.run(["present_out"], feed)[0].shape == (len(feed["x"]), lengths[2], WIDTH)


def with_random_ops():
    g = Builder()
    x, level = g.input("x", [8, WIDTH]), g.input("level", [])
    for at in range(3):
        noise = g.op("Mul", f"scale{at}", g.op("RandomNormalLike", f"noise{at}", x), level)
        x = g.op("Add", f"sum{at}", g.op("Tanh", f"act{at}", dense(g, f"dense{at}", x)), noise)
    return g.model(x)


@pytest.mark.slow
def test_the_emulator_holds_random_ops_equal_and_says_at_once_that_an_engine_cannot():
    lines, samples = [], draw(8, WIDTH, level=np.float32(0.3))
    result = search(with_random_ops(), samples, progress=lines.append)
    assert (names(result), result.plan.trials) == ([], 1)
    assert result.plan.error_after < 2e-3
    (warning,) = result.warnings
    assert warning.startswith("The model draws random numbers ('noise0' and 2 more)")
    assert sum(warning in line for line in lines) == 1
    assert "But its random ops cannot be compared on an engine" in result.verdict
    assert (
        verify_plan(with_random_ops(), result.plan, samples, backend="emulator").error
        == result.plan.error_after
    )


@pytest.mark.slow
@pytest.mark.parametrize(("level", "is_proved"), [(0.3, False), (0, True)])
def test_an_engine_is_built_only_if_the_samples_silence_the_noise(monkeypatch, level, is_proved):
    faulty.install(monkeypatch)
    samples = draw(8, WIDTH, level=np.float32(level))
    result = find_culprit_layers(with_random_ops(), samples, backend="faulty", measure_latency=False)
    assert (result.target_met, result.plan.engine_builds) == (is_proved, int(is_proved))
    assert any("draws random numbers" in warning for warning in result.warnings) != is_proved


def vocoder():
    """Its phases are so large that FP32's last digit turns the wave."""
    g = Builder()
    pitch = dense(g, "pitch", g.input("x", [8, WIDTH]))
    return g.model(
        dense(g, "mix", g.op("Sin", "wave", g.op("Mul", "phase", g.op("Mul", "a", pitch, 3e3), 3e3)))
    )


@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_fp32_that_does_not_reproduce_itself_is_not_bisected_or_built(monkeypatch, backend):
    faulty.install(monkeypatch)
    result = find_culprit_layers(vocoder(), draw(8, WIDTH), backend=backend)
    assert (result.target_met, result.plan.engine_builds) == (False, 0)
    assert len(result.trials) <= 2
    assert "FP32 does not reproduce itself" in result.verdict
    assert "first at 'wave'" in result.verdict
    assert result.next_command.added == ("--target", "metrics.py:check")


def test_such_a_model_is_mended_under_a_metric_that_it_can_meet():
    def loudness(outputs, reference, index):
        return abs(outputs["mix_out"].std() / reference["mix_out"].std() - 1)

    result = search(vocoder(), draw(8, WIDTH), target=Metric(loudness, at_most=0.3), rewrites=False)
    assert {"phase", "wave"} <= set(names(result))
