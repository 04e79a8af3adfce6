"""Keep the builder from fusing across a node's result. It is for builders' bugs, which no pin mends."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import helper

from precbisect.cures.base import Cure, Rewrite
from precbisect.graph.editing import Editor, Misfit, find_node
from precbisect.graph.model import Model
from precbisect.graph.schemas import FLOAT
from precbisect.spelling import counted
from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Fault
from precbisect.trace.survey import Survey

Form = Literal["inline", "output"]


@dataclass(frozen=True, kw_only=True)
class Barrier(Rewrite):
    kind = "barrier"
    participle = "kept apart"

    nodes: tuple[str, ...]
    # "inline" puts an op after each node that changes no value. "output" makes each result an output of the
    # model, which the user must then bind.
    form: Form

    @classmethod
    def offer(cls, model: Model, survey: Survey, findings: Findings) -> Iterable[Cure]:
        """Either form will do if it works, the first for choice."""
        if found := [finding for finding in findings.values() if finding.fault is Fault.BUILDER]:
            for form in ("inline", "output"):
                yield cls(nodes=tuple(finding.node for finding in found), form=form, finding=found[0])

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for node in (find_node(model, name) for name in self.nodes):
            name = node.outputs[0]
            if name not in model.floats or node not in model.graph.nodes:
                raise Misfit(f"'{node.id}' makes no float tensor of the main graph")
            if self.form == "inline":
                inputs = [editor.rename_result(node, 0, "fused"), editor.constant(f"{name}__floor", -np.inf)]
                editor.add("Max", inputs, node, "barrier", pinned_with=[node], output=name)
            elif name not in model.graph.outputs:
                editor.proto.graph.output.append(
                    helper.make_tensor_value_info(name, FLOAT, model.shape_of(name))
                )
        return editor.finish()

    def describe(self) -> str:
        how = "with an op that changes no value" if self.form == "inline" else "by making the results outputs"
        return f"Keeps the builder from fusing across {counted(len(self.nodes), 'node')}, {how}."
