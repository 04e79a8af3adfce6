"""What the backend asks of TensorRT's parser and builder. TensorRT-RTX's real ones need no GPU."""

import os
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper

from precbisect import BuildOptions
from precbisect.backends import cuda
from precbisect.backends.base import Setup, Variant
from precbisect.backends.tensorrt import builder, phases
from precbisect.backends.tensorrt.backend import RTX, TensorRT
from precbisect.backends.tensorrt.constraints import copy_shared_constants
from precbisect.backends.tensorrt.runtime import eager_context
from precbisect.backends.trtexec.layers import list_layers
from precbisect.common.signature import ShapeRange
from precbisect.graph.load import load_model
from precbisect.graph.model import Model
from precbisect.graph.parsing import options_for, unparsed_nodes
from precbisect.graph.writing import with_weights
from precbisect.precision.shaping import shape_inputs
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import BOOL, INT64, Builder, broken_norm, normal
from tests.helpers.graphs_rewritten import shared_epsilon
from tests.helpers.rtx import parse


def with_shape_inputs():
    g = Builder()
    rows = g.op("Gather", "rows", normal(100, 8), g.input("ids", [4], INT64))
    size = g.op("Reshape", "flat", g.input("size", [1, 2], INT64), [2])
    y = g.op("Slice", "cut", g.op("Reshape", "fold", rows, size), [0], g.input("end", [1], INT64), [0])
    return load_model(g.model(g.op("Where", "choose", g.input("flag", [], BOOL), y, 0.0)))


def test_the_shape_inputs_are_those_of_the_real_parser(trt):
    model = with_shape_inputs()
    parsed = parse(trt, with_weights(model.proto, model.weights))
    inputs = map(parsed.network.get_input, range(parsed.network.num_inputs))
    assert shape_inputs(model) == tuple(t.name for t in inputs if t.is_shape_tensor) == ("size", "end")


@pytest.mark.slow
def test_a_build_takes_a_shape_input_of_rank_2_reports_phases_and_writes_no_idle_cache(trt, tmp_path):
    model, heard = with_shape_inputs(), []
    values = {"size": ShapeRange((2, 16), (2, 16), (2, 16)), "end": ShapeRange((1,), (1,), (2,))}
    options = BuildOptions(timing_cache=str(tmp_path / "cache"))
    with closing(TensorRT(RTX, Setup(progress=heard.append))) as backend:
        backend.build(model, Variant(decide(model, ()), options, {}, (), values), tmp_path / "engine")
    assert [path.name for path in tmp_path.iterdir()] == ["engine"]
    assert "is not used" in heard[0]
    assert heard[1].startswith("TensorRT: ")


def test_phases_show_the_outer_steps_and_do_not_flood(monkeypatch):
    heard, now = [], SimpleNamespace(seconds=0)
    monkeypatch.setattr(phases, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monitor = phases.Phases(heard.append)
    for name, parent in (("Building", None), ("Costs", "Building"), ("Kernel", "Costs")):
        monitor.phase_start(name, parent, 5)
    now.seconds = 10
    assert monitor.step_complete("Costs", 1)
    assert heard == ["TensorRT: Building (1/5)", "TensorRT: Building (1/5) > Costs (3/5)"]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "named"), [((7, 5), ["SM75"]), ((8, 9), []), (None, [])])
def test_a_turing_gpu_is_named_to_the_builder(trt, monkeypatch, capability, named):
    monkeypatch.setattr(cuda, "compute_capability", lambda: capability)
    model = load_model(broken_norm()[0])
    parsed = parse(trt, with_weights(*typed_graph(model, decide(model, ["square", "mean"]))))
    config = builder.configure(trt, parsed.maker, BuildOptions())
    assert [config.get_compute_capability(n).name for n in range(config.num_compute_capabilities)] == named
    assert parsed.maker.build_serialized_network(parsed.network, config) is not None


def test_kernels_are_specialised_before_the_first_run(trt):
    # Only a GPU can load an engine.
    engine = SimpleNamespace(create_runtime_config=SimpleNamespace, create_execution_context=vars)
    context, _ = eager_context(trt, engine)
    [(name, strategy)] = context.items()
    assert hasattr(trt.IRuntimeConfig, name)
    assert strategy.name == "EAGER"


@pytest.mark.skipif(sys.platform != "linux", reason="the wheel's layout is Linux's")
def test_polygraphy_is_shown_the_cuda_13_runtime_from_pip(tmp_path, monkeypatch):
    folder = tmp_path / "nvidia" / "cu13" / "lib"
    folder.mkdir(parents=True)
    (folder / "libcudart.so.13").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    for driver, searched in (("12.8", "/own"), ("13.0", f"/own:{folder}"), ("13.1", f"/own:{folder}")):
        monkeypatch.setattr(cuda, "driver_version", lambda driver=driver: driver)
        cuda.expose_runtime_wheel()
        assert os.environ["LD_LIBRARY_PATH"] == searched


