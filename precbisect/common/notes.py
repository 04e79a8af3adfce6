"""What happened in a run that the user should hear of, as data. `explain` has the words."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal


class Event(Enum):
    BACKENDS_PASSED_OVER = auto()
    ENGINE_IS_REFERENCE = auto()
    EMPTY_REFERENCE = auto()
    ZERO_REFERENCE = auto()
    OUTPUT_OVERFLOWS = auto()
    OUTPUT_AS_SAMPLE = auto()
    WIDENED = auto()
    DEQUANTIZED = auto()
    REWRITE_NOT_APPLICABLE = auto()
    REWRITE_INEXACT = auto()
    NOT_PARSED = auto()
    DRAWS_DIFFER = auto()
    NEVER_RAN = auto()
    LENGTH_CHANGES = auto()
    NOT_BUILT_YET = auto()
    OUT_OF_TIME = auto()
    INTERRUPTED = auto()
    NO_TRACE = auto()
    NO_ENGINE_TRACE = auto()
    ONE_MARK_MENDS = auto()
    MARKS_MEND = auto()
    MARKS_NOT_NARROWED = auto()
    FP32_ONLY_ROUNDS = auto()
    FP32_DIVERGES = auto()
    OPTIONS_DO_NOT_MEND = auto()
    OPTIONS_DO_NOT_BUILD = auto()
    FP32_PASS_IGNORED = auto()
    FP32_PASS_DELIVERED = auto()
    NOT_NARROWED = auto()
    NOT_COMPARED = auto()
    NOT_TIMED = auto()
    PINS_DROPPED = auto()
    NOTHING_TO_QUANTIZE = auto()
    INT8_MISSES = auto()
    INT8_NOT_FASTER = auto()
    GIVEN_INT8_MISSES = auto()
    GIVEN_SCALES_NOT_KEPT = auto()
    GIVEN_SCALES_MENDED = auto()
    NO_RANGE = auto()
    INT8_NOT_TRIED = auto()
    FP32_IS_CHAOTIC = auto()
    FP32_MISSES = auto()
    FORCED_NODES_MISS = auto()
    FP32_ENGINE_MISSES = auto()
    OPTION_MENDS = auto()


# Each of these shows that no pins can meet the target.
OBSTACLES = (
    *(Event.FP32_IS_CHAOTIC, Event.FP32_MISSES, Event.FORCED_NODES_MISS),
    *(Event.FP32_ENGINE_MISSES, Event.OPTION_MENDS),
)


@dataclass(frozen=True)
class Note:
    event: Event
    facts: dict[str, Any]


def note(event: Event, **facts: Any) -> Note:
    return Note(event, facts)


@dataclass(frozen=True)
class Limit:
    """One of the `Limits` that ended a search."""

    unit: Literal["trial", "build", "second"]
    value: float
