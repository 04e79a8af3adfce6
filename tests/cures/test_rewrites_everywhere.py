"""A plan with rewrites goes through every command."""

import csv

import pytest

from precbisect import (
    NotRunWarning,
    Plan,
    build_engine,
    export_plan,
    find_culprit_layers,
    reduce_model,
    trace_layers,
    verify_plan,
)
from precbisect.errors import PlanError
from precbisect.plan.schema import Culprit
from tests.helpers import faulty
from tests.helpers.graphs import names, with_outlier
from tests.helpers.graphs_rewritten import SPELLINGS, WIDTH, Net, torch_norm
from tests.helpers.rewritten_plans import (
    FREED,
    KINDS,
    StandIn,
    computing_in_fp32,
    each_case,
    each_kind,
    entry,
    error_between,
    exported,
    found,
    retrained,
    rewrites_in,
    verify,
)
from tests.helpers.searching import kinds, search


@pytest.mark.slow
@each_case
def test_the_culprits_are_authored_nodes_whose_pins_alone_meet_the_target(name):
    case = found(name)
    authored = {node.name: node.op_type for node in case.model.graph.node}
    assert {(c.name, c.op_type) for c in case.result.culprits} <= authored.items()
    cures = {culprit.name: culprit.cure for culprit in case.plan.fp32_nodes}
    assert [cures[FREED[kind]] for kind in case.kinds] == case.kinds

    def pinning(pins):
        nodes = [Culprit(name=pin) for pin in pins]
        plan = Plan(format_version=2, typing_rules=2, model=case.plan.model, fp32_nodes=nodes)
        return verify(case.model, plan, case.sample).target_met

    assert pinning(names(case.result))
    assert not pinning(case.pins_left)


@pytest.mark.slow
@each_case
def test_verify_repeats_the_proof_from_the_files(name, tmp_path):
    case = found(name)
    checked = verify(*case.files(tmp_path))
    assert (checked.target_met, checked.error) == (True, case.plan.error_after)
    assert checked.plan.proofs == case.plan.proofs == (checked.proof,)
    assert not checked.proof.pin_form
    assert checked.plan.rewrites == case.plan.rewrites
    assert verify(case.model, tmp_path / "plan.json", case.unseen).target_met


@pytest.mark.slow
@each_case
def test_build_hands_the_builder_the_rewritten_graph_and_the_pins_that_are_left(name, tmp_path):
    case, trtexec = found(name), StandIn(tmp_path, "10.3.0")
    trtexec.build(case.model, case.plan)
    assert rewrites_in(trtexec.graph) == case.kinds
    graph = trtexec.graph.graph
    layers = {each.name for each in (*graph.node, *graph.initializer)}
    assert case.pins_left <= trtexec.pins <= layers - case.freed


def test_a_strongly_typed_build_has_the_rewrites_too(tmp_path):
    case, trtexec = found("all"), StandIn(tmp_path, "11.0.0")
    trtexec.build(case.model, case.plan)
    assert rewrites_in(trtexec.graph) == KINDS
    assert computing_in_fp32(trtexec.graph) & (case.pins_left | case.freed) == case.pins_left


