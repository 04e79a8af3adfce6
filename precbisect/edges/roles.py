"""What each input is to the model: a signal, a mask, a length, a token or a position."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.precision.shaping import shape_inputs
from precbisect.samples.probing import LENGTHS

POSITION = re.compile(r"(^|_)pos(ition)?s?($|_)", re.IGNORECASE)
WHOLE_ARITHMETIC = ("Abs", "Add", "Clip", "Max", "Min", "Mod", "Mul", "Sub")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# An input with fewer values is a setting, such as a temperature or a scale, if there is a larger one.
_SMALLEST_SIGNAL = 5
_MILDEST_MASK = -1e3
_INSPECTED_SAMPLES = 16


@dataclass(frozen=True)
class Roles:
    signals: list[str] = field(default_factory=list)
    # The value that hides a place, and the one that shows it. Token ids have only the first, their padding.
    masks: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    lengths: list[str] = field(default_factory=list)
    # The nodes that look each one up in a table.
    tokens: dict[str, list[Node]] = field(default_factory=dict)
    # The number of rows in the table that each indexes, if it does.
    positions: dict[str, int | None] = field(default_factory=dict)


def copies(model: Model, name: str, through: Collection[str] = ()) -> list[str]:
    """The value, and those that movers or ops of these types make of it, in order of their distance."""
    found = [name]
    for value in found:
        for node in model.consumers.get(value, ()):
            is_data = value in (node.inputs if node.op_type == "Concat" else node.inputs[:1])
            if node.op_type == "Where":
                is_data = value in node.inputs[1:]
            if (node.has(Trait.MOVES) and is_data) or (node.op_type in through and value not in model.floats):
                found += [made for made in node.outputs if made and made not in found]
    return found


def rows_of(model: Model, node: Node) -> int | None:
    """The number of rows in the fixed table that this node looks up, if it does."""
    if node.op_type == "OneHot":
        return None if (depth := model.constant(node.inputs[1])) is None else int(depth.item())
    if node.op_type not in ("Gather", "GatherND") or node.inputs[0] not in model.floats:
        return None
    if node.inputs[0] in model.varying:
        return None
    table, axis = model.constant(node.inputs[0]), node.attribute("axis", 0)
    shape = model.shape_of(node.inputs[0]) if table is None else table.shape
    return shape[axis] if shape else None


def indices_of(node: Node) -> str:
    return node.inputs[node.op_type != "OneHot"]


def lookups_of(model: Model, name: str) -> list[Node]:
    """Of an input's values, as they are or hashed, clipped or shifted."""
    values = copies(model, name, WHOLE_ARITHMETIC)
    readers = (node for value in values for node in model.consumers.get(value, ()))
    return model.in_order(
        model.live & {n.id for n in readers if rows_of(model, n) and indices_of(n) in values}
    )


def roles_of(model: Model, samples: Sequence[Tensors], state: Collection[str]) -> Roles:
    """State has no role here, and nor has an input whose values are a shape."""
    roles, fixed = Roles(), {*state, *shape_inputs(model)}
    for name in (name for name in samples[0] if name not in fixed):
        arrays = [sample[name] for sample in samples[:_INSPECTED_SAMPLES] if sample[name].size]
        if samples[0][name].size and arrays[0].dtype.kind in "fiub":
            _assign(roles, model, name, arrays)
    if large := [name for name in roles.signals if samples[0][name].size >= _SMALLEST_SIGNAL]:
        roles.signals[:] = large
    return roles


def _counts_up(arrays: list[Array]) -> bool:
    """In even steps. A single run of floats that does not start at zero may as well be a made-up signal."""
    rows = [array for array in arrays if array.ndim and array.shape[-1] > 1 and array.dtype.kind != "b"]
    if not rows or not all(np.isfinite(array).all() for array in rows):
        return False
    steps = np.concatenate([np.diff(array.astype(np.float64)).reshape(-1) for array in rows])
    if rows[0].dtype.kind != "f":
        return bool((steps == 1).all())
    return bool(
        steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3) and (rows[1:] or not rows[0].flat[0])
    )


def _assign(roles: Roles, model: Model, name: str, arrays: list[Array]) -> None:
    first, kind = arrays[0], arrays[0].dtype.kind
    is_whole = kind != "f" or all((array == np.rint(array)).all() for array in arrays)
    readers = [node for value in copies(model, name) for node in model.consumers.get(value, ())]
    is_position = _counts_up(arrays) or (is_whole and bool(POSITION.search(name)))
    is_count = kind in "iu" and any(node.op_type in _COMPARISONS for node in readers)
    if is_whole and (lookups := lookups_of(model, name)):
        roles.tokens[name] = lookups
        compared = (model.constant(v) for node in readers if node.op_type == "Equal" for v in node.inputs)
        if is_position:
            roles.positions[name] = min(rows_of(model, node) or 0 for node in lookups)
        elif first.ndim and (padding := [v.item() for v in compared if v is not None and v.size == 1]):
            roles.masks[name] = padding[0], None
    elif is_whole and first.ndim <= 1 and not is_position and (LENGTHS.search(name) or is_count):
        roles.lengths.append(name)
    elif is_whole and first.size > 1 and not is_position and (values := _mask_values(arrays)):
        roles.masks[name] = values
    elif kind == "b" or model.floats.isdisjoint(copies(model, name, WHOLE_ARITHMETIC)):
        return
    elif is_position or (kind != "f" and first.itemsize > 2 and first.size < _SMALLEST_SIGNAL):
        roles.positions[name] = None
    else:
        roles.signals.append(name)


def _mask_values(arrays: list[Array]) -> tuple[float, float] | None:
    lowest, highest = min(array.min() for array in arrays).item(), max(array.max() for array in arrays).item()
    if not all(((array == lowest) | (array == highest)).all() for array in arrays):
        return None
    if highest == 0 and lowest <= _MILDEST_MASK:
        return lowest, 0
    # Floats that are all zero may as well be an additive mask, or a silent signal.
    if not {lowest, highest} <= {0, 1} or (highest == 0 and arrays[0].dtype.kind == "f"):
        return None
    # However a batch is padded, its longest row begins with a place that is shown.
    return (0, 1) if any(array[..., 0].any() for array in arrays) else (1, 0)
