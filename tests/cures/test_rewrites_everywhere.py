"""A plan with rewrites goes through every command, hand edit and export, or through them as pins alone."""

import csv
import json
import os
import runpy
import sys
import warnings
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from precbisect import (
    NotRunWarning,
    Plan,
    Result,
    Trtexec,
    apply_plan,
    build_engine,
    export_plan,
    find_culprit_layers,
    reduce_model,
    trace_layers,
    verify_plan,
)
from precbisect.errors import BuildError, PlanError
from precbisect.plan import Culprit
from tests.helpers import faulty, trtexec_stand_in
from tests.helpers.graphs import names, with_outlier
from tests.helpers.graphs_rewritten import SPELLINGS, WIDTH, Net, attention, feed, padding, rms, torch_norm
from tests.helpers.searching import kinds, search
from tests.helpers.sshd import write_program

# In the order in which they are applied.
KINDS = ["fuse_norms", "centre_keys", "clamp_masks", "rescale"]
# A node that must be in FP32 without each rewrite, and need not be with it.
FREED = {"fuse_norms": "square", "centre_keys": "scores", "clamp_masks": "mask", "rescale": "stream"}
WHOLE_NORM = {"mean", "centre", "square", "variance", "shift", "root", "scale"}

each_case = pytest.mark.parametrize("name", [*KINDS, "all"])
each_kind = pytest.mark.parametrize("kind", KINDS)
verify = partial(verify_plan, backend="emulator")


def large_stream(g):
    x = g.input("x", [8, WIDTH])
    return g.dense(rms(g, g.Add(x, g.dense(x, 4e4, name="branch"), name="stream")), name="out")


def split_norm(g):
    z = g.input("z", [4, WIDTH])
    centred = g.Sub(z, g.ReduceMean(z, axes=[-1], name="mean"), name="centre")
    variance = g.ReduceMean(g.Pow(centred, 2.0, name="square"), axes=[-1], name="variance")
    scaled = g.Div(centred, g.Sqrt(g.Add(variance, 1e-5, name="shift"), name="root"), name="scale")
    return g.dense(g.Add(g.Mul(scaled, g.weight(WIDTH)), g.weight(WIDTH), name="norm"), name="head")


def lowest_mask(g, scores, keep):
    hidden = g.Sub(1.0, g.Cast(keep, to=onnx.TensorProto.FLOAT))
    return g.Add(scores, g.Mul(hidden, float(np.finfo(np.float32).min), name="mask"), name="masked")


BLOCKS = {
    "fuse_norms": lambda g: [split_norm(g)],
    "centre_keys": lambda g: [attention(g)[0]],
    "clamp_masks": lambda g: [
        g.MatMul(attention(g, mask=lowest_mask, offset=0)[0], g.weight(16, 16), name="out")
    ],
    "rescale": lambda g: [large_stream(g)],
    "all": lambda g: [large_stream(g), split_norm(g), attention(g, mask=lowest_mask)[0]],
}


@dataclass(frozen=True)
class Rewritten:
    kinds: list
    model: onnx.ModelProto
    sample: dict
    unseen: dict
    result: Result

    @property
    def plan(self):
        return self.result.plan

    @property
    def freed(self):
        return {FREED[kind] for kind in self.kinds}

    @property
    def pin_form(self):
        return {*names(self.result), *(name for each in self.plan.rewrites for name in each.fallback)}

    @property
    def pins_left(self):
        return {culprit.name for culprit in self.result.culprits if culprit.cure == "pin"}

    def edited(self, folder, edit):
        document = json.loads(self.plan.model_dump_json())
        edit(document)
        (folder / "plan.json").write_text(json.dumps(document))
        return folder / "plan.json"

    def files(self, folder):
        """The model, the plan and the sample."""
        onnx.save(self.model, folder / "model.onnx")
        self.plan.save(folder / "plan.json")
        np.savez(folder / "sample.npz", **self.sample)
        return folder / "model.onnx", folder / "plan.json", folder / "sample.npz"


