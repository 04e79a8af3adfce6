"""An INT8 plan in every command, and models that come with Q/DQ nodes."""

import json
from functools import cache

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from precbisect import Plan, Workers, apply_plan, export_plan, reduce_model, trace_layers, verify_plan
from precbisect.errors import ModelError, OptionError, PlanError
from precbisect.targets import relative_l2
from tests.helpers.graphs import normal
from tests.helpers.graphs_int8 import images, residual_net, rows, run_file, uneven_channels
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.rewritten_plans import StandIn
from tests.helpers.searching import find, holds, search

pytestmark = pytest.mark.slow
INT8 = {"precision": "int8", "target": "rel_l2=0.08"}


@cache
def smoothed():
    model, samples = uneven_channels()
    return model, samples, search(model, samples, **INT8)


def with_int8_edit(path, change):
    smoothed()[2].plan.save(path)
    document = json.loads(path.read_text())
    change(document["int8"])
    path.write_text(json.dumps(document))
    return path


def test_a_saved_plan_gives_the_same_error_and_a_search_from_it_changes_nothing(tmp_path):
    model, samples, result = smoothed()
    plan = Plan.load(with_int8_edit(tmp_path / "plan.json", lambda _: None))
    assert plan == result.plan
    assert verify_plan(model, plan, samples, backend="emulator").error == plan.error_after
    again = search(model, samples, from_plan=plan).plan
    assert (again.int8, again.rewrites) == (plan.int8, plan.rewrites)
    assert search(model, samples, from_plan=plan, precision="fp16").plan.rewrites == ()


def test_an_edit_takes_effect_and_outdates_the_proof(tmp_path):
    model, samples, result = smoothed()
    plan = Plan.load(with_int8_edit(tmp_path / "plan.json", lambda int8: int8["nodes"].pop("second")))
    assert (plan.target_met, plan.proofs[0].stale) == (False, True)
    assert verify_plan(model, plan, samples, backend="emulator").error < result.plan.error_after
    assert not holds(
        model, with_int8_edit(tmp_path / "plan.json", lambda int8: int8["scales"].update(x=1e-3)), samples
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda int8: int8["nodes"].update(fourth=[0]), "names 'fourth'"),
        (lambda int8: int8["nodes"].update(first=[2]), r"float inputs are \[0, 1\]"),
        (lambda int8: int8["scales"].pop("x"), "no scale for 'x'"),
        (lambda int8: int8["scales"].update(x=[1, 2]), "2 scales for 'x'"),
        (lambda int8: int8["scales"].update(x=0), "int8.scales.x"),
        (lambda int8: int8["scales"].update(z=1), "no tensor of the model"),
    ],
)
def test_a_slip_in_an_edit_is_named(tmp_path, change, message):
    with pytest.raises(PlanError, match=message):
        holds(smoothed()[0], with_int8_edit(tmp_path / "plan.json", change), smoothed()[1])


def test_every_export_has_the_qdq_nodes_and_asks_for_int8(tmp_path):
    model, samples, result = smoothed()
    export_plan(model, result.plan, tmp_path)
    for name in ("model.mixed.onnx", "model.fp32.onnx"):
        proto = onnx.load(tmp_path / name)
        assert sum(node.op_type == "QuantizeLinear" for node in proto.graph.node) == 6
        assert 5e-3 < relative_l2(run_file(model, samples[0]), run_file(proto, samples[0])) < 0.08
    assert all("--int8" in (tmp_path / name).read_text() for name in ("trtexec.sh", "polygraphy.sh"))
    assert "--precision-constraints=prefer" in (tmp_path / "polygraphy.sh").read_text()


@pytest.mark.parametrize(("version", "has_flag"), [("8.6.0", True), ("11.0.0", False)])
def test_trtexec_gets_the_qdq_nodes(tmp_path, version, has_flag):
    trtexec = StandIn(tmp_path, version)
    trtexec.build(smoothed()[0], smoothed()[2].plan)
    assert "DequantizeLinear" in {node.op_type for node in trtexec.graph.graph.node}
    assert ("--int8" in trtexec.flags) is has_flag


def test_a_trace_shows_int8s_error():
    model, samples, result = smoothed()
    trace = trace_layers(model, samples, plan=result.plan, backend="emulator")
    errors = {layer.name: layer.error for layer in trace.layers}
    assert any("in INT8" in warning for warning in trace.warnings)
    assert 5e-3 < errors["first"] < errors["third"]


