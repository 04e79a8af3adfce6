"""Making a user's arrays into exactly what the model takes, or saying why they are not."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from precbisect.common.signature import Array, TensorSpec, is_float
from precbisect.common.spelling import quoted
from precbisect.errors import SampleError
from precbisect.samples.limits import Budget, require_count
from precbisect.samples.shapes import describe, fits, fixed


def refuse_constants(constants: Sequence[str], origin: str) -> None:
    if constants:
        raise SampleError(
            f"{origin} gives {quoted(constants)}, which the model also stores as an initializer. Those are "
            "treated as constants: leave it out of the samples, or remove the initializer from the model."
        )


def unused_names(
    values: Mapping[str, Any], inputs: Sequence[TensorSpec], optional: Collection[str], origin: str
) -> list[str]:
    """Check a record's names, and return those that the model does not take."""
    refuse_constants([name for name in values if name in optional], origin)
    names = [spec.name for spec in inputs]
    if missing := [name for name in names if name not in values]:
        raise SampleError(
            f"{origin} lacks the input {quoted(missing)}; it has {quoted(values)}. "
            f"Give an array for each of {quoted(names)}."
        )
    return [name for name in values if name not in names]


def fit_record(
    values: Mapping[str, Any], inputs: Sequence[TensorSpec], origin: str, budget: Budget
) -> list[tuple[str, dict[str, Array]]]:
    """The samples in one record, each with its origin, as copies in the model's types."""
    stacks = [unstack(as_array(values[spec.name], spec, origin), spec, origin) for spec in inputs]
    if len({len(stack) for stack in stacks}) > 1:
        counts = ", ".join(f"{len(stack)} for '{s.name}'" for s, stack in zip(inputs, stacks, strict=True))
        raise SampleError(f"{origin} stacks unequal numbers of samples: {counts}. Give each input as many.")
    count = len(stacks[0]) if stacks else 1
    size = sum(stack[0].size * spec.dtype.itemsize for spec, stack in zip(inputs, stacks, strict=True))
    budget.charge(count, size, origin)
    samples = []
    for row in range(count):
        where = origin if count == 1 else f"{origin}, entry {row}"
        pairs = zip(inputs, stacks, strict=True)
        samples.append((where, {spec.name: _convert(stack[row], spec, where) for spec, stack in pairs}))
    return samples


def as_array(value: Any, spec: TensorSpec, origin: str) -> Array:
    try:
        # A PyTorch tensor may lie on a GPU, or track gradients.
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SampleError(
            f"{origin}: input '{spec.name}' cannot be made an array: {error} "
            "Pass a rectangular array in host memory."
        ) from error


def unstack(array: Array, spec: TensorSpec, origin: str) -> list[Array]:
    """The samples in an array: itself, the entries of an extra first axis, or batches of a fixed size."""
    if fits(array.shape, spec):
        return [array]
    if array.ndim and len(array):
        batch = fixed(spec.shape[0]) if spec.shape else None
        if fits(array.shape[1:], spec):
            require_count(len(array), origin)
            return [array[row, ...] for row in range(len(array))]
        # A vector has no batch axis, so one of twice the length is a mistake and not two samples.
        batched = array.ndim > 1 or batch == 1
        if batch and batched and len(array) % batch == 0 and fits((batch, *array.shape[1:]), spec):
            require_count(len(array) // batch, origin)
            return np.split(array, len(array) // batch)
    if fits((1, *array.shape), spec):
        fix = "Add the batch axis with array[None]"
    elif array.ndim == 4 and any(
        fits(array.transpose(to).shape, spec) for to in ((0, 3, 1, 2), (0, 2, 3, 1))
    ):
        fix = "Transpose it: the channels are on another axis"
    else:
        fix = "Resize or pad the sample, or export the model with dynamic axes"
    raise SampleError(
        f"{origin}: input '{spec.name}' has shape {array.shape}; the model takes {describe(spec)}. {fix}."
    )


def _convert(array: Array, spec: TensorSpec, origin: str) -> Array:
    subject = f"{origin}: input '{spec.name}'"
    if spec.dtype.kind in "OSU":
        if not all(isinstance(value, str) for value in array.flat):
            raise SampleError(f"{subject} holds {array.dtype} values; the model takes text. Pass str values.")
        return np.array(array, dtype=object, order="C")
    if not (array.dtype == spec.dtype or array.dtype.kind in "biu" or is_float(array.dtype)):
        raise SampleError(f"{subject} holds {array.dtype} values; the model takes {spec.dtype}. Convert it.")
    with np.errstate(all="ignore"):
        if is_float(array.dtype):
            # Negative infinity stays, since additive masks are made of it.
            _refuse(array, ~(array < math.inf), subject, "which no model can be judged on. Mend or drop it")
        converted = np.array(array, dtype=spec.dtype, order="C")
        if array.dtype != spec.dtype:
            if is_float(array.dtype) and is_float(spec.dtype):
                lost = np.isfinite(array) & ~np.isfinite(converted)
            else:
                lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
            _refuse(array, lost, subject, f"which the model's {spec.dtype} cannot hold. Convert it yourself")
        if (limit := spec.index_limit) is not None:
            # ONNX counts a negative index from the end of the table.
            index = converted.astype(np.float64)
            fact = f"but it indexes a table of {limit:,} rows. Use the tokenizer or ids made for this model"
            _refuse(array, (index >= limit) | (index < -limit), subject, fact)
    return converted


def _refuse(array: Array, wrong: Array, subject: str, fact: str) -> None:
    if wrong.any():
        place = tuple(map(int, np.unravel_index(wrong.argmax(), array.shape)))
        value = "NaN" if array[place] != array[place] else array[place]
        raise SampleError(f"{subject} has {value} at {list(place)}, {fact}.")
