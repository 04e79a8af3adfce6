"""Where a search stands. Each step takes one state and returns another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from precbisect.common.notes import Note
from precbisect.common.signature import Tensors
from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import Evidence, Findings
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.stats import ErrorTable, TensorStats, collect_stats
from precbisect.graph.model import Model
from precbisect.precision.assignment import Assignment
from precbisect.precision.typing_rules import Typing, as_authored
from precbisect.results.records import HeldOut
from precbisect.targets import Verdict
from precbisect.trials.oracle import Oracle


@dataclass(frozen=True)
class Tradeoff:
    """One point on the curve of error against cost, as the emulator measured it."""

    assignment: Assignment
    # Of the pins that it adds to the curve's first point.
    findings: Findings
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class State:
    # Of the model as authored.
    stats: TensorStats
    candidate: Candidate
    evidence: Evidence = field(default_factory=Evidence)
    notes: tuple[Note, ...] = ()
    # Why no plan can meet the target, if that was shown.
    obstacles: tuple[Note, ...] = ()
    # Why no engine has been measured, although one was asked for.
    unproved: Note | None = None
    # Where the error is spread over the model, from no further pin to all.
    curve: tuple[Tradeoff, ...] = ()
    held_out: HeldOut | None = None
    latencies: Mapping[Assignment, float] = field(default_factory=dict)
    # Each node's error under an assignment, and that assignment.
    traced_assignment: Assignment | None = None
    errors: ErrorTable | None = None
    # Of a rewritten model, once a step has had to look into one.
    _rewritten: TensorStats | None = None

    @property
    def assignment(self) -> Assignment:
        return self.candidate.assignment

    @property
    def typing(self) -> Typing:
        return self.assignment.typing(self.stats.model)

    @property
    def unpinned(self) -> frozenset[str]:
        """The authored nodes that are still there to be pinned."""
        model, given = self.stats.model, self.assignment
        fixed = given.pins | given.forced_low | as_authored(model, given.typing_rules)
        return (self.built_stats.model.pinnable & model.pinnable) - fixed

    @property
    def has_cures_from_plan(self) -> bool:
        """Whether any of its cures come from an earlier plan."""
        is_given = (each.finding.fault is Fault.GIVEN for each in self.candidate.rewrites)
        return any(is_given) or any(cure.finding.given for cure in self.candidate.cures)

    @property
    def fp32(self) -> Assignment:
        return replace(self.candidate.plain_fp16, pins=self.stats.model.pinnable)

    @property
    def all_pinned(self) -> Assignment:
        """FP32 with the candidate's rewrites."""
        return replace(self.fp32, rewrites=self.assignment.rewrites)

    @property
    def built_stats(self) -> TensorStats:
        """Those of the graph that the candidate runs, if there are any yet."""
        is_current = self._rewritten and self._rewritten.model is self.assignment.model(self.stats.model)
        return self._rewritten if self._rewritten and is_current else self.stats

    def with_stats(self, built_stats: TensorStats) -> "State":
        return (
            replace(self, stats=built_stats)
            if built_stats.model is self.stats.model
            else replace(self, _rewritten=built_stats)
        )

    def with_built_stats(self, oracle: Oracle) -> "State":
        """With statistics on the candidate's own graph, from the oracle's worst sample."""
        model = self.assignment.model(self.stats.model)
        if model is self.built_stats.model or not self.stats.peak:
            return self
        sample = oracle.problem.feed(oracle.active[0])
        return self.with_stats(self.stats_of(model, sample, self.typing, oracle))

    def stats_of(self, model: Model, sample: Tensors, typing: Typing, oracle: Oracle) -> TensorStats:
        """Of a rewrite or a cut of the model, on one sample."""
        empty = TensorStats(self.stats.interpreter.on(model))
        return collect_stats(empty, [sample], typing, oracle.budget.progress)

    def passes(self, oracle: Oracle) -> bool:
        return bool((verdict := oracle.measured(self.assignment)) and verdict.met)

    def pinning_if_harmless(self, findings: Findings, emulator: Oracle, purpose: str) -> "State":
        """For pins that the samples did not ask for: more pins can be worse, on the edge samples too."""
        pinned = self.pinning(findings)
        if pinned.assignment == self.assignment or not emulator.trial(pinned.assignment, purpose).met:
            return self
        return self if emulator.edge_misses(pinned.assignment) else pinned

    def pinning(self, findings: Findings) -> "State":
        return replace(self, candidate=self.candidate.adding(map(Pin, findings.values())))

    def noting(self, *notes: Note) -> "State":
        return replace(self, notes=(*self.notes, *notes))
