"""Where a search stands. A step only reads it, and yields what it has found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from precbisect.common.notes import OBSTACLES, Note
from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.diagnosis import Evidence
from precbisect.diagnose.stats import ErrorTable, TensorStats
from precbisect.precision.assignment import Assignment
from precbisect.results.records import HeldOut
from precbisect.targets import Verdict


@dataclass(frozen=True)
class Tradeoff:
    """One point on the curve of error against cost."""

    assignment: Assignment
    # What it adds to the curve's first point.
    cures: tuple[Cure, ...]
    verdict: Verdict


# A cure joins the candidate, a note the notes, and the others replace their like. A list is a curve.
Update = Cure | Note | Candidate | Evidence | TensorStats | list[Tradeoff]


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
    # Where the error is spread over the model, from no further pin to all. For INT8, from all of it to none.
    curve: tuple[Tradeoff, ...] = ()
    # For INT8: the engines that were built, with their own verdicts.
    engines: tuple[Tradeoff, ...] = ()
    held_out: HeldOut | None = None
    latencies: Mapping[Assignment, float] = field(default_factory=dict)
    # Each node's error under an assignment, and that assignment.
    traced_assignment: Assignment | None = None
    errors: ErrorTable | None = None

    @property
    def assignment(self) -> Assignment:
        return self.candidate.assignment

    @property
    def fp32(self) -> Assignment:
        return replace(self.candidate.plain_fp16, pins=self.stats.model.pinnable)

    def after(self, updates: Iterable[Update]) -> "State":
        state, cures = self, list[Cure]()
        for update in updates:
            match update:
                case Note() if update.event in OBSTACLES:
                    state = replace(state, obstacles=(*state.obstacles, update))
                case Note():
                    state = replace(state, notes=(*state.notes, update))
                case Candidate():
                    state, cures = replace(state, candidate=update), []
                case Evidence():
                    state = replace(state, evidence=update)
                case TensorStats():
                    state = replace(state, stats=update) if update.model is state.stats.model else state
                case list():
                    state = replace(state, curve=tuple(update))
                case _:
                    cures.append(update)
        return replace(state, candidate=state.candidate.adding(cures)) if cures else state
