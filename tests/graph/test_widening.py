"""FP16 and mixed models give the plan that their FP32 source does, and stale annotations change nothing."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from precbisect import NotRunWarning, build_engine, export_plan, verify_plan
from precbisect.backends import sessions
from precbisect.backends.base import Setup
from precbisect.backends.reference import Reference, run_reference
from precbisect.graph import protos
from precbisect.graph.annotations import declared_tensors
from precbisect.graph.load import load_model
from precbisect.graph.widening import was_widened, weights_rounded_to
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import (
    FLOAT,
    Builder,
    blamed,
    broken_norm,
    ends,
    names,
    normal,
    rms_norm,
    with_outlier,
)
from tests.helpers.graphs_awkward import CASES, SHAPE
from tests.helpers.searching import find

HALF = TensorProto.FLOAT16
# These hold FP32 for which FP16 is no valid type, or have 16-bit values of their own.
NOT_CONVERTIBLE = {
    *("resize_scales", "resize_scales_at_opset_10", "upsample_at_opset_9", "non_max_suppression"),
    *("float_range", "constants_in_nodes", "type_attributes", "authors_casts", "half_inputs_and_outputs"),
}


def converted(source, to=HALF):
    """The model with every FP32 type and tensor in 16 bits."""
    model = protos.copy_of(source)
    for tensor in protos.all_tensors(model):
        if tensor.data_type == FLOAT:
            values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(to))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for declared in declared_tensors(model):
        if declared.elem_type == FLOAT:
            declared.elem_type = to
    for node in protos.nodes_with_functions(model):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == FLOAT:
                attribute.i = to
    return model


def own_names(result):
    return sorted(name for name in names(result) if not name.endswith("__edge"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_CONVERTIBLE])
def test_an_fp16_model_gives_the_plan_of_its_source(name, tmp_path):
    case = CASES[name]()
    half = converted(case.model)
    result = find(half, case.sample)
    assert result.target_met
    assert [name for name in own_names(result) if name in blamed(result)] == sorted(case.culprits)
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    onnx.checker.check_model(mixed, full_check=True)
    constants = {tensor.name for tensor in half.graph.initializer} & {i.name for i in half.graph.input}
    kept = [end for end in ends(half) if end[0] not in constants and end[1].HasField("tensor_type")]
    assert [end for end in kept if end not in ends(mixed)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_our_own_mixed_model_gives_the_same_plan_again(name, tmp_path):
    case = CASES[name]()
    first = find(case.model, case.sample)
    first.save_onnx(tmp_path / "mixed.onnx")
    again = find(tmp_path / "mixed.onnx", case.sample)
    assert again.target_met
    # The author's own Cast from 16 bits goes with the others.
    assert set(own_names(again)) - {"up"} == set(names(first)) - {"up"}


def test_the_reference_of_an_fp16_model_does_not_overflow():
    model, sample = broken_norm()
    half = load_model(converted(model))
    (wide,) = run_reference(half, [{"x": sample["x"].astype(np.float16)}], Setup())
    (exact,) = run_reference(load_model(model), [sample], Setup())
    assert wide["head_out"].dtype == np.float16
    np.testing.assert_allclose(wide["head_out"], exact["head_out"], atol=5e-3)
    assert set(half.nodes) - set(load_model(model).nodes) == {"x__edge", "head_out__edge"}


@pytest.mark.parametrize(("pins", "edge"), [((), "Identity"), (("first", "last"), "Cast")])
def test_no_cast_from_fp16_to_fp16_is_left_at_the_edges(pins, edge):
    g = Builder()
    model = load_model(converted(g.model(g.op("Neg", "last", g.op("Abs", "first", g.input("x", SHAPE))))))
    mixed = with_weights(*typed_graph(model, decide(model, pins)))
    assert [node.op_type for node in mixed.graph.node] == [edge, "Abs", "Neg", edge]
    x = normal(*SHAPE).astype(np.float16)
    session = sessions.cpu_session(mixed.SerializeToString(), sessions.session_options(()))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], -np.abs(x), strict=True)


@pytest.mark.slow
def test_external_fp16_weights_and_a_saved_plan(tmp_path):
    model, sample = broken_norm()
    path = tmp_path / "half.onnx"
    onnx.save(converted(model), path, save_as_external_data=True, location="half.data")
    result = find(path, sample)
    assert result.plan.model.sha256 == load_model(converted(model)).identity.sha256
    assert result.plan.model.sha256 != load_model(model).identity.sha256
    assert verify_plan(path, result.plan, sample, backend="emulator").target_met
    assert [array.dtype for array in load_model(path).weights.values()] == [np.float32]
    pytest.importorskip("tensorrt_rtx")
    with pytest.warns(NotRunWarning):
        build_engine(path, result.plan, tmp_path / "model.engine")
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


def test_bf16_inside_a_model_and_type_attributes():
    g, narrow = Builder(), TensorProto.BFLOAT16
    y = rms_norm(g, g.op("Identity", "down", g.input("x", SHAPE)))
    half = numpy_helper.from_array(np.float32([0.5]))
    filled = g.op("ConstantOfShape", "fill", g.op("Shape", "shape", y), value=half)
    total = g.op("Sum", "sum", y, filled, g.op("EyeLike", "eye", y, dtype=FLOAT))
    model = converted(g.model(g.op("Cast", "up", total, to=FLOAT)), narrow)
    model.graph.node[0].CopyFrom(helper.make_node("Cast", ["x"], ["down_out"], "down", to=narrow))
    model.graph.node[-1].attribute[0].i = FLOAT
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.elem_type = FLOAT
    assert names(find(model, {"x": with_outlier(*SHAPE)})) == ["square", "mean"]
    assert weights_rounded_to(load_model(model)) == ("BF16",)


def test_what_was_rounded_is_known_and_an_old_verdict_is_not_passed_on(tmp_path):
    model, sample = broken_norm()
    assert (was_widened(load_model(model)), weights_rounded_to(load_model(model))) == (False, ())
    find(model, sample).save_onnx(mixed := tmp_path / "mixed.onnx")
    assert (was_widened(load_model(mixed)), weights_rounded_to(load_model(mixed))) == (True, ("FP16",))
    export_plan(mixed, find(mixed, sample).plan, tmp_path / "out")
    (path,) = (tmp_path / "out").glob("*fp32*.onnx")
    assert "precbisect.verdict" not in [entry.key for entry in onnx.load(path).metadata_props]
    assert (was_widened(load_model(path)), weights_rounded_to(load_model(path))) == (False, ("FP16",))


def test_an_fp16_output_that_cannot_hold_its_value_is_noted():
    g = Builder()
    x = g.input("x", [2])
    model = load_model(converted(g.model(g.op("Mul", "square", x, x), g.op("Neg", "neg", x))))
    with closing(Reference(model, Setup())) as reference:
        (outputs,) = reference.run([{"x": np.float16([2, 300])}])
    assert outputs["square_out"].tolist() == [4, 90_000]
    assert list(outputs) == ["square_out", "neg_out"]
    assert reference.overflowing_outputs == {"square_out": 90_000}


@pytest.mark.slow
@pytest.mark.parametrize("stale", [HALF, TensorProto.DOUBLE, TensorProto.INT64])
def test_a_leftover_annotation_changes_nothing(stale):
    model, sample = broken_norm()
    clean = find(model, sample)
    for name in ("square_out", "scale_out", model.graph.initializer[0].name):
        model.graph.value_info.append(helper.make_tensor_value_info(name, stale, None))
    result = find(model, sample)
    assert (names(result), result.plan.model) == (names(clean), clean.plan.model)
    assert not was_widened(load_model(model))


@pytest.mark.slow
@pytest.mark.parametrize("symbol", ["?", "None", "-1", "unk", "*"])
def test_axes_named_as_unknown_are_not_tied(symbol, tmp_path):
    g = Builder()
    y = g.op("Conv", "conv", g.input("x", [symbol, 3, symbol, symbol]), normal(4, 3, 1, 1))
    model = g.model((y, [symbol, 4, symbol, symbol]))
    result = find(model, [normal(1, 3, 8, width) for width in (12, 20)])
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert {dim.dim_param for tensor in declared_tensors(mixed) for dim in tensor.shape.dim} == {""}
    if symbol == "?":
        pytest.importorskip("tensorrt_rtx")
        with pytest.warns(NotRunWarning):
            build_engine(model, result.plan, tmp_path / "model.engine")
