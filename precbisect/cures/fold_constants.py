"""Store the whole numbers that floats work out from constants and static shapes, such as position buckets.

Many of them lie exactly on a step, and land on the one below if anything on the way is rounded. TensorRT 8.6
works such constants out in FP16 even where constraints hold their layers to FP32, so no pin is a cure.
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
from precbisect.graph.annotations import without_declared_shapes
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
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
        steps = [n for n in static_roundings(model) if n.id in model.live - shape_arithmetic(model)]
        results = _static_results(model, steps)
        if names := tuple(node.id for node in steps if node.id in results):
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
            f"Stores {counted(len(self.nodes), 'table')} of whole numbers that floats worked out from "
            "constants, so that no builder can round them differently."
        )


def _static_results(model: Model, nodes: Collection[Node]) -> dict[str, Array]:
    """By node id, the results of those of these nodes that no input can change."""
    if not nodes:
        return {}
    view, wanted = without_declared_shapes(model), {node.id: node.outputs[0] for node in nodes}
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


def _is_size(value: Array | None) -> bool:
    return value is not None and value.size <= _LONGEST_SHAPE


def _static_values(model: Model) -> dict[str, Array]:
    interpreter = Interpreter(model)
    values = {name: value for name, value in model.constants.items() if name not in model.graph.inputs}
    for node in model.nodes.values():
        inputs = [values.get(name) for name in node.inputs]
        shape = model.shape_of(node.inputs[0]) if node.kind is Kind.MEASURE else None
        if shape is not None and None not in shape:
            inputs = [np.zeros(tuple(filter(None, shape)), np.int8)]
        is_known = all(value is not None for name, value in zip(node.inputs, inputs, strict=True) if name)
        if not is_known or node.is_random or node.subgraphs or node.proto.domain:
            continue
        try:
            results = interpreter.evaluate(node, inputs, low=False)
        except EmulationFailed:
            continue
        values |= {
            name: result
            for name, result in zip(node.outputs, results, strict=True)
            if isinstance(result, np.ndarray) and result.size <= _MOST_VALUES
        }
    return values
