"""Results and traces for the terminal."""

import io
import math
import posixpath
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from precbisect.common.spelling import counted, nan_last, number, printable, shorten
from precbisect.explain import phrases
from precbisect.explain.phrases import Row
from precbisect.results.records import CulpritGroup, SearchResult, Trace

# The command's last message and the prompt follow the summary.
_SPARE_LINES = 2
_LEAST_LINES = 22
_MOST_GROUPS = 5
# Of each kind: checks, warnings, notes.
_MOST_LINES = 3
_MOST_WEIGHTS = 5
# A step may end in a long list of names.
_STEP_WIDTH = 200
_LABEL_WIDTH = len("In FP16")
_REMEDY = "In the model:"
# What is left for a layer's name on an 80-column screen.
_NAME_WIDTH = 40


def summary(result: SearchResult) -> RenderableType:
    """The result on one screen."""
    return _ForConsole(partial(_summary, result))


def summary_text(result: SearchResult) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=100, height=32, color_system=None, force_jupyter=False).print(summary(result))
    return buffer.getvalue().rstrip()


def trace_table(trace: Trace, *, limit: int | None) -> RenderableType:
    """The layers; with a limit, those round the first blow-up and those with the worst local errors."""
    return _ForConsole(lambda _: Group(*_trace(trace, limit)))


@dataclass(frozen=True)
class _ForConsole:
    """Lays out for the console at hand, without trailing spaces or what its encoding cannot hold."""

    lay_out: Callable[[Console], RenderableType]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segments in Segment.split_lines(console.render(self.lay_out(console), options)):
            line = Text.assemble(*((text, style or "") for text, style, _ in segments))
            line.rstrip()
            line.plain = line.plain.encode(options.encoding, "replace").decode(options.encoding)
            yield from line.render(console, end="\n")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, overflow="fold")


def _labelled(label: str, text: str, style: str) -> Text:
    return Text.assemble((f"{label} ", style), printable(text))


class _Need(IntEnum):
    """The order in which the parts of a summary get the screen's lines."""

    ALWAYS = auto()
    LAST_REWRITE = auto()
    CULPRITS = auto()
    FIRST_REASON = auto()
    FIGURES = auto()
    REMARKS = auto()
    REASONS = auto()
    SPACE = auto()
    DETAILS = auto()


@dataclass(frozen=True, eq=False)
class _Part:
    need: _Need
    content: RenderableType
    # What the last line calls it, if it is left out.
    noun: str = ""
    # It makes no sense without this one.
    follows: "_Part | None" = None


# Of a row's first line, and of its others.
_ROW_NEEDS = {
    Row.ERROR: (_Need.ALWAYS, _Need.REASONS),
    Row.TASK: (_Need.FIGURES, _Need.DETAILS),
    Row.TARGET: (_Need.ALWAYS, _Need.REASONS),
    Row.SHAPES: (_Need.FIGURES, _Need.REASONS),
    Row.BEYOND: (_Need.FIGURES, _Need.FIGURES),
    Row.STATE: (_Need.FIGURES, _Need.REASONS),
    Row.PROOF: (_Need.FIGURES, _Need.FIGURES),
    Row.CURVE: (_Need.FIGURES, _Need.FIGURES),
    Row.GAINS: (_Need.REASONS, _Need.REASONS),
}


def _summary(result: SearchResult, console: Console) -> RenderableType:
    parts = list(_parts(result, console.width))
    totals = {
        "group": len(result.groups),
        "rewrite": len(result.rewrites),
        "check": len(result.checks),
        "warning": len(phrases.not_in_advice(result, result.warnings)),
        "note": len(phrases.not_in_advice(result, result.notes)),
    }

    def showing(chosen: Sequence[_Part]) -> RenderableType:
        shown = Counter(part.noun for part in chosen)
        rest = phrases.closing_line(result, {noun: total - shown[noun] for noun, total in totals.items()})
        return Group(*(part.content for part in parts if part in chosen), _text(rest, "dim"))

    room, chosen = max(_LEAST_LINES, console.height - _SPARE_LINES), list[_Part]()
    for part in sorted(parts, key=lambda part: part.need):
        may_show = part.follows is None or part.follows in chosen
        if part.need is _Need.ALWAYS or (
            may_show and len(console.render_lines(showing([*chosen, part]))) <= room
        ):
            chosen.append(part)
    return showing(chosen)


