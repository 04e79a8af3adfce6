"""A trace as CSV."""

import csv
import io
import unicodedata

from precbisect.common.spelling import printable
from precbisect.results.records import Trace

_NAMES = ("name", "op_type", "module")
_NUMBERS = ("min_abs", "max_abs", "error", "local_error")


def trace_csv(trace: Trace) -> str:
    """One row for each layer, in execution order. An empty cell was not measured."""
    buffer = io.StringIO()
    # Quoted names stay whole where a spreadsheet also splits at semicolons.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["index", *_NAMES, *_NUMBERS, "first_blow_up"])
    for index, layer in enumerate(trace.layers):
        names = (_without_formula(getattr(layer, field) or "") for field in _NAMES)
        numbers = (getattr(layer, field) for field in _NUMBERS)
        writer.writerow([index, *names, *numbers, int(layer.name == trace.first_blow_up)])
    return buffer.getvalue()


def _without_formula(name: str) -> str:
    text = printable(name)
    # Spreadsheets trim spaces, and some take full-width signs as the start of a formula too.
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
