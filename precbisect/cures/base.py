"""What every cure offers, and what the rewrites among them share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol

from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model


class Cure(Protocol):
    @property
    def finding(self) -> Finding:
        """What called for it."""

    @property
    def pins(self) -> frozenset[str]:
        """The nodes that it keeps in FP32."""

    @property
    def replaces(self) -> frozenset[str]:
        """The earlier cures' pins that it makes needless."""


@dataclass(frozen=True, kw_only=True)
class Rewrite:
    """A cure that changes the graph, and leaves its FP32 outputs as they were.

    A subclass's own fields are its parameters in a plan. They must give the same graph with no samples.
    """

    # Its name in a plan, and what a node that it cures is said to be.
    kind: ClassVar[str]
    participle: ClassVar[str]
    # The ops that it brings in which a runtime may lack.
    needs: ClassVar[frozenset[str]] = frozenset()
    # The fault that its `fallback` pins answer.
    guards_against: ClassVar[Fault] = Fault.UNEXPLAINED
    # Such a one is wanted even where the emulator shows no fault.
    is_precaution: ClassVar[bool] = False
    pins: ClassVar[frozenset[str]] = frozenset()

    finding: Finding = field(compare=False)
    replaces: frozenset[str] = field(default=frozenset(), compare=False)
    # What else must be pinned where it cannot be applied. With any, it is wanted as a precaution is.
    fallback: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def is_kept_without_fault(self) -> bool:
        return self.is_precaution or bool(self.fallback)

    @property
    def parameters(self) -> dict[str, Any]:
        """Without those at their defaults, so that a plan from before they were added keeps its digest."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {name: value for name, value in given.items() if value != getattr(type(self), name, None)}

    @classmethod
    def parameter_types(cls) -> dict[str, Any]:
        return {each.name: each.type for each in fields(cls) if each.compare}

    def apply(self, model: Model) -> Model:
        """Return a new model, or raise RewriteNotApplicable."""
        raise NotImplementedError

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        """The cures of this kind that the findings call for. `model` has the earlier rewrites."""
        return ()


def first_finding(model: Model, findings: Findings, names: Iterable[str]) -> Finding | None:
    """The source among these nodes' findings that comes first, or else the first of them."""
    found = [findings[node.id] for node in model.in_order(findings.keys() & names)]
    return min(found, key=lambda finding: finding.link.value, default=None)
