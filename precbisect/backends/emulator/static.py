"""Evaluating what follows from constants and static shapes alone."""

from collections.abc import Collection

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Array
from precbisect.graph import protos
from precbisect.graph.annotations import without_declared_shapes
from precbisect.graph.editing import Editor
from precbisect.graph.model import Model, Node

# A larger table would weigh on the engine. This many hold the buckets of 2,048 tokens.
_MOST_VALUES = 1 << 22
# Shape inference reads only constants that are this short.
_LONGEST_SHAPE = 64


def static_results(model: Model, nodes: Collection[Node]) -> dict[str, Array]:
    """By node id, the results of those of these nodes that no input can change."""
    if not nodes:
        return {}
    view, wanted = (
        _without_defaults(without_declared_shapes(model)),
        {node.id: node.outputs[0] for node in nodes},
    )
    while True:
        values = _static_values(view)
        sizes = [n for n in view.nodes.values() if n.outputs[1:] == () and _is_size(values.get(n.outputs[0]))]
        if not sizes or values.keys() >= set(wanted.values()):
            return {name: values[value] for name, value in wanted.items() if value in values}
        # With these sizes as constants, inference finds the shapes that were computed from them.
        editor = Editor(view)
        for node in sizes:
            editor.make_constant(node, values[node.outputs[0]])
        view = editor.finish()


def _without_defaults(model: Model) -> Model:
    """An initializer that is also an input is only a default, but inference would read it."""
    proto = protos.copy_of(model.proto)
    for at in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[at].name in model.graph.inputs:
            del proto.graph.initializer[at]
    return Model(model.identity, proto, model.weights, model.files)


def _is_size(value: Array | None) -> bool:
    return value is not None and value.size <= _LONGEST_SHAPE


def _static_values(model: Model) -> dict[str, Array]:
    interpreter, values = Interpreter(model), dict(model.constants)
    # The results of Shape nodes, with -1 for each size that is not static.
    shapes: dict[str, Array] = {}
    for node in (n for n in model.nodes.values() if not (n.is_random or n.subgraphs or n.proto.domain)):
        inputs = [values.get(name) for name in node.inputs]
        picks_sizes = node.op_type in ("Gather", "Slice") and node.inputs[0] in shapes
        if picks_sizes:
            inputs[0] = shapes[node.inputs[0]]
        if node.op_type == "Shape" and inputs[0] is None and (dims := model.shape_of(node.inputs[0])):
            sizes = [size or -1 for size in dims][node.attribute("start", 0) : node.attribute("end")]
            results = [shapes.setdefault(node.outputs[0], np.array(sizes, np.int64))]
        elif all(value is not None for name, value in zip(node.inputs, inputs, strict=True) if name):
            try:
                results = interpreter.evaluate(node, inputs, low=False)
            except EmulationFailed:
                continue
        else:
            continue
        if (picks_sizes or node.op_type == "Shape") and (results[0] < 0).any():
            continue
        values |= {
            name: result
            for name, result in zip(node.outputs, results, strict=True)
            if isinstance(result, np.ndarray) and result.size <= _MOST_VALUES
        }
    return values
