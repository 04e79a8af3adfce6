"""Constant-fold Floor, Ceil, Round and float-to-integer Casts that read only constants and static shapes.

Their inputs, as for T5's position buckets, often lie exactly on a step, and land on the one below if anything
on the way is rounded. TensorRT 8.6 computes such constants in FP16 even where constraints hold their layers
to FP32, so no pin is a cure.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from precbisect.backends.emulator.static import static_results
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure, Rewrite
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model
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
        steps = [node for node in static_roundings(model) if node.id in candidates]
        if not (results := static_results(model, steps)):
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
        editor, results = Editor(model), static_results(model, nodes)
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