@cache
def found(name):
    g = Net(14)
    model = g.done(*BLOCKS[name](g))
    sample = feed(model, keep=padding(), z=with_outlier(4, WIDTH))
    unseen = feed(model, 1, keep=padding(masked_row=True), z=with_outlier(4, WIDTH, seed=1))
    case = Rewritten(KINDS if name == "all" else [name], model, sample, unseen, search(model, sample))
    assert kinds(case.result) == case.kinds
    return case


def entry(document, kind):
    [rewrite] = [each for each in document["rewrites"] if each["kind"] == kind]
    return rewrite


def rewrites_in(model):
    """The kinds whose work shows in an ONNX model."""
    nodes = {node.name: node.op_type for node in model.graph.node}
    signs = {
        "fuse_norms": nodes.get("norm") == "LayerNormalization" and "square" not in nodes,
        "centre_keys": nodes.get("scores__centre") == "Sub",
        "clamp_masks": nodes.get("softmax__floor") == "Max",
        "rescale": nodes.get("stream__rescale") == "Mul",
    }
    return [kind for kind in KINDS if signs[kind]]


def computing_in_fp32(mixed):
    """The nodes of a mixed ONNX whose result is FP32."""
    graph = onnx.shape_inference.infer_shapes(mixed, strict_mode=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    return {node.name for node in graph.node if types[node.output[0]] == onnx.TensorProto.FLOAT}


def run_unoptimised(model, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, sample)


def error_between(source, other, sample):
    pairs = zip(run_unoptimised(source, sample), run_unoptimised(other, sample), strict=True)
    return np.max([np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for wanted, got in pairs])


def exported(folder):
    return onnx.load(folder / "model.fp32.onnx"), onnx.load(folder / "model.mixed.onnx")


def listed_as_fp32(value):
    return {item.rpartition(":")[0] for item in value.split(",") if item.endswith(":fp32")}


def retrained(model):
    copy, rng = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(5)
    for tensor in (tensor for tensor in copy.graph.initializer if tensor.dims):
        values = numpy_helper.to_array(tensor)
        changed = values * rng.uniform(0.7, 1, values.shape).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    return copy


class StandIn:
    """A trtexec whose engine is the ONNX file that it was given."""

    def __init__(self, folder, version):
        if os.name != "posix":
            pytest.skip("the stand-in needs a POSIX shell")
        self.folder, self.program, self.engine = folder, folder / "trtexec", folder / "model.engine"
        write_program(self.program, sys.executable, "-SE", trtexec_stand_in.__file__, folder)
        (folder / "settings.json").write_text(json.dumps({"version": version, "outputs": {}}))

    def build(self, model, plan, **options):
        with pytest.warns(NotRunWarning):
            build_engine(model, plan, self.engine, trtexec=Trtexec(path=self.program), **options)

    @property
    def graph(self):
        return onnx.load(self.engine, "protobuf", load_external_data=False)

    @property
    def pins(self):
        flags = json.loads((self.folder / "calls").read_text().splitlines()[-1])["flags"]
        return listed_as_fp32(flags.get("--layerPrecisions", ""))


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


@each_case
def test_verify_repeats_the_proof_from_the_files(name, tmp_path):
    case = found(name)
    checked = verify(*case.files(tmp_path))
    assert (checked.target_met, checked.error) == (True, case.plan.error_after)
    assert checked.plan.proofs == case.plan.proofs == (checked.proof,)
    assert not checked.proof.pin_form
    assert checked.plan.rewrites == case.plan.rewrites
    assert verify(case.model, tmp_path / "plan.json", case.unseen).target_met


@each_case
def test_both_exported_models_hold_the_rewrites_and_match_the_source(name, tmp_path):
    case = found(name)
    assert export_plan(case.model, case.plan, tmp_path).verdict == "This model meets the target (emulated)."
    fp32, mixed = exported(tmp_path)
    for model, allowed in ((fp32, 2e-4), (mixed, 1e-2)):
        onnx.checker.check_model(model, full_check=True)
        assert rewrites_in(model) == case.kinds
        assert (model.graph.input, model.graph.output) == (case.model.graph.input, case.model.graph.output)
        assert error_between(case.model, model, case.unseen) < allowed
    assert case.freed.isdisjoint(computing_in_fp32(mixed))
    assert case.pins_left <= computing_in_fp32(mixed)
    assert all(tensor.data_type != onnx.TensorProto.FLOAT16 for tensor in fp32.graph.initializer)


@each_case
def test_the_exported_scripts_pin_what_is_left_in_the_model_beside_them(name, tmp_path):
    case = found(name)
    export_plan(case.model, case.plan, tmp_path)
    nodes = {node.name for node in exported(tmp_path)[0].graph.node}
    script = runpy.run_path(str(tmp_path / "polygraphy_pins.py"))
    assert case.pins_left <= set(script["FP32"]) <= nodes - case.freed
    for file in ("trtexec.sh", "trtexec.ps1"):
        text = (tmp_path / file).read_text(encoding="utf-8")
        assert {node for node in nodes if f"{node}:fp32" in text} == set(script["FP32"])


@each_case
def test_a_replay_needs_no_samples_and_gives_the_graph_that_was_found(name, tmp_path):
    case = found(name)
    model, plan, _ = case.files(tmp_path)
    source = model.read_bytes()
    first, second = (export_plan(model, plan, tmp_path / folder).files for folder in "ab")
    assert [file.read_bytes() for file in first] == [file.read_bytes() for file in second]
    case.result.save_onnx(tmp_path / "found.onnx")
    assert onnx.load(tmp_path / "found.onnx") == exported(tmp_path / "a")[1]
    assert model.read_bytes() == source


@each_case
def test_build_hands_the_builder_the_rewritten_graph_and_the_pins_that_are_left(name, tmp_path):
    case, trtexec = found(name), StandIn(tmp_path, "8.6.0")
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


def test_a_real_builder_takes_all_four_rewrites_from_a_saved_plan(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model, plan, _ = found("all").files(tmp_path)
    with pytest.warns(NotRunWarning):
        build_engine(model, plan, tmp_path / "model.engine")
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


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


@each_case
def test_reduce_finds_nothing_in_a_plan_that_its_rewrites_mend(name, tmp_path):
    case = found(name)
    reduced = reduce_model(case.model, tmp_path, case.sample, plan=case.plan, backend="emulator")
    assert (reduced.fails, reduced.files) == (False, ())
    assert reduced.error == pytest.approx(case.plan.error_after, rel=0.2)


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


@each_case
def test_a_search_from_the_plan_keeps_it(name, tmp_path):
    case = found(name)
    model, plan, sample = case.files(tmp_path)
    again = search(model, sample, from_plan=plan).plan
    assert again.rewrites == case.plan.rewrites
    assert {c.name: c for c in again.fp32_nodes} == {c.name: c for c in case.plan.fp32_nodes}
    assert again.proofs == case.plan.proofs


def test_a_search_from_the_plan_adds_what_another_gpu_needs(monkeypatch):
    case = found("all")
    faulty.install(monkeypatch, noisy={"head": 0.2})
    result = find_culprit_layers(case.model, case.sample, backend="faulty", from_plan=case.plan)
    assert result.target_met
    assert result.plan.rewrites == case.plan.rewrites
    assert set(names(result)) == {*names(case.result), "head"}
    assert {(p.route, p.stale) for p in result.plan.proofs} == {("constraints", False), ("emulated", False)}


@each_kind
def test_a_search_from_a_plan_that_lacks_a_cure_finds_it_again(kind, tmp_path):
    def drop(document):
        document["rewrites"].remove(entry(document, kind))
        document["fp32_nodes"] = [node for node in document["fp32_nodes"] if node["cure"] != kind]

    case = found("all")
    result = search(case.model, case.sample, from_plan=case.edited(tmp_path, drop))
    assert sorted(kinds(result)) == sorted(KINDS)
    assert verify(case.model, result.plan, case.unseen).target_met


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
        assert (plan.target_met, plan.rewrites) == (True, case.plan.rewrites)
        assert [(p.model_sha256, p.stale) for p in plan.proofs] == [(plan.model.sha256, False)]
        assert plan.model.sha256 != case.plan.model.sha256


def halve_again(document):
    for pair in entry(document, "rescale")["parameters"]["exponents"]:
        # The squares in the norm have twice the exponent.
        pair[1] += 2 if pair[0].startswith(("graph/Pow", "graph/ReduceMean", "graph/Add")) else 1


EDITS = {
    **{f"no {k}": lambda plan, k=k: plan["rewrites"].remove(entry(plan, k)) for k in KINDS},
    "a pin added": lambda plan: plan["fp32_nodes"].append({"name": "head"}),
    "other exponents": halve_again,
    "no products": lambda plan: entry(plan, "centre_keys")["parameters"].update(products=[]),
    "a pin brought back": lambda plan: entry(plan, "rescale")["replaces"].remove("stream"),
    "another fallback": lambda plan: entry(plan, "fuse_norms")["fallback"].remove("mean"),
    "older typing rules": lambda plan: plan.update(typing_rules=1),
    "no typing rules": lambda plan: plan.pop("typing_rules"),
    "another order": lambda plan: plan["rewrites"].reverse(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_makes_the_proofs_stale_until_it_is_verified(edit, tmp_path):
    case = found("all")
    plan = Plan.load(case.edited(tmp_path, EDITS[edit]))
    assert (plan.target_met, plan.error_after, [p.stale for p in plan.proofs]) == (False, None, [True])
    assert export_plan(case.model, plan, tmp_path, formats="onnx").verdict == "This model has not been run."
    checked = verify(case.model, plan, case.sample)
    # With no keys centred, nothing stands in for the pins that the rewrite replaces. The pins that are left
    # of the other two hold on the sample, and not on the edge samples.
    holds = edit not in ("no products", "no fuse_norms", "no clamp_masks")
    assert checked.target_met == checked.plan.target_met == holds
    assert [proof.stale for proof in checked.plan.proofs] == [False]


def test_words_and_the_order_of_names_are_no_edit(tmp_path):
    def reword(document):
        document["fp32_nodes"].reverse()
        for node in document["fp32_nodes"]:
            del node["cure"]
        for rewrite in document["rewrites"]:
            rewrite["reason"] = "Mine."
            rewrite["replaces"].reverse()
            rewrite["fallback"].reverse()
            rewrite["parameters"] = dict(reversed(rewrite["parameters"].items()))

    case = found("all")
    plan = Plan.load(case.edited(tmp_path, reword))
    assert (plan.target_met, plan.proofs) == (True, case.plan.proofs)
    assert verify(case.model, plan, case.sample).error == case.plan.error_after


@each_kind
def test_deleting_a_rewrite_brings_back_its_pins_and_no_others(kind, tmp_path):
    case = found("all")
    export_plan(case.model, case.edited(tmp_path, EDITS[f"no {kind}"]), tmp_path)
    fp32, mixed = exported(tmp_path)
    assert rewrites_in(fp32) == rewrites_in(mixed) == [each for each in KINDS if each != kind]
    assert computing_in_fp32(mixed) & case.freed == {FREED[kind]}


@pytest.mark.parametrize(("edit", "node"), [("a pin added", "head"), ("a pin brought back", "stream")])
def test_a_pin_by_hand_holds_beside_the_rewrites(edit, node, tmp_path):
    case = found("all")
    export_plan(case.model, case.edited(tmp_path, EDITS[edit]), tmp_path)
    _, mixed = exported(tmp_path)
    assert rewrites_in(mixed) == KINDS
    assert computing_in_fp32(mixed) & {"head", *case.freed} == {node}


def test_a_pin_by_hand_inside_a_fused_norm_passes_to_the_fused_node(tmp_path):
    case = found("fuse_norms")
    plan = case.edited(tmp_path, lambda plan: plan["fp32_nodes"].append({"name": "scale"}))
    export_plan(case.model, plan, tmp_path)
    assert "norm" in computing_in_fp32(exported(tmp_path)[1])


def test_edited_exponents_are_the_ones_applied(tmp_path):
    def weight_of_branch(plan):
        export_plan(case.model, plan, tmp_path)
        fp32, _ = exported(tmp_path)
        assert error_between(case.model, fp32, case.unseen) < 1e-6
        [name] = [node.input[1] for node in fp32.graph.node if node.name == "branch"]
        return next(numpy_helper.to_array(each) for each in fp32.graph.initializer if each.name == name)

    case = found("rescale")
    edited = case.edited(tmp_path, halve_again)
    np.testing.assert_array_equal(weight_of_branch(edited) * 2, weight_of_branch(case.plan))


def parameters(kind, **changes):
    return lambda plan: entry(plan, kind)["parameters"].update(changes)


SLIPS = {
    "unknown kind": (
        lambda plan: entry(plan, "rescale").update(kind="rescal"),
        "kind 'rescal'.*knows .*rescale",
    ),
    "a pin for a kind": (lambda plan: entry(plan, "rescale").update(kind="pin"), "kind 'pin'"),
    "unknown key": (lambda plan: entry(plan, "rescale").update(replace=[]), r"rewrites\.3\.replace: Extra"),
    "unknown parameter": (parameters("fuse_norms", norm=[]), "'fuse_norms'.*parameter 'norm'.*takes norms"),
    "missing parameter": (
        lambda plan: entry(plan, "clamp_masks")["parameters"].pop("softmaxes"),
        "'clamp_masks'.*parameter 'softmaxes'",
    ),
    "text for a list": (parameters("centre_keys", products="scores"), "'centre_keys' is malformed"),
    "half an exponent": (parameters("rescale", exponents=[["branch", 0.5]]), "'rescale' is malformed"),
    "huge exponent": (parameters("rescale", exponents=[["branch", 5000]]), "'rescale' cannot.*'branch'"),
    "no such region": (parameters("rescale", exponents=[["brunch", 6]]), "'rescale' cannot.*'brunch'"),
    "no scale passes": (parameters("rescale", exponents=[["softmax", 2]]), "'rescale' cannot.*'softmax'"),
    "no root": (parameters("rescale", floors=["head"]), "'rescale' cannot.*'head'"),
    "no norm": (parameters("fuse_norms", norms=["head"]), "'fuse_norms' cannot.*'head'"),
    "a stray mean": (parameters("centre_keys", by_mean=["softmax"]), "'softmax' is in by_mean"),
    "no product": (parameters("centre_keys", products=["softmax"]), "'centre_keys' cannot.*'softmax'"),
    "no mask": (parameters("clamp_masks", readers=["head"]), "'clamp_masks' cannot.*'head'"),
    "no softmax": (parameters("clamp_masks", softmaxes=["scores"]), "'clamp_masks' cannot.*'scores'"),
    "no such fallback": (
        lambda plan: entry(plan, "fuse_norms")["fallback"].append("gone"),
        "'fuse_norms' cannot.*'gone'",
    ),
}


@pytest.mark.parametrize(("edit", "words"), SLIPS.values(), ids=SLIPS)
def test_a_slip_in_a_rewrite_is_named_before_anything_is_written(edit, words, tmp_path):
    case = found("all")
    with pytest.raises(PlanError, match=words):
        export_plan(case.model, case.edited(tmp_path, edit), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "key"), [("fuse_norms", "norms"), ("centre_keys", "products"), ("clamp_masks", "softmaxes")]
)
def test_a_name_that_is_listed_twice_is_refused_or_harmless(kind, key, tmp_path):
    case = found(kind)
    plan = case.edited(tmp_path, lambda plan: (given := entry(plan, kind)["parameters"][key]).extend(given))
    try:
        export_plan(case.model, plan, tmp_path)
    except PlanError as error:
        assert f"'{kind}'" in str(error)
    else:
        assert error_between(case.model, exported(tmp_path)[0], case.unseen) < 2e-4


@pytest.mark.parametrize("command", ["verify", "build", "export", "trace", "reduce", "find"])
def test_every_command_exits_with_2_on_such_a_slip(command, cli, tmp_path, monkeypatch):
    case = found("all")
    model, plan, _ = case.files(tmp_path)
    case.edited(tmp_path, SLIPS["no norm"][0])
    monkeypatch.chdir(tmp_path)
    flag = {"trace": ["--plan"], "reduce": ["--plan"], "find": ["--from-plan"]}.get(command, [])
    backend = [] if command == "export" else ["--backend", "emulator"]
    status, _, errors = cli(command, model, *flag, plan, *backend)
    assert status == 2
    assert "no split-up LayerNorm ends at 'head'" in " ".join(errors.split())


def test_pins_alone_are_the_way_round_a_rewrite_that_cannot_be_applied(tmp_path):
    case = found("all")
    plan = case.edited(tmp_path, SLIPS["no norm"][0])
    with pytest.raises(PlanError, match="pass --no-rewrites"):
        verify(case.model, plan, case.sample)
    assert verify(case.model, plan, case.sample, rewrites=False).target_met


@each_case
@pytest.mark.parametrize("from_plan", [False, True])
def test_find_without_rewrites_gives_pins_alone(name, from_plan, tmp_path):
    case = found(name)
    result = search(case.model, case.sample, rewrites=False, from_plan=case.plan if from_plan else None)
    assert (result.plan.rewrites, result.rewrites) == ((), ())
    assert {culprit.cure for culprit in result.culprits} == {"pin"}
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert rewrites_in(mixed) == []
    assert case.freed <= set(names(result)) <= computing_in_fp32(mixed)


@each_case
def test_an_export_without_rewrites_has_the_authored_nodes_and_its_own_proof(name, tmp_path):
    case = found(name)
    export = partial(export_plan, case.model, folder=tmp_path, rewrites=False)
    assert export(case.plan).verdict == "This model has not been run."
    fp32, mixed = exported(tmp_path)
    assert (fp32.graph.node, fp32.opset_import) == (case.model.graph.node, case.model.opset_import)
    assert error_between(case.model, fp32, case.unseen) == 0
    assert rewrites_in(mixed) == []
    assert case.pin_form <= computing_in_fp32(mixed)
    assert error_between(case.model, mixed, case.unseen) < 1e-2
    proved = verify(case.model, case.plan, case.sample, rewrites=False).plan
    assert export(proved).verdict == "This model meets the target (emulated)."


@each_case
def test_verify_without_rewrites_measures_the_pins_and_leaves_the_plans_claim(name, monkeypatch):
    case = found(name)
    checked = verify(case.model, case.plan, case.sample, rewrites=False)
    pins = tuple(Culprit(name=pin) for pin in case.pin_form)
    alone = case.plan.model_copy(update={"rewrites": (), "fp32_nodes": pins})
    assert checked.target_met
    assert checked.error == verify(case.model, alone, case.sample).error
    assert [(p.pin_form, p.stale) for p in checked.plan.proofs] == [(False, False), (True, False)]
    assert (checked.plan.error_after, checked.plan.rewrites) == (case.plan.error_after, case.plan.rewrites)

    faulty.install(monkeypatch, unbuildable=tuple(case.freed))
    assert verify_plan(case.model, case.plan, case.sample, backend="faulty").target_met
    with pytest.raises(BuildError):
        verify_plan(case.model, case.plan, case.sample, backend="faulty", rewrites=False)


@each_case
def test_a_build_without_rewrites_pins_the_authored_graph(name, tmp_path):
    case, trtexec = found(name), StandIn(tmp_path, "8.6.0")
    trtexec.build(case.model, case.plan, rewrites=False)
    assert trtexec.graph.graph.node == case.model.graph.node
    assert case.pin_form <= trtexec.pins
    assert trtexec.pins.isdisjoint({"head", "out"})


@pytest.mark.parametrize("flags", [[], ["--no-rewrites"]], ids=["default", "no rewrites"])
def test_the_four_commands_take_the_flag(flags, cli, tmp_path):
    case, trtexec, expected = found("all"), StandIn(tmp_path, "8.6.0"), [] if flags else KINDS
    model, plan, sample = case.files(tmp_path)
    emulated = ["--inputs", sample, "--backend", "emulator", *flags]
    assert cli("find", model, *emulated, "--out", tmp_path / "found")[0] == 0
    assert [each.kind for each in Plan.load(tmp_path / "found" / "plan.json").rewrites] == expected
    assert rewrites_in(onnx.load(tmp_path / "found" / "model.mixed.onnx")) == expected
    status, printed, _ = cli("verify", model, plan, *emulated, "--json")
    assert (status, json.loads(printed)["proof"]["pin_form"]) == (0, bool(flags))
    assert cli("build", model, plan, "--trtexec", trtexec.program, "--out", trtexec.engine, *flags)[0] == 0
    assert rewrites_in(trtexec.graph) == expected
    assert cli("export", model, plan, "--out", tmp_path / "out", *flags)[0] == 0
    assert list(map(rewrites_in, exported(tmp_path / "out"))) == [expected] * 2


BuilderFlag = Enum("BuilderFlag", "FP16 OBEY_PRECISION_CONSTRAINTS TF32")


class Layer:
    type, precision = SimpleNamespace(name="ELEMENTWISE"), None

    def __init__(self, node):
        def tensors(names):
            kind = {"dtype": "float32", "is_shape_tensor": False, "is_network_output": False}
            return [SimpleNamespace(name=name, **kind) for name in names]

        self.name, self.num_inputs, self.num_outputs = node.name, len(node.input), len(node.output)
        self.get_input, self.get_output = tensors(node.input).__getitem__, tensors(node.output).__getitem__

    def set_output_type(self, slot, dtype):
        pass


class Network:
    """The shape of a weakly typed INetworkDefinition, which TensorRT-RTX lacks. Each node is one layer."""

    __module__ = "weakly_typed"

    def __init__(self, model):
        self.layers = [Layer(node) for node in model.graph.node]
        self.num_layers, self.get_layer = len(self.layers), self.layers.__getitem__


@pytest.fixture
def applied(monkeypatch):
    """The layers that `apply_plan` holds to FP32, and what it warns of."""
    trt = SimpleNamespace(
        BuilderFlag=BuilderFlag,
        ILayer=Layer,
        NetworkDefinitionCreationFlag=None,
        float32="float32",
        float16="float16",
    )
    monkeypatch.setitem(sys.modules, Network.__module__, trt)

    def apply(model, plan, **options):
        network, flags = Network(model), {BuilderFlag.TF32}
        config = SimpleNamespace(set_flag=flags.add, clear_flag=flags.discard)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            apply_plan(model, plan, network, config, **options)
        assert flags == {BuilderFlag.FP16, BuilderFlag.OBEY_PRECISION_CONSTRAINTS}
        held = {layer.name for layer in network.layers if layer.precision == trt.float32}
        return held, [str(each.message) for each in caught if each.category is NotRunWarning]

    return apply


@each_case
def test_apply_plan_uses_the_pin_forms_and_warns(name, applied):
    case = found(name)
    held, [warning] = applied(case.model, case.plan)
    assert case.pin_form <= held
    assert held.isdisjoint({"head", "out"})
    assert "verify --no-rewrites --record" in warning
    assert applied(case.model, search(case.model, case.sample, rewrites=False).plan)[1] == []


@pytest.fixture
def proved_as_pins(monkeypatch):
    def prove(case, backend="faulty", rewrites=False, target=None, **faults):
        faulty.install(monkeypatch, **faults)
        return verify_plan(
            case.model, case.plan, case.sample, backend=backend, rewrites=rewrites, target=target
        ).plan

    return prove


def test_only_an_engine_that_passed_with_these_pins_ends_the_warning(applied, proved_as_pins):
    case = found("all")
    covered = proved_as_pins(case)
    plans = {
        "covered": covered,
        "emulated": proved_as_pins(case, backend="emulator"),
        "rewritten": proved_as_pins(case, rewrites=True),
        "missed": proved_as_pins(case, noisy={"head": 0.2}),
        "edited": covered.model_copy(update={"fp32_nodes": (*covered.fp32_nodes, Culprit(name="head"))}),
    }
    assert [name for name, plan in plans.items() if not applied(case.model, plan)[1]] == ["covered"]


def test_a_proof_for_other_weights_does_not_end_the_warning(applied, proved_as_pins):
    case = found("all")
    assert len(applied(retrained(case.model), proved_as_pins(case), accept_retrained=True)[1]) == 1


def test_a_pass_of_a_looser_target_does_not_end_the_warning(applied, proved_as_pins):
    case = found("all")
    plan = proved_as_pins(case, target="rel_l2=0.5", noisy={"head": 0.2})
    assert (plan.proofs[-1].target_met, plan.proofs[-1].error > 0.1) == (True, True)
    assert len(applied(case.model, plan)[1]) == 1


@pytest.mark.parametrize("from_plan", [False, True])
def test_a_search_on_a_runtime_without_the_fused_op_pins_the_norm_whole(from_plan, monkeypatch, tmp_path):
    case = found("all")
    faulty.install(monkeypatch, missing_ops=("LayerNormalization",))
    earlier = case.plan if from_plan else None
    result = find_culprit_layers(case.model, case.sample, backend="faulty", from_plan=earlier)
    assert (result.target_met, kinds(result)) == (True, KINDS[1:])
    assert {c.name for c in result.culprits if c.cure == "pin"} == case.pins_left | WHOLE_NORM
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert (rewrites_in(mixed), mixed.opset_import) == (KINDS[1:], case.model.opset_import)


def test_verify_on_such_a_runtime_measures_the_whole_norm_in_fp32(monkeypatch):
    case = found("fuse_norms")
    noisy = dict.fromkeys(WHOLE_NORM, 0.2)
    faulty.install(monkeypatch, missing_ops=("LayerNormalization",), noisy=noisy, unbuildable=("head",))
    checked = verify_plan(case.model, case.plan, case.sample, backend="faulty")
    assert checked.target_met
    assert checked.error == verify(case.model, case.plan, case.sample, rewrites=False).error
    assert checked.error != case.plan.error_after


def test_a_build_before_tensorrt_8_6_pins_the_norm_whole_and_keeps_the_other_rewrites(tmp_path):
    case, trtexec = found("all"), StandIn(tmp_path, "8.5.2")
    trtexec.build(case.model, case.plan)
    assert rewrites_in(trtexec.graph) == KINDS[1:]
    assert trtexec.pins >= WHOLE_NORM | case.pins_left
    assert trtexec.pins.isdisjoint({"head", "scores", "stream"})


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
