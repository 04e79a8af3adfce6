"""A result as HTML: the offline report, and the fragment that a notebook shows."""

import math
import re
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from precbisect.common import spelling
from precbisect.explain import phrases, summary
from precbisect.report.neighbourhood import LayerGraph
from precbisect.results.records import Layer, SearchResult, Trace

FP16_LIMITS = {"largest": 65504.0, "normal": 2.0**-14, "subnormal": 2.0**-24}
_MEASURES = ("min_abs", "max_abs", "error", "local_error", "error_after")


class _Mark(NamedTuple):
    """The one layer that the charts and the table point to."""

    row: int
    name: str
    label: str


def render_page(result: SearchResult) -> str:
    """The whole report, as one file that needs no network."""
    # Importing plotly would slow every start of the command line.
    from plotly.offline import get_plotlyjs

    trace = result.trace if result.trace and result.trace.layers else None
    suspect = _worst_on_engine(result, trace) if trace else None
    mark = _mark(result, trace, suspect) if trace else None
    return _render(
        "page.html",
        suspect=suspect,
        mark=mark,
        has_engine_errors=trace is not None and "engine_error" in _measures(trace),
        anchors=_anchors(result),
        result=result,
        trace=trace,
        graph=LayerGraph(trace.layers if trace else ()),
        roles={culprit.name: culprit.role for culprit in (*result.culprits, *result.lifted)},
        limits=FP16_LIMITS,
        data=_script_data(result, trace, mark, suspect is not None) if trace else None,
        plotly=Markup(get_plotlyjs()) if trace else None,
    )


def render_fragment(result: SearchResult) -> str:
    """The summary in a few kilobytes, with no script."""
    sections = summary.sections(result)
    rest = summary.left_out(result, [line for section in sections for line in section.lines])
    return _render("fragment.html", result=result, sections=sections, rest=rest)


def _anchors(result: SearchResult) -> dict[str, int]:
    """Numbers, since a name may hold anything."""
    return {culprit.name: index for index, culprit in enumerate((*result.culprits, *result.lifted))}


def _measures(trace: Trace) -> tuple[str, ...]:
    on_engine = any(layer.engine_error is not None for layer in trace.layers)
    return (*_MEASURES, "engine_error") if on_engine else _MEASURES


def _worst_on_engine(result: SearchResult, trace: Trace) -> Layer | None:
    """Where an engine has missed, its own errors come before the emulator's."""
    measured = [layer for layer in trace.layers if layer.engine_error is not None and not result.target_met]
    return max(measured, key=lambda layer: spelling.nan_last(layer.engine_error or 0), default=None)


def _mark(result: SearchResult, trace: Trace, suspect: Layer | None) -> _Mark | None:
    """After a miss, plain FP16's first blow-up may be long cured, so it is not what the page points to."""
    if suspect:
        name, label = suspect.name, "worst on the engine"
    elif phrases.has_missed(result):
        name, label = trace.plan_jump or "", "jump with the plan"
    else:
        name, label = trace.first_blow_up or "", "first blow-up"
    return next((_Mark(at, name, label) for at, layer in enumerate(trace.layers) if layer.name == name), None)


def _treatments(result: SearchResult) -> dict[str, str]:
    """What the plan does to each node that it changes."""
    done = defaultdict[str, list[str]](list)
    for name in result.pinned:
        done[name].append("kept in FP32")
    for rewrite in result.rewrites:
        cured = {each.name: rewrite.participle for each in result.culprits if each.cure == rewrite.kind}
        for name, effect in (cured | dict(rewrite.nodes)).items():
            done[name].append(effect)
    for each in result.lifted:
        done[each.name].append(phrases.cure(result, each))
    return {name: ", ".join(effects) for name, effects in done.items()}


def _script_data(
    result: SearchResult, trace: Trace, mark: _Mark | None, engine_leads: bool
) -> dict[str, Any]:
    """What the charts and the table of layers draw. Each number travels with its spelling."""
    measures, anchors, cures = _measures(trace), _anchors(result), _treatments(result)
    layers = [
        {
            "name": spelling.printable(layer.name),
            "op_type": spelling.printable(layer.op_type),
            "module": spelling.printable(layer.module or ""),
            "pinned": layer.pinned,
            "culprit": anchors.get(layer.name),
            "cure": cures.get(layer.name, ""),
            "harmless": layer.harmless_infinity,
            "values": [_json_number(getattr(layer, measure)) for measure in measures],
            "texts": [spelling.number(getattr(layer, measure)) for measure in measures],
        }
        for layer in trace.layers
    ]
    return {
        "measures": list(measures),
        "layers": layers,
        "marked": mark and mark.row,
        "markLabel": mark and mark.label,
        "engineLeads": engine_leads,
        "limits": FP16_LIMITS,
    }


def _with_commands(text: str) -> Markup:
    """What stands between backticks is set as code."""
    pieces = map(escape, re.split("`([^`]*)`", spelling.printable(text)))
    return Markup().join(Markup("<code>{}</code>").format(p) if at % 2 else p for at, p in enumerate(pieces))


def _json_number(value: float | None) -> float | str | None:
    if value is None:
        return None
    # JSON has no NaN or infinity; JavaScript's Number() reads these spellings.
    if math.isnan(value):
        return "NaN"
    return "Infinity" if math.isinf(value) else float(f"{value:.7g}")


def _render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("precbisect.report"),
        autoescape=True,
        # Escaping stops markup, but not the bidi and control characters that disguise a name.
        finalize=lambda v: spelling.printable(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(phrases=phrases, newline=Markup("\n"))
    environment.filters["with_commands"] = _with_commands
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    for spell in (
        spelling.counted,
        spelling.duration,
        spelling.number,
        spelling.milliseconds,
        spelling.percent,
        spelling.shorten,
        spelling.spaced,
    ):
        environment.filters[spell.__name__] = spell
    return environment
