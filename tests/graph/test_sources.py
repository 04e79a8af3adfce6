"""The forms in which a model arrives and leaves: external data, objects in memory, plugins."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import numpy_helper

from precbisect import Plugins
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.errors import ModelError
from precbisect.graph import writing
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import Builder, broken_norm, names, normal, rms_norm, with_outlier
from tests.helpers.graphs_awkward import CASES, NORM, SHAPE, function
from tests.helpers.searching import find

SAMPLE = broken_norm()[1]


def save_external(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"location": f"{path.name}.data", "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def assert_holds_the_rounded_head(path):
    onnx.checker.check_model(path, full_check=True)
    expected = numpy_helper.to_array(broken_norm()[0].graph.initializer[-1]).astype(np.float16)
    found = numpy_helper.to_array(onnx.load(path).graph.initializer[-1])
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    path = save_external(broken_norm()[0], tmp_path / "my modèl" / "m.onnx", all_tensors_to_one_file=one_file)
    result = find(path, SAMPLE)
    assert names(result) == NORM
    result.save_onnx(tmp_path / "mixed.onnx")
    assert_holds_the_rounded_head(tmp_path / "mixed.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["constants_in_nodes", "body_that_returns_a_constant", "loop_with_carried_state"]
)
def test_external_data_in_attributes_and_bodies(tmp_path, name):
    case = CASES[name]()
    assert names(find(save_external(case.model, tmp_path / "m.onnx"), case.sample)) == case.culprits


def test_external_data_behind_a_hub_caches_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    save_external(broken_norm()[0], blobs / "m.onnx")
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "0a1b"), ("m.onnx.data", "2c3d")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert names(find(snapshot / "m.onnx", SAMPLE)) == NORM


def test_a_large_model_is_written_with_its_data_beside_its_source(tmp_path, monkeypatch):
    name = "mixed.onnx"
    monkeypatch.setattr(writing, "SINGLE_FILE_BYTES", 0)
    source = save_external(broken_norm()[0], tmp_path / "m.onnx")
    result = find(source, SAMPLE)
    for _ in range(2):
        result.save_onnx(tmp_path / name)
        assert_holds_the_rounded_head(tmp_path / name)
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "m.onnx.data", name, f"{name}.data"}
    if name != source.name:
        assert load_model(source).identity == result.plan.model


def test_a_graphsurgeon_graph_is_left_unchanged():
    graph = gs.import_onnx(broken_norm()[0])
    before = gs.export_onnx(graph)
    assert names(find(graph, SAMPLE)) == NORM
    assert gs.export_onnx(graph) == before


def test_metadata_survives_the_rewrite(tmp_path):
    model, _ = broken_norm()
    model.metadata_props.add(key="labels", value="cat,dog")
    model.graph.node[0].metadata_props.add(key="origin", value="line 7")
    find(model, SAMPLE).save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert model.metadata_props[0] in mixed.metadata_props
    assert next(node for node in mixed.graph.node if node.name == "square") == model.graph.node[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "domain", "named"),
    [("Act_TRT", "local", []), ("Act", "trt.plugins", []), ("Act", "local", ["Act"])],
)
def test_a_function_that_stands_for_a_plugin_is_not_inlined(tmp_path, name, domain, named):
    g = Builder()
    y = rms_norm(
        g, g.op("Plain", "plain", g.op(name, "plugin", g.input("x", SHAPE), domain=domain), domain="local")
    )
    functions = [
        function(name, lambda body, x: body.op("Mul", "scale", x, normal(*SHAPE).clip(1, 1.1)), domain),
        function("Plain", lambda body, x: body.op("Abs", "abs", x)),
    ]
    model = g.model((y, SHAPE), domains={"local", domain}, functions=functions)
    result = find(model, SAMPLE, plugins=Plugins(functions=named))
    assert (names(result), result.plan.model.plugin_ops) == (NORM, (name,))
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    onnx.checker.check_model(mixed, full_check=True)
    assert [kept.name for kept in mixed.functions] == [name]
    assert [node.op_type for node in mixed.graph.node if node.domain] == [name]


def with_plugin():
    g = Builder()
    y = rms_norm(g, g.op("Mystery_TRT", "plugin", g.op("Abs", "abs", g.input("x", SHAPE))))
    return g.model((y, SHAPE))


def test_an_op_that_onnx_runtime_lacks_is_named_with_the_ways_out():
    with pytest.raises(ModelError, match=r"Mystery_TRT.*custom-op library.*tensorrt backend"):
        find(with_plugin(), SAMPLE)


def test_types_are_known_past_a_plugin_and_its_recorded_outputs_stand_in_for_it():
    model = load_model(with_plugin())
    assert model.pinnable == {"abs", "square", "mean", "shift", "root", "scale"}
    typed = with_weights(*typed_graph(model, decide(model, ())))
    assert next(node.input for node in typed.graph.node if node.name == "plugin") == ["abs_out__fp32"]
    sample = SAMPLE | {"plugin_out": with_outlier(*SHAPE)}
    errors = [Interpreter(model).run(sample, decide(model, pins))["scale_out"].max() for pins in ((), NORM)]
    assert errors == pytest.approx([0, 8], abs=0.01)


@pytest.mark.slow
def test_a_custom_op_library():
    extensions = pytest.importorskip("onnxruntime_extensions")
    g = Builder()
    _, positive = g.op(
        "NegPos", "custom", g.input("x", SHAPE), outputs=["neg", "pos"], domain="ai.onnx.contrib"
    )
    model = g.model((rms_norm(g, positive), SHAPE), domains=["ai.onnx.contrib"])
    with pytest.raises(ModelError, match="NegPos"):
        find(model, SAMPLE)
    assert names(find(model, SAMPLE, plugins=Plugins(onnxruntime=[extensions.get_library_path()]))) == NORM
