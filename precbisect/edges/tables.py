"""Tokens that look up a table's most unusual rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.edges.roles import Roles, copies, table_of
from precbisect.edges.variants import Change
from precbisect.graph.model import Node
from precbisect.signature import Array, Tensors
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


def _places(interpreter: Interpreter, sample: Tensors, name: str, lookups: list[Node]) -> list[Array]:
    """For each lookup, the flat places of the input that it reads: each column may have its own table."""
    everything = np.arange(sample[name].size)
    if not lookups[1:]:
        return [everything]
    moved, numbered = set(copies(interpreter.model, name)), {name: everything.reshape(sample[name].shape)}
    for step in interpreter.steps(sample, None):
        node = step.node
        if node.order >= lookups[-1].order:
            break
        if node.op_type == "Cast" and node.inputs[0] in numbered:
            numbered[node.outputs[0]] = numbered[node.inputs[0]]
        elif moved.issuperset(node.outputs) and not numbered.keys().isdisjoint(node.inputs):
            pairs = zip(node.inputs, step.inputs, strict=True)
            inputs = [numbered[n].astype(value.dtype) if n in numbered else value for n, value in pairs]
            numbered.update(zip(node.outputs, interpreter.evaluate(node, inputs, low=False), strict=True))
    return [
        np.intersect1d(numbered.get(node.inputs[1], everything), everything).astype(int) for node in lookups
    ]


def _looking_up(choices: dict[str, list[tuple[Array, Array]]], turn: int, sample: Tensors) -> Tensors:
    changed = {name: sample[name].copy() for name in choices}
    for name, tables in choices.items():
        for places, rows in tables:
            count = min(len(places), _ROWS_PER_SAMPLE)
            chosen = rows.take(range(turn * count, (turn + 1) * count), mode="wrap")
            # In runs, so that a row still weighs where the model pools over its neighbours.
            changed[name].reshape(-1)[places] = np.repeat(chosen, -(-len(places) // count))[: len(places)]
    return changed


def of_tables(interpreter: Interpreter, roles: Roles, sample: Tensors, is_cheap: bool) -> Iterator[Change]:
    choices: dict[str, list[tuple[Array, Array]]] = {}
    for name, lookups in roles.tokens.items():
        # Tables that are read at the same places take turns, within the shortest of them.
        shared: dict[bytes, tuple[Array, list[Array]]] = {}
        for node, places in zip(lookups, _places(interpreter, sample, name, lookups), strict=True):
            if places.size and (table := table_of(interpreter.model, node)) is not None and table.size:
                shared.setdefault(places.tobytes(), (places, []))[1].append(table)
        for places, tables in shared.values():
            orders = [_by_extremeness(table[: min(map(len, tables))]) for table in tables]
            choices.setdefault(name, []).append((places, np.stack(orders, axis=1).reshape(-1)))
    needed = (-(-len(rows) // min(len(p), _ROWS_PER_SAMPLE)) for each in choices.values() for p, rows in each)
    for turn in range(min(max(needed, default=0), _MOST_SAMPLES if is_cheap else 1)):
        yield Change(Case.TABLE_ROWS, partial(_looking_up, choices, turn))
