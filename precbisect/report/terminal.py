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

from precbisect.explain import phrases
from precbisect.results import CulpritGroup, SearchResult, Trace
from precbisect.spelling import counted, nan_last, number, printable, shorten

SCREEN_LINES = 24
_MOST_GROUPS = 5
# Of checks, of warnings and of notes.
_MOST_LINES = 3
_MOST_WEIGHTS = 5
# What is left for a layer's name on an 80-column screen.
_NAME_WIDTH = 40


def summary(result: SearchResult) -> RenderableType:
    """The result on one screen."""
    return _ForConsole(partial(_summary, result))


def summary_text(result: SearchResult) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=100, color_system=None, force_jupyter=False).print(summary(result))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def trace_table(trace: Trace, *, limit: int | None) -> RenderableType:
    """The layers; with a limit, those round the first blow-up and those with the worst local errors."""
    return _ForConsole(lambda _: Group(*_trace(trace, limit)))


@dataclass(frozen=True)
class _ForConsole:
    """Lays out for the console at hand, and replaces what its encoding cannot hold."""

    lay_out: Callable[[Console], RenderableType]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for text, style, control in console.render(self.lay_out(console), options):
            yield Segment(text.encode(options.encoding, "replace").decode(options.encoding), style, control)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, overflow="fold")


def _labelled(label: str, text: str, style: str) -> Text:
    return Text.assemble((f"{label} ", style), printable(text))


def _summary(result: SearchResult, console: Console) -> RenderableType:
    groups = [_group(group, console.width) for group in result.groups[:_MOST_GROUPS]]

    def showing(count: int, lines: int) -> RenderableType:
        return Group(
            _text(result.verdict, "bold green" if result.target_met else "bold red"),
            Text(),
            _headline(result, lines),
            *([Text(), *groups[:count]] if groups else []),
            Text(),
            *(_labelled("Warning:", line, "yellow") for line in result.warnings[:lines]),
            *(_labelled("Note:", line, "dim") for line in result.notes[:lines]),
            _text(phrases.the_rest(result, groups=count, lines=lines), "dim"),
        )

    # Later groups give way first, then later checks, warnings and notes. The first of each always shows.
    layouts = [showing(count, _MOST_LINES) for count in range(len(groups), 1, -1)]
    layouts += [showing(1, lines) for lines in range(_MOST_LINES, 0, -1)]
    return next((one for one in layouts if len(console.render_lines(one)) <= SCREEN_LINES), layouts[-1])


def _headline(result: SearchResult, most_lines: int) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column()
    for label, lines in phrases.headline(result).items():
        table.add_row(_text(label, "dim"), Group(*map(_text, lines[:most_lines])))
    return table


def _group(group: CulpritGroup, width: int) -> RenderableType:
    names = [printable(culprit.name) for culprit in group.instances[0]]
    label = "First:" if len(group.instances) > 1 else "Nodes:"

    def listing(count: int) -> str:
        return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if count < len(names) else "")

    count = 1
    while count < len(names) and len(f"  {label} {listing(count + 1)}") <= width:
        count += 1
    # One whole name is worth a second line, since it is what people search their graph for.
    nodes = _labelled(label, shorten(listing(count), 3 * width), "dim")
    title = _labelled(printable(group.title), f"({phrases.group_size(group)})", "bold")
    return Group(title, Padding(Group(_text(group.reason), nodes), (0, 0, 0, 2), expand=False))


def _trace(trace: Trace, limit: int | None) -> Iterator[RenderableType]:
    rows = _chosen_rows(trace, limit)
    yield _text(
        f"{counted(len(trace.layers), 'layer')} against FP32: {phrases.place(trace.environment)}", "bold"
    )
    yield Text()
    yield _layer_table(trace, rows)
    yield Text()
    yield _text("Relative L2. Error: FP16 up to this layer. Local: this layer alone in FP16.", "dim")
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
    telling = [row for row in everything if trace.layers[row].max_abs is not None or trace.layers[row].error]
    near: list[int] = []
    if (first := phrases.blow_up_index(trace)) is not None:
        near = sorted(telling, key=lambda row: abs(row - first))[: (limit + 1) // 2]
    worst = sorted(telling, key=lambda row: nan_last(trace.layers[row].local_error or 0), reverse=True)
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
