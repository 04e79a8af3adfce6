"""What the graph shows of how far its inputs can grow."""

from collections.abc import Iterator

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Tensors
from precbisect.edges.roles import POSITION, copies, lookups_of, rows_of
from precbisect.errors import ModelError
from precbisect.graph.carrying import appended_to
from precbisect.graph.model import Model
from precbisect.samples.room import Room


def _table_lengths(model: Model) -> Iterator[int]:
    """Of constants that are cut or indexed by something computed, as a table of positions is."""
    tokens = {
        value for name in model.graph.inputs if not POSITION.search(name) for value in copies(model, name)
    }
    for node in model.nodes.values():
        is_computed = any(
            name and model.constant(name) is None and name not in tokens for name in node.inputs[1:]
        )
        if node.op_type in ("Gather", "Slice") and is_computed and node.inputs[0] not in model.varying:
            shape = (
                model.shape_of(node.inputs[0])
                if (table := model.constant(node.inputs[0])) is None
                else table.shape
            )
            sizes = [size for size in shape or () if size]
            yield from sizes[:1] if node.op_type == "Gather" else sizes


def room_of(interpreter: Interpreter) -> Room:
    model = interpreter.model

    def tensor_sizes(feed: Tensors) -> dict[str, int] | None:
        try:
            steps = interpreter.steps(feed, None)
            return {step.node.id: max(getattr(value, "size", 0) for value in step.outputs) for step in steps}
        except (EmulationFailed, ModelError):
            return None

    caches = {name for output in model.graph.outputs if (name := appended_to(model, output))}
    positions = {
        name: rows
        for name in filter(POSITION.search, model.graph.inputs)
        for node in lookups_of(model, name)
        if (rows := rows_of(model, node))
    }
    return Room(sorted(set(_table_lengths(model))), positions, caches, tensor_sizes)
