"""What the stages of a search share, and what they learn."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.graph.model import Model
from precbisect.graph.precision import decide
from precbisect.signature import Tensors
from precbisect.trace.ranges import find_hazards
from precbisect.trace.survey import ErrorTable, Survey, accumulated_errors
from precbisect.trials.tasks import Candidate


@dataclass
class Context:
    model: Model
    interpreter: Interpreter
    # The samples as the emulator needs them: with the recorded outputs of any plugins.
    samples: Sequence[Tensors]
    survey: Survey
    # The pins and options that the user gave.
    start: Candidate
    trace_bytes: int
    # Builds may be spent on lightening a plan that has passed.
    lightens: bool = False
    # Where the error leaps once range faults are mended, and each node's own error on the engine.
    leaps: dict[str, float] = field(default_factory=dict)
    engine_errors: dict[str, float | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # What an earlier round, on fewer samples, arrived at.
    earlier_pins: frozenset[str] = frozenset()
    # Those that only make split-up norms whole.
    norm_pins: frozenset[str] = frozenset()
    # The nodes beside tensors whose marking mends the engine.
    beside_marks: frozenset[str] = frozenset()
    # The search found no plan, so the result is an engine that passed along the way.
    fell_back: bool = False
    # Why no plan can meet the target, if that was shown.
    obstacle: str | None = None
    _errors: dict[Candidate, ErrorTable] = field(default_factory=dict)

    def errors_under(self, candidate: Candidate) -> ErrorTable | None:
        """None for plain FP16, whose errors the survey holds, and where there is no trace."""
        if not (self.survey.peak and (candidate.pins or candidate.forced_low)):
            return None
        if candidate not in self._errors:
            typing = decide(self.model, candidate.pins, candidate.forced_low)
            samples = [sample for _, sample in self.survey.compared[:1]]
            self._errors[candidate] = accumulated_errors(self.interpreter, self.survey, samples, typing)
        return self._errors[candidate]

    @property
    def plain_fp16(self) -> Candidate:
        return replace(self.start, pins=frozenset(), forced_low=frozenset())

    @property
    def guarded(self) -> Candidate:
        """With the range pins. They are never pruned: the trace measured their harm, or they are headroom."""
        needed = find_hazards(self.model, self.survey).nodes - self.start.forced_low
        return replace(self.start, pins=self.start.pins | self.earlier_pins | needed)

    @property
    def fp32(self) -> Candidate:
        return replace(self.plain_fp16, pins=self.model.pinnable)
