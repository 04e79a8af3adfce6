"""What a group of pinned nodes would do in FP16, with everything else exact.

A node's local error can hide a fault: an epsilon that vanishes changes next to nothing until a Div two
nodes later. So the whole group is rounded, twice: to FP16, and to FP16's resolution with no limits on
its range. Damage that only the first shows is underflow.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Step
from precbisect.common.formats import FP16
from precbisect.diagnose.measures import NOTABLE_ERROR, is_fp32_array, is_underflow, severity
from precbisect.diagnose.stats import Errors, ErrorTable, TensorStats, evaluate_unbounded
from precbisect.graph.schemas import Kind

# How many nodes past the group its damage is followed.
_REACH = 3


@dataclass(eq=False)
class Region:
    names: Collection[str]
    errors: ErrorTable = field(default_factory=lambda: defaultdict(Errors))
    unbounded_errors: ErrorTable = field(default_factory=lambda: defaultdict(Errors))
    # The values that differ from the reference: under each rounding, and their distance from the group.
    changed: dict[str, tuple[Any, Any, int]] = field(default_factory=dict)

    def underflows_at(self, name: str) -> bool:
        error = severity(self.errors[name].in_range)
        return error > NOTABLE_ERROR and is_underflow(error, severity(self.unbounded_errors[name].in_range))

    def see(self, step: Step, stats: TensorStats) -> bool:
        """Return whether any value still differs."""
        node, changed, interpreter = step.node, self.changed, stats.interpreter
        overflows = stats.peak_of(node.outputs) > FP16.largest
        inside = node.id in self.names
        nearest = min((changed[name][2] for name in node.inputs if name in changed), default=_REACH)
        if (inside or nearest < _REACH) and not node.subgraphs:
            pairs = list(zip(node.inputs, step.inputs, strict=True))
            low, wide = ([changed[n][at] if n in changed else v for n, v in pairs] for at in (0, 1))
            with contextlib.suppress(EmulationFailed):
                low = interpreter.evaluate(node, low, low=inside)
                wide = evaluate_unbounded(interpreter, node, wide, node.low_inputs if inside else ())
                if stats.peak_at(node) > FP16.largest:
                    # An overflow has its own findings, and would pass for underflow further on.
                    low = [
                        np.where(np.isinf(a), b, a) if is_fp32_array(a) else a
                        for a, b in zip(low, wide, strict=True)
                    ]
                self.errors[node.id].add(step, low, overflows)
                self.unbounded_errors[node.id].add(step, wide, overflows)
                distance = 0 if inside else nearest + (node.kind is not Kind.MOVE)
                changed.update({n: (low[at], wide[at], distance) for at, n in enumerate(node.outputs) if n})
        for name in step.spent:
            changed.pop(name, None)
        return bool(changed)


def measure_regions(stats: TensorStats, groups: Sequence[Collection[str]]) -> list[Region]:
    """The groups share no node."""
    regions = [Region(names) for names in groups]
    region_of = {name: region for region in regions for name in region.names}
    active: set[Region] = set()
    for sample in stats.compared if regions else ():
        for step in stats.interpreter.steps(sample, None):
            if step.node.id in region_of:
                active.add(region_of[step.node.id])
            active = {region for region in active if region.see(step, stats)}
        for region in active:
            region.changed.clear()
    return regions
