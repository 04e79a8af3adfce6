"""A result as HTML: the offline report, and the fragment that a notebook shows."""

import math
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from precbisect import spelling
from precbisect.explain import phrases
from precbisect.report.neighbourhood import LayerGraph
from precbisect.results import SearchResult, Trace

FP16_LIMITS = {"largest": 65504.0, "normal": 2.0**-14, "subnormal": 2.0**-24}
_MEASURES = ("min_abs", "max_abs", "error", "local_error", "error_after")


def render_page(result: SearchResult) -> str:
    """The whole report, as one file that needs no network."""
    # Importing plotly would slow every start of the command line.
    from plotly.offline import get_plotlyjs

    trace = result.trace if result.trace and result.trace.layers else None
    return _render(
        "page.html",
        result=result,
        trace=trace,
        graph=LayerGraph(trace.layers if trace else ()),
        roles={culprit.name: culprit.role for culprit in result.culprits},
        limits=FP16_LIMITS,
        data=_script_data(trace) if trace else None,
        plotly=Markup(get_plotlyjs()) if trace else None,
    )


def render_fragment(result: SearchResult) -> str:
    """The verdict and the culprits in a few kilobytes, with no script."""
    return _render("fragment.html", result=result)


def _script_data(trace: Trace) -> dict[str, Any]:
    """What the charts and the table of layers draw. Each number travels with its spelling."""
    layers = [
        {
            "name": spelling.printable(layer.name),
            "op_type": spelling.printable(layer.op_type),
            "module": spelling.printable(layer.module or ""),
            "pinned": layer.pinned,
            "values": [_json_number(getattr(layer, measure)) for measure in _MEASURES],
            "texts": [spelling.number(getattr(layer, measure)) for measure in _MEASURES],
        }
        for layer in trace.layers
    ]
    return {
        "measures": list(_MEASURES),
        "layers": layers,
        "firstBlowUp": phrases.blow_up_index(trace),
        "limits": FP16_LIMITS,
    }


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
    environment.globals["phrases"] = phrases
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
