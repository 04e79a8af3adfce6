"""Results and traces for the terminal."""

import io
import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from precbisect.common.spelling import counted, nan_last, number, printable
from precbisect.explain import phrases
from precbisect.explain.summary import Line, Need, left_out, sections
from precbisect.results.records import SearchResult, Trace

# The list of the files that were written comes before the summary, and the prompt after it.
_SPARE_LINES = 2
_LEAST_HEIGHT = 24
_TONES = {"ship": "green", "not_yet": "yellow", "no": "red"}
_MOST_WEIGHTS = 5
# What is left for a layer's name on an 80-column screen.
_NAME_WIDTH = 40


def summary(result: SearchResult) -> RenderableType:
    """The result on one screen, with room left for its command, which must not be wrapped."""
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


def _summary(result: SearchResult, console: Console) -> RenderableType:
    answers, tone = sections(result), _TONES[result.readiness]

    def showing(chosen: Sequence[Line], is_spaced: bool = False) -> RenderableType:
        parts: list[RenderableType] = []
        for section in answers:
            parts += [Text()] * (is_spaced and bool(parts))
            parts.append(Text.assemble((section.question, "bold"), (f" {section.answer}", f"bold {tone}")))
            for line in (line for line in section.lines if line in chosen):
                parts.append(
                    _indented(line.text, 4 if line.under else 2, "yellow" * (line.noun == "warning"))
                )
            if section is answers[-2] and (rest := left_out(result, chosen)):
                parts.append(_indented(rest, 2, "dim"))
        return Group(*parts)

    room = (
        max(_LEAST_HEIGHT, console.height)
        - _SPARE_LINES
        - math.ceil(len(result.command_line) / console.width)
    )
    chosen = list[Line]()
    for line in sorted((line for section in answers for line in section.lines), key=lambda line: line.need):
        may_show = line.under is None or line.under in chosen
        if line.need is Need.ALWAYS or (
            may_show and len(console.render_lines(showing([*chosen, line]))) <= room
        ):
            chosen.append(line)
    return showing(chosen, is_spaced=len(console.render_lines(showing(chosen, is_spaced=True))) <= room)


def _indented(text: str, indent: int, style: str) -> RenderableType:
    return Padding(_text(text, style), (0, 0, 0, indent), expand=False)


def _trace(trace: Trace, limit: int | None) -> Iterator[RenderableType]:
    rows = _chosen_rows(trace, limit)
    yield _text(
        f"{counted(len(trace.layers), 'layer')} against FP32: {phrases.place(trace.environment)}", "bold"
    )
    yield Text()
    yield _layer_table(trace, rows)
    yield Text()
    yield _text(
        "Largest is the largest magnitude in FP32. Error is the relative L2 with every layer up to this one "
        "in FP16, and Local with only this layer in FP16.",
        "dim",
    )
    if len(rows) < len(trace.layers):
        yield _text(f"Showing {len(rows):,} of {counted(len(trace.layers), 'layer')}.", "dim")
    if trace.first_blow_up is None:
        yield _text("No layer blows up.", "green")
    else:
        yield _labelled("The error first blows up (>) at", trace.first_blow_up, "bold red")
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
