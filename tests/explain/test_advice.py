"""The last screen says whether to ship, what was to blame, what was done, and what to do next."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from precbisect import BuildOptions, Limits
from precbisect.cli.demo import demo_model, demo_samples
from precbisect.report import render_page
from tests.helpers import faults
from tests.helpers.graphs import Builder, normal, rms_norm, with_outlier
from tests.helpers.searching import find


def said(result):
    return " ".join(str(result).split())


def three_layers():
    g = Builder()
    y = g.input("x", [4, 64])
    for index in range(3):
        y = g.op("MatMul", f"dense{index}", y, normal(64, 64, scale=0.1, seed=index))
        y = g.op("Tanh", f"act{index}", y)
    return g.model(y), {"x": normal(4, 64, seed=9)}


@pytest.mark.slow
def test_only_an_engine_that_passed_on_real_samples_may_be_shipped(find_on_engine):
    model, sample = faults.square_in_rms_norm()
    assert "Next: Ship the engine." in said(find_on_engine((model, sample), {}))
    assert "Next: Do not ship yet. Prove it: run again on the GPU" in said(find(model, sample))
    assert "Next: Do not ship yet: the samples were synthetic" in said(find_on_engine((model,), {}))
    assert "Next: Do not ship yet: first settle" in said(
        find_on_engine((model, sample), {"ignores_fp16": True})
    )


def test_a_wrong_fp32_engine_leads_to_its_layer_and_a_command(find_on_engine):
    result = find_on_engine(three_layers(), {"noisy": {"dense1": 0.1}, "in_fp32_too": True})
    text = said(result)
    assert "Next: Do not ship. The runtime is at fault" in text
    assert text.count("first diverges at 'dense1'") == 1
    assert "precbisect reduce MODEL --fp32" in text
    errors = {layer.name: layer.engine_error for layer in result.trace.layers}
    assert errors["dense1"] == pytest.approx(0.1, rel=0.01)
    assert errors["dense0"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mended_by", "flag"),
    [({"optimization_level": 2}, "--optimization-level 2"), ({"tf32": False}, "--no-tf32")],
)
def test_a_builder_option_that_mends_is_given_as_its_flag(find_on_engine, mended_by, flag):
    injected = {"noisy": {"dense1": 0.1}, "in_fp32_too": True, "mended_by_options": mended_by}
    result = find_on_engine(three_layers(), injected, build=BuildOptions(tf32=True))
    assert result.advice[0] == f"Do not ship. Run again with {flag}."


@pytest.mark.slow
def test_a_target_that_fp32_misses_is_answered_with_one_that_it_meets(find_on_engine):
    injected = {"noisy": {"dense1": 1e-6}, "in_fp32_too": True}
    result = find_on_engine(three_layers(), injected, target="rel_l2=1e-8")
    looser = re.findall("--target '([^']+)'", result.advice[0])
    assert looser
    assert find_on_engine(three_layers(), injected, target=looser).target_met


def test_a_limit_that_ended_the_search_is_named(find_on_engine):
    result = find_on_engine(three_layers(), {"noisy": {"act1": 0.1}}, limits=Limits(max_builds=1))
    assert result.advice[0] == "Do not ship. Run again with --max-builds above 1; it resumes."


def test_random_ops_on_an_engine_are_not_proved(find_on_engine):
    g = Builder()
    x = g.input("x", [4, 64])
    model = g.model(g.op("Add", "sum", x, g.op("RandomNormalLike", "noise", x)))
    result = find_on_engine((model, {"x": normal(4, 64)}), {})
    assert result.verdict.startswith("Not proved.")
    assert result.advice[0].startswith("Do not ship: no engine was measured. Make the noise an input")
    assert "): not proved, emulated" in render_page(result)


@pytest.mark.slow
def test_a_barrier_shows_with_its_outputs_and_what_it_bought(find_on_engine):
    injected = {"noisy": {"act1": 0.1}, "in_fp32_too": True, "mended_by_marking": {"act1": "dense1_out"}}
    result = find_on_engine(three_layers(), injected)
    for fact in ("To blame: a fused kernel", "Rewrite: Keeps the builder from fusing", "Bind a buffer"):
        assert fact in said(result)
    bought = result.gains[-1]
    assert bought.before.error > 0.05
    assert bought.after == result.figures["mixed"]
    assert not any(gain.before.emulated or gain.after.emulated for gain in result.gains)


def test_pins_are_timed_against_plain_fp16(find_on_engine):
    (gain,) = find_on_engine(faults.square_in_rms_norm(), {"slow_pins": {"square": 0.01}}).gains
    assert (gain.cures, gain.before.met, gain.after.met) == ("Pins", False, True)
    assert (gain.before.latency_ms, gain.after.latency_ms) == (1, 1.01)


def test_a_rewrite_is_measured_against_the_pins_that_it_replaces():
    result = find(*faults.square_in_layer_norm())
    pins, rewrites = result.gains
    assert pins.after == rewrites.before
    assert rewrites.fp16_shares[0] < rewrites.fp16_shares[1] == result.fp16_share
    for fact in ("1 split-up LayerNorm (overflow): fused", "In the model: Export at opset 17"):
        assert fact in said(result)


def test_a_rewrite_that_replaces_no_pin_shows_too():
    result = find(faults.square_in_layer_norm()[0], {"x": normal(4, 64)})
    assert result.culprits == ()
    assert "Rewrite: Fuses 1 split-up LayerNorm" in said(result)
    assert "To blame" not in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [faults.attention_scores, faults.phase, lambda: (demo_model(), demo_samples())]
)
def test_a_run_gives_one_count_of_fp32_nodes(make):
    result = find(*make(), rewrites=False)
    counts = re.findall(r"(\d+)(?: of \d+ arithmetic)? nodes? in FP32", said(result) + render_page(result))
    assert len(counts) == 4
    assert set(counts) == {str(result.fp32_arithmetic_nodes)}


def test_only_dynamic_inputs_have_their_profile_printed():
    g = Builder()
    model = g.model(g.op("Add", "sum", g.input("x", ["rows", 64]), g.input("bias", [64])))
    samples = [{"x": normal(rows, 64), "bias": normal(64)} for rows in (2, 8)]
    (line,) = (
        line
        for line in str(find(model, samples, opt_shapes={"x": (4, 64)})).splitlines()
        if line.startswith("Shapes")
    )
    assert line == "Shapes   x: 1x64 to 64x64, tuned for 4x64"
    assert "Shapes" not in str(find(*three_layers()))


def test_lost_indices_are_blamed_where_they_are_largest():
    g = Builder()
    best = g.op("ArgMax", "best", g.input("x", [16, 64000]), axis=-1, keepdims=0)
    row = g.op(
        "Floor", "floor", g.op("Div", "divide", g.op("Cast", "index", best, to=TensorProto.FLOAT), 80.0)
    )
    model = g.model(g.op("Gather", "look", normal(800, 4), g.op("Cast", "row", row, to=TensorProto.INT64)))
    x = np.zeros((16, 64000), np.float32)
    x[range(16), 63999 - 7 * np.arange(16)] = 1
    (group,) = find(model, {"x": x}).groups
    assert "indices up to 63,999 at 'index'; FP16 steps by 32 there" in group.reason
    assert "as integers" in group.remedy


def test_a_common_offset_is_lost_resolution_and_the_headline_names_the_guard():
    g = Builder()
    logits = g.op("MatMul", "head", g.input("x", [32, 64]), normal(64, 500, scale=0.125, seed=1))
    result = find(g.model(g.op("Add", "lift", logits, 1000.0)), {"x": normal(32, 64)})
    assert [(c.name, c.cause) for c in result.culprits] == [("lift", "lost_resolution")]
    assert "FP16 steps by 0.5 there" in result.culprits[0].reason
    assert f"mends what plain FP16 fails ({result.figures['fp16'].tightest})" in result.verdict
    assert "common offset" in result.figures["fp16"].tightest
    assert "top-1 agreement: Plain FP16" in said(result)


def test_a_mask_is_not_listed_with_the_attention_that_it_feeds():
    g = Builder()
    mask = g.op("Where", "mask", g.op("Greater", "keep", g.input("m", [8]), 0.0), 0.0, -1e9)
    scores = g.op("MatMul", "scores", g.input("q", [4, 16]), g.input("k", [16, 8]))
    weights = g.op("Softmax", "weights", g.op("Add", "masked", scores, mask))
    sample = {
        "m": np.float32([1] * 6 + [0] * 2),
        "q": normal(4, 16, scale=0.05) + 1,
        "k": normal(16, 8, scale=0.3) + 200,
    }
    result = find(g.model(g.op("MatMul", "mix", weights, normal(8, 4))), sample, rewrites=False)
    group = next(group for group in result.groups if "attention" in group.title)
    assert "mask" in [culprit.name for culprit in result.culprits]
    assert "mask" not in [culprit.name for culprit in group.instances[0]]


def test_the_terminal_names_the_module_that_a_dynamo_export_records():
    g = Builder()
    model = g.model(rms_norm(g, g.input("x", [4, 64])))
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'layers.2.norm', 'pow']"
    )
    result = find(model, {"x": with_outlier(4, 64)})
    assert "1 RMSNorm (overflow): pinned, in layers.2.norm" in said(result)
    assert "Node: square" in said(result)
