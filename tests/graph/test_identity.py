"""Saved plans hold node ids and model hashes, so the literals here must never change."""

import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import helper, numpy_helper

from precbisect.graph.load import load_model
from tests.helpers.graphs import FLOAT, Builder, broken_norm
from tests.helpers.graphs_awkward import CASES

NORM = ["square", "mean", "shift", "root", "scale"]
DERIVED = ["Pow_square_out", "ReduceMean_mean_out", "Add_shift_out", "Sqrt_root_out", "Div_scale_out"]
IDS = {
    "unnamed_nodes": DERIVED,
    "duplicate_names": DERIVED,
    "if_with_captured_tensor": ["abs", "neg", *NORM, "if", "after"],
    "branches_that_share_names_and_a_weight": [
        *(f"if/{side}_branch/{name}" for side in ("else", "then") for name in (*DERIVED, "Mul_gain_out")),
        "if",
    ],
    "function_called_twice_from_a_function": [
        *(f"block/{call}/{name}" for call in ("first", "second") for name in NORM),
        "block/sum",
    ],
    "function_with_a_branch_called_twice": [
        *(f"{call}/{name}" for call in "ab" for name in ("neg", *NORM, "if")),
        "sum",
    ],
}


@pytest.mark.parametrize("name", IDS)
def test_node_ids(name):
    assert list(load_model(CASES[name]().model).nodes) == IDS[name]


def test_a_derived_id_never_takes_a_real_name():
    g = Builder()
    y = g.op("Abs", "Neg_y", g.op("Neg", "", g.input("x", [1]), outputs=["y"])[0])
    assert list(load_model(g.model(y)).nodes) == ["Neg_y_2", "Neg_y"]


def test_ids_do_not_depend_on_the_order_of_functions():
    name = "function_called_twice_from_a_function"
    model = CASES[name]().model
    model.functions.reverse()
    assert list(load_model(model).nodes) == IDS[name]


def hashes(model):
    identity = load_model(model).identity
    return identity.graph_sha256, identity.sha256


def fixed_model():
    """No random numbers, and every kind of thing that the hashes cover."""
    model = CASES["function_with_an_attribute_called_in_a_loop"]().model
    model.graph.initializer.append(helper.make_tensor("large", FLOAT, [512], range(512)))
    model.graph.initializer.append(helper.make_tensor("words", onnx.TensorProto.STRING, [2], [b"a", b"bc"]))
    return model


def test_hashes():
    assert hashes(fixed_model()) == (
        "c980ca6838e0e0d4749e938943542b883bb5a6b09b3b47c311af8788b46f00ab",
        "7845caffffaf496b233457dcf8094b1bfd593626c14d686130c1095966a26c5f",
    )


def reorder(model):
    for items in (model.graph.node, model.graph.initializer):
        items.reverse()


def annotate(model):
    model.producer_name, model.graph.name, model.graph.node[0].doc_string = "other", "other", "other"
    model.opset_import.add(domain="unused", version=1)
    model.CopyFrom(onnx.shape_inference.infer_shapes(model))


def store_as_floats(model):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, FLOAT, tensor.dims, numpy_helper.to_array(tensor)))


def pass_through_graphsurgeon(model):
    model.CopyFrom(gs.export_onnx(gs.import_onnx(model).cleanup().toposort()))


@pytest.mark.parametrize("change", [reorder, annotate, store_as_floats, pass_through_graphsurgeon])
def test_the_hashes_survive_what_tools_change_in_passing(change):
    model, _ = broken_norm()
    change(model)
    assert hashes(model) == hashes(broken_norm()[0])


def test_the_hashes_survive_external_data(tmp_path):
    onnx.save(broken_norm()[0], tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert hashes(tmp_path / "m.onnx") == hashes(broken_norm()[0])


@pytest.mark.parametrize("index", [1, 2])
def test_retraining_changes_only_the_full_hash(index):
    model, _ = broken_norm()
    before, tensor = hashes(model), model.graph.initializer[index]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 2, tensor.name))
    after = hashes(model)
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.functions[0].node[-2], "op_type", "Mul"),
        lambda model: setattr(model.graph.node[0], "name", "other"),
        lambda model: setattr(model.graph.node[0].attribute[0].g.node[-1].attribute[0], "f", 0.25),
        lambda model: model.functions[0].node[-2].input.reverse(),
        lambda model: model.graph.initializer[-2].dims.append(1),
    ],
)
def test_a_change_to_the_graph_changes_both_hashes(change):
    model = fixed_model()
    change(model)
    assert not set(hashes(model)) & set(hashes(fixed_model()))
