"""A parsed target: it measures one sample at a time, and judges the measurements apart from that."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from precbisect.common.signature import Array, Tensors, TensorSpec, is_float
from precbisect.targets.bounds import Bound, Tolerance
from precbisect.targets.check import Check, Measurement, Reading, Written, column, key, keyed
from precbisect.targets.decisions import Decisions, Neighbours
from precbisect.targets.distance import SHAPE_CHANGED, Distance, count_same, distance, is_numeric, worst
from precbisect.targets.edges import EDGE, Allowance, edge_use, read_edges, worst_edge_error
from precbisect.targets.guards import Guards, guard_use, guard_warnings, measure_guards
from precbisect.targets.metric import Callback, MetricCheck
from precbisect.targets.shares import Agreement, Rows, Share, TopK
from precbisect.targets.terms import Term, measure_terms, read_term
from precbisect.targets.ties import Ties
from precbisect.targets.variation import Spread, Varies, measure_variation

_ALWAYS = (*Distance._fields, "more_nan", "more_inf", "reshaped", "agree.hits", "agree.total")
# No target that allows this much error is worth offering.
_USELESS_ERROR = 0.2
# Fresh samples often err up to this many times as much as the worst of a few. An error against what varies
# is mostly the rounding of an offset, which is much the same on every sample.
_FRESH_FACTOR, _FRESH_VARIATION = 3, 1.25
# An edge sample that uses less of its allowance is not worth the user's attention.
_NOTABLE_USE = 0.8


@dataclass(frozen=True)
class Verdict:
    met: bool
    ratio: float
    """The worst check's share of its allowance: at most 1 exactly when the target is met."""
    error: float
    """Relative L2 of the worst float output on the worst sample, or else the share that differs."""
    checks: tuple[str, ...]
    """A line for each check and output, the tightest first."""
    reachable: tuple[str, ...]
    """Specs that these measurements just meet; empty if no loosening would do."""
    unchecked: tuple[str, ...] = ()
    """Warnings of what the target does not see: integer outputs that differ, and guards that would fail."""
    terms: tuple[Term, ...] = ()
    """For the outputs that look like logits or embeddings."""
    tightest: str = ""
    """A phrase for the check that uses most of its allowance, such as "logits: top1 0.78"."""
    risk: float = 0.0
    """The share of the allowance that later inputs can be expected to use: above 1 for a thin margin."""
    misses_on_edges_alone: bool = False
    edge_ratio: float = 0.0
    """As `ratio`, of the edge samples alone. That takes this in only where it is near the limit."""
    tightest_is_error: bool = False
    """Whether the tightest check is a limit on `error`, and not a guard, a count or a metric."""
    limits_error: bool = False
    """Whether any check is."""
    counts_hold: bool = True
    """Whether every share of answers is above its limit by more than it differs between samples."""

    def has_margin(self, goal: float) -> bool:
        """Whether it uses at most this share of the allowance, and passes by more than chance."""
        return self.ratio <= goal and (goal >= 1 or self.counts_hold)

    @property
    def worth_offering(self) -> tuple[str, ...]:
        """`reachable`, unless that would allow an error so large that the outputs are useless."""
        return () if self.limits_error and self.error > _USELESS_ERROR else self.reachable


