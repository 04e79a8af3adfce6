"""The one typing decision, and the agreement of the emulator with the typed graph."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import BOOL, FLOAT, Builder, normal
from tests.helpers.graphs_awkward import CASES

SHAPE = [4, 4]
# Each result is rounded once and correctly in numpy as in ONNX Runtime, so the two must agree bit for bit.
RECIPES = [
    *(lambda g, n, a, b, op=op: g.op(op, n, a, b) for op in ("Add", "Sub", "Mul", "Div")),
    *(lambda g, n, a, b, op=op: g.op(op, n, a) for op in ("Neg", "Abs", "Floor", "Transpose", "Identity")),
    lambda g, n, a, b: g.op("Mul", n, a, 300.0),
    lambda g, n, a, b: g.op("Mul", n, a, 1e-4),
    lambda g, n, a, b: g.op("Sqrt", n, g.op("Abs", f"{n}_abs", a)),
    lambda g, n, a, b: g.op("Cast", n, a, to=FLOAT),
    lambda g, n, a, b: g.op("Cast", n, g.op("Less", f"{n}_less", a, b), to=FLOAT),
    lambda g, n, a, b: g.op("Where", n, g.op("Greater", f"{n}_more", a, 0.3), a, b),
    lambda g, n, a, b: g.op("Gather", n, g.op("Concat", f"{n}_join", a, b, axis=0), [0, 5, 2, 7]),
    lambda g, n, a, b: g.op("Reshape", n, a, g.op("Shape", f"{n}_shape", b)),
]


def grow(g, rng, values, count, prefix):
    values = list(values)
    for number in range(count):
        name = f"{prefix}{number}"
        if len(prefix) < 5 and rng.random() < 0.08:
            bodies = {}
            for side in ("then", "else"):
                body = Builder(f"{name}{side}")
                bodies[f"{side}_branch"] = body.graph((grow(body, rng, values, 3, name + side[0])[-1], SHAPE))
            values.append(g.op("If", name, "flag", **bodies))
        else:
            a, b = rng.choice(values[-5:]), rng.choice(values)
            values.append(RECIPES[rng.integers(len(RECIPES))](g, name, str(a), str(b)))
    return values


def random_case(seed):
    rng, g = np.random.default_rng(seed), Builder()
    g.input("flag", [], BOOL)
    values = grow(g, rng, [g.input("x", SHAPE), g.constant(normal(*SHAPE, seed=seed))], 14, "n")
    model = load_model(
        g.model(*((name, SHAPE) for name in (*rng.choice(values[2:-1], 3, False), values[-1])))
    )
    draws = dict(zip(model.nodes, rng.random(len(model.nodes)), strict=True))
    share = rng.random()
    pins = {name for name, draw in draws.items() if draw < share and name in model.pinnable}
    forced = {name for name, draw in draws.items() if draw > 0.9} - pins
    sample = {"x": normal(*SHAPE, seed=seed + 1, scale=10), "flag": np.array(seed % 2 == 0)}
    return model, pins, forced, sample


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_the_emulator_agrees_with_the_typed_graph_in_real_float16(seed):
    model, pins, forced, sample = random_case(seed)
    typing = decide(model, pins, forced)
    typed = with_weights(*typed_graph(model, typing))
    onnx.checker.check_model(typed, full_check=True)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(typed).run(None, sample)
    for found, wanted in zip(Interpreter(model).run(sample, typing).values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.slow
def test_a_saved_plan_gives_back_the_same_typing():
    for seed in range(300):
        model, pins, forced, _ = random_case(seed)
        typing = decide(model, pins, forced)
        assert decide(model, typing.pinned, typing.forced_low) == typing, seed


def exp_then_log():
    g = Builder()
    turned = g.op("Transpose", "turn", g.op("Exp", "exp", g.input("x", SHAPE)))
    return load_model(g.model((g.op("Log", "log", turned), SHAPE)))


@pytest.mark.parametrize(
    ("pins", "low", "pinned"),
    [
        ("", "exp turn log", ""),
        ("exp", "turn log", "exp"),
        ("log", "exp turn", "log"),
        ("exp log", "", "exp turn log"),
    ],
)
def test_a_mover_is_fp32_only_between_fp32_nodes(pins, low, pinned):
    typing = decide(exp_then_log(), pins.split())
    assert (typing.low_nodes, typing.pinned) == (set(low.split()), set(pinned.split()))


def input_types(name, node, pins=()):
    model = load_model(CASES[name]().model)
    typed = onnx.shape_inference.infer_shapes(with_weights(*typed_graph(model, decide(model, pins)))).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*typed.value_info, *typed.input)}
    types |= {tensor.name: tensor.data_type for tensor in typed.initializer}
    inputs = next(found.input for found in typed.node if found.name == node)
    return [TensorProto.DataType.Name(types[value]) for value in inputs if value]


@pytest.mark.parametrize(
    ("name", "node", "types"),
    [
        ("resize_scales", "resize", "FLOAT16 FLOAT"),
        ("resize_scales_at_opset_10", "resize", "FLOAT16 FLOAT"),
        ("upsample_at_opset_9", "resize", "FLOAT16 FLOAT"),
        ("float_range", "range", "FLOAT FLOAT FLOAT"),
        ("non_max_suppression", "nms", "FLOAT FLOAT INT64 FLOAT FLOAT"),
        ("microsoft_op_between_standard_ones", "gelu", "FLOAT"),
    ],
)
def test_inputs_that_must_keep_their_type_do(name, node, types):
    assert input_types(name, node) == types.split()


def test_a_shared_constant_reaches_each_reader_in_its_type():
    assert input_types("shared_constant", "square", ["square"]) == ["FLOAT", "FLOAT"]
    assert input_types("shared_constant", "double", ["square"]) == ["FLOAT16", "FLOAT16"]
