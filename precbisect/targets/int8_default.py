"""The default target for INT8, where an error of several percent is normal: the decisions hold."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from precbisect.common.signature import Array, Tensors, TensorSpec, is_float
from precbisect.targets.distance import is_numeric
from precbisect.targets.guards import measure_guards
from precbisect.targets.heads import find_head
from precbisect.targets.structure import sums_to_one
from precbisect.targets.terms import measure_terms, read_term

_MASKS = re.compile(r"mask|seg|logit|prob", re.IGNORECASE)
# Each also limits the error, since a count of answers can come out right on garbage.
_FOR_CLASSES = "classes=0.99,rel_l2=0.2,guards=0.3"
_FOR_EMBEDDINGS = "neighbours=0.99,rel_l2=0.1,guards=0.2"
_FOR_DETECTIONS = "rows=0.9,tol=0.05"
_FOR_OTHER_FLOATS = "rel_l2=0.05,guards=0.1,varies=0.1"
_FOR_INTEGERS = "agree=0.99"


def default_for_int8(
    outputs: Sequence[TensorSpec], reference: Tensors, reordered: Collection[str]
) -> list[str]:
    """By what each output looks like on one sample. `reordered` are those after NMS, TopK or the like."""
    rows = [o.name for o in outputs if o.name in reordered and is_numeric(o.dtype) and not o.is_sequence]
    # One output of integers alone is a list of labels, and no table of detections.
    rows = rows if any(is_float(o.dtype) for o in outputs if o.name in rows) else []
    specs = [f"{','.join(rows)}:{_FOR_DETECTIONS}"] if rows else []
    specs += [f"{o.name}:{next(_terms(o, reference[o.name]))}" for o in outputs if o.name not in rows]
    return [*specs, *(f"{o.name}:ties=0.1" for o in outputs)]


def _terms(output: TensorSpec, values: Array) -> Iterator[str]:
    """The first is the one that fits best."""
    if not is_float(output.dtype):
        yield _FOR_INTEGERS
    if values.size > 1 and not output.is_sequence and np.isfinite(values).all():
        if find_head(values, None):
            yield _FOR_DETECTIONS
        measured = measure_terms(output, values, values, measure_guards(output, values, values))
        if term := read_term([measured], output.name):
            yield _FOR_CLASSES if term.measure == "top1" else _FOR_EMBEDDINGS
        if values.ndim > 3 and (
            _MASKS.search(output.name) or (values.shape[1] > 1 and sums_to_one(values, 1))
        ):
            yield f"{_FOR_CLASSES},axis=1"
    yield _FOR_OTHER_FLOATS
