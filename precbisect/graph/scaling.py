"""Carrying tensors at a power of two of their size. A tensor with the exponent k holds 2^-k of its value.

Whatever exponents the nodes are given, the model computes what it did: where an input comes at another scale
than a node needs, a constant or a Mul makes up the difference.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial

import numpy as np

from precbisect.common.signature import Array
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}
# Old opsets have these as attributes, where they cannot be scaled like an input.
_VALUE_ATTRIBUTES = ("min", "max", "value", "extrapolation_value")
_DEFAULT_EPSILON = 1e-5
# Beyond this, ordinary values would leave FP32's own range.
LARGEST_EXPONENT = 60


class Rule(Enum):
    """How a node's result depends on the scale of its inputs."""

    SAME = auto()  # all its inputs come at the result's scale
    PRODUCT = auto()  # the exponents of the first two add up, and a bias has the result's
    QUOTIENT = auto()
    POWER = auto()
    NORM = auto()  # the first input may have any scale, which its epsilon follows
    BLIND = auto()  # it reads only a shape
    NONE = auto()  # it needs true values


def power_of(model: Model, node: Node) -> float | None:
    if node.op_type != "Pow":
        return _POWERS.get(node.op_type)
    exponent = model.constant(node.inputs[1])
    return float(exponent.item()) or None if exponent is not None and exponent.size == 1 else None


def rule_of(model: Model, node: Node) -> Rule:
    if node.has(Trait.MEASURES):
        return Rule.BLIND
    if not (node.low_inputs and node.low_outputs) or node is not model.graph.nodes[node.top]:
        return Rule.NONE
    if node.op_type == "CastLike" and 0 not in node.low_inputs:
        return Rule.NONE
    if node.has(Trait.MOVES | Trait.HOMOGENEOUS):
        return Rule.NONE if any(node.attribute(name) for name in _VALUE_ATTRIBUTES) else Rule.SAME
    if node.op_type == "Mul" or (
        node.has(Trait.PRODUCT) and (node.op_type != "Einsum" or len(node.inputs) == 2)
    ):
        return Rule.PRODUCT
    if node.op_type == "Div":
        return Rule.QUOTIENT
    if node.has(Trait.NORMALIZES) and not any(node.outputs[1:]):
        return Rule.NORM
    return Rule.POWER if power_of(model, node) else Rule.NONE


def wanted_exponents(model: Model, node: Node, result: int, given: Sequence[int]) -> list[int] | None:
    """The exponent that each input needs for the result to have its own, or None if it cannot."""
    rule, wanted = rule_of(model, node), [0] * len(given)
    if rule is Rule.SAME:
        return [result if slot in node.low_inputs else 0 for slot in range(len(given))]
    if rule in (Rule.PRODUCT, Rule.QUOTIENT):
        signs = (1, 1 if rule is Rule.PRODUCT else -1)
        wanted = [*given[:2], *[result] * len(given[2:])]
        # A constant takes the difference for nothing.
        slot = max(
            (0, 1),
            key=lambda at: (model.constant(node.inputs[at]) is not None, abs(given[at]), at * signs[at]),
        )
        wanted[slot] += signs[slot] * (result - given[0] - signs[1] * given[1])
        return wanted
    if rule is Rule.POWER:
        base = result / (power_of(model, node) or 1)
        return [int(base), *wanted[1:]] if base == int(base) else None
    if rule in (Rule.NORM, Rule.BLIND):
        wanted[0] = given[0]
    return None if result else wanted


def exponents_of_inputs(model: Model, node: Node, exponents: Mapping[str, int]) -> list[int]:
    producers = ((model.producer.get(name), name) for name in node.inputs)
    return [
        exponents.get(producer.id, 0) if producer and name in model.floats else 0
        for producer, name in producers
    ]


def seen_outside(model: Model) -> set[str]:
    """The values that keep their true size, since an output or a subgraph reads them by name."""
    return {*model.boundary, *(name for node in model.graph.nodes for name in node.captured)}


def rescaled(model: Model, exponents: Mapping[str, int]) -> Model:
    """`exponents` gives that of the results of main-graph nodes. The others keep their size."""
    editor, outside = Editor(model), seen_outside(model)
    # The name under which each value is found at each exponent.
    names: dict[tuple[str, int], str] = {}

    def at_scale(name: str, given: int, wanted: int, reader: Node) -> str:
        if given == wanted or (name, wanted) in names:
            return names.get((name, wanted), name)
        if model.constant(name) is not None:
            return editor.changed_constant(
                model.origin(name), f"scaled{wanted}", partial(_times, name, -wanted)
            )
        # What enters a region may not fit FP16 yet. Otherwise the Mul is FP32 if either end is.
        ends = [model.producer[name], *model.consumers[name]] if given else None
        inputs = [names.get((name, given), name), editor.constant(f"{name}__factor", 2.0 ** (given - wanted))]
        names[name, wanted] = editor.add("Mul", inputs, reader, "rescale", pinned_with=ends)
        return names[name, wanted]

    for name, exponent in exponents.items():
        if rule_of(model, find_node(model, name)) is Rule.NONE or abs(exponent) > LARGEST_EXPONENT:
            raise RewriteNotApplicable(f"the result of '{name}' cannot be carried at 2^{-exponent}")
    for node in model.graph.nodes:
        result, given = exponents.get(node.id, 0), exponents_of_inputs(model, node, exponents)
        if not (result or any(given)):
            continue
        if (wanted := wanted_exponents(model, node, result, given)) is None:
            raise RewriteNotApplicable(f"the result of '{node.id}' cannot be carried at 2^{-result}")
        for slot, name in enumerate(node.inputs):
            if name:
                editor.set_input(node, slot, at_scale(name, given[slot], wanted[slot], node))
        if rule_of(model, node) is Rule.NORM and node.op_type != "LpNormalization":
            editor.set_attributes(
                node, epsilon=node.attribute("epsilon", _DEFAULT_EPSILON) * 4.0 ** -given[0]
            )
        for slot in (slot for slot in node.low_outputs if result and node.outputs[slot] in outside):
            name = node.outputs[slot]
            names[name, result] = editor.rename_result(node, slot, "scaled")
            inputs = [names[name, result], editor.constant(f"{name}__factor", 2.0**result)]
            names[name, 0] = editor.add("Mul", inputs, node, "restore", pinned_with=None, output=name)
    return editor.finish()


def _times(name: str, power: int, values: Array) -> Array:
    with np.errstate(over="ignore"):
        scaled = np.asarray(np.ldexp(values, power))
    if (np.isinf(scaled) != np.isinf(values)).any():
        raise RewriteNotApplicable(f"the constant '{name}' does not fit FP32 at 2^{power} of its size")
    return scaled
