"""A set of cures: an answer that may or may not hold."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from precbisect.cures.base import Cure, Rewrite
from precbisect.cures.lift import Lift
from precbisect.cures.mark import Mark
from precbisect.cures.pin import Pin
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.plan.schema import TYPING_RULES, BuildOptions
from precbisect.precision.assignment import Assignment
from precbisect.precision.quantization import Quantization


def with_cures(base: Assignment, cures: Iterable[Cure]) -> Assignment:
    pins, rewrites, exposed = set(base.pins), list(base.rewrites), list(base.exposed)
    in_int8 = set(base.quantization.inputs if base.quantization else ())
    for cure in cures:
        in_int8 -= {cure.finding.node} if isinstance(cure, Lift) else set()
        pins -= cure.replaces
        pins |= cure.pins
        rewrites += [cure] if isinstance(cure, Rewrite) else []
        exposed += [cure.tensor] if isinstance(cure, Mark) else []
    return replace(
        base,
        pins=frozenset(pins - base.forced_low),
        rewrites=tuple(rewrites),
        exposed=tuple(exposed),
        quantization=base.quantization and base.quantization.among(in_int8),
    )


@dataclass(frozen=True, eq=False)
class Candidate:
    # In order: a rewrite replaces only the pins before it.
    cures: tuple[Cure, ...] = ()
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)
    typing_rules: int = TYPING_RULES
    # What is in INT8 before any of it is lifted.
    quantization: Quantization | None = None
    # Its cures were found for other weights or another export, and so may not be all that this one needs.
    is_retrained: bool = False

    @cached_property
    def findings(self) -> Findings:
        """Why each node is a culprit, replaced or not. A later cure's reason outweighs an earlier one's."""
        return {name: cure.finding for cure in self.cures for name in cure.pins - self.forced_low}

    @cached_property
    def lifted(self) -> Findings:
        """Why each node was taken out of INT8."""
        return {cure.finding.node: cure.finding for cure in self.cures if isinstance(cure, Lift)}

    @property
    def without_int8(self) -> "Candidate":
        cures = (cure for cure in self.cures if not isinstance(cure, Lift | SmoothChannels))
        return replace(self, cures=tuple(cures), quantization=None)

    @cached_property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(cure for cure in self.cures if isinstance(cure, Rewrite))

    @cached_property
    def assignment(self) -> Assignment:
        return with_cures(
            replace(self.plain_fp16, forced_low=self.forced_low, quantization=self.quantization), self.cures
        )

    @property
    def is_from_plan(self) -> bool:
        """Whether any of its cures come from an earlier plan for this very model."""
        is_given = (each.finding.fault is Fault.GIVEN for each in self.rewrites)
        return not self.is_retrained and (any(is_given) or any(cure.finding.given for cure in self.cures))

    @property
    def authored(self) -> Assignment:
        """Every culprit pinned, on the model as it was authored."""
        return replace(self.plain_fp16, pins=frozenset(self.findings), forced_low=self.forced_low)

    @property
    def plain_fp16(self) -> Assignment:
        return Assignment(options=self.options, typing_rules=self.typing_rules)

    def adding(self, cures: Iterable[Cure]) -> "Candidate":
        return replace(self, cures=(*self.cures, *cures))

    def without(self, pins: Collection[str]) -> "Candidate":
        return replace(self, cures=tuple(cure for cure in self.cures if cure.pins.isdisjoint(pins)))

    def undoing(self, rewrites: Collection[Rewrite]) -> "Candidate":
        """Without these rewrites, and so with the pins that they replaced."""
        return replace(self, cures=tuple(cure for cure in self.cures if cure not in rewrites))

    def with_pins_for(self, rewrites: Collection[Rewrite]) -> "Candidate":
        """The same, with all that must be pinned where these cannot be applied."""
        extra = ((each, name) for each in rewrites for name in sorted(each.fallback - self.findings.keys()))
        return self.undoing(rewrites).adding(
            Pin(Finding(name, each.guards_against, Link.NEAR_LIMIT)) for each, name in extra
        )

    def for_runtime(self, missing_ops: Collection[str]) -> "Candidate":
        return self.with_pins_for([each for each in self.rewrites if not each.needs.isdisjoint(missing_ops)])
