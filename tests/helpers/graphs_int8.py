"""Small models with products that are wide enough for INT8."""

import numpy as np
import onnxruntime

from tests.helpers.graphs import normal
from tests.helpers.graphs_rewritten import WIDTH, Net


def conv(g, x, name, channels=(16, 16), size=3, **attributes):
    weight = g.weight(channels[1], channels[0], size, size, scale=(channels[0] * size**2) ** -0.5)
    return g.Conv(x, weight, g.weight(channels[1], scale=0.1), name=name, pads=[size // 2] * 4, **attributes)


def residual_net(opset=17):
    """A stem, a residual block, a depthwise Conv with squeeze and excite, and a classifier."""
    g = Net(opset)
    stem = g.Relu(conv(g, g.input("x", [4, 3, 12, 12]), "stem", (3, 16)), name="stem_relu")
    x = conv(g, g.Relu(conv(g, stem, "first"), name="first_relu"), "second")
    x = g.Relu(g.Add(x, stem, name="join"), name="join_relu")
    x = g.Relu(conv(g, x, "depthwise", (1, 16), group=16), name="depthwise_relu")
    gate = g.Sigmoid(conv(g, g.GlobalAveragePool(x, name="squeeze"), "excite", size=1))
    x = conv(g, g.Mul(x, gate, name="gated"), "project", size=1)
    return g.done(g.Gemm(g.Flatten(g.GlobalMaxPool(x)), g.weight(10, 16), transB=1, name="logits"))


def images(count=8, first=0):
    return [{"x": normal(4, 3, 12, 12, seed=first + seed)} for seed in range(count)]


def three_products(before_second=lambda g, x: x, second=None):
    """Three products. What is done to the second one's input, or its weights, is the fault."""
    g = Net()
    x = before_second(g, g.Tanh(g.dense(g.input("x", [64, WIDTH]), name="first")))
    x = g.dense(x, name="second") if second is None else g.MatMul(x, second, name="second")
    return g.done(g.Add(g.dense(g.Tanh(x), name="third"), g.weight(WIDTH), name="y")), rows()


def rows(count=8, first=0):
    return [{"x": normal(64, WIDTH, seed=first + seed)} for seed in range(count)]


def uneven_channels():
    """Three channels are 200 times the others, and their weights make up for that."""
    gains = np.where(np.arange(WIDTH) < 3, 200, 1).astype(np.float32)
    return three_products(
        lambda g, x: g.Mul(x, gains), normal(WIDTH, WIDTH, seed=5, scale=0.2) / gains[:, None]
    )


def run_file(proto, sample):
    """Each Q/DQ node as it is written, with no integer kernels put in their place."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, sample)[0]
