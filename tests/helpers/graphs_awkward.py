"""The graphs that break converters. Each has a planted overflow, so that its plan is a real mix."""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tests.helpers.graphs import BOOL, FLOAT, INT64, Builder, normal, rms_norm, with_outlier

SHAPE = [4, 64]
NORM = ["square", "mean"]


class Case(NamedTuple):
    model: ModelProto
    sample: dict
    culprits: list = NORM
    # Whether TensorRT-RTX can build it even in FP32.
    builds: bool = True


CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def start():
    g = Builder()
    return g, rms_norm(g, g.input("x", SHAPE))


def done(g, *outputs, culprits=NORM, builds=True, inputs=None, **options):
    specs = [(output, SHAPE) if isinstance(output, str) else output for output in outputs]
    return Case(g.model(*specs, **options), {"x": with_outlier(*SHAPE)} | (inputs or {}), culprits, builds)


def branch(name, make):
    body = Builder(name)
    return body.graph((make(body), SHAPE))


def choose(g, name, flag, then, otherwise):
    return g.op(
        "If", name, flag, then_branch=branch(f"{name}_a", then), else_branch=branch(f"{name}_b", otherwise)
    )


def loop(g, name, trips, state, make):
    body = Builder(f"{name}_body")
    body.input(f"{name}_trip", [], INT64)
    going = body.op("Identity", f"{name}_going", body.input(f"{name}_condition", [], BOOL))
    result = make(body, body.input(f"{name}_state", SHAPE))
    return g.op("Loop", name, trips, True, state, body=body.graph((going, [], BOOL), (result, SHAPE)))


def function(name, make, domain="local", attributes=()):
    body = Builder(name)
    result = make(body, "input")
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializers]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function(domain, name, ["input"], [result], constants + body.nodes, opsets, attributes)


@case
def if_with_captured_tensor():
    g = Builder()
    x = g.op("Abs", "abs", g.input("x", SHAPE))
    y = choose(g, "if", g.input("flag", [], BOOL), lambda b: rms_norm(b, x), lambda b: b.op("Neg", "neg", x))
    return done(g, g.op("Tanh", "after", y), inputs={"flag": np.array(True)})


@case
def branches_that_share_names_and_a_weight():
    g = Builder()
    x, gain = g.input("x", SHAPE), g.constant(normal(64), "gain")

    def make(body):
        return body.op("Mul", "gain", rms_norm(body, x), gain)

    y = choose(g, "if", g.input("flag", [], BOOL), make, make)
    culprits = ["if/else_branch/Pow_square_out", "if/else_branch/ReduceMean_mean_out"]
    return done(g, y, culprits=culprits, inputs={"flag": np.array(False)})


@case
def loop_with_carried_state():
    g = Builder()
    x = g.input("x", SHAPE)
    y = loop(g, "loop", 3, x, lambda b, state: rms_norm(b, b.op("Max", "refill", state, x)))
    return done(g, y)


@case
def loop_that_overflows_on_its_last_trip():
    g = Builder()

    def make(body, state):
        return body.op("Mul", "grow", state, 6.0)

    y = g.op("Mul", "shrink", loop(g, "loop", 3, g.input("x", SHAPE), make), 1e-3)
    return done(g, y, culprits=["grow", "shrink"])


@case
def scan_with_carried_state():
    g, body = Builder(), Builder("body")
    total = body.op("Add", "total", body.input("state", [64]), rms_norm(body, body.input("row", [64])))
    graph = body.graph((total, [64]), (body.op("Neg", "emit", total), [64]))
    last, rows = g.op(
        *("Scan", "scan", np.zeros(64), g.input("x", SHAPE)),
        outputs=["last", "rows"],
        body=graph,
        num_scan_inputs=1,
        scan_input_directions=[1],
    )
    return done(g, (last, [64]), rows)


@case
def if_inside_loop_inside_if():
    g = Builder()
    x, flag = g.input("x", SHAPE), g.input("flag", [], BOOL)

    def step(body, state):
        def normalised(b):
            return b.op("Add", "gather", state, rms_norm(b, x))

        return choose(body, "inner", flag, normalised, lambda b: b.op("Neg", "neg", state))

    def looped(b):
        return loop(b, "loop", 2, b.op("Tanh", "seed", x), step)

    y = choose(g, "outer", flag, looped, lambda b: b.op("Abs", "abs", x))
    return done(g, y, builds=False, inputs={"flag": np.array(True)})


