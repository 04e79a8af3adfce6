"""Where a search stands. Each step takes one state and returns another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from precbisect.common.notes import Note
from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import Evidence, Findings
from precbisect.diagnose.stats import ErrorTable, TensorStats, collect_stats
from precbisect.precision.assignment import Assignment
from precbisect.results.records import HeldOut
from precbisect.trials.oracle import Oracle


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
    held_out: HeldOut | None = None
    latencies: Mapping[Assignment, float] = field(default_factory=dict)
    # Each node's error under an assignment, and that assignment.
    examined: Assignment | None = None
    errors: ErrorTable | None = None
    # Of a rewritten model, once a step has had to look into one.
    _rewritten: TensorStats | None = None

    @property
    def assignment(self) -> Assignment:
        return self.candidate.assignment

    @property
    def is_planned(self) -> bool:
        """Whether any of its cures come from an earlier plan."""
        return any(cure.finding.given or cure.finding.reason for cure in self.candidate.cures)

    @property
    def fp32(self) -> Assignment:
        return replace(self.candidate.plain_fp16, pins=self.stats.model.pinnable)

    @property
    def all_pinned(self) -> Assignment:
        """FP32 with the candidate's rewrites."""
        return replace(self.fp32, rewrites=self.assignment.rewrites)

    @property
    def view(self) -> TensorStats:
        """The stats of the graph that the candidate runs, if there is one yet."""
        is_current = self._rewritten and self._rewritten.model is self.assignment.model(self.stats.model)
        return self._rewritten if self._rewritten and is_current else self.stats

    def seeing(self, view: TensorStats) -> "State":
        return replace(self, stats=view) if view.model is self.stats.model else replace(self, _rewritten=view)

    def with_stats(self, oracle: Oracle) -> "State":
        """With a view of the candidate's own graph, from the oracle's worst sample."""
        model = self.assignment.model(self.stats.model)
        if model is self.view.model or not self.stats.peak:
            return self
        empty, samples = (
            TensorStats(self.stats.interpreter.on(model)),
            [oracle.problem.feed(oracle.active[0])],
        )
        return self.seeing(
            collect_stats(empty, samples, self.assignment.typing(self.stats.model), oracle.budget.progress)
        )

    def pinning(self, findings: Findings) -> "State":
        return replace(
            self, candidate=self.candidate.adding(Pin.offer(self.stats.model, self.stats, findings))
        )

    def noting(self, *notes: Note) -> "State":
        return replace(self, notes=(*self.notes, *notes))
