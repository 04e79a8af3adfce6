"""One small graph for each way in which FP16 breaks a model. Each function returns a model and a sample."""

import numpy as np

from tests.helpers.graphs import FLOAT, INT64, Builder, normal, rms_norm, with_outlier

# The nodes of `layer_norm`.
PARTS = ("average", "centre", "square", "mean", "shift", "root", "scale")


def layer_norm(g, x, prefix="", axis=-1):
    centred = g.op("Sub", f"{prefix}centre", x, g.op("ReduceMean", f"{prefix}average", x, axes=[axis]))
    mean = g.op("ReduceMean", f"{prefix}mean", g.op("Pow", f"{prefix}square", centred, 2.0), axes=[axis])
    root = g.op("Sqrt", f"{prefix}root", g.op("Add", f"{prefix}shift", mean, 1e-5))
    return g.op("Div", f"{prefix}scale", centred, root)


def square_in_rms_norm(peak=800):
    g = Builder()
    x = normal(4, 64)
    x[:, 3] = peak
    return g.model(rms_norm(g, g.input("x", [4, 64]))), {"x": x}


def square_in_layer_norm():
    g = Builder()
    return g.model(layer_norm(g, g.input("x", [4, 64]))), {"x": with_outlier(4, 64, peak=800)}


def square_in_channel_first_norm():
    g = Builder()
    x = with_outlier(2, 4, 4, 64, peak=800).transpose(0, 3, 1, 2).copy()
    return g.model(layer_norm(g, g.input("x", x.shape), axis=1)), {"x": x}


def square_in_l2_norm():
    g = Builder()
    x = g.input("x", [4, 64])
    total = g.op("ReduceSum", "total", g.op("Mul", "square", x, x), [-1])
    return g.model(g.op("Div", "scale", x, g.op("Sqrt", "root", total))), {"x": with_outlier(4, 64, peak=800)}


def epsilon_underflow():
    g = Builder()
    x = g.input("x", [4, 64])
    floor = g.op("Max", "floor", g.op("ReduceL2", "norm", x, axes=[-1]), 1e-12)
    values = normal(4, 64)
    values[1] = 0
    return g.model(g.op("Div", "scale", x, floor)), {"x": values}


def epsilon_underflow_in_rms_norm():
    g = Builder()
    x = g.input("x", [4, 64])
    mean = g.op("ReduceMean", "mean", g.op("Pow", "square", x, 2.0), axes=[-1])
    values = normal(4, 64)
    values[1] = 0
    return g.model(g.op("Div", "scale", x, g.op("Sqrt", "root", g.op("Add", "shift", mean, 1e-12)))), {
        "x": values
    }


def tiny_squares():
    g = Builder()
    x = g.input("x", [4, 64])
    total = g.op("ReduceSum", "total", g.op("Mul", "square", x, x), [-1])
    return g.model(g.op("Div", "scale", x, g.op("Sqrt", "root", total))), {
        "x": normal(4, 64, scale=1e-4) + np.float32(1e-4)
    }


def _masked(make_bias, masked_row):
    g = Builder()
    scores, mask = g.input("scores", [4, 16]), g.input("mask", [4, 16], INT64)
    weights = g.op("Softmax", "softmax", g.op("Add", "add", scores, make_bias(g, mask)))
    keep = np.ones((4, 16), np.int64)
    keep[:, 12:] = 0
    keep[2] *= not masked_row
    return g.model(weights), {"scores": normal(4, 16), "mask": keep}


def mask_constant(masked_row=False):
    def bias(g, mask):
        return g.op("Mul", "bias", g.op("Sub", "invert", 1.0, g.op("Cast", "cast", mask, to=FLOAT)), -1e12)

    return _masked(bias, masked_row)


def mask_constant_with_masked_row():
    return mask_constant(masked_row=True)


def saturating_mask(masked_row=False):
    def bias(g, mask):
        return g.op("Where", "bias", g.op("Equal", "hidden", mask, 0), np.finfo(np.float32).min, 0.0)

    return _masked(bias, masked_row)


def saturating_mask_with_masked_row():
    return saturating_mask(masked_row=True)


def residual_stream():
    g = Builder()
    stream = g.op("Add", "first", g.input("a", [4, 64]), g.input("b", [4, 64]))
    stream = g.op("Add", "second", stream, g.input("c", [4, 64]))
    large = normal(4, 64, scale=1000)
    large[:, 3] = 40000
    y = g.op("LayerNormalization", "norm", stream, np.ones(64))
    return g.model(g.op("Relu", "after", y)), {"a": large, "b": large, "c": normal(4, 64)}


