"""Carry large values at a power of two of their size, which changes no FP32 digit."""

from collections.abc import Iterable
from dataclasses import dataclass

from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.epsilons import epsilon_guards, floorable_roots
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.scale_regions import RegionFinder, is_costly
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node, stands_for
from precbisect.graph.model import Model
from precbisect.graph.scaling import (
    rescaled,
)


@dataclass(frozen=True, kw_only=True)
class Rescale(Rewrite):
    kind = "rescale"
    participle = "rescaled"

    # Each node whose results are carried at 2^-k of their size, with its k.
    exponents: tuple[tuple[str, int], ...]
    # The roots of split-up norms that get a floor, in place of an epsilon that FP16 has lost.
    floors: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        too_large = {name for name, f in findings.items() if f.fault in (Fault.OVERFLOW, Fault.CONSTANT)}
        finder = RegionFinder(model, stats, too_large)
        exponents: dict[str, int] = {}
        replaces: set[str] = set()
        for region in finder.regions():
            freed = too_large & {name for node in finder.fitting(region) for name in stands_for(node)}
            if any(name in model.nodes and is_costly(model, model.nodes[name]) for name in freed):
                exponents |= region
                replaces |= freed
        guards, floors = dict(epsilon_guards(model, exponents)), []
        for root, (_, nodes) in floorable_roots(model, exponents).items():
            # A floor serves a norm that had no need of FP32 there, and so keeps it free of new pins.
            if root not in findings:
                floors.append(root)
                guards = {
                    name: guard for name, guard in guards.items() if name in findings or name not in nodes
                }
        if finding := first_finding(stats.model, findings, replaces):
            yield from (Pin(guard) for name, guard in guards.items() if name not in findings)
            ordered = tuple((node.id, exponents[node.id]) for node in model.in_order(exponents))
            yield cls(
                exponents=ordered,
                floors=tuple(floors),
                finding=finding,
                replaces=frozenset(replaces - guards.keys()),
            )

    def apply(self, model: Model) -> Model:
        exponents = dict(self.exponents)
        scaled, floors = rescaled(model, exponents), floorable_roots(model, exponents)
        editor = Editor(scaled)
        for root in (find_node(scaled, name, "Sqrt") for name in self.floors):
            if root.id not in floors:
                raise RewriteNotApplicable(f"'{root.id}' is not the root of a rescaled norm with an epsilon")
            inputs = [
                editor.rename_result(root, 0, "bare"),
                editor.constant(f"{root.id}__floor", floors[root.id][0]),
            ]
            editor.add("Max", inputs, root, "floor", pinned_with=[root], output=root.outputs[0])
        return editor.finish() if self.floors else scaled
