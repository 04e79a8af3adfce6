"""The error in the task's terms: top-1 agreement for logits, and cosine for embeddings."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from precbisect.common.signature import Array, TensorSpec
from precbisect.targets.check import Measurement, column, keyed
from precbisect.targets.distance import worst
from precbisect.targets.guards import has_part
from precbisect.targets.shares import top_k_hits
from precbisect.targets.structure import sums_to_one, thinned, working_copy

Measure = Literal["top1", "cosine"]
_FIELDS = ("term.hits", "term.classified", "term.cosine", "term.embedded")
_NAMES: dict[Measure, re.Pattern[str]] = {
    "top1": re.compile(r"logit|prob|softmax", re.IGNORECASE),
    "cosine": re.compile(r"embed|hidden|feat|pool", re.IGNORECASE),
}
_EMBEDDING_WIDTHS = range(64, 8193, 32)
# Narrower rows may as well be boxes or coordinates.
_FEWEST_CLASSES = 8


@dataclass(frozen=True)
class Term:
    output: str
    measure: Measure
    value: float
    """The share of rows with the reference's top class, or the cosine of the worst row."""


def measure_terms(output: TensorSpec, reference: Array, actual: Array, guarded: Measurement) -> Measurement:
    """`guarded` holds the guards' numbers for this float output."""
    values = (0.0, 0.0, 1.0, 0.0)
    if reference.shape == actual.shape and reference.size > 1 and reference.any():
        # Convolutional heads end in (batch, width, 1, 1).
        while reference.shape[-1] == 1 and reference.ndim > 2:
            reference, actual = reference[..., 0], actual[..., 0]
        if reference.ndim <= 3 and reference.shape[-1] > 1:
            expected, got = (working_copy(thinned(a, whole_rows=True)) for a in (reference, actual))
            with np.errstate(all="ignore"):
                measure = _measure_for(output, expected, guarded)
                if measure == "top1":
                    rows = expected.size // expected.shape[-1]
                    usable = ~np.isnan(got).any(-1)
                    values = (top_k_hits(expected[usable], got[usable], 1), rows, 1.0, 0.0)
                elif measure == "cosine":
                    values = (0.0, 0.0, _worst_cosine(expected, got), 1.0)
    return keyed(_FIELDS, output.name, values)


def read_term(measurements: Sequence[Measurement], name: str) -> Term | None:
    """An output has a term if it looks the part on most samples."""
    hits, rows, cosines, embedded = (column(measurements, field, name) for field in _FIELDS)
    if 2 * sum(map(bool, rows)) > len(measurements):
        return Term(name, "top1", sum(hits) / sum(rows))
    if 2 * sum(embedded) > len(measurements):
        return Term(name, "cosine", -worst(-cosine for cosine in cosines))
    return None


def _measure_for(output: TensorSpec, reference: Array, guarded: Measurement) -> Measure | None:
    """By the output's name, or else by its values, or else by its shape."""
    name = output.name
    for measure, pattern in _NAMES.items():
        if pattern.search(name):
            return measure
    if sums_to_one(reference, -1):
        return "top1"
    if (width := reference.shape[-1]) < _FEWEST_CLASSES:
        return None
    if np.abs(_dots(reference, reference) - 1).max() < 1e-2:
        return "cosine"
    if reference.min() < 0 and has_part(guarded, "mask", name):
        return "top1"
    # An axis of any length is time or space, as in a waveform.
    if has_part(guarded, "band", name) or (output.shape and not isinstance(output.shape[-1], int)):
        return None
    if width in _EMBEDDING_WIDTHS and not has_part(guarded, "offset", name):
        return "cosine"
    return "top1" if reference.ndim == 2 or has_part(guarded, "offset", name) else None


def _dots(left: Array, right: Array) -> Array:
    return np.atleast_1d(np.einsum("...i,...i->...", left, right, dtype=np.float64))


def _worst_cosine(reference: Array, actual: Array) -> float:
    signal, found = _dots(reference, reference), _dots(actual, actual)
    cosines = np.where(found == 0, 0.0, _dots(reference, actual) / np.sqrt(signal * found))
    # Rows of padding have no direction.
    return float(cosines.min(where=(signal > 0) & (signal < math.inf), initial=1.0))
