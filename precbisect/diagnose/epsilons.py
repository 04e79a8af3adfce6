"""What rescaling does to epsilons, which shrink with the values that they protect."""

import math
from collections.abc import Iterator

from precbisect.common.formats import FP16
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.norm import split_norms

_SHIFTS = ("Add", "Max", "Clip")


def epsilon_guards(model: Model, exponents: dict[str, int]) -> Iterator[tuple[str, Finding]]:
    """An epsilon shrinks with the scale, and then a faint row would give NaN."""
    for shift, nodes in (*_in_norms(model, exponents), *_in_divisors(model, exponents)):
        numbers = {"smallest": _epsilon(model, shift, exponents)}
        for node in nodes:
            link, source = (Link.NEAR_LIMIT, None) if node is shift else (Link.SAME_FAULT, shift.id)
            yield node.id, Finding(node.id, Fault.FAINT_EPSILON, link, source, numbers=numbers)


def _epsilon(model: Model, shift: Node, exponents: dict[str, int], default: float = FP16.smallest) -> float:
    given = (model.constant(name) for name in shift.inputs if shift.op_type in _SHIFTS)
    epsilon = next((abs(float(v.item())) for v in given if v is not None and v.size == 1), default)
    return math.ldexp(epsilon, -exponents.get(shift.id, 0))


def _in_norms(model: Model, exponents: dict[str, int]) -> Iterator[tuple[Node, list[Node]]]:
    """For each scaled split-up norm, the node with its epsilon and the nodes that must stay FP32."""
    for norm in (norm for norm in split_norms(model) if exponents.get(norm.square.id)):
        nodes = [node for node in model.in_order(norm.nodes) if node.order >= norm.square.order]
        shift = next((node for node in nodes if node.op_type in _SHIFTS), norm.square)
        # The root may go back to FP16 if its inverse fits.
        root = next(node for node in nodes[1:] if node.op_type in ("Sqrt", "Pow"))
        has_room = shift.order < root.order and _epsilon(model, shift, exponents) ** 0.5 * FP16.largest > 1
        yield shift, [node for node in nodes if node.order <= root.order or not has_room]


def floorable_roots(model: Model, exponents: dict[str, int]) -> dict[str, tuple[float, set[str]]]:
    """Each root that stays above a value whose inverse fits FP16: that value, and its norm's guards."""
    found = {}
    for shift, nodes in _in_norms(model, exponents):
        root, least = nodes[-1], _epsilon(model, shift, exponents, default=0) ** 0.5
        if (shift.op_type, root.op_type, root.inputs) == (
            "Add",
            "Sqrt",
            shift.outputs,
        ) and least * FP16.largest > 1:
            # Just below it, so that FP32's own rounding never meets the floor.
            found[root.id] = least * (1 - 2**-20), {node.id for node in nodes}
    return found


def _in_divisors(model: Model, exponents: dict[str, int]) -> Iterator[tuple[Node, list[Node]]]:
    """The same for an epsilon that is added to a divisor, as after ReduceL2."""
    for shift in model.in_order(exponents):
        if 0 < _epsilon(model, shift, exponents, default=0) < FP16.smallest_normal and (
            dividing := [n for n in model.readers_past_movers(shift) if n.op_type in ("Div", "Reciprocal")]
        ):
            inverses = (node for node in dividing if node.op_type == "Reciprocal")
            scaling = [reader for node in inverses for reader in model.readers_past_movers(node)]
            yield shift, [node for node in (shift, *dividing, *scaling) if node.id in model.pinnable]