def attention_scores():
    g = Builder()
    q, k, v = (g.input(name, [8, 64]) for name in "qkv")
    scores = g.op("MatMul", "scores", q, g.op("Transpose", "turn", k))
    weights = g.op("Softmax", "softmax", g.op("Mul", "scale", scores, 0.125))
    sample = {name: normal(8, 64, seed=seed) + 40 for seed, name in enumerate("qk")}
    return g.model(g.op("MatMul", "mix", weights, v)), sample | {"v": normal(8, 64, seed=2)}


def integers_in_floats():
    g = Builder()
    _, index = g.op("TopK", "top", g.input("x", [32768]), [64], outputs=["best", "index"])
    row = g.op("Floor", "floor", g.op("Div", "divide", g.op("Cast", "cast", index, to=FLOAT), 8.0))
    picked = g.op("Gather", "pick", normal(4097, 8), g.op("Cast", "row", row, to=INT64))
    x = np.zeros(32768, np.float32)
    x[np.random.default_rng(0).choice(np.arange(16384, 32768), 64, replace=False)] = np.arange(1, 65)
    return g.model(picked), {"x": x}


def sampling_coordinates():
    g = Builder()
    base = np.stack([np.linspace(-1, 1, 3840), np.zeros(3840)], -1).reshape(1, 1, 3840, 2)
    grid = g.op("Add", "grid", base, g.op("Div", "flow_scale", g.input("flow", [1, 1, 3840, 2]), 1920.0))
    y = g.op("GridSample", "warp", g.input("image", [1, 1, 1, 3840]), grid, align_corners=1)
    return g.model(y), {"image": normal(1, 1, 1, 3840), "flow": normal(1, 1, 3840, 2, seed=1)}


def phase():
    g = Builder()
    position = g.op("Cast", "cast", g.input("position", [4096, 1], INT64), to=FLOAT)
    wave = g.op("Sin", "sin", g.op("Mul", "angle", position, [1.0, 0.3, 0.1]))
    return g.model(g.op("Mul", "gain", wave, 0.5)), {"position": np.arange(4096).reshape(-1, 1)}


def accumulated_phase():
    g = Builder()
    turns = g.op("CumSum", "turns", g.input("pitch", [4096]), 0)
    wave = g.op("Sin", "sin", g.op("Mul", "angle", turns, 2 * np.pi))
    return g.model(g.op("Mul", "gain", wave, 0.5)), {"pitch": 0.05 + normal(4096, scale=0.01)}


def inverse_sigmoid():
    g = Builder()
    p = g.op("Sigmoid", "sigmoid", g.input("x", [64]))
    y = g.op("Log", "log", g.op("Div", "odds", p, g.op("Sub", "rest", 1.0, p)))
    return g.model(y), {"x": np.linspace(7, 9.2, 64, dtype=np.float32)}


def cancellation():
    g = Builder()
    x = g.input("x", [4, 64])
    y = g.op("Sub", "centre", x, g.op("ReduceMean", "average", x, axes=[-1]))
    return g.model(g.op("Tanh", "after", y)), {"x": normal(4, 64) + 1000}


def long_reduction():
    g = Builder()
    total = g.op("ReduceSum", "total", g.input("x", [256, 256]))
    return g.model(g.op("Div", "average", total, 256.0)), {"x": np.ones((256, 256), np.float32)}


def tiny_weights():
    g = Builder()
    small = g.op("MatMul", "shrink", g.input("x", [4, 64]), g.constant(normal(64, 64, scale=1e-8), "weight"))
    y = g.op("Mul", "again", g.op("Mul", "grow", small, 1e4), 1e3)
    return g.model(y), {"x": normal(4, 64, seed=1)}


def huge_weight():
    g = Builder()
    weight = normal(64, 64)
    weight[5, 7] = 1e5
    y = g.op("MatMul", "project", g.input("x", [4, 64]), g.constant(weight, "weight"))
    return g.model(y), {"x": normal(4, 64, seed=1, scale=0.01)}


def exp_overflow():
    g = Builder()
    e = g.op("Exp", "exp", g.input("x", [4, 64]))
    return g.model(g.op("Div", "share", e, g.op("ReduceSum", "total", e, [-1]))), {"x": normal(4, 64) + 12}


def large_input():
    g = Builder()
    x = normal(4, 64, scale=1e4)
    x[0, 0] = 2e5
    return g.model(g.op("Neg", "after", g.op("Mul", "scale", g.input("x", [4, 64]), 1e-3))), {"x": x}


def large_divisor():
    g = Builder()
    return g.model(g.op("Div", "scale", g.input("x", [4, 64]), 1e5)), {"x": normal(4, 64, scale=1e3)}


def threshold():
    g = Builder()
    x = g.op("Mul", "scale", g.input("x", [256]), 3.0)
    y = g.op("Where", "choose", g.op("Greater", "test", x, 3.0), 1.0, -1.0)
    return g.model(y), {"x": 1 + normal(256, scale=1e-3)}