@case
def if_inside_loop():
    g = Builder()
    x, flag = g.input("x", SHAPE), g.input("flag", [], BOOL)

    def step(body, state):
        chosen = choose(body, "if", flag, lambda b: rms_norm(b, state), lambda b: b.op("Neg", "neg", state))
        return body.op("Tanh", "squash", chosen)

    return done(g, loop(g, "loop", 2, x, step), inputs={"flag": np.array(True)})


@case
def body_that_returns_a_constant():
    g, y = start()

    def constant(body):
        return body.op("Constant", "ones", value=numpy_helper.from_array(np.ones(SHAPE, np.float32)))

    z = choose(g, "if", g.input("flag", [], BOOL), constant, lambda b: b.op("Identity", "same", y))
    return done(g, g.op("Add", "sum", y, z), inputs={"flag": np.array(True)})


def renamed(name, culprits):
    g, y = start()
    for node in g.nodes:
        node.name = name(node.name)
    return done(g, y, culprits=culprits)


@case
def unnamed_nodes():
    return renamed(lambda _: "", ["Pow_square_out", "ReduceMean_mean_out"])


@case
def duplicate_names():
    return renamed(lambda _: "node", ["Pow_square_out", "ReduceMean_mean_out"])


@case
def odd_names():
    pattern = "<b>层, é:{0} + %s {{}}</b>"
    return renamed(pattern.format, [pattern.format(name) for name in NORM])


@case
def names_that_the_rewrite_would_choose():
    g = Builder()
    x = g.op("Abs", "x__fp16__cast", g.input("x", SHAPE), outputs=["x__fp16"])[0]
    return done(g, rms_norm(g, x))


@case
def shared_constant():
    g = Builder()
    x, two = g.input("x", SHAPE), g.constant(2.0, "two")
    mean = g.op("ReduceMean", "mean", g.op("Pow", "square", x, two), axes=[-1])
    return done(g, g.op("Mul", "double", g.op("Div", "scale", x, g.op("Sqrt", "root", mean)), two))


@case
def constants_in_nodes():
    g, y = start()
    half = g.op("Constant", "half", value_float=0.5)
    row = g.op("Constant", "row", value_floats=normal(64).tolist())
    table = g.op("Constant", "table", value=numpy_helper.from_array(normal(64, 64)))
    return done(g, g.op("MatMul", "head", g.op("Add", "bias", g.op("Mul", "halve", y, half), row), table))


@case
def resize_scales():
    g, y = start()
    scales = g.op("Concat", "scales", [1.0, 1.0], [2.0, 1.5], axis=0)
    image = g.op("Reshape", "image", y, [1, 1, 4, 64])
    return done(g, (g.op("Resize", "resize", image, "", scales, mode="linear"), [1, 1, 8, 96]))


@case
def resize_scales_at_opset_10():
    g, y = start()
    image = g.op("Reshape", "image", y, [1, 1, 4, 64])
    return done(g, (g.op("Resize", "resize", image, [1.0, 1.0, 2.0, 2.0]), [1, 1, 8, 128]), opset=10)


@case
def upsample_at_opset_9():
    g, y = start()
    image = g.op("Reshape", "image", y, [1, 1, 4, 64])
    return done(g, (g.op("Upsample", "resize", image, [1.0, 1.0, 2.0, 2.0]), [1, 1, 8, 128]), opset=9)


@case
def float_range():
    g, y = start()
    return done(g, g.op("Add", "ramp", y, g.op("Range", "range", 0.0, 8.0, 0.125)))


@case
def non_max_suppression():
    g, y = start()
    corners = np.arange(4, dtype=np.float32).reshape(1, 4, 1) * 3 + np.float32([0, 0, 1, 1])
    boxes = g.op("Mul", "boxes", g.input("corners", [1, 4, 4]), 2.0)
    scores = g.op("Sigmoid", "scores", g.input("logits", [1, 1, 4]))
    kept = g.op("NonMaxSuppression", "nms", boxes, scores, [4], [0.5], [0.4])
    inputs = {"corners": corners, "logits": np.float32([[[2, -3, 1, 0]]])}
    return done(g, y, (kept, ["count", 3], INT64), builds=False, inputs=inputs)


@case
def top_k():
    g, y = start()
    best, index = g.op("TopK", "top", y, [2], outputs=["best", "index"])
    return done(g, y, (best, [4, 2]), (index, [4, 2], INT64))


