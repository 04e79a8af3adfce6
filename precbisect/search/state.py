"""Where a search stands. Each step takes one state and returns another."""

from dataclasses import dataclass, field, replace

from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.notes import Note
from precbisect.trace.diagnosis import Evidence, Findings
from precbisect.trace.survey import Survey
from precbisect.trials.mix import Mix


@dataclass(frozen=True, eq=False)
class State:
    survey: Survey
    candidate: Candidate
    evidence: Evidence = field(default_factory=Evidence)
    notes: tuple[Note, ...] = ()
    # Why no plan can meet the target, if that was shown.
    obstacles: tuple[Note, ...] = ()

    @property
    def mix(self) -> Mix:
        return self.candidate.mix

    @property
    def fp32(self) -> Mix:
        return Mix(self.survey.model.pinnable, options=self.candidate.options)

    def pinning(self, findings: Findings) -> "State":
        return replace(self, candidate=self.candidate.adding(Pin.offer(self.survey, findings)))

    def noting(self, *notes: Note) -> "State":
        return replace(self, notes=(*self.notes, *notes))