@pytest.mark.slow
def test_a_real_builder_takes_all_four_rewrites_from_a_saved_plan(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model, plan, _ = found("all").files(tmp_path)
    with pytest.warns(NotRunWarning):
        build_engine(model, plan, tmp_path / "model.engine")
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


@pytest.mark.slow
@each_case
def test_a_trace_of_the_plan_shows_the_rewritten_graph_with_no_blow_up(name, tmp_path):
    case = found(name)
    trace = trace_layers(case.model, case.sample, plan=case.plan, backend="emulator")
    export_plan(case.model, case.plan, tmp_path)
    layers = {layer.name: layer for layer in trace.layers}
    assert list(layers) == [node.name for node in exported(tmp_path)[0].graph.node]
    pinned = {layer.name for layer in trace.layers if layer.pinned}
    assert case.pins_left <= pinned
    assert pinned.isdisjoint(case.freed)
    last = [output.name.removesuffix("_out") for output in case.model.graph.output]
    assert max(layers[node].error for node in last) == pytest.approx(case.plan.error_after, rel=0.2)
    assert trace.first_blow_up is None


@pytest.mark.slow
def test_the_trace_command_shows_the_stream_at_its_rescaled_size(cli, tmp_path):
    case = found("rescale")
    model, plan, sample = case.files(tmp_path)

    def peak(*flags):
        table = tmp_path / "layers.csv"
        assert (
            cli("trace", model, "--inputs", sample, "--backend", "emulator", "--csv", table, *flags)[0] == 0
        )
        rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        return next(float(row["max_abs"]) for row in rows if row["name"] == "stream")

    exponent = dict(case.plan.rewrites[0].parameters["exponents"])["stream"]
    assert peak() > 65504 > peak("--plan", plan) == pytest.approx(peak() / 2**exponent, rel=1e-4)


@pytest.mark.slow
@each_case
def test_reduce_finds_nothing_in_a_plan_that_its_rewrites_mend(name, tmp_path):
    case = found(name)
    reduced = reduce_model(case.model, tmp_path, case.sample, plan=case.plan, backend="emulator")
    assert (reduced.fails, reduced.files) == (False, ())
    assert reduced.error == pytest.approx(case.plan.error_after, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("node", ["norm", "scores__centre", "softmax__floor", "stream__rescale"])
def test_reduce_cuts_out_a_faulty_node_that_a_rewrite_made(node, monkeypatch, tmp_path):
    case = found("all")
    faulty.install(monkeypatch, noisy={node: 1e4 if node == "stream__rescale" else 0.5}, in_fp32_too=True)
    reduced = reduce_model(case.model, tmp_path, case.sample, plan=case.plan, backend="faulty")
    assert (reduced.fails, reduced.nodes) == (True, (node,))
    model, inputs, plan = reduced.files
    assert Plan.load(plan).rewrites == ()
    assert not verify_plan(model, plan, inputs, backend="faulty").target_met
    assert verify(model, plan, inputs).target_met


@pytest.mark.slow
@each_case
def test_a_search_from_the_plan_keeps_it(name, tmp_path):
    case = found(name)
    model, plan, sample = case.files(tmp_path)
    again = search(model, sample, from_plan=plan).plan
    assert again.rewrites == case.plan.rewrites
    assert {c.name: c for c in again.fp32_nodes} == {c.name: c for c in case.plan.fp32_nodes}
    assert again.proofs == case.plan.proofs


@pytest.mark.slow
def test_a_search_from_the_plan_adds_what_another_gpu_needs(monkeypatch):
    case = found("all")
    faulty.install(monkeypatch, noisy={"head": 0.2})
    result = find_culprit_layers(case.model, case.sample, backend="faulty", from_plan=case.plan)
    assert result.target_met
    assert result.plan.rewrites == case.plan.rewrites
    assert set(names(result)) == {*names(case.result), "head"}
    assert {(p.route, p.stale) for p in result.plan.proofs} == {("constraints", False), ("emulated", False)}


@pytest.mark.slow
@each_kind
def test_a_search_from_a_plan_that_lacks_a_cure_finds_it_again(kind, tmp_path):
    def drop(document):
        document["rewrites"].remove(entry(document, kind))
        document["fp32_nodes"] = [node for node in document["fp32_nodes"] if node["cure"] != kind]

    case = found("all")
    result = search(case.model, case.sample, from_plan=case.edited(tmp_path, drop))
    assert sorted(kinds(result)) == sorted(KINDS)
    assert verify(case.model, result.plan, case.unseen).target_met


@pytest.mark.slow
@each_case
def test_retrained_weights_are_rewritten_and_proved_anew(name, tmp_path):
    case = found(name)
    model = retrained(case.model)
    assert error_between(case.model, model, case.sample) > 1e-2
    with pytest.raises(PlanError, match="--accept-retrained"):
        verify(model, case.plan, case.sample)

    said = export_plan(model, case.plan, tmp_path, accept_retrained=True).verdict
    assert said == "This model has not been run."
    fp32, mixed = exported(tmp_path)
    assert rewrites_in(fp32) == rewrites_in(mixed) == case.kinds
    assert error_between(model, fp32, case.unseen) < 2e-4
    assert error_between(model, mixed, case.unseen) < 1e-2

    for plan in (
        verify(model, case.plan, case.sample, accept_retrained=True).plan,
        search(model, case.sample, from_plan=case.plan, accept_retrained=True).plan,
    ):
        assert (plan.target_met, [each.kind for each in plan.rewrites]) == (True, case.kinds)
        assert [(p.model_sha256, p.stale) for p in plan.proofs] == [(plan.model.sha256, False)]
        assert plan.model.sha256 != case.plan.model.sha256


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_norms_of_one_source_are_both_fused(spelling, tmp_path):
    g = Net(14)
    x = g.input("x", [2, 4, WIDTH])
    normed = [each(g, x, g.weight(WIDTH), g.weight(WIDTH)) for each in (torch_norm, spelling)]
    model = g.done(g.Add(*(g.dense(each) for each in normed)))
    sample, unseen = ({"x": with_outlier(2, 4, WIDTH, seed=seed)} for seed in (0, 1))
    result = search(model, sample)
    assert (kinds(result), result.fp32_arithmetic_nodes) == (["fuse_norms"], 0)
    export_plan(model, result.plan, tmp_path)
    fp32, _ = exported(tmp_path)
    ops = sorted(node.op_type for node in fp32.graph.node if node.op_type != "Cast")
    assert ops == ["Add", *["LayerNormalization"] * 2, *["MatMul"] * 2]
    assert error_between(model, fp32, unseen) < 1e-5


def test_a_proof_does_not_cover_another_result_of_the_same_rewrites(tmp_path):
    case = found("all")
    assert "meets the target" in export_plan(case.model, case.plan, tmp_path / "same", formats="onnx").verdict
    other = case.edited(tmp_path, lambda plan: plan["proofs"][0].update(rewritten_sha256="0" * 64))
    assert export_plan(case.model, other, tmp_path, formats="onnx").verdict == "This model has not been run."
    checked = verify(case.model, other, case.sample)
    assert [proof.rewritten_sha256 for proof in checked.plan.proofs] == [case.plan.proofs[0].rewritten_sha256]