@case
def authors_casts():
    g = Builder()
    x = g.op("Cast", "up", g.op("Cast", "down", g.input("x", SHAPE), to=TensorProto.FLOAT16), to=FLOAT)
    y = g.op("Cast", "again", rms_norm(g, x), to=FLOAT)
    sign = g.op("Cast", "sign", g.op("Greater", "positive", x, 0.0), to=FLOAT)
    return done(g, g.op("Add", "sum", y, sign), culprits=[*NORM, "up"])


@case
def cast_like():
    g, y = start()
    count = g.op("CastLike", "like", g.input("count", [64], INT64), y)
    return done(g, g.op("Add", "sum", y, count), inputs={"count": np.arange(64) % 2})


@case
def half_inputs_and_outputs():
    g = Builder()
    y = rms_norm(g, g.op("Cast", "up", g.input("x", SHAPE, TensorProto.FLOAT16), to=FLOAT))
    result = g.op("Cast", "down", y, to=TensorProto.FLOAT16), SHAPE, TensorProto.FLOAT16
    return done(g, result, culprits=[*NORM, "up"], inputs={"x": with_outlier(*SHAPE).astype(np.float16)})


@case
def type_attributes():
    g, y = start()
    filled = g.op(
        "ConstantOfShape", "fill", g.op("Shape", "shape", y), value=numpy_helper.from_array(np.float32([0.5]))
    )
    zeros = g.op("ConstantOfShape", "zeros", SHAPE)
    return done(g, g.op("Sum", "sum", y, filled, zeros, g.op("EyeLike", "eye", y, dtype=FLOAT)))


@case
def type_taken_from_an_input():
    g, y = start()
    return done(g, g.op("Add", "sum", y, g.op("EyeLike", "eye", y)))


@case
def random_ops():
    g, y = start()
    noise = g.op("RandomNormalLike", "noise", y), g.op("RandomUniform", "dither", shape=SHAPE)
    return done(g, g.op("Sum", "sum", y, *noise))


@case
def initializers_listed_as_inputs():
    g, y = start()
    z = g.op("Mul", "gain", y, g.constant(normal(64), g.input("weight", [64])))
    return done(g, z)


@case
def ir_version_3():
    g, y = start()
    for tensor in g.initializers:
        g.input(tensor.name, tensor.dims)
    found = done(g, y, opset=8)
    found.model.ir_version = 3
    return found


@case
def sequences():
    g, y = start()
    parts = g.op(
        "SequenceInsert", "insert", g.op("SplitToSequence", "split", y), g.op("Slice", "head", y, [0], [1])
    )
    joined = g.op("ConcatFromSequence", "join", parts, axis=0)
    first = g.op("SequenceAt", "first", parts, 0)
    return done(g, (g.op("Add", "sum", joined, first), [5, 64]), builds=False)


@case
def sequence_grown_in_a_loop():
    g, body = Builder(), Builder("body")
    x = g.input("x", SHAPE)
    body.input("trip", [], INT64)
    going = body.op("Identity", "going", body.input("condition", [], BOOL))
    body.inputs.append(helper.make_tensor_sequence_value_info("items", FLOAT, None))
    longer = body.op("SequenceInsert", "insert", "items", rms_norm(body, x))
    graph = body.graph((going, [], BOOL))
    graph.output.append(helper.make_tensor_sequence_value_info(longer, FLOAT, None))
    items = g.op("Loop", "loop", 2, True, g.op("SequenceEmpty", "empty"), body=graph)
    return done(g, (g.op("ConcatFromSequence", "join", items, axis=0), [8, 64]), builds=False)


@case
def sequence_output():
    g, y = start()
    parts = g.op("SplitToSequence", "split", y)
    found = done(g, builds=False)
    found.model.graph.output.append(helper.make_tensor_sequence_value_info(parts, FLOAT, None))
    return found


@case
def sequence_map():
    g, y = start()
    body = Builder("body")
    graph = body.graph((body.op("Mul", "double", body.input("item", [1, 64]), 2.0), [1, 64]))
    mapped = g.op("SequenceMap", "map", g.op("SplitToSequence", "split", y), body=graph)
    return done(g, g.op("ConcatFromSequence", "join", mapped, axis=0), builds=False)


@case
def function_called_twice_from_a_function():
    g = Builder()

    def twice(body, x):
        first = body.op("Norm", "first", x, domain="local")
        return body.op("Add", "sum", first, body.op("Norm", "second", x, domain="local"))

    y = g.op("Block", "block", g.input("x", SHAPE), domain="local")
    culprits = [f"block/{call}/{name}" for call in ("first", "second") for name in NORM]
    functions = [function("Norm", rms_norm), function("Block", twice)]
    return done(g, y, culprits=culprits, domains=["local"], functions=functions)


