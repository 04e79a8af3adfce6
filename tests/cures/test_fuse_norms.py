"""Split-up LayerNorms become one node, and the opset is raised without changing anything else."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from packaging.version import Version

from precbisect.cures import FuseNorms
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.graph.load import load_model
from precbisect.graph.opsets import at_opset
from precbisect.graph.patterns.layer_norm import layer_norms
from tests.helpers.graphs import BOOL, FLOAT, INT64, with_outlier
from tests.helpers.graphs_awkward import CASES
from tests.helpers.graphs_rewritten import (
    SPELLINGS,
    WIDTH,
    Net,
    assert_same_in_fp32,
    assert_sound,
    feed,
    torch_norm,
)
from tests.helpers.plans import without_rewrites
from tests.helpers.searching import holds, in_fp32, kinds, search, surveyed

SHAPE = (2, 4, WIDTH)
SAMPLE, UNSEEN = ({"x": with_outlier(*SHAPE, seed=seed, peak=800)} for seed in (0, 1))


def ops_of(result):
    return [node.op_type for node in result._deliverables.model.nodes.values()]


def assert_fused(model, folder, sample=SAMPLE, unseen=UNSEEN, count=1, builds=False):
    result = search(model, sample)
    assert ops_of(result).count("LayerNormalization") == count
    assert "Sqrt" not in ops_of(result)
    assert in_fp32(result).keys() <= {culprit.name for culprit in result.precautions}
    assert_sound(model, result, unseen, folder, builds)
    assert holds(model, without_rewrites(result.plan), sample, edges="none")


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("has_gain", "has_bias"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_each_spelling_is_fused(spelling, has_gain, has_bias, tmp_path):
    g = Net(14)
    gain, bias = (g.weight(WIDTH) if has else None for has in (has_gain, has_bias))
    assert_fused(g.done(spelling(g, g.input("x", SHAPE), gain, bias)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 11, 13, 18])
def test_a_norm_of_a_norm_at_each_opset(opset, tmp_path):
    g = Net(opset)
    first = SPELLINGS[1](g, g.input("x", SHAPE), g.weight(1, 1, WIDTH), g.weight(WIDTH))
    assert_fused(g.done(torch_norm(g, first)), tmp_path, count=2, builds=opset == 9)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [[1], [1, 2], [0, 2]])
def test_other_axes(axes, tmp_path):
    g = Net(14)
    model = g.done(torch_norm(g, g.input("x", SHAPE), g.weight(4, 1), g.weight(4, 1), axes))
    assert_fused(model, tmp_path, builds=axes == [1])


@pytest.mark.slow
def test_a_norm_in_a_branch_with_unnamed_nodes(tmp_path):
    g, then, otherwise = Net(11), Net(11, name="then"), Net(11, name="else")
    x = g.input("x", SHAPE)
    normed = then.graph((torch_norm(then, x, g.constant(g.weight(WIDTH))), SHAPE))
    for node in normed.node:
        node.ClearField("name")
    other = otherwise.graph((otherwise.Softmax(x), SHAPE))
    model = g.done(g.If(g.input("flag", [], BOOL), then_branch=normed, else_branch=other))
    assert_fused(model, tmp_path, SAMPLE | {"flag": np.array(True)}, UNSEEN | {"flag": np.array(False)})


def test_weights_in_another_file_and_an_op_of_another_domain(tmp_path):
    g = Net(12)
    y = g.dense(torch_norm(g, g.input("x", SHAPE)))
    wide = g.Constant(value=numpy_helper.from_array(g.weight(WIDTH, WIDTH)))
    model = g.done((g.Gelu(g.MatMul(y, wide), domain="com.microsoft"), SHAPE), domains=["com.microsoft"])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, convert_attribute=True)
    assert_fused(tmp_path / "model.onnx", tmp_path)


def test_a_model_that_was_exported_in_fp16(tmp_path):
    g = Net(14)
    x = g.input("x", SHAPE, onnx.TensorProto.FLOAT16)
    model = g.done(torch_norm(g, x, g.weight(WIDTH), g.weight(WIDTH)))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
        )
    result = search(model, {"x": SAMPLE["x"].astype(np.float16)})
    assert kinds(result) == ["fuse_norms"]
    assert not in_fp32(result)


def _near_miss(g, x, flaw):
    centred = g.Sub(x, g.ReduceMean(x, axes=[1 if flaw == "mean of another axis" else -1]))
    variance = g.ReduceMean(g.Pow(centred, 4.0 if flaw == "fourth power" else 2.0), axes=[-1])
    if flaw == "unbiased":
        variance = g.Mul(variance, WIDTH / (WIDTH - 1))
    root = g.Add(g.Sqrt(variance), 0.1) if flaw == "epsilon outside" else g.Sqrt(g.Add(variance, 0.1))
    y = g.Div(x if flaw == "not centred" else centred, root)
    return [y, *{"variance is an output": [variance], "centred is read": [g.Abs(centred)]}.get(flaw, [])]


FLAWS = ("mean of another axis", "fourth power", "unbiased", "epsilon outside", "not centred")


@pytest.mark.parametrize("flaw", [None, *FLAWS, "variance is an output", "centred is read"])
def test_near_misses_are_left_alone(flaw):
    g = Net()
    model = g.done(*_near_miss(g, g.input("x", SHAPE), flaw))
    # The Abs is only there for one of them.
    if flaw != "centred is read":
        del model.graph.node[-1]
    assert len(layer_norms(load_model(model))) == (flaw is None)


@pytest.mark.slow
@pytest.mark.parametrize("gain", [None, (4, 1), (WIDTH,)], ids=str)
@pytest.mark.parametrize("length", ["length", None])
def test_a_norm_over_a_dynamic_axis_is_not_fused_whatever_the_annotations_say(gain, length):
    g = Net(14)
    scaled = g.Mul(g.input("x", [4, length]), 400.0)
    model = g.done(torch_norm(g, scaled, gain and g.weight(*gain)))
    model.graph.value_info.append(helper.make_tensor_value_info(scaled, FLOAT, [4, WIDTH]))
    result = search(model, feed(model, length=WIDTH))
    assert not kinds(result)
    assert holds(model, result.plan, feed(model, 1, length=1 if gain == (WIDTH,) else 20))


def test_a_saved_rewrite_that_rests_on_an_annotation_still_applies():
    g = Net()
    x = g.Reshape(g.input("x", SHAPE), g.input("sizes", [3], INT64))
    source = g.done((torch_norm(g, x), SHAPE))
    source.graph.value_info.append(helper.make_tensor_value_info(x, FLOAT, SHAPE))
    model, sample = load_model(source), SAMPLE | {"sizes": np.array(SHAPE)}
    assert not list(FuseNorms.offer(model, surveyed(source, sample), {}))
    saved = FuseNorms(norms=(source.graph.node[-1].name,), finding=Finding("", Fault.GIVEN))
    assert_same_in_fp32(model, saved.apply(model), sample)


CHANGED_OPS = {
    "Softmax": (11, [], {}),
    "LogSoftmax": (11, [], {"axis": 2}),
    "Squeeze": (11, [], {"axes": [0]}),
    "Resize": (10, [[1, 1, 1.5, 2.5]], {"mode": "linear"}),
    "Upsample": (9, [[1, 1, 1.5, 2]], {}),
    "RoiAlign": (10, [[[0.0, 0, 4, 4]], [0]], {"output_height": 2}),
    "Pad": (9, [], {"pads": [0, 0, 1, 1] * 2, "value": 2.0}),
    "Scatter": (9, [np.zeros((1, 1, 1, 1), np.int64), np.ones((1, 1, 1, 1))], {}),
}


@pytest.mark.parametrize("op_type", CHANGED_OPS)
def test_an_op_whose_meaning_changed_keeps_its_result_and_its_id(op_type):
    opset, inputs, attributes = CHANGED_OPS[op_type]
    g = Net(opset)
    y = g.op(op_type, "it", g.input("x", [1, 4, 6, 6]), *inputs, **attributes)
    rank = 3 if op_type == "Squeeze" else 4
    source = g.done((y, [None] * rank), (g.Neg(y), [None] * rank))
    model = load_model(source)
    raised = at_opset(model, 17)
    assert model.nodes.keys() <= raised.nodes.keys()
    assert_same_in_fp32(model, raised, feed(source))


@pytest.fixture
def old_converter(monkeypatch):
    """Before 1.24, onnx gave Resize no modes and left Hardmax as it was."""
    convert = onnx.version_converter.convert_version

    def carelessly(model, version):
        if any(node.op_type == "Hardmax" for node in model.graph.node):
            return onnx.ModelProto.FromString(model.SerializeToString())
        raised = convert(model, version)
        for node in (node for node in raised.graph.node if node.op_type == "Resize"):
            kept = [attribute for attribute in node.attribute if attribute.name == "mode"]
            del node.attribute[:]
            node.attribute.extend(kept)
        return raised

    monkeypatch.setattr(onnx.version_converter, "convert_version", carelessly)


@pytest.mark.parametrize(
    ("op_type", "opset", "scales", "mode"),
    [
        ("Resize", 10, [1.5, 2.5], "linear"),
        ("Resize", 10, [0.7, 2.5], "linear"),
        ("Resize", 10, [0.5, 1.7], "nearest"),
        ("Upsample", 9, [2, 1.7], "linear"),
        ("Upsample", 9, [2, 1.7], "nearest"),
    ],
)
def test_resizing_keeps_its_meaning_with_any_converter(op_type, opset, scales, mode, old_converter):
    g = Net(opset)
    y = g.op(op_type, "it", g.input("x", [1, 4, 6, 6]), [1, 1, *scales], mode=mode)
    model = load_model(source := g.done((y, [None] * 4)))
    assert_same_in_fp32(model, at_opset(model, 17), feed(source))


@pytest.mark.parametrize("axis", [{}, {"axis": 1}, {"axis": 2}, {"axis": -1}], ids=str)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_hardmax_is_raised_exactly_or_not_at_all(axis, is_old, request):
    if is_old:
        request.getfixturevalue("old_converter")
    g = Net(11)
    model = load_model(g.done(g.Hardmax(g.input("x", SHAPE), **axis)))
    spans_axes = axis.get("axis", 1) == 1
    if spans_axes and (is_old or Version(onnx.__version__) < Version("1.24")):
        with pytest.raises(RewriteNotApplicable, match="spans several axes"):
            at_opset(model, 17)
    else:
        assert_same_in_fp32(model, at_opset(model, 17), SAMPLE)


def test_the_opset_is_not_raised_under_a_resize_that_may_shrink():
    g = Net(10)
    model = g.done((g.Resize(torch_norm(g, g.input("x", SHAPE)), g.input("scales", [3])), [None] * 3))
    with pytest.raises(RewriteNotApplicable, match="scales of 'graph/Resize1' are computed"):
        list(FuseNorms.offer(load_model(model), None, {}))


@pytest.mark.parametrize("name", ["ir_version_3", "if_inside_loop_inside_if", "default_domain_by_name"])
def test_awkward_graphs_can_be_raised(name):
    case = CASES[name]()
    case.model.opset_import[0].version = min(case.model.opset_import[0].version, 16)
    model = load_model(case.model)
    assert_same_in_fp32(model, at_opset(model, 17), case.sample)


def test_a_plugins_function_must_mean_the_same_in_the_new_opset():
    def with_plugin(op_type):
        g, imports = Net(11), [helper.make_opsetid("", 11)]
        body = [helper.make_node(op_type, ["a"], ["b"])]
        function = helper.make_function("trt", "Mine", ["a"], ["b"], body, imports)
        y = g.Mine(g.input("x", SHAPE), domain="trt")
        return load_model(g.done((y, SHAPE), domains=["trt"], functions=[function]))

    assert_same_in_fp32(model := with_plugin("Sin"), at_opset(model, 17), SAMPLE)
    with pytest.raises(RewriteNotApplicable, match="Softmax in its function 'Mine'"):
        at_opset(with_plugin("Softmax"), 17)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opset", "inputs", "attributes", "why"),
    [
        (11, [np.zeros(0)], {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}, "cannot be raised"),
        (10, [], {}, "runtimes disagree"),
    ],
)
def test_where_the_opset_cannot_be_raised_the_pins_stay(opset, inputs, attributes, why):
    g = Net(opset)
    model = g.done(g.Resize(torch_norm(g, g.input("x", SHAPE)), *inputs, [1, 1, 0.7], **attributes))
    result = search(model, SAMPLE)
    assert not kinds(result)
    assert "Pow" in in_fp32(result).values()
    assert why in " ".join(str(result).split())
