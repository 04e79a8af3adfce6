"""A set of cures: an answer that may or may not hold."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from precbisect.cures.base import Cure
from precbisect.plan import BuildOptions
from precbisect.trace.diagnosis import Findings
from precbisect.trials.mix import Mix


@dataclass(frozen=True, eq=False)
class Candidate:
    cures: tuple[Cure, ...] = ()
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)

    @cached_property
    def findings(self) -> Findings:
        """Why each pin is there. A later cure's reason replaces an earlier one's."""
        return {name: cure.finding for cure in self.cures for name in cure.pins - self.forced_low}

    @cached_property
    def mix(self) -> Mix:
        return Mix(frozenset(self.findings), self.forced_low, self.options)

    @property
    def plain_fp16(self) -> Mix:
        return Mix(options=self.options)

    def adding(self, cures: Iterable[Cure]) -> "Candidate":
        return replace(self, cures=(*self.cures, *cures))

    def without(self, pins: Collection[str]) -> "Candidate":
        return replace(self, cures=tuple(cure for cure in self.cures if cure.pins.isdisjoint(pins)))
