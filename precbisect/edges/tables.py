"""Tokens that look up a table's most unusual rows."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.signature import Array, Tensors
from precbisect.edges.roles import WHOLE_ARITHMETIC, Roles, copies, indices_of
from precbisect.edges.variants import Change
from precbisect.graph.model import Model, Node
from precbisect.targets.edges import Case

# With more in one sample, one row's error would drown among the others.
_ROWS_PER_SAMPLE = 16
_MOST_SAMPLES = 8


def _by_extremeness(table: Array) -> Array:
    """Row numbers. In turn: the highest peak, the least size, the largest offset and the largest size."""
    rows = table.reshape(len(table), -1)
    peak = np.maximum(rows.max(1), -rows.min(1))
    energy, mean = np.einsum("ij,ij->i", rows, rows) / rows.shape[1], rows.mean(1)
    with np.errstate(all="ignore"):
        keys = (-peak, energy, -np.nan_to_num(mean**2 / energy), -energy)
    turns = np.stack([np.argsort(key, kind="stable") for key in keys], axis=1).reshape(-1)
    return np.asarray(turns[np.sort(np.unique(turns, return_index=True)[1])])


class _Lookup(NamedTuple):
    table: Array
    # The flat places of the input that it reads, since each column may have a table of its own, and what the
    # model adds to the id at each to get its row.
    places: Array
    shifts: Array


def _table(model: Model, step: Step) -> Array | None:
    if step.node.op_type != "OneHot":
        is_by_row = step.node.op_type == "Gather" or step.inputs[1].shape[-1] == 1
        return np.moveaxis(step.inputs[0], step.node.attribute("axis", 0), 0) if is_by_row else None
    products = (node for node in model.readers_past_movers(step.node) if node.op_type == "MatMul")
    return next((model.constant(node.inputs[1]) for node in products), None)


def _lookups(interpreter: Interpreter, sample: Tensors, name: str, nodes: list[Node]) -> Iterator[_Lookup]:
    """Beside the ids, the numbers of their places go through the same movers."""
    model, ids = interpreter.model, sample[name].reshape(-1).astype(np.int64)
    derived, numbered = (
        set(copies(model, name, WHOLE_ARITHMETIC)),
        {name: np.arange(ids.size).reshape(sample[name].shape)},
    )
    for step in interpreter.steps(sample, None):
        node, read = step.node, [each for each in step.node.inputs if each in numbered]
        if node in nodes and indices_of(node) in numbered and (table := _table(model, step)) is not None:
            places, at = np.unique(numbered[indices_of(node)].astype(np.int64), return_index=True)
            rows = np.ravel(step.inputs[node.inputs.index(indices_of(node))])[at].astype(np.int64)
            if table.size and (is_own := (places >= 0) & (places < ids.size)).any():
                yield _Lookup(table, places[is_own], rows[is_own] - ids[places[is_own]])
        elif read and node.op_type in ("Cast", *WHOLE_ARITHMETIC) and node.outputs[0] in derived:
            numbered[node.outputs[0]] = np.broadcast_to(numbered[read[0]], step.outputs[0].shape)
        elif read and derived.issuperset(node.outputs):
            pairs = zip(node.inputs, step.inputs, strict=True)
            inputs = [numbered[n].astype(value.dtype) if n in numbered else value for n, value in pairs]
            with contextlib.suppress(EmulationFailed):
                numbered.update(zip(node.outputs, interpreter.evaluate(node, inputs, low=False), strict=True))
        if node.order >= nodes[-1].order:
            break


def _looking_up(choices: dict[str, list[tuple[_Lookup, Array]]], turn: int, sample: Tensors) -> Tensors:
    changed = {name: sample[name].copy() for name in choices}
    for name, tables in choices.items():
        for (_, places, shifts), rows in tables:
            count = min(len(places), _ROWS_PER_SAMPLE)
            chosen = rows.take(range(turn * count, (turn + 1) * count), mode="wrap")
            # In runs, so that a row still weighs where the model pools over its neighbours.
            ids = np.repeat(chosen, -(-len(places) // count))[: len(places)] - shifts
            # A row that lies before its field's part of the table is for the field with the least shift.
            flat = changed[name].reshape(-1)
            flat[places[ids >= 0]] = ids[ids >= 0]
            for row, place in zip(
                np.unique((ids + shifts)[ids < 0]), places[shifts == shifts.min()][::-1], strict=False
            ):
                flat[place] = max(row - shifts.min(), 0)
    return changed


def of_tables(interpreter: Interpreter, roles: Roles, sample: Tensors, is_cheap: bool) -> Iterator[Change]:
    choices: dict[str, list[tuple[_Lookup, Array]]] = {}
    for name, nodes in roles.tokens.items():
        # Tables that are read at the same places take turns, within the shortest of them.
        shared: dict[bytes, list[_Lookup]] = {}
        for lookup in _lookups(interpreter, sample, name, nodes):
            shared.setdefault(lookup.places.tobytes(), []).append(lookup)
        for kin in shared.values():
            orders = [_by_extremeness(each.table[: min(len(other.table) for other in kin)]) for each in kin]
            choices.setdefault(name, []).append((kin[0], np.stack(orders, axis=1).reshape(-1)))
    tables = [pair for each in choices.values() for pair in each]
    needed = max(
        (-(-len(rows) // min(len(each.places), _ROWS_PER_SAMPLE)) for each, rows in tables), default=0
    )
    for turn in range(min(needed, _MOST_SAMPLES if is_cheap else 1)):
        yield Change(Case.TABLE_ROWS, partial(_looking_up, choices, turn))
