"""Edge samples: what they catch, where they run, what they leave alone, and how they are turned off."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from precbisect import Plan, find_culprit_layers, verify_plan
from precbisect.cli import app
from precbisect.errors import BuildError, OptionError
from precbisect.report import render_page
from tests.helpers import faulty
from tests.helpers.graphs import INT64, broken_norm, names
from tests.helpers.graphs_beyond import LATER_FAULTS, feeds, mlp
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.plans import without_cures
from tests.helpers.searching import holds, search

KINDS = ("zeros", "amplitudes", "masks", "tables", "positions", "shapes", "state")


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER_FAULTS)
def test_the_plan_holds_on_inputs_that_the_samples_do_not_show(name):
    model, samples, later, kind = LATER_FAULTS[name]()
    result = search(model, samples)
    plain = without_cures(result.plan)
    assert (holds(model, plain, samples, edges="none"), holds(model, plain, later, edges="none")) == (
        True,
        False,
    )
    assert (holds(model, result.plan, later, edges="none"), result.warnings) == (True, ())
    # `verify` sees the risk in the samples alone.
    assert (holds(model, result.plan, samples), holds(model, plain, samples, edges=kind)) == (True, False)


def healthy_mlp():
    g = Net()
    return g.done(mlp(g, mlp(g, g.input("x", [8, WIDTH])))), feeds(8, WIDTH)


def test_a_healthy_model_gets_no_pin_and_one_line_of_what_was_tried():
    result = search(*healthy_mlp())
    assert (result.culprits, result.warnings) == ((), ())
    assert result.verdict.startswith("Plain FP16 meets the target")
    assert result.beyond == ("zeroed inputs", "larger inputs", "smaller inputs", "blends of samples")
    assert "made from the samples: zeroed inputs, larger inputs" in render_page(result)
    assert (result.samples, result.plan.proofs[0].samples.count) == (4, 4)


@pytest.mark.slow
def test_precautions_are_listed_apart_and_nothing_is_blamed(tmp_path):
    model, samples, *_ = LATER_FAULTS["entropy"]()
    result = search(model, samples)
    assert {c.op_type for c in result.precautions} >= {"Max", "Log"}
    assert result.precautions == result.culprits
    assert "Nothing. Plain FP16 meets the target on your samples" in str(result)
    assert "the plan also covers 1 vanishing epsilon" in str(result)
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ('id="precautions"' in page, 'id="blame"' in page) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edges", "kinds"),
    [
        ("none", ()),
        ([], ()),
        ("all", KINDS),
        ("no-zeros, no-amplitudes", KINDS[2:]),
        (["masks", "Tables"], ("masks", "tables")),
    ],
)
def test_kinds_can_be_turned_off_and_the_plan_remembers(edges, kinds):
    model, samples, *_ = LATER_FAULTS["inverse_root"]()
    result = search(model, samples, edges=edges)
    assert (result.plan.edges, bool(result.culprits)) == (kinds, "zeros" in kinds)
    assert holds(model, result.plan, samples)
    assert search(model, samples, from_plan=result.plan).plan.edges == kinds
    assert holds(model, result.plan, samples, edges="all") == ("zeros" in kinds)


def test_an_unknown_kind_is_named():
    with pytest.raises(OptionError, match=r"'zero' is no kind of edge sample.*zeros, amplitudes"):
        search(*healthy_mlp(), edges="zero")


def test_a_proof_with_fewer_kinds_does_not_back_the_plan():
    model, samples, *_ = LATER_FAULTS["inverse_root"]()
    plain = without_cures(search(model, samples).plan)
    checked = verify_plan(model, plain, samples, backend="emulator", edges="none")
    assert (checked.target_met, checked.plan.target_met) == (True, False)


def test_an_edge_sample_on_which_fp32_fails_does_not_count():
    g = Net()
    x = g.input("x", [8, WIDTH])
    result = search(g.done(g.Div(x, g.ReduceMax(g.Abs(x), axes=[-1]))), feeds(8, WIDTH))
    assert (result.culprits, "zeroed inputs" in result.beyond, "larger inputs" in result.beyond) == (
        (),
        False,
        True,
    )


def test_an_edge_sample_on_which_fp32_does_not_reproduce_itself_need_only_be_finite():
    """On zeros the norm sees only the rounding of a product that gives every channel the same value."""
    g = Net()
    lifted = g.MatMul(g.Add(g.input("x", [8, WIDTH]), 0.3), np.eye(WIDTH))
    model = g.done(g.LayerNormalization(lifted, np.ones(WIDTH), epsilon=1e-12))
    assert search(model, feeds(8, WIDTH), edges="zeros").culprits == ()


def test_a_miss_that_no_allowed_pin_mends_says_how_to_turn_it_off():
    model, samples, *_ = LATER_FAULTS["inverse_root"]()
    result = find_culprit_layers(model, samples, backend="emulator", force_fp16=["Add", "Pow"])
    assert (result.target_met, "NaN with zeroed inputs" in result.verdict) == (False, True)
    assert "--edges" in result.advice[1]


def test_edge_samples_run_on_the_engine_and_cost_no_build(monkeypatch):
    faulty.install(monkeypatch)
    model, samples, *_ = LATER_FAULTS["loud_row"]()
    result = find_culprit_layers(model, samples, backend="faulty", measure_latency=False)
    assert (result.target_met, result.plan.engine_builds, result.beyond) == (
        True,
        1,
        ("token ids with extreme embeddings",),
    )
    assert result.plan.proofs[0].edges == KINDS


def with_fault_on_zeros(monkeypatch, fault):
    faulty.install(monkeypatch)
    run = faulty.FaultyBackend.run
    monkeypatch.setattr(
        faulty.FaultyBackend,
        "run",
        lambda self, sample: run(self, sample) if sample["x"].any() else fault(run(self, sample)),
    )


def test_an_engine_that_is_wrong_only_on_an_edge_sample_misses(monkeypatch):
    with_fault_on_zeros(monkeypatch, lambda outputs: {name: a + np.nan for name, a in outputs.items()})
    result = find_culprit_layers(*healthy_mlp(), backend="faulty", measure_latency=False)
    assert (result.target_met, "NaN with zeroed inputs" in result.checks[0]) == (False, True)


def test_an_edge_sample_that_the_runtime_refuses_is_named_and_not_counted_as_tried(monkeypatch):
    def refuse(outputs):
        raise BuildError("no such shape")

    with_fault_on_zeros(monkeypatch, refuse)
    g = Net()
    model = g.done(g.Tanh(g.input("x", [1, 1])))
    result = find_culprit_layers(model, feeds(1, 1), backend="faulty", measure_latency=False)
    assert (result.target_met, "zeroed inputs" in result.beyond) == (True, False)
    assert any("refused to run zeroed inputs" in warning for warning in result.warnings)


def test_a_large_model_gets_several_cases_in_one_sample():
    g = Net()
    rows = g.Gather(g.weight(40_000, WIDTH), g.input("ids", [4, 8], INT64))
    model = g.done(g.Mul(rows, g.Unsqueeze(g.input("mask", [4, 8]), axes=[2])))
    progress, sample = [], {"ids": np.arange(32).reshape(4, 8) * 7, "mask": np.ones((4, 8), "f")}
    result = search(model, sample, progress=progress.append)
    assert result.beyond == ("empty rows", "left padding", "token ids with extreme embeddings")
    assert "Trying 1 edge sample" in progress


def test_a_thin_margin_is_widened_where_that_is_free(request):
    g = Net()
    model, samples = g.done(g.Sub(g.Add(g.dense(g.input("x", [8, WIDTH])), 24.0), 24.0)), feeds(8, WIDTH)
    result = search(model, samples, target="rel_l2=8e-3", edges="none")
    assert (result.figures["fp16"].met, result.warnings) == (True, ())
    assert ({c.op_type for c in result.precautions}, result.plan.error_after < 1e-3) == ({"Add", "Sub"}, True)
    request.getfixturevalue("no_pin_is_free")
    costly = search(model, samples, target="rel_l2=8e-3", edges="none")
    assert (names(costly), costly.warnings[0].startswith("The margin is thin")) == ([], True)


@pytest.mark.slow
def test_the_commands_take_edges_and_report_them(tmp_path):
    model, sample = broken_norm()
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **sample)
    common = [str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "x.npz"), "--backend", "emulator"]
    found = CliRunner().invoke(app, ["find", *common, "--edges", "zeros", "--out", str(tmp_path / "out")])
    plan = tmp_path / "out" / "plan.json"
    assert (found.exit_code, Plan.load(plan).edges) == (0, ("zeros",))
    assert "the samples: zeroed inputs." in CliRunner().invoke(app, ["verify", *common, str(plan)]).output
    checked = CliRunner().invoke(app, ["verify", *common, str(plan), "--json", "--edges", "none"])
    assert json.loads(checked.stdout)["beyond"] == []


def test_pixels_in_wide_integers_are_a_signal():
    g = Net()
    model = g.done(mlp(g, g.Cast(g.input("x", [8, WIDTH], INT64), to=onnx.TensorProto.FLOAT)))
    result = search(model, {"x": g.rng.integers(256, size=(8, WIDTH))})
    assert (result.culprits, result.beyond) == ((), ("zeroed inputs", "larger inputs", "smaller inputs"))


def test_edge_samples_are_made_from_a_sample_that_is_not_empty():
    g = Net()
    model = g.done(g.Gather(g.weight(100, WIDTH), g.input("ids", [1, "length"], INT64)))
    samples = [{"ids": g.rng.integers(100, size=(1, length))} for length in (0, 6)]
    assert "token ids with extreme embeddings" in search(model, samples).beyond
