"""The emulator rounds where FP16 would, and runs control flow as ONNX Runtime does."""

import numpy as np
import pytest

from precbisect import BuildOptions, Limits, find_culprit_layers
from precbisect.backends.base import EmulationFailed, Setup, Variant
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.reference import run_reference
from precbisect.graph import ops
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import BOOL, INT64, Builder, names, normal, rms_norm, with_outlier
from tests.helpers.graphs_awkward import CASES


def in_fp16(proto, sample, pins=()):
    model = load_model(proto)
    return list(Interpreter(model).run(sample, decide(model, pins)).values())


@pytest.mark.slow
@pytest.mark.parametrize("count", [4096, 4_200_001])
def test_rounding_is_that_of_float16(count):
    edges = [0, 65504, 65519.9, 65520, 1e38, 2049, 2051, 6e-5, 3.1e-8, 2.9e-8, np.inf, np.nan]
    spread = normal(count) * 10 ** np.random.default_rng(1).uniform(-9, 6, count)
    values = np.concatenate([edges, spread]).astype(np.float32)
    g = Builder()
    given = values.copy()
    (found,) = in_fp16(g.model(g.op("Mul", "triple", g.input("x", [None]), 3.0)), {"x": given})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, values.astype(np.float16) * np.float16(3))
    np.testing.assert_array_equal(given, values)


@pytest.mark.parametrize("op", sorted(op for op in ops._TRAITS if ops.has(op, ops.Trait.EXACT)))
def test_an_op_that_is_spared_its_rounding_gives_fp16_values(op):
    g = Builder()
    others = [normal(1, 4, 8, 8, seed=1)] * (op in ("Max", "Min"))
    (found,) = in_fp16(
        g.model(g.op(op, "op", g.input("x", [1, 4, 8, 8]), *others)), {"x": normal(1, 4, 8, 8)}
    )
    np.testing.assert_array_equal(found, found.astype(np.float16))


def test_a_node_accumulates_in_fp32():
    g = Builder()
    model = g.model(g.op("ReduceMean", "mean", g.input("x", [4096]), keepdims=0))
    assert in_fp16(model, {"x": np.full(4096, 1000, np.float32)}) == [1000]


@pytest.mark.slow
@pytest.mark.parametrize("memory_mib", [1, 1024])
def test_resuming_from_kept_tensors_changes_nothing(memory_mib):
    g = Builder()
    y = g.input("x", [512, 64])
    for block in range(8):
        y = g.op("Add", f"{block}add", y, rms_norm(g, y, str(block)))
    model, rng = load_model(g.model(y)), np.random.default_rng(0)
    samples = [{"x": with_outlier(512, 64, seed=seed)} for seed in range(2)]
    emulator, fresh = Emulator(Setup(limits=Limits(memory_mib=memory_mib))), Interpreter(model)
    pins = set()
    for _ in range(20):
        pins ^= {str(rng.choice(sorted(model.pinnable)))}
        typing, sample = decide(model, pins), samples[rng.integers(2)]
        emulator.prepare(model, Variant(typing, BuildOptions(), {}), None)
        np.testing.assert_array_equal(emulator.run(sample)[y], fresh.run(sample, typing)[y])


def counting_loop(first_test=True):
    """Counts in ones from `start` to `end`. In FP16 the count stalls at 2,048."""
    g, body = Builder(), Builder("body")
    start, end = g.input("start", []), g.input("end", [])
    body.input("trip", [], INT64)
    body.input("condition", [], BOOL)
    count = body.op("Add", "count", body.input("before", []), 1.0)
    graph = body.graph((body.op("Less", "more", count, end), [], BOOL), (count, []))
    go = first_test or g.op("Equal", "go", start, g.op("Add", "next", start, 1.0))
    return g.model((g.op("Loop", "loop", "", go, start, body=graph), []))


COUNT = {"start": np.array(2040, np.float32), "end": np.array(2100, np.float32)}


@pytest.mark.slow
def test_a_loop_that_never_ends_in_fp16_is_a_verdict_and_is_mended():
    with pytest.raises(EmulationFailed, match="The loop 'loop' does not end"):
        in_fp16(counting_loop(), COUNT)
    result = find_culprit_layers(counting_loop(), COUNT, backend="emulator")
    assert result.target_met
    assert names(result) == ["count"]
    assert result.culprits[0].cause == "lost_resolution"