@pytest.mark.parametrize(
    ("op_type", "domain", "inputs", "attributes", "is_taken"),
    [
        ("SkipLayerNormalization", "com.microsoft", ["x", "x", normal(8)], {}, False),
        ("FastGelu", "com.microsoft", ["x"], {}, False),
        ("Attention", "com.microsoft", ["x", normal(8, 24), normal(24)], {"num_heads": 2}, False),
        ("Gelu", "com.microsoft", ["x"], {}, True),
        ("Det", "", ["x"], {}, False),
        ("Softmax", "", ["x"], {}, True),
    ],
)
def test_unparsed_nodes_are_those_that_the_real_parser_refuses(
    trt, op_type, domain, inputs, attributes, is_taken
):
    g = Builder()
    g.input("x", [1, 8, 8])
    proto = g.model(g.op(op_type, "odd", *inputs, domain=domain, **attributes), domains=["com.microsoft"])
    assert [node.id for node in unparsed_nodes(load_model(proto), rtx=True)] == ([] if is_taken else ["odd"])
    assert parse(trt, proto).is_parsed == is_taken


def test_plugins_and_functions_take_their_ops_off_the_list(tmp_path):
    g, body = Builder(), Builder("body")
    inner = body.graph((body.op("Mine", "inner", "x", domain="me"), [4]))
    value = g.input("x", [4])
    for op_type in ("Theirs", "EfficientNMS_TRT", "Kept"):
        value = g.op(op_type, op_type, value, domain="me")
    other = Builder("other")
    y = g.op(
        "If",
        "if",
        g.constant(True),
        then_branch=inner,
        else_branch=other.graph(other.op("Abs", "abs", value)),
    )
    relu = [helper.make_node("Relu", ["a"], ["b"])]
    kept = helper.make_function("me", "Kept", ["a"], ["b"], relu, [helper.make_opsetid("", 17)])
    model = load_model(g.model((y, [4]), domains=["me"], functions=[kept]), ["Kept"])
    (tmp_path / "lib.so").write_bytes(b"\0Theirs\0")
    assert [node.op_type for node in unparsed_nodes(model)] == ["Theirs", "Mine"]
    assert [node.op_type for node in unparsed_nodes(model, [tmp_path / "lib.so"])] == ["Mine"]
    assert unparsed_nodes(model, [tmp_path / "on another host.so"]) == []
    assert options_for(model, BuildOptions()) == BuildOptions()


def test_strong_typing_is_stood_in_for_where_a_builder_lacks_it():
    def module(**network_flags):
        return SimpleNamespace(
            BuilderFlag=SimpleNamespace(FP16=0),
            ILayer=SimpleNamespace(precision=None),
            NetworkDefinitionCreationFlag=SimpleNamespace(**network_flags),
        )

    typed = BuildOptions(strongly_typed=True)
    assert [builder.route_of(module(), each) for each in (BuildOptions(), typed)] == ["constraints", "held"]
    assert builder.route_of(module(STRONGLY_TYPED=1), typed) == "typed"


def test_a_typed_graph_is_held_to_its_types_but_for_its_casts():
    model = load_model(broken_norm()[0])
    held = builder.Constraints.of_types(
        Model(model.identity, *typed_graph(model, decide(model, ["square", "mean"])))
    )
    assert (held.fp32, held.fp16) == ({"square", "mean"}, {"shift", "root", "scale", "head"})


def test_a_shared_constant_reaches_its_readers_with_no_shuffle_between():
    trt = pytest.importorskip(RTX)
    parsed = parse(trt, shared_epsilon()[0])
    layers = [parsed.network.get_layer(index) for index in range(parsed.network.num_layers)]
    made = {layer.get_output(0).name: layer for layer in copy_shared_constants(trt, parsed.network, layers)}
    epsilons = [made[layer.get_input(1).name] for layer in layers if layer.name.startswith("graph/Add")]
    assert len(made) == 2
    assert [tuple(each.shape) for each in epsilons] == [(1, 16, 1)] * 2
    for each in epsilons:
        np.testing.assert_allclose(each.weights, np.linspace(1e-12, 2e-12, 16), rtol=1e-6)
    assert parsed.maker.build_serialized_network(parsed.network, parsed.maker.create_builder_config())


@pytest.mark.parametrize(("version", "is_held"), [("8.6.1", False), ("10.3.0", True), ("", True)])
def test_trtexec_holds_no_transpose_to_fp32_on_tensorrt_8(version, is_held):
    pins = frozenset({"graph/Div2", "graph/Transpose1"})
    layers = list_layers(load_model(shared_epsilon()[0]), pins, frozenset(), version)
    assert layers.precisions.keys() == (pins if is_held else {"graph/Div2"})
