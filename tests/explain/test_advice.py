"""The last screen says whether to ship, what was to blame, what was done, and what to do next."""

import ast
import math
import re

import numpy as np
import pytest
from onnx import TensorProto

from precbisect import BuildOptions, Limits, export_plan
from precbisect.cli.demo import demo_model, demo_samples
from precbisect.cures.centre_keys import CentreKeys
from precbisect.cures.rescale import Rescale
from precbisect.diagnose.findings import Fault, Finding
from precbisect.explain.remaining import harmless_infinities
from precbisect.explain.rewrites import in_words
from precbisect.plan.schema import RewriteRecord
from precbisect.report import render_page
from precbisect.results.records import Layer, NextCommand
from tests.helpers import faults
from tests.helpers.graphs import Builder, normal, overflow_then_offset, rms_norm, three_layers, with_outlier
from tests.helpers.searching import find


def said(result):
    return " ".join(str(result).split())


@pytest.mark.slow
def test_only_an_engine_that_passed_on_real_samples_may_be_shipped(find_on_engine):
    model, sample = faults.square_in_rms_norm()
    assert "Can I ship this? Yes. The plan meets" in said(find_on_engine((model, sample), {}))
    for result, doubt in (
        (find(model, sample), "no TensorRT engine has run it"),
        (find_on_engine((model,), {}), "the samples were synthetic"),
        (
            find_on_engine((model, sample), {"ignores_fp16": True}),
            "the builder kept the whole engine in FP32",
        ),
    ):
        assert said(result).startswith("Can I ship this? Not yet.")
        assert f"But {doubt}" in result.verdict


def test_a_wrong_fp32_engine_leads_to_its_layer_and_a_command(find_on_engine):
    result = find_on_engine(three_layers(), {"noisy": {"dense1": 0.1}, "in_fp32_too": True})
    text = said(result)
    assert "Try another version of the runtime" in text
    assert text.count("first diverges at 'dense1'") == 1
    assert result.next_command == NextCommand("reduce", ("--fp32",))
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
    assert result.advice == ("Do not ship.", f"Search again with {flag}.")
    assert " ".join(result.next_command.added) == flag


@pytest.mark.slow
def test_a_target_that_fp32_misses_is_answered_with_one_that_it_meets(find_on_engine):
    injected = {"noisy": {"dense1": 1e-6}, "in_fp32_too": True}
    result = find_on_engine(three_layers(), injected, target="rel_l2=1e-8")
    looser = list(result.next_command.added[1::2])
    assert looser
    assert find_on_engine(three_layers(), injected, target=looser).target_met


def test_a_limit_that_ended_the_search_is_named(find_on_engine):
    result = find_on_engine(three_layers(), {"noisy": {"act1": 0.1}}, limits=Limits(max_builds=1))
    assert result.next_command == NextCommand("find", dropped=("--max-builds",))


def test_random_ops_on_an_engine_are_not_proved(find_on_engine):
    g = Builder()
    x = g.input("x", [4, 64])
    model = g.model(g.op("Add", "sum", x, g.op("RandomNormalLike", "noise", x)))
    result = find_on_engine((model, {"x": normal(4, 64)}), {})
    assert result.advice == ("Do not ship yet.", "Make the noise an input of the model, and search again.")
    assert "): not proved, emulated" in render_page(result)


@pytest.mark.slow
def test_a_barrier_shows_with_its_outputs_and_what_it_bought(find_on_engine):
    injected = {"noisy": {"act1": 0.1}, "in_fp32_too": True, "mended_by_marking": {"act1": "dense1_out"}}
    result = find_on_engine(three_layers(), injected)
    for fact in (
        "where the builder fuses across 'dense1'",
        "Rewrite: Kept the builder from fusing",
        "Bind a buffer",
    ):
        assert fact in said(result)
    bought = result.gains[-1]
    assert bought.before.error > 0.05
    assert bought.after == result.figures["mixed"]
    assert not any(gain.before.emulated or gain.after.emulated for gain in result.gains)


def test_pins_are_timed_against_plain_fp16(find_on_engine):
    (gain,) = find_on_engine(faults.square_in_rms_norm(), {"slow_pins": {"square": 0.01}}).gains
    assert (gain.cures, gain.before.met, gain.after.met) == ("FP32 nodes", False, True)
    assert (gain.before.latency_ms, gain.after.latency_ms) == (1, 1.01)


def test_a_rewrite_is_measured_against_the_pins_that_it_replaces():
    result = find(*faults.square_in_layer_norm())
    pins, rewrites = result.gains
    assert pins.after == rewrites.before
    assert rewrites.fp16_shares[0] < rewrites.fp16_shares[1] == result.fp16_share
    assert "Cause: 1 split-up LayerNorm (overflow)" in said(result)
    assert "source model instead:</span> Export at opset 17" in render_page(result)