def _parts(result: SearchResult, width: int) -> Iterator[_Part]:
    tone = "green" if result.target_met else "yellow" if phrases.is_unproved(result) else "red"
    yield _Part(_Need.ALWAYS, _text(result.verdict, f"bold {tone}"))
    yield _Part(_Need.SPACE, Text())
    for row, lines in phrases.summary_rows(result).items():
        rows = [_row("" if index else row.value, line) for index, line in enumerate(lines[:_MOST_LINES])]
        # The verdict says where it was measured, but names no host.
        is_vital = row not in _ROW_NEEDS or (row is Row.PROOF and result.hosts)
        needs = (_Need.ALWAYS, _Need.ALWAYS) if is_vital else _ROW_NEEDS[row]
        yield from _series(rows, *needs, noun="check" * (row is Row.TARGET))
    if result.groups or result.rewrites:
        yield _Part(_Need.SPACE, Text())
    for index, group in enumerate(result.groups[:_MOST_GROUPS]):
        yield from _group(result, group, width, is_first=index == 0)
    for rewrite in result.rewrites:
        # Those that an engine called for come last, and matter most.
        need = _Need.LAST_REWRITE if rewrite is result.rewrites[-1] else _Need.CULPRITS
        need = _Need.REMARKS if rewrite.cures_culprits else need
        yield (said := _Part(need, _labelled("Rewrite:", rewrite.description, "bold"), "rewrite"))
        if rewrite.remedy and not rewrite.cures_culprits:
            yield _Part(_Need.DETAILS, _indented(_labelled(_REMEDY, rewrite.remedy, "dim")), follows=said)
    yield _Part(_Need.SPACE, Text())
    for noun, remarks, style, needs in (
        ("warning", result.warnings, "yellow", (_Need.ALWAYS, _Need.REMARKS)),
        ("note", result.notes, "dim", (_Need.REMARKS, _Need.DETAILS)),
    ):
        lines = phrases.not_in_advice(result, remarks)[:_MOST_LINES]
        yield from _series([_labelled(f"{noun.title()}:", line, style) for line in lines], *needs, noun=noun)
    if result.advice:
        steps = " ".join(
            textwrap.shorten(printable(step), _STEP_WIDTH, placeholder=" ...") for step in result.advice
        )
        yield _Part(_Need.ALWAYS, _labelled("Next:", steps, f"bold {tone}"))


def _series(lines: Sequence[RenderableType], first: _Need, later: _Need, noun: str) -> Iterator[_Part]:
    part = None
    for line in lines:
        yield (part := _Part(later if part else first, line, noun, follows=part))


def _row(label: str, text: str) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column()
    table.add_row(_text(label.ljust(_LABEL_WIDTH), "dim"), _text(text))
    return table


def _indented(*lines: RenderableType) -> RenderableType:
    return Padding(Group(*lines), (0, 0, 0, 2), expand=False)


