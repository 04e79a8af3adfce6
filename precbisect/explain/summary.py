"""The summary's four questions and their answers. The terminal and the notebook lay them out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from precbisect.common.spelling import counted, listed, shorten
from precbisect.explain import phrases
from precbisect.results.records import CulpritGroup, SearchResult

_ANSWERS = {"ship": "Yes.", "not_yet": "Not yet.", "no": "No."}
# Of each kind: checks, groups, warnings, notes.
_MOST_LINES = 3
_LONGEST_PLACE = 160


class Need(IntEnum):
    """The order in which lines get room on the screen."""

    ALWAYS = auto()
    MAIN = auto()
    MORE = auto()
    DETAIL = auto()


@dataclass(frozen=True, eq=False)
class Line:
    need: Need
    text: str
    # What the pointer to the report calls it, if it is left out.
    noun: str = ""
    # It makes no sense without this one, and is indented under it.
    under: "Line | None" = None


@dataclass(frozen=True)
class Section:
    question: str
    lines: tuple[Line, ...]
    answer: str = ""


def sections(result: SearchResult) -> tuple[Section, ...]:
    return (
        Section("Can I ship this?", tuple(_verdict(result)), _ANSWERS[result.readiness]),
        Section("What was wrong?", tuple(_faults(result))),
        Section("What was done, and at what cost?", tuple(_cures(result))),
        Section("What do I run next?", tuple(Line(Need.ALWAYS, step) for step in result.advice[1:])),
    )


def left_out(result: SearchResult, shown: Sequence[Line]) -> str:
    """What only the report has room for, unless that is no more than detail."""
    totals = {
        "cause": len(_blamed(result)),
        "rewrite": len(result.rewrites),
        "precaution": any(group.is_precaution for group in result.groups),
        "shape range": len(phrases.shapes(result)),
        "warning": len(phrases.not_yet_said(result, result.warnings)),
        "note": len(phrases.not_yet_said(result, result.notes)),
    }
    rest = {noun: total - sum(line.noun == noun for line in shown) for noun, total in totals.items()}
    # One line stands for all the precautions.
    rest["precaution"] *= sum(group.is_precaution for group in result.groups)
    counts = [counted(count, f"more {noun}") for noun, count in rest.items() if count]
    return f"The report has {', '.join(counts)}." if counts else ""


def _series(texts: Sequence[str], first: Need, later: Need, noun: str = "") -> Iterator[Line]:
    return (Line(later if at else first, text, noun) for at, text in enumerate(texts[:_MOST_LINES]))


def _verdict(result: SearchResult) -> Iterator[Line]:
    yield Line(Need.ALWAYS, result.verdict)
    if result.hosts:
        yield Line(Need.ALWAYS, phrases.proof(result))
    yield from _series([f"Target check: {check}" for check in result.checks], Need.ALWAYS, Need.DETAIL)
    shapes = [f"Input shapes: {line}" for line in phrases.shapes(result)]
    yield from _series(shapes, Need.ALWAYS, Need.MORE, "shape range")
    warnings = [f"Warning: {line}" for line in phrases.not_yet_said(result, result.warnings)]
    yield from _series(warnings, Need.ALWAYS, Need.MORE, "warning")


def _blamed(result: SearchResult) -> list[CulpritGroup]:
    """Only a measurement makes a node a cause."""
    groups = (group for group in result.groups if not group.is_precaution)
    return [group for group in groups if phrases.role(group.instances[0][0]) not in ("forced", "not tried")]


def _faults(result: SearchResult) -> Iterator[Line]:
    if result.remaining_fault:
        yield Line(Need.ALWAYS, f"Still wrong: {result.remaining_fault}")
    yield Line(Need.ALWAYS, phrases.plain_fp16(result))
    yield from (Line(Need.MAIN, rewrite.fault) for rewrite in result.rewrites if rewrite.fault)
    is_past = phrases.has_missed(result)
    blamed = _blamed(result)
    lifted = [group for group in blamed if phrases.is_lifted(group)]
    for groups, label in (
        ([group for group in blamed if group not in lifted], "Already dealt with" if is_past else "Cause"),
        (lifted, "Kept out of INT8"),
    ):
        for at, group in enumerate(groups[:_MOST_LINES]):
            place = shorten(phrases.location(group), _LONGEST_PLACE)
            text = f"{label}: {phrases.with_cause(group)}, {place}"
            yield (title := Line(Need.MAIN if at else Need.ALWAYS, text, "cause"))
            if not is_past:
                yield Line(Need.MORE if at else Need.MAIN, group.reason, under=title)


def _cures(result: SearchResult) -> Iterator[Line]:
    yield Line(Need.ALWAYS, phrases.changes(result))
    for rewrite in result.rewrites:
        # Those that an engine called for come last, and matter most.
        need = Need.MAIN if rewrite.cures_culprits or rewrite is result.rewrites[-1] else Need.MORE
        yield Line(need, f"Rewrite: {rewrite.description}", "rewrite")
    if precautions := [group.title for group in result.groups if group.is_precaution]:
        titles = listed(precautions, _MOST_LINES)
        yield Line(
            Need.MORE, f"As a precaution for other inputs, the plan also covers {titles}.", "precaution"
        )
    yield Line(Need.ALWAYS, phrases.speed(result))
    if len(phrases.curve_points(result)) > 1:
        yield Line(Need.MORE, phrases.curve(result))
    notes = [f"Note: {line}" for line in phrases.not_yet_said(result, result.notes)]
    yield from _series(notes, Need.MAIN, Need.DETAIL, "note")
