"""One edge sample, and how outputs on it are measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from precbisect.common.signature import Array, Tensors
from precbisect.edges.calls import Calls
from precbisect.edges.corners import Batch
from precbisect.targets.edges import UNIFORM, Case, EdgeError, edge_error


@dataclass(frozen=True, eq=False)
class Edge:
    cases: Case
    # Each output's root mean square on the user's samples.
    usual_sizes: Mapping[str, float] = field(default_factory=dict)
    # For an output that masks hide a part of, the rest.
    judged: Mapping[str, Array] = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)
    # For a run of calls, whose sample is its last call.
    calls: Calls | None = None

    def errors(self, reference: Tensors, outputs: Tensors) -> dict[str, EdgeError]:
        sizes, by_row = self.usual_sizes, self.cases not in UNIFORM
        return {
            name: edge_error(expected, outputs[name], sizes.get(name, 0.0), self.judged.get(name), by_row)
            for name, expected in reference.items()
        }