def _group(result: SearchResult, group: CulpritGroup, width: int, is_first: bool) -> Iterator[_Part]:
    place = phrases.location(group)
    heading = Text.assemble(
        ("Precaution: " * group.is_precaution, "dim"),
        (printable(group.title), "bold"),
        printable(phrases.cause_and_cure(result, group)),
        (f", {shorten(place, 3 * width)}", "dim"),
    )
    yield (title := _Part(_Need.ALWAYS if is_first else _Need.CULPRITS, heading, "group"))
    need = _Need.FIRST_REASON if is_first else _Need.REASONS
    yield (reason := _Part(need, _indented(_text(group.reason)), follows=title))
    if others := phrases.modules(group)[1:]:
        listing = shorten(", ".join(others), 3 * width)
        yield _Part(_Need.REASONS, _indented(_labelled("Also in:", listing, "dim")), follows=title)
    # A whole name is what people search their graph for.
    if (name := group.instances[0][0].name) not in place:
        label = "First:" if group.instances[1:] else "Node:"
        yield _Part(
            _Need.DETAILS, _indented(_labelled(label, shorten(name, 3 * width), "dim")), follows=title
        )
    if group.remedy:
        yield _Part(
            _Need.DETAILS if group.is_precaution else need,
            _indented(_labelled(_REMEDY, group.remedy, "dim")),
            follows=reason,
        )


def _trace(trace: Trace, limit: int | None) -> Iterator[RenderableType]:
    rows = _chosen_rows(trace, limit)
    yield _text(
        f"{counted(len(trace.layers), 'layer')} against FP32: {phrases.place(trace.environment)}", "bold"
    )
    yield Text()
    yield _layer_table(trace, rows)
    yield Text()
    yield _text("Relative L2. Error: with all rounding up to this layer. Local: with its own alone.", "dim")
    if len(rows) < len(trace.layers):
        yield _text(f"Showing {len(rows):,} of {counted(len(trace.layers), 'layer')}.", "dim")
    if trace.first_blow_up is None:
        yield _text("No layer blows up.", "green")
    else:
        yield _labelled("First blow-up (>):", trace.first_blow_up, "bold red")
    yield _text(phrases.weights(trace))
    mattering = [note for note in phrases.worst_weights(trace) if note.matters]
    for note in mattering if limit is None else mattering[:_MOST_WEIGHTS]:
        yield _text(
            f"  {note.name} in {note.layer}: {note.overflow:,} overflow, {note.subnormal:,} subnormal, "
            f"{note.vanished:,} vanished of {note.size:,}; layer error {number(note.layer_error)}"
        )
    yield from (_labelled("Warning:", line, "yellow") for line in trace.warnings)


def _chosen_rows(trace: Trace, limit: int | None) -> Sequence[int]:
    everything = range(len(trace.layers))
    if limit is None or len(everything) <= limit:
        return everything
    # Shape and index arithmetic tells nothing, unless it went wrong.
    with_values = [
        row for row in everything if trace.layers[row].max_abs is not None or trace.layers[row].error
    ]
    near: list[int] = []
    if (first := phrases.blow_up_index(trace)) is not None:
        near = sorted(with_values, key=lambda row: abs(row - first))[: (limit + 1) // 2]
    worst = sorted(with_values, key=lambda row: nan_last(trace.layers[row].local_error or 0), reverse=True)
    return sorted(list(dict.fromkeys(near + worst))[:limit])


def _shared_scope(names: Sequence[str]) -> str:
    """The path that starts every name, where saying it once saves long names from folding."""
    if all(len(name) <= _NAME_WIDTH for name in names):
        return ""
    scope = posixpath.commonprefix(names).rpartition("/")[0]
    return f"{scope}/" if scope else ""


def _layer_table(trace: Trace, rows: Sequence[int]) -> Table:
    scope = _shared_scope([trace.layers[index].name for index in rows])
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column(_text(f"Layer, in {scope}" if scope else "Layer"), overflow="fold")
    table.add_column("Op", overflow="fold", max_width=18)
    for heading in ("Largest", "Error", "Local"):
        table.add_column(heading, justify="right", no_wrap=True)
    for index in rows:
        layer = trace.layers[index]
        is_first = layer.name == trace.first_blow_up
        errors = (
            _text(number(error), "" if error is None or math.isfinite(error) else "red")
            for error in (layer.error, layer.local_error)
        )
        table.add_row(
            f"> {index}" if is_first else str(index),
            _text(layer.name.removeprefix(scope)),
            _text(layer.op_type),
            number(layer.max_abs),
            *errors,
            style="bold red" if is_first else None,
        )
    return table
