"""Where a search stands. Each step takes one state and returns another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.notes import Note
from precbisect.results import HeldOut
from precbisect.trace.diagnosis import Evidence, Findings
from precbisect.trace.survey import ErrorTable, Survey, take_survey
from precbisect.trials.mix import Mix
from precbisect.trials.oracle import Oracle


@dataclass(frozen=True, eq=False)
class State:
    # Of the model as authored.
    survey: Survey
    candidate: Candidate
    evidence: Evidence = field(default_factory=Evidence)
    notes: tuple[Note, ...] = ()
    # Why no plan can meet the target, if that was shown.
    obstacles: tuple[Note, ...] = ()
    # Why no engine has been measured, although one was asked for.
    unproved: Note | None = None
    held_out: HeldOut | None = None
    latencies: Mapping[Mix, float] = field(default_factory=dict)
    # Each node's error under a mix, and that mix.
    examined: Mix | None = None
    errors: ErrorTable | None = None
    # Of a rewritten model, once a step has had to look into one.
    _rewritten: Survey | None = None

    @property
    def mix(self) -> Mix:
        return self.candidate.mix

    @property
    def is_planned(self) -> bool:
        """Whether any of its cures come from an earlier plan."""
        return any(cure.finding.given or cure.finding.reason for cure in self.candidate.cures)

    @property
    def fp32(self) -> Mix:
        return replace(self.candidate.plain_fp16, pins=self.survey.model.pinnable)

    @property
    def all_pinned(self) -> Mix:
        """FP32 with the candidate's rewrites."""
        return replace(self.fp32, rewrites=self.mix.rewrites)

    @property
    def view(self) -> Survey:
        """The survey of the graph that the candidate runs, if there is one yet."""
        is_current = self._rewritten and self._rewritten.model is self.mix.model(self.survey.model)
        return self._rewritten if self._rewritten and is_current else self.survey

    def seeing(self, view: Survey) -> "State":
        return (
            replace(self, survey=view) if view.model is self.survey.model else replace(self, _rewritten=view)
        )

    def surveyed(self, oracle: Oracle) -> "State":
        """With a view of the candidate's own graph, from the oracle's worst sample."""
        model = self.mix.model(self.survey.model)
        if model is self.view.model or not self.survey.peak:
            return self
        empty, samples = Survey(self.survey.interpreter.on(model)), [oracle.problem.feed(oracle.active[0])]
        return self.seeing(
            take_survey(empty, samples, self.mix.typing(self.survey.model), oracle.budget.progress)
        )

    def pinning(self, findings: Findings) -> "State":
        return replace(
            self, candidate=self.candidate.adding(Pin.offer(self.survey.model, self.survey, findings))
        )

    def noting(self, *notes: Note) -> "State":
        return replace(self, notes=(*self.notes, *notes))
