"""Constant-fold what reads only constants and static shapes, where FP16 would spoil it.

TensorRT 8.6 computes such constants in FP16 even where constraints hold their layers to FP32, so no pin is a
cure. Whole numbers, such as T5's position buckets, are folded even with no fault seen: their inputs often lie
exactly on a step, and land on the one below if anything on the way is rounded.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from precbisect.backends.emulator.static import static_results
from precbisect.common.signature import Array
from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.precision.shaping import shape_arithmetic, static_roundings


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
        ends = dict.fromkeys([*static_roundings(model), *_ends_after(model, findings.keys())])
        steps = [node for node in ends if node.id in candidates]
        if not (results := static_results(model, steps)):
            return
        # Shape inference and runtimes disagree on some sizes, such as a Resize's by a scale of 0.7.
        values = {node.id: node.outputs[0] for node in steps if node.id in results}
        seen = stats.interpreter.on(model).values(stats.compared[0], set(values.values()))
        confirmed = {
            n: results[n] for n, v in values.items() if v in seen and np.array_equal(seen[v], results[n])
        }
        if confirmed:
            replaces = frozenset(
                findings.keys() & model.nodes.keys() - _folded(model, confirmed).nodes.keys()
            )
            finding = first_finding(stats.model, findings, replaces) or Finding("", Fault.RESOLUTION)
            yield cls(nodes=tuple(confirmed), finding=finding, replaces=replaces)

    def apply(self, model: Model) -> Model:
        nodes = [find_node(model, name) for name in self.nodes]
        results = static_results(model, nodes)
        if unknown := [node.id for node in nodes if node.id not in results]:
            raise RewriteNotApplicable(
                f"the result of '{unknown[0]}' does not follow from constants and static shapes"
            )
        return _folded(model, results)


def _folded(model: Model, results: Mapping[str, Array]) -> Model:
    editor = Editor(model)
    for name, result in results.items():
        editor.make_constant(model.nodes[name], result)
    return editor.finish()


def _ends_after(model: Model, pins: Collection[str]) -> list[Node]:
    """The last arithmetic on constants that one of these pins feeds. What only moves its result is left."""
    ends: dict[Node, None] = {}
    # For each value that follows from such a pin, the last arithmetic nodes on the way to it.
    last: dict[str, list[Node]] = {}
    for node in (node for node in model.graph.nodes if node.kind is not Kind.MEASURE):
        before = list(
            dict.fromkeys(each for name in node.inputs + node.captured for each in last.get(name, ()))
        )
        if node.subgraphs or not model.varying.isdisjoint(node.outputs):
            ends |= dict.fromkeys(before)
        elif before or (node.id in pins and model.is_arithmetic(node)):
            is_last = model.is_arithmetic(node) and not node.outputs[1:]
            last |= dict.fromkeys(node.outputs, [node] if is_last else before)
    return list(ends)
