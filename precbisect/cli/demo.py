"""A small model with a real FP16 fault, built in code."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from precbisect.common.signature import Array

_TOKENS, _WIDTH, _BLOCKS = 16, 64, 3


def demo_model() -> ModelProto:
    """Residual blocks with RMSNorm. As in real language models, one channel grows into the hundreds."""
    random = np.random.default_rng(0)
    outlier = np.zeros(_WIDTH)
    outlier[7] = 600
    constants = {"two": np.array(2.0), "epsilon": np.array(1e-6), "outlier": outlier}
    nodes = []

    def add(op_type: str, scope: str, *inputs: str, **attributes: list[int]) -> str:
        name = f"/{scope}/{op_type}"
        nodes.append(
            helper.make_node(op_type, inputs, [f"{name}_output"], name, None, None, None, **attributes)
        )
        return f"{name}_output"

    def linear(scope: str, value: str) -> str:
        constants[f"{scope}.weight"] = random.normal(0, _WIDTH**-0.5, (_WIDTH, _WIDTH))
        return add("MatMul", scope, value, f"{scope}.weight")

    def norm(scope: str, value: str) -> str:
        mean = add("ReduceMean", scope, add("Pow", scope, value, "two"), axes=[-1])
        return add("Div", scope, value, add("Sqrt", scope, add("Add", scope, mean, "epsilon")))

    stream = "tokens"
    for number in range(_BLOCKS):
        block = f"block.{number}"
        hidden = add("Relu", f"{block}/act", linear(f"{block}/up", norm(f"{block}/norm", stream)))
        update = linear(f"{block}/down", hidden)
        if number == 0:
            update = add("Add", f"{block}/down", update, "outlier")
        stream = add("Add", block, stream, update)
    linear("head", norm("final_norm", stream))
    # A trained model gives that channel next to no weight.
    constants["head.weight"][outlier > 0] = 0
    nodes[-1].output[0] = "features"

    tokens, features = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _TOKENS, _WIDTH])
        for name in ("tokens", "features")
    )
    weights = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "demo", [tokens], [features], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def demo_samples() -> list[dict[str, Array]]:
    random = np.random.default_rng(1)
    return [{"tokens": random.standard_normal((1, _TOKENS, _WIDTH), np.float32)} for _ in range(4)]