@dataclass(frozen=True)
class Target:
    checks: tuple[Check, ...]
    outputs: tuple[TensorSpec, ...]
    spreads: Mapping[str, Spread] = field(default_factory=dict, compare=False)
    """For the outputs that vary little between the samples."""

    @property
    def specs(self) -> tuple[str, ...]:
        return tuple(check.spec for check in self.checks)

    @property
    def has_callbacks(self) -> bool:
        return any(isinstance(check, Callback) for check in self.checks)

    @property
    def ties(self) -> dict[str, float]:
        """For each output in which near ties may fall either way, how close they must be."""
        return {name: c.limit for c in self.checks if isinstance(c, Ties) for name in c.scope.names}

    @property
    def is_coarse(self) -> bool:
        """Whether every check is a count or a callback, which one lucky pin can flip."""
        return all(
            isinstance(check, Share | Callback | Ties)
            or (isinstance(check, Guards) and len(check.discrete) == len(check.scope.names))
            for check in self.checks
        )

    @property
    def stops_early(self) -> bool:
        """Whether one failing sample decides the verdict."""
        return all(check.stops_early for check in self.checks)

    def knowing(self, samples: Sequence[Tensors], references: Sequence[Tensors]) -> "Target":
        """For the checks that look beyond one sample's outputs."""
        checks = (
            check.among(references)
            if isinstance(check, Neighbours)
            else replace(check, samples=samples)
            if isinstance(check, MetricCheck)
            else check
            for check in self.checks
        )
        return replace(self, checks=tuple(checks))

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        """One sample's numbers: those that any target can use, and those that this one needs."""
        measurement: Measurement = {}
        for output in self.outputs:
            pair = reference[output.name], outputs[output.name]
            measurement |= keyed(_ALWAYS, output.name, _always(*pair))
            measurement |= measure_guards(output, *pair)
            if is_float(output.dtype):
                measurement |= measure_terms(output, *pair, measurement)
                measurement |= measure_variation(output.name, *pair, self.spreads.get(output.name))
        broken = any(measurement[key(m, o.name)] for o in self.outputs for m in ("more_nan", "more_inf"))
        for check in self.checks:
            if broken and isinstance(check, Callback):
                # The sample fails anyway, and a callback that chokes on NaN would end the search.
                measurement[check.key] = math.nan
            else:
                measurement.update(check.measure(reference, outputs, index))
        return measurement

    def can_judge(self, measurement: Measurement) -> bool:
        """Whether it has all that this target reads, which one that was made for another may lack."""
        try:
            self.judge([measurement])
        except KeyError:
            return False
        return True

    def judge(self, measurements: Sequence[Measurement]) -> Verdict:
        if not measurements:
            raise ValueError("A verdict needs at least one measurement.")
        given, edges = ([m for m in measurements if (EDGE in m) == is_edge] for is_edge in (False, True))
        if not edges:
            return self._judge_given(given)
        allowances = {output.name: self._allowance(output) for output in self.outputs}
        readings = (r for name, allowed in allowances.items() for r in read_edges(edges, name, allowed))
        closest = max(readings, key=lambda reading: reading.ratio, default=Reading(0.0, 0.0, True, ""))
        if given:
            verdict = self._judge_given(given)
        else:
            error = worst(worst_edge_error(edges, self._floats or list(allowances)))
            verdict = Verdict(True, 0.0, error, (), (), tightest=closest.found)
        uses = (edge_use(edges, name, allowed) for name, allowed in allowances.items())
        verdict = replace(verdict, risk=worst([verdict.risk, *uses]), edge_ratio=closest.ratio)
        # A miss on the user's own samples is the one to tell of.
        if not verdict.met or closest.ratio <= max(verdict.ratio, _NOTABLE_USE):
            return verdict
        return replace(
            verdict,
            met=closest.met,
            ratio=closest.ratio,
            checks=(closest.found + closest.rest, *verdict.checks),
            reachable=verdict.reachable if closest.met else (),
            tightest=closest.found,
            tightest_is_error=closest.is_error,
            misses_on_edges_alone=not closest.met,
        )

    def _allowance(self, output: TensorSpec) -> Allowance:
        checks = [c for c in self.checks if isinstance(c, Written) and output.name in c.scope.names]
        errors = [c.relative_limit for c in checks if isinstance(c, Bound | Tolerance) and c.relative_limit]
        return Allowance(
            min(errors, default=None) if is_float(output.dtype) else None,
            min((check.limit for check in checks if isinstance(check, Varies)), default=None),
            output.name in self._compared_in_place() or any(isinstance(check, Guards) for check in checks),
        )

    def _risk(self, read: Sequence[tuple[Check, Reading]], measurements: Sequence[Measurement]) -> float:
        """Counts and callbacks have no margin to speak of. Garbage is a risk, guarded or not."""
        uses = [
            (_FRESH_VARIATION if isinstance(check, Varies) else _FRESH_FACTOR) * reading.ratio
            for check, reading in read
            if isinstance(check, Bound | Tolerance | Varies)
        ]
        moving = {name for check in self.checks if isinstance(check, Rows) for name in check.scope.names}
        return worst([*uses, *(guard_use(measurements, name) for name in self._floats if name not in moving)])

    def _judge_given(self, measurements: Sequence[Measurement]) -> Verdict:
        faults = [Reading(math.inf, 0.0, False, line) for line in self._faults(measurements)]
        read = [(check, reading) for check in self.checks for reading in check.read(measurements)]
        readings = [*faults, *(reading for _, reading in read)]
        # Guards alone have nothing to read in an output that is all of one scale.
        closest = max(readings, key=lambda reading: reading.ratio, default=Reading(0.0, 0.0, True, ""))
        # An output that is wrong as a whole is far worse still against what varies, which then says no more.
        plain = (reading for check, reading in read if not (reading.met or isinstance(check, Varies)))
        reported = max([*faults, *plain], key=lambda reading: reading.ratio, default=closest)
        ordered = sorted(readings, key=lambda reading: (reading is not reported, -reading.ratio))
        tightest = [check.tightest(measurements) for check in self.checks]
        return Verdict(
            met=closest.ratio <= 1,
            ratio=closest.ratio,
            error=self._error(measurements),
            checks=tuple(reading.found + reading.rest for reading in ordered),
            reachable=() if faults or None in tightest else tuple(filter(None, tightest)),
            unchecked=tuple(self._unchecked(measurements)),
            terms=tuple(filter(None, (read_term(measurements, name) for name in self._floats))),
            tightest=reported.found,
            tightest_is_error=reported.is_error,
            limits_error=any(reading.is_error for reading in readings),
            risk=self._risk(read, measurements),
            counts_hold=all(c.holds_beyond_chance(measurements) for c in self.checks if isinstance(c, Share)),
        )

    @property
    def _floats(self) -> list[str]:
        return [output.name for output in self.outputs if is_float(output.dtype)]

    def _faults(self, measurements: Sequence[Measurement]) -> Iterator[str]:
        """What no target tolerates."""
        in_place = self._compared_in_place()
        for name in (output.name for output in self.outputs):
            if any(column(measurements, "more_nan", name)):
                yield f"{name}: new NaN"
            elif any(column(measurements, "more_inf", name)):
                yield f"{name}: new infinity"
            elif name in in_place and any(column(measurements, "nonfinite", name)):
                yield f"{name}: NaN or infinity in other places than in the reference"
            if name in in_place and any(column(measurements, "reshaped", name)):
                yield f"{name}: shape differs from the reference; for a detector's boxes, use rows=1"

    def _unchecked(self, measurements: Sequence[Measurement]) -> Iterator[str]:
        for check in self.checks:
            if isinstance(check, Decisions | MetricCheck):
                yield from check.unchecked(measurements)
        # Rows may move, so the guards' numbers mean nothing there.
        seen = {name for c in self.checks if isinstance(c, Rows | Guards) for name in c.scope.names}
        for name in self._floats:
            if name not in seen:
                yield from guard_warnings(measurements, name)
        if self.has_callbacks:
            return
        covered = self._compared_in_place() | seen
        for name in (o.name for o in self.outputs if o.name not in covered and not is_float(o.dtype)):
            hits, total = (sum(column(measurements, f"agree.{part}", name)) for part in ("hits", "total"))
            if hits < total:
                yield (
                    f"The output '{name}' is not checked, and {total - hits:,.0f} of its {total:,.0f} values "
                    f"differ from FP32. To check it, add the target {name}:agree=1."
                )

    def _compared_in_place(self) -> set[str]:
        checks = (
            check
            for check in self.checks
            if isinstance(check, Bound | Tolerance | Agreement | TopK | Decisions)
        )
        guarded = (
            n for c in self.checks if isinstance(c, Guards) for n in c.scope.names if n not in c.discrete
        )
        return {name for check in checks for name in check.scope.names}.union(guarded)

    def _error(self, measurements: Sequence[Measurement]) -> float:
        names = self._floats
        if not names:
            return worst(
                1 - m[key("agree.hits", output.name)] / total
                for output in self.outputs
                for m in measurements
                if (total := m[key("agree.total", output.name)])
            )
        if any(any(column(measurements, "more_nan", name)) for name in names):
            return math.nan
        errors = [math.inf for name in names if any(column(measurements, "more_inf", name))]
        for check in self.checks:
            # Rows that only changed places are no error, and would make a good result look ruined.
            if isinstance(check, Rows) and check.read(measurements)[0].met:
                errors += check.matched_errors(measurements)
                names = [name for name in names if name not in check.scope.names]
        return worst([*errors, *(error for name in names for error in column(measurements, "rel_l2", name))])


def _always(reference: Array, actual: Array) -> tuple[float, ...]:
    reshaped = reference.shape != actual.shape
    total = max(reference.size, actual.size, int(reshaped))
    hits = 0 if reshaped else count_same(reference, actual)
    if is_numeric(reference.dtype):
        found = distance(reference, actual)
    else:
        found = Distance(0.0, 0.0, 1.0) if hits == total else SHAPE_CHANGED
    more = [0, 0]
    if is_float(reference.dtype) and (reshaped or found.nonfinite):
        # Counts and not places, so that they also serve outputs whose rows may move.
        more = [max(0, int(test(actual).sum()) - int(test(reference).sum())) for test in (np.isnan, np.isinf)]
    return (*found, *more, reshaped, hits, total)