def test_workers_give_the_same_plan():
    model, samples, result = smoothed()
    assert search(model, samples, workers=Workers(jobs=2), **INT8).plan.int8 == result.plan.int8


def test_what_cannot_hold_int8_says_so(tmp_path):
    model, samples, result = smoothed()
    with pytest.raises(PlanError, match="precbisect export"):
        apply_plan(model, result.plan, None, None)
    with pytest.raises(PlanError, match="do not hold without the rewrites"):
        holds(model, result.plan, samples, rewrites=False)
    with pytest.raises(OptionError, match="INT8 layers"):
        reduce_model(model, tmp_path, samples, plan=result.plan)
    with pytest.raises(OptionError, match="Give fp16 or int8"):
        find(model, samples, precision="int4")


def test_the_command_writes_a_report_with_the_lifted_layer_and_the_curve(cli, tmp_path):
    model, samples = uneven_channels()
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.stack([each["x"] for each in samples]))
    flags = [
        "--inputs",
        tmp_path / "x.npy",
        "--backend",
        "emulator",
        "--target",
        "rel_l2=0.04",
        "--no-rewrites",
    ]
    status, printed, _ = cli(
        "find", tmp_path / "model.onnx", *flags, "--precision", "int8", "--out", tmp_path / "out"
    )
    assert (status, "(uneven channels in INT8)" in printed) == (0, True)
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(text in page for text in ("Error against speed", "all share one INT8 scale", "Work in INT8"))


def by_onnx_runtime(model, samples, folder, symmetric=True, **options):
    class Reader(quantization.CalibrationDataReader):
        pending = iter(samples)

        def get_next(self):
            return next(self.pending, None)

    onnx.save(model, folder / "float.onnx")
    extra = {"ActivationSymmetric": symmetric}
    quantization.quantize_static(
        folder / "float.onnx", folder / "q.onnx", Reader(), extra_options=extra, **options
    )
    return onnx.load(folder / "q.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_qdq_model_that_holds_is_kept_as_it_is(tmp_path, per_channel):
    given = by_onnx_runtime(residual_net(), images(), tmp_path, per_channel=per_channel)
    result = search(given, images(), target="rel_l2=0.2")
    export_plan(given, result.plan, tmp_path / "out")
    ours, sample = onnx.load(tmp_path / "out" / "model.fp32.onnx"), images(first=50)[0]
    assert result.lifted == ()
    assert relative_l2(run_file(given, sample), run_file(ours, sample)) < 1e-5


def test_a_qdq_model_that_packs_boxes_beside_scores_is_mended(tmp_path):
    g = Net()
    x = g.Tanh(g.dense(g.input("x", [64, WIDTH]), name="body"))
    boxes = g.Mul(g.MatMul(x, normal(WIDTH, 4), name="boxes"), 100.0)
    model = g.done(g.Concat(boxes, g.Sigmoid(g.dense(x, name="scores")), axis=1, name="packed"))
    given = by_onnx_runtime(model, rows(), tmp_path, op_types_to_quantize=["MatMul", "Concat"])
    result = search(given, rows(), target="rel_l2=0.1,guards=0.1")
    assert any("loses the accuracy by itself" in note for note in result.notes)
    assert "packed_values" in {each.cause for each in result.lifted}
    assert {"body", "scores"} <= result.plan.int8.nodes.keys()


def test_our_own_mixed_onnx_can_be_searched_again(tmp_path):
    _, samples, result = smoothed()
    result.save_onnx(tmp_path / "mixed.onnx")
    again = search(tmp_path / "mixed.onnx", samples, target=INT8["target"])
    assert again.plan.int8.nodes == result.plan.int8.nodes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"symmetric": False}, "zero point other than 0"),
        ({"activation_type": quantization.QuantType.QUInt8}, "works in UINT8"),
        ({"quant_format": quantization.QuantFormat.QOperator}, "with a QLinearConv"),
    ],
)
def test_what_tensorrt_cannot_read_is_refused_with_the_way_to_export_it(tmp_path, options, message):
    with pytest.raises(ModelError, match=f"{message}.*ActivationSymmetric"):
        find(by_onnx_runtime(residual_net(), images(), tmp_path, **options), images())