def test_an_endless_loop_that_fp32_never_enters_is_stopped():
    with pytest.raises(EmulationFailed, match="does not end"):
        in_fp16(counting_loop(first_test=False), COUNT | {"start": np.array(2048, np.float32)})


@pytest.mark.slow
def test_a_long_loop_is_not_taken_for_an_endless_one():
    sample = {"start": np.array(0, np.float32), "end": np.array(1500, np.float32)}
    assert in_fp16(counting_loop(), sample) == [1500]


def test_an_index_that_rounding_puts_out_of_range_is_a_verdict_and_is_mended():
    g = Builder()
    index = g.op("Cast", "index", g.op("Floor", "floor", g.input("x", [1])), to=INT64)
    model, sample = g.model(g.op("Gather", "pick", normal(4096), index)), {"x": np.float32([4095])}
    with pytest.raises(EmulationFailed, match="'pick'"):
        in_fp16(model, sample)
    result = find_culprit_layers(model, sample, backend="emulator")
    assert [(c.name, c.cause) for c in result.culprits] == [("floor", "lost_resolution")]


def test_a_branch_that_only_fp16_takes_is_traced_to_its_condition():
    g, then, otherwise = Builder(), Builder("then"), Builder("else")
    x = g.input("x", [4])
    flag = g.op("Greater", "test", g.input("level", []), 1.0)
    branches = {
        "then_branch": then.graph(then.op("Neg", "neg", x)),
        "else_branch": otherwise.graph(otherwise.op("Abs", "abs", x)),
    }
    sample = {"x": np.float32([1, 2, 3, 4]), "level": np.array(1.0002, np.float32)}
    result = find_culprit_layers(g.model(g.op("If", "if", flag, **branches)), sample, backend="emulator")
    assert [(c.name, c.cause) for c in result.culprits] == [
        ("test", "lost_resolution"),
        ("abs", "unexplained"),
    ]
    assert [c.name for c in result.precautions] == ["abs"]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_loop_gathers_its_rows_as_onnx_runtime_does(trips):
    g, body = Builder(), Builder("body")
    body.input("trip", [], INT64)
    going = body.op("Identity", "going", body.input("condition", [], BOOL))
    state = body.op("Mul", "double", body.input("state", [4]), 2.0)
    graph = body.graph((going, [], BOOL), (state, [4]), (body.op("Neg", "row", state), [4]))
    outputs = g.op("Loop", "loop", trips, "", g.input("x", [4]), outputs=["last", "rows"], body=graph)
    assert_as_the_reference(g.model(*outputs), {"x": normal(4)})


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("backwards", [0, 1])
def test_a_scan_follows_its_axes_and_directions(axis, backwards):
    g, body = Builder(), Builder("body")
    total = body.op("Add", "total", body.input("state", [3]), body.input("row", [3]))
    layout = {"scan_input_axes": [axis], "scan_output_axes": [axis], "scan_output_directions": [backwards]}
    graph = body.graph((total, [3]), (body.op("Neg", "emit", total), [3]))
    inputs = np.zeros(3), g.input("x", [3, 3])
    outputs = g.op("Scan", "scan", *inputs, outputs=["last", "rows"], body=graph, num_scan_inputs=1, **layout)
    assert_as_the_reference(g.model(*outputs), {"x": normal(3, 3)})


def assert_as_the_reference(proto, sample):
    model = load_model(proto)
    (expected,) = run_reference(model, [sample], Setup())
    for name, found in Interpreter(model).run(sample, None).items():
        np.testing.assert_array_equal(found, expected[name], strict=True)


def test_random_ops_draw_the_same_numbers_in_every_run():
    assert_as_the_reference(*CASES["random_ops"]()[:2])


def test_a_dropout_in_training_mode_drops_the_same_values_in_every_run():
    g = Builder()
    model = g.model(g.op("Dropout", "dropout", g.input("x", [64]), 0.5, True))
    assert find_culprit_layers(model, {"x": normal(64)}, backend="emulator").plan.error_before < 1e-3
