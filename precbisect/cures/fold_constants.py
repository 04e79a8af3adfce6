"""Constant-fold Floor, Ceil, Round and float-to-integer Casts that read only constants and static shapes.

Their inputs, as for T5's position buckets, often lie exactly on a step, and land on the one below if anything
on the way is rounded. TensorRT 8.6 computes such constants in FP16 even where constraints hold their layers
to FP32, so no pin is a cure.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Array
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure, Rewrite
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph import protos
from precbisect.graph.annotations import without_declared_shapes
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.precision.shaping import shape_arithmetic, static_roundings

# A larger table would weigh on the engine. This many hold the buckets of 2,048 tokens.
_MOST_VALUES = 1 << 22
# Shape inference reads only constants that are this short.
_LONGEST_SHAPE = 64


@dataclass(frozen=True, kw_only=True)
class FoldConstants(Rewrite):
    kind = "fold_constants"
    participle = "folded"
    is_precaution = True

    nodes: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        # TensorRT works sizes out on the host.
        candidates = model.live - shape_arithmetic(model)
        steps = [node for node in static_roundings(model) if node.id in candidates]
        if not (results := _static_results(model, steps)):
            return
        # Shape inference and runtimes disagree on some sizes, such as a Resize's by a scale of 0.7.
        values = {node.id: node.outputs[0] for node in steps if node.id in results}
        seen = stats.interpreter.on(model).values(stats.compared[0], set(values.values()))
        confirmed = (
            n for n, value in values.items() if value in seen and np.array_equal(seen[value], results[n])
        )
        if names := tuple(confirmed):
            yield cls(nodes=names, finding=Finding("", Fault.RESOLUTION))

    def apply(self, model: Model) -> Model:
        nodes = [find_node(model, name) for name in self.nodes]
        editor, results = Editor(model), _static_results(model, nodes)
        for node in nodes:
            if node.id not in results:
                raise RewriteNotApplicable(
                    f"the result of '{node.id}' does not follow from constants and static shapes"
                )
            editor.make_constant(node, results[node.id])
        return editor.finish()

    def describe(self) -> str:
        return (
            f"Precomputes {counted(len(self.nodes), 'table')} of whole numbers that the model computes from "
            "constants, so that no builder can round them differently."
        )


def _static_results(model: Model, nodes: Collection[Node]) -> dict[str, Array]:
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