@case
def function_with_a_branch_called_twice():
    g = Builder()

    def make(body, x):
        return choose(
            body, "if", body.constant(True), lambda b: rms_norm(b, x), lambda b: b.op("Neg", "neg", x)
        )

    x = g.input("x", SHAPE)
    y = g.op("Add", "sum", *(g.op("Maybe", call, x, domain="local") for call in "ab"))
    culprits = [f"{call}/{name}" for call in "ab" for name in NORM]
    return done(g, y, culprits=culprits, domains=["local"], functions=[function("Maybe", make)])


@case
def function_with_an_attribute_called_in_a_loop():
    g = Builder()

    def make(body, x):
        y = body.op("LeakyRelu", "leak", rms_norm(body, x))
        body.nodes[-1].attribute.append(helper.make_attribute_ref("alpha", 1))
        body.nodes[-1].attribute[0].ref_attr_name = "slope"
        return y

    x = g.input("x", SHAPE)
    y = loop(g, "loop", 2, x, lambda b, _: b.op("Leaky", "call", x, domain="local", slope=0.5))
    functions = [function("Leaky", make, attributes=["slope"])]
    return done(g, y, culprits=["call/square", "call/mean"], domains=["local"], functions=functions)


@case
def microsoft_op():
    g = Builder()
    x = g.op("Gelu", "gelu", g.input("x", SHAPE), domain="com.microsoft")
    return done(g, rms_norm(g, x), domains=["com.microsoft"])


@case
def microsoft_op_between_standard_ones():
    g = Builder()
    x = g.op("FastGelu", "gelu", g.op("Abs", "abs", g.input("x", SHAPE)), domain="com.microsoft")
    y = g.op("QuickGelu", "quick", rms_norm(g, x), domain="com.microsoft")
    return done(g, y, builds=False, domains=["com.microsoft"])


@case
def default_domain_by_name():
    found = done(*start())
    found.model.opset_import[0].domain = "ai.onnx"
    return found


@case
def symbolic_dimensions():
    g = Builder()
    return done(g, (rms_norm(g, g.input("x", ["batch", 64])), ["batch", 64]))


@case
def reshape_to_an_unknown_rank():
    g = Builder()
    x = g.input("x", SHAPE)
    shape = g.op("Compress", "known", g.op("Shape", "shape", x), [True, True])
    return done(
        g, rms_norm(g, g.op("Reshape", "reshape", x, shape)), culprits=[*NORM, "reshape"], builds=False
    )


@case
def stale_value_info():
    found = done(*start())
    found.model.graph.value_info.append(helper.make_tensor_value_info("square_out", FLOAT, [1, 64]))
    return found


@case
def zero_infinite_and_empty_outputs():
    g, y = start()
    zero = g.op("Sub", "zero", y, y)
    empty = g.op("Slice", "empty", y, [0], [0], [0])
    return done(g, y, zero, g.op("Log", "infinite", zero), (g.op("Exp", "none", empty), [0, 64]))


@case
def outputs_that_are_inputs_constants_or_read_again():
    g, y = start()
    weight = g.constant(normal(*SHAPE), "weight")
    return done(g, y, "x", weight, g.op("Mul", "gain", y, weight))


@case
def doubles():
    g, y = start()
    wide = g.op("Exp", "exp", g.op("Cast", "widen", y, to=TensorProto.DOUBLE))
    narrow = g.op("Sqrt", "again", g.op("Cast", "narrow", wide, to=FLOAT))
    return done(g, (wide, SHAPE, TensorProto.DOUBLE), narrow)


@case
def unsorted_and_dead_nodes():
    g, y = start()
    g.op("Exp", "dead", "x")
    g.nodes.reverse()
    return done(g, y)


@case
def optional_inputs_and_outputs():
    g, y = start()
    clipped = g.op("Dropout", "dropout", g.op("Clip", "clip", y, "", 9.0), 0.5, False)
    normed = g.op("LayerNormalization", "norm", clipped, np.ones(64), outputs=["normed", "", "inverse"])
    return done(g, normed[0], (normed[2], [4, 1]), builds=False)


@case
def recurrent_layer():
    g, y = start()
    weights = normal(1, 32, 64, scale=0.1), normal(1, 32, 8, scale=0.1)
    _, last = g.op(
        "LSTM", "lstm", g.op("Unsqueeze", "steps", y, [1]), *weights, outputs=["", "h"], hidden_size=8
    )
    return done(g, (last, [1, 1, 8]))