def test_a_rewrite_that_replaces_no_pin_shows_too():
    result = find(faults.square_in_layer_norm()[0], {"x": normal(4, 64)})
    assert result.culprits == ()
    assert "Rewrite: Made one LayerNormalization node of each split-up LayerNorm (1 norm in all)" in said(
        result
    )
    assert "Cause:" not in said(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [faults.attention_scores, faults.phase, lambda: (demo_model(), demo_samples())]
)
def test_a_run_gives_one_count_of_fp32_nodes_and_it_is_that_of_the_export(make, tmp_path):
    model, samples = make()
    result = find(model, samples, rewrites=False)
    counts = re.findall(r"(\d+) nodes? (?:to keep )?in FP32", said(result) + render_page(result))
    assert counts == [str(len(result.pinned))] * 3
    export_plan(model, result.plan, tmp_path, formats="polygraphy")
    script = ast.parse((tmp_path / "polygraphy_pins.py").read_text(encoding="utf-8"))
    (exported,) = (n.value for n in script.body if isinstance(n, ast.Assign) and n.targets[0].id == "FP32")
    assert sorted(result.pinned) == sorted(eval(ast.unparse(exported)))


def test_a_miss_says_where_the_plan_still_goes_wrong_and_not_what_it_has_cured():
    result = find(*overflow_then_offset(), force_fp16=["lift"], rewrites=False)
    assert (result.trace.first_blow_up, result.trace.plan_jump) == ("square", "lower")
    assert re.search(
        r"What was wrong\? Still wrong: With the plan, the error jumps .* at 'lower'", said(result)
    )
    assert "Already dealt with: 1 RMSNorm (overflow)" in said(result)


def test_a_verdict_counts_forced_nodes_and_does_not_list_them():
    result = find(demo_model(), demo_samples(), force_fp16=["*"])
    assert re.search(r"No plan can meet it with \d\d nodes forced to FP16", result.verdict)
    assert "/block" not in result.verdict


def test_an_all_fp32_plan_is_no_success():
    result = find(*three_layers(), target="rel_l2=1e-6")
    assert (result.target_met, result.fp16_share) == (True, 0)
    assert said(result).startswith("Can I ship this? No. Only an all-FP32 plan has met the target")
    assert 'class="verdict missed"' in render_page(result)
    assert find(*three_layers(), target=result.next_command.added[1]).readiness == "not_yet"


def test_a_thin_margin_is_part_of_the_verdict_and_said_once(no_pin_is_free):
    limit = 1.3 * find(*three_layers()).plan.error_after
    result = find(*three_layers(), target=f"rel_l2={limit}", edges="none")
    assert "The margin is thin: the worst sample uses 76.9% of what the target allows" in result.verdict
    assert said(result).count("The margin is thin") == 1


@pytest.mark.parametrize(
    ("reader", "is_met", "is_harmless"),
    [("Softmax", False, True), ("Div", False, False), ("Tanh", True, True)],
)
def test_an_infinity_is_harmless_only_if_what_reads_it_is_right(reader, is_met, is_harmless):
    layers = [
        Layer("sum", "Add", None, (), 1e5, 1, math.inf, None, math.inf),
        Layer("moved", "Reshape", None, ("sum",), 1e5, 1, math.inf, None, math.inf),
        Layer("reader", reader, None, ("moved",), 1, 1, 0.1, None, 0.1),
        Layer("output", "Exp", None, ("reader",), 1e5, 1, math.inf, None, math.inf),
    ]
    assert set(harmless_infinities(layers, is_met)) == ({"sum", "moved"} if is_harmless else set())


def test_the_trace_names_the_sample_that_it_shows():
    model, overflowing = faults.square_in_rms_norm()
    assert find(model, [{"x": normal(4, 64)}, overflowing, {"x": normal(4, 64, seed=3)}]).trace.sample == 1


def test_a_rescaling_tells_the_nodes_that_shrink_from_those_that_grow():
    exponents = (("stream", 3), ("square", 6), ("reciprocal", -3), ("norm", 0))
    rewrite = Rescale(exponents=exponents, floors=(), finding=Finding("square", Fault.OVERFLOW))
    words = in_words(None, rewrite, RewriteRecord(kind="rescale", parameters={}))
    assert words.description.startswith(
        "Divided the results of 2 nodes by 8 or more to fit FP16, and scaled 1 up"
    )
    assert dict(words.nodes) == {
        "stream": "divided by 8",
        "square": "divided by 64",
        "reciprocal": "multiplied by 8",
    }


def test_centred_blocks_that_had_no_fault_are_counted_and_named():
    rewrite = CentreKeys(
        products=("a", "b"), by_mean=(), finding=Finding("b", Fault.OVERFLOW), replaces=frozenset({"b"})
    )
    words = in_words(None, rewrite, RewriteRecord(kind="centre_keys", parameters={}))
    assert "in 2 attention blocks (1 as a precaution)" in words.description
    assert dict(words.nodes) == {"a": "centred", "b": "centred"}


def test_only_dynamic_inputs_have_their_profile_printed():
    g = Builder()
    model = g.model(g.op("Add", "sum", g.input("x", ["rows", 64]), g.input("bias", [64])))
    samples = [{"x": normal(rows, 64), "bias": normal(64)} for rows in (2, 8)]
    (line,) = (
        line
        for line in str(find(model, samples, opt_shapes={"x": (4, 64)})).splitlines()
        if "Input shapes" in line
    )
    assert line == "  Input shapes: x: 1x64 to 64x64, tuned for 4x64"
    assert "Input shapes" not in str(find(*three_layers()))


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
    assert f"Plain FP16 misses the target ({result.figures['fp16'].tightest})" in said(result)
    assert "common offset" in result.figures["fp16"].tightest
    assert "top-1 agreement: Plain FP16" in render_page(result)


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
    assert "1 RMSNorm (overflow), in layers.2.norm" in said(result)
