"""If, Loop and Scan, run step by step so that the nodes in their bodies can be watched and rounded."""

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from precbisect.graph.model import Graph, Model, Node

T = TypeVar("T")
Steps = Generator[T, None, list[Any]]
# Runs a body on these inputs, as this iteration.
RunBody = Callable[[Graph, Sequence[Any], int], Steps[T]]


def is_control(node: Node) -> bool:
    # The batched Scan of opset 8 has one input more than its body. It runs whole, like any other op.
    return not node.proto.domain and (
        node.op_type in ("If", "Loop")
        or (node.op_type == "Scan" and len(node.inputs) == len(node.subgraphs["body"].inputs))
    )


def run_control(model: Model, node: Node, inputs: Sequence[Any], run: RunBody[T]) -> Steps[T]:
    if node.op_type == "If":
        return run(node.subgraphs["then_branch" if inputs[0].item() else "else_branch"], (), 0)
    return (_loop if node.op_type == "Loop" else _scan)(model, node, inputs[: len(node.inputs)], run)


def _loop(model: Model, node: Node, inputs: Sequence[Any], run: RunBody[T]) -> Steps[T]:
    body = node.subgraphs["body"]
    trips, condition, *state = inputs
    going = np.array(True) if condition is None else condition
    counter = model.types.get(body.inputs[0])
    counter_shape = (1,) * len(counter.tensor_type.shape.dim) if counter else ()
    rows: list[list[Any]] = []
    for number in itertools.count() if trips is None else range(trips.item()):
        if not going.item():
            break
        going, *results = yield from run(
            body, [np.full(counter_shape, number, np.int64), going, *state], number
        )
        state = results[: len(state)]
        rows.append(results[len(state) :])
    gathered = body.outputs[1 + len(state) :]
    return [*state, *(_stack(model, name, [row[at] for row in rows], 0) for at, name in enumerate(gathered))]


def _scan(model: Model, node: Node, inputs: Sequence[Any], run: RunBody[T]) -> Steps[T]:
    body, count = node.subgraphs["body"], node.attribute("num_scan_inputs")
    state = list(inputs[:-count])
    gathered = body.outputs[len(state) :]

    def layout(side: str, length: int) -> list[tuple[int, int]]:
        axes = node.attribute(f"scan_{side}_axes", [0] * length)
        directions = node.attribute(f"scan_{side}_directions", [0] * length)
        return [(axis, -1 if backwards else 1) for axis, backwards in zip(axes, directions, strict=True)]

    scanned = [
        np.moveaxis(value, axis, 0)[::step]
        for value, (axis, step) in zip(inputs[-count:], layout("input", count), strict=True)
    ]
    rows: list[list[Any]] = []
    for number, items in enumerate(zip(*scanned, strict=True)):
        results = yield from run(body, [*state, *(np.array(item, order="C") for item in items)], number)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacks = [
        _stack(model, gathered[at], [row[at] for row in rows[::step]], axis)
        for at, (axis, step) in enumerate(layout("output", len(gathered)))
    ]
    return [*state, *stacks]


def _stack(model: Model, name: str, items: list[Any], axis: int) -> Any:
    if items:
        return np.stack(items, axis)
    declared = model.types[name].tensor_type
    shape = (0, *(dim.dim_value for dim in declared.shape.dim))
    return np.empty(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))
