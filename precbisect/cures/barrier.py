"""Keep the builder from fusing across a node's result. It is for builders' bugs, which no pin fixes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from precbisect.cures.base import Rewrite
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import SLICE_OPSET, Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset, unproved_resize
from precbisect.plan.schema import Route

# From the least to the most that the user notices.
Form = Literal["inline", "slice", "output"]


@dataclass(frozen=True, kw_only=True)
class Barrier(Rewrite):
    kind = "barrier"
    participle = "kept apart"

    nodes: tuple[str, ...]
    form: Form

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable["Barrier"]:
        """One of each form. Only an engine shows which of them work."""
        if found := [finding for finding in findings.values() if finding.fault is Fault.BUILDER]:
            for form in get_args(Form):
                if form == "slice" and unproved_resize(model):
                    continue
                yield cls(nodes=tuple(finding.node for finding in found), form=form, finding=found[0])

    def works_on(self, route: Route) -> bool:
        """A strongly typed builder hands the whole graph to its compiler, which fuses through any op."""
        return self.form != "inline" or route != "typed"

    def apply(self, model: Model) -> Model:
        model = at_opset(model, SLICE_OPSET) if self.form == "slice" else model
        editor = Editor(model)
        for node in (find_node(model, name) for name in self.nodes):
            name = node.outputs[0]
            if name not in model.floats or node not in model.graph.nodes:
                raise RewriteNotApplicable(f"'{node.id}' makes no float tensor of the main graph")
            if self.form == "inline":
                # TensorRT fuses through Identity, Max and Neg, but its graph compiler leaves this op out.
                fused = editor.rename_result(node, 0, "fused")
                editor.add("LeakyRelu", [fused], node, "barrier", pinned_with=[node], output=name, alpha=1.0)
                continue
            shape = model.shape_of(name)
            if self.form == "slice":
                name, shape = editor.slice_one(name, -1, node, "barrier"), shape and (*shape[:-1], 1)
            if name not in model.graph.outputs:
                editor.add_output(name, shape)
        return editor.finish()
