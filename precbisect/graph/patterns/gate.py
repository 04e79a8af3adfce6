"""Gates: the factors that switch a mask on and off, and the values that the graph lets them take."""

from functools import reduce

import numpy as np
from onnx import TensorProto, numpy_helper

from precbisect.common.signature import Array
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import element_type

OPERATIONS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Sub": np.subtract,
    "Sum": np.add,
}
MOST_VALUES = 8
# A chain this long is no gate, and following it would walk the whole model.
_LONGEST_CHAIN = 24
_OFF, _OFF_OR_ON = np.zeros(1, np.float32), np.arange(2, dtype=np.float32)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# The inputs whose values a mover passes on, where that is not just the first.
_DATA_INPUTS = {"Concat": slice(None), "Where": slice(1, None), "Pad": slice(0, 3, 2)}


def possible_values(model: Model, value: str) -> Array | None:
    """The few values that a tensor can hold, by the ops and constants that make it. None if it has more.

    A float input can hold weights. An integer input is taken for 0 or 1, as tokenizers write their masks.
    """
    known: dict[str, Array | None] = {}

    def of(name: str, steps: int) -> Array | None:
        if name not in known:
            node, dtype = model.producer.get(name), element_type(model.types, name)
            if dtype == TensorProto.BOOL:
                found: Array | None = _OFF_OR_ON
            elif name in model.constants:
                found = model.constants[name]
            elif node is None:
                found = _OFF_OR_ON if name in model.graph.inputs and dtype not in _FLOATS else None
            elif steps == _LONGEST_CHAIN or node.proto.domain:
                found = None
            else:
                found = _result(node, [of(each, steps + 1) for each in _data_of(node)])
            if found is not None:
                found = np.unique(found if dtype in _FLOATS else np.trunc(found)).astype(np.float32)
            known[name] = found if found is not None and len(found) <= MOST_VALUES else None
        return known[name]

    return of(value, 0)


def _data_of(node: Node) -> list[str]:
    if node.op_type in OPERATIONS or node.op_type == "Neg":
        return list(node.inputs)
    slots = _DATA_INPUTS.get(node.op_type, slice(1)) if node.has(Trait.MOVES) else slice(0)
    return [name for name in node.inputs[slots] if name]


def _result(node: Node, inputs: list[Array | None]) -> Array | None:
    if node.op_type == "ConstantOfShape":
        return numpy_helper.to_array(fill) if (fill := node.attribute("value")) else _OFF
    given = [values for values in inputs if values is not None]
    if not given or len(given) < len(inputs):
        return None
    if node.op_type in OPERATIONS:
        with np.errstate(all="ignore"):
            return reduce(lambda a, b: np.unique(OPERATIONS[node.op_type].outer(a, b)), given)
    if node.op_type == "Pad":
        given.append(np.array([node.attribute("value", 0)]))
    return -given[0] if node.op_type == "Neg" else np.concatenate(given + [_OFF] * (node.op_type == "Trilu"))
