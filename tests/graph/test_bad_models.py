"""A bad model gets an error that names the file, the fact and the fix."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from precbisect import PrecbisectError, find_culprit_layers
from precbisect.errors import ModelError
from precbisect.graph.load import load_model
from precbisect.graph.reading import MAX_SUBGRAPH_DEPTH
from tests.helpers.graphs import BOOL, Builder, broken_norm
from tests.helpers.graphs_awkward import CASES, SHAPE, choose, function

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0a1b\nsize 12345\n"
WHOLE = broken_norm()[0].SerializeToString()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "bad.onnx"


def assert_refused(path, pattern):
    with pytest.raises(ModelError, match=pattern) as caught:
        find_culprit_layers(path, backend="emulator")
    assert path.name in str(caught.value)


def assert_model_refused(model, path, pattern):
    path.write_bytes(model.SerializeToString())
    assert_refused(path, pattern)


def test_a_missing_file_and_a_folder(path):
    assert_refused(path, r"Cannot read the model.*Check the path")
    assert_refused(path.parent, r"Cannot read the model.*Check the path")


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "is truncated"),
        (WHOLE[:2], "is truncated"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "is not ONNX"),
        (b"PK\x03\x04" + bytes(64), "is not ONNX"),
        (WHOLE.replace(b"square_out", b"squ\xffre_out"), "is not UTF-8"),
    ],
    ids=["empty", "half", "start", "lfs", "html", "zip", "text"],
)
def test_a_file_that_is_no_model(path, content, pattern):
    path.write_bytes(content)
    assert_refused(path, pattern)


def test_an_object_that_is_no_model():
    with pytest.raises(ModelError, match=r"The model is a dict\. Pass a path"):
        find_culprit_layers({}, backend="emulator")


def external(path, **where):
    """Save the model with external data, then change where it says that the data is."""
    onnx.save(broken_norm()[0], path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[-1].external_data:
        entry.value = where.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path.with_name("weights.bin")


def test_missing_external_data(path):
    external(path).unlink()
    assert_refused(path, r"'weights\.bin'.*Put that file beside the model")


@pytest.mark.parametrize(
    ("content", "pattern"), [(b"", "that file has 0"), (bytes(100), "16,384, but that file has 100")]
)
def test_truncated_external_data(path, content, pattern):
    external(path).write_bytes(content)
    assert_refused(path, pattern)


def test_external_data_that_is_an_lfs_pointer(path):
    external(path).write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match=r"weights\.bin' is a Git LFS pointer"):
        load_model(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(path, tmp_path, way):
    outside = tmp_path / "weights.bin"
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    data = external(path, location=location)
    data.rename(outside)
    if way == "link":
        data.symlink_to(outside)
    assert_refused(path, "outside the model's folder")


@pytest.mark.parametrize(
    "where", [{"offset": "-4"}, {"offset": "many"}, {"offset": "9" * 30}, {"location": ""}]
)
def test_external_data_at_a_senseless_place(path, where):
    external(path, **where)
    assert_refused(path, "the tensor|The tensor")


def test_a_proto_whose_external_data_was_not_loaded(path):
    external(path)
    with pytest.raises(ModelError, match=r"was not loaded\. Pass the model's path"):
        load_model(onnx.load(path, load_external_data=False))


def flaw(model, kind):
    graph = model.graph
    if kind == "dangling":
        graph.node[1].input[0] = "nowhere"
    elif kind == "cycle":
        graph.node[0].input[0] = "root_out"
    elif kind == "twice":
        graph.node[1].output[0] = "square_out"
    elif kind == "huge":
        graph.initializer[-1].dims[0] = 1 << 40
    elif kind == "opset":
        model.opset_import[0].version = 99
    elif kind == "type":
        graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    elif kind == "sequence":
        graph.input.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None))


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("dangling", "uses the value 'nowhere', which nothing produces"),
        ("cycle", "not a valid ONNX graph.*cycle"),
        ("twice", "not a valid ONNX graph.*square_out"),
        ("huge", "is damaged"),
        ("opset", r"uses opset 99, and ONNX Runtime \S+ ends at \d+\. Upgrade"),
        ("type", "ONNX Runtime rejects"),
        ("sequence", "The input 'list'.*is not a tensor"),
    ],
)
def test_an_invalid_graph(path, kind, pattern):
    model, _ = broken_norm()
    flaw(model, kind)
    assert_model_refused(model, path, pattern)


def test_a_function_that_calls_itself(path):
    g = Builder()
    again = function("Again", lambda body, x: body.op("Again", "again", x, domain="local"))
    y = g.op("Again", "call", g.input("x", SHAPE), domain="local")
    assert_model_refused(g.model(y, domains=["local"], functions=[again]), path, "not a valid ONNX graph")


def test_a_model_that_takes_bf16(path):
    g = Builder()
    y = g.op("Exp", "exp", g.input("x", SHAPE, TensorProto.BFLOAT16))
    assert_model_refused(g.model((y, SHAPE, TensorProto.BFLOAT16)), path, "'x' of .* is BF16.*FP32 or FP16")


def test_a_model_that_reads_the_bits_of_its_fp16_values(path):
    g = Builder()
    y = g.op("Exp", "exp", g.input("x", SHAPE, TensorProto.FLOAT16))
    bits = g.op("BitCast", "bits", y, to=TensorProto.INT16)
    assert_model_refused(
        g.model((bits, SHAPE, TensorProto.INT16), opset=26), path, "'bits', BitCast.*in FP32"
    )


def test_a_model_that_is_quantized_to_unsigned_bytes(path):
    g = Builder()
    y = g.op("DequantizeLinear", "dq", g.op("QuantizeLinear", "q", g.input("x", SHAPE), 0.1), 0.1)
    assert_model_refused(g.model(y), path, r"'q' works in UINT8, where TensorRT needs INT8. Export it with")


def nested(depth):
    g = Builder()
    x, flag = g.input("x", SHAPE), g.input("flag", [], BOOL)

    def level(body, left):
        if not left:
            return body.op("Abs", "abs", x)
        return choose(
            body, f"if{left}", flag, lambda b: level(b, left - 1), lambda b: b.op("Neg", f"neg{left}", x)
        )

    return g.model((level(g, depth), SHAPE))


def test_subgraphs_nest_up_to_the_limit_and_no_further(path):
    sample = {"x": np.ones(SHAPE, np.float32), "flag": np.array(True)}
    assert find_culprit_layers(nested(MAX_SUBGRAPH_DEPTH), sample, backend="emulator").target_met
    assert_model_refused(nested(MAX_SUBGRAPH_DEPTH + 1), path, "more than 24 deep")


@pytest.mark.slow
def test_the_command_exits_2_with_one_message_and_leaves_earlier_outputs(path, tmp_path):
    model, _ = broken_norm()
    flaw(model, "dangling")
    onnx.save(model, path)
    (tmp_path / "plan.json").write_text("earlier")
    command = [sys.executable, "-m", "precbisect", "find", path, "--backend", "emulator", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr.count("nowhere") == 1
    assert "Traceback" not in done.stderr
    assert (tmp_path / "plan.json").read_text() == "earlier"


def test_every_truncation_is_refused(path):
    whole = CASES["if_with_captured_tensor"]().model.SerializeToString()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(PrecbisectError):
            find_culprit_layers(path, backend="emulator")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["function_called_twice_from_a_function", "scan_with_carried_state", "type_attributes"]
)
def test_a_corrupt_byte_gives_a_result_or_a_clear_error(path, name):
    case, rng = CASES[name](), np.random.default_rng(0)
    for _ in range(100):
        content = bytearray(case.model.SerializeToString())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(content)
        with contextlib.suppress(PrecbisectError):
            find_culprit_layers(path, case.sample, backend="emulator").save_onnx(path.with_name("mixed.onnx"))
