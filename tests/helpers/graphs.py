"""The one helper that builds test graphs."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Builder:
    """Each node's output is named after the node: `g.op("Pow", "square", "x", 2.0)` gives "square_out".

    An input that is not a name becomes an initializer; Python floats become FP32.
    """

    def __init__(self, name="graph"):
        self.name = name
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype=FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = name or f"{self.name}_constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def op(self, op_type, name, *inputs, outputs=None, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = outputs or [f"{name}_out"]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        return results if outputs else results[0]

    def graph(self, *outputs):
        """An output is a name, for FP32 of any shape, or (name, shape) or (name, shape, type)."""
        specs = [(output, None) if isinstance(output, str) else output for output in outputs]
        infos = [
            helper.make_tensor_value_info(name, (*rest, FLOAT)[0], shape) for name, shape, *rest in specs
        ]
        return helper.make_graph(self.nodes, self.name, self.inputs, infos, self.initializers)

    def model(self, *outputs, opset=17, domains=(), functions=()):
        imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(
            self.graph(*outputs), opset_imports=imports, ir_version=9, functions=functions
        )


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def rms_norm(g, x, prefix=""):
    """With one of 64 channels at 400, exactly `square` and `mean` need FP32."""
    mean = g.op("ReduceMean", f"{prefix}mean", g.op("Pow", f"{prefix}square", x, 2.0), axes=[-1])
    root = g.op("Sqrt", f"{prefix}root", g.op("Add", f"{prefix}shift", mean, 1e-6))
    return g.op("Div", f"{prefix}scale", x, root)


def with_outlier(*shape, seed=0, peak=400):
    values = normal(*shape, seed=seed)
    values[..., 3] = peak
    return values


def broken_norm(rows=4):
    """A model whose culprits are `square` and `mean`, and a sample that shows it."""
    g = Builder()
    y = g.op("MatMul", "head", rms_norm(g, g.input("x", [rows, 64])), normal(64, 64, seed=1, scale=0.125))
    return g.model((y, [rows, 64])), {"x": with_outlier(rows if isinstance(rows, int) else 4, 64)}


def fine_phases():
    """A model and eight samples. Only the last, a held-out one, has angles too large for `wave`."""
    g = Builder()
    y = g.op(
        "MatMul", "head", g.op("Sin", "wave", g.input("x", [4, 64])), normal(64, 64, seed=1, scale=0.125)
    )
    return g.model((y, [4, 64])), [
        {"x": normal(4, 64, seed=at, scale=300 if at == 7 else 0.2)} for at in range(8)
    ]


def names(result):
    return [culprit.name for culprit in result.culprits]


def blamed(result):
    """The culprits, less what is pinned only for inputs beyond the samples."""
    groups = (group for group in result.groups if group.instances[0][0].role == "precaution")
    apart = {culprit.name for group in groups for instance in group.instances for culprit in instance}
    return [name for name in names(result) if name not in apart]


def ends(model):
    return [(info.name, info.type) for info in (*model.graph.input, *model.graph.output)]


def three_layers():
    g = Builder()
    y = g.input("x", [4, 64])
    for index in range(3):
        y = g.op("MatMul", f"dense{index}", y, normal(64, 64, scale=0.1, seed=index))
        y = g.op("Tanh", f"act{index}", y)
    return g.model(y), {"x": normal(4, 64, seed=9)}


def overflow_then_offset():
    """Two faults in a row: a norm that overflows, and an offset that rounds its result away."""
    g = Builder()
    lifted = g.op("Add", "lift", rms_norm(g, g.input("x", [4, 64])), 3000.0)
    return g.model(g.op("Sub", "lower", lifted, 3000.0)), {"x": with_outlier(4, 64)}


def large_products():
    """A Conv and a MatMul that are worth a GPU, with a norm between them that overflows."""
    g = Builder()
    mapped = g.op(
        "Conv", "conv", g.input("x", [1, 128, 64, 64]), normal(128, 128, 3, 3, scale=3), pads=[1] * 4
    )
    rows = rms_norm(g, g.op("Reshape", "rows", mapped, np.array([1024, 512])))
    product = g.op("MatMul", "product", rows, normal(512, 1024, seed=1, scale=0.05))
    return g.model((product, [1024, 1024])), [{"x": normal(1, 128, 64, 64, seed=seed)} for seed in (2, 3)]
