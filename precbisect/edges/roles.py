"""What each input is to the model: a signal, a mask, a length, a token or a position."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.shaping import shape_inputs
from precbisect.samples.probing import LENGTHS
from precbisect.signature import Array, Tensors

_POSITION = re.compile(r"(^|_)pos", re.IGNORECASE)
_WHOLE_ARITHMETIC = ("Abs", "Add", "Clip", "Max", "Min", "Mul", "Sub")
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


def table_of(model: Model, node: Node) -> Array | None:
    """The constant whose rows this node looks up."""
    table = model.constant(node.inputs[0]) if node.op_type == "Gather" else None
    is_table = table is not None and table.dtype.kind == "f" and table.ndim and not node.attribute("axis", 0)
    return table if is_table else None


def _lookups(model: Model, values: Collection[str]) -> list[Node]:
    readers = (node for value in values for node in model.consumers.get(value, ()))
    found = {n.id for n in readers if table_of(model, n) is not None and n.inputs[1] in values}
    return model.in_order(found & model.live)


def roles_of(model: Model, samples: Sequence[Tensors], state: Collection[str]) -> Roles:
    """State has no role here, and nor has an input whose values are a shape."""
    roles, fixed = Roles(), {*state, *shape_inputs(model)}
    for name in (name for name in samples[0] if name not in fixed):
        arrays = [sample[name] for sample in samples[:_INSPECTED_SAMPLES] if sample[name].size]
        if arrays and samples[0][name].size and arrays[0].dtype.kind in "fiub":
            _assign(roles, model, name, arrays)
    if large := [name for name in roles.signals if samples[0][name].size >= _SMALLEST_SIGNAL]:
        roles.signals[:] = large
    return roles


def _assign(roles: Roles, model: Model, name: str, arrays: list[Array]) -> None:
    first, plain = arrays[0], copies(model, name)
    is_float = first.dtype.kind == "f"
    is_whole = not is_float or all((array == np.rint(array)).all() for array in arrays)
    derived = copies(model, name, _WHOLE_ARITHMETIC)
    readers = [node for value in plain for node in model.consumers.get(value, ())]
    counts_up = (
        first.ndim > 0 and first.shape[-1] > 1 and first.dtype.kind != "b" and (np.diff(first) == 1).all()
    )
    if is_float and not any(node.op_type in ("Sin", "Cos") for node in model.nodes.values()):
        counts_up = False
    is_position = is_whole and bool(counts_up or _POSITION.search(name))
    if is_whole and (lookups := _lookups(model, derived if is_position else plain)):
        if is_position:
            roles.positions[name] = min(
                len(table) for n in lookups if (table := table_of(model, n)) is not None
            )
            return
        roles.tokens[name] = lookups
        compared = (model.constant(v) for node in readers if node.op_type == "Equal" for v in node.inputs)
        if first.ndim and (padding := [v.item() for v in compared if v is not None and v.size == 1]):
            roles.masks[name] = padding[0], None
    elif (
        is_whole
        and first.ndim <= 1
        and not is_position
        and (
            LENGTHS.search(name)
            or (not is_float and first.dtype.kind != "b" and any(n.op_type in _COMPARISONS for n in readers))
        )
    ):
        roles.lengths.append(name)
    elif is_whole and first.size > 1 and not is_position and (values := _mask_values(arrays)):
        roles.masks[name] = values
    elif first.dtype.kind == "b":
        return
    elif is_position or (first.dtype.kind in "iu" and first.itemsize > 2):
        if not model.floats.isdisjoint(derived):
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
