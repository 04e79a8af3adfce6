"""Risks that the graph itself shows, whatever the samples, and whose pins move little data."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from precbisect.common.formats import FP16
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.carrying import carried_path
from precbisect.graph.choices import RANKING, values_after
from precbisect.graph.interface import dynamic_inputs
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind

_SCALING = ("Add", "Div", "Mul", "Neg", "Sub", "Sum")
# What lies between a guard, or an exponential, and the op that it is there for.
_ON_THE_WAY = (*_SCALING, "Abs", "Clip", "Max", "Min", "Pow", "ReduceMean", "ReduceSum", "Sqrt")
_LONGEST_WAY = 4
_ACTIVATIONS = ("Clip", "Erf", "Exp", "Reciprocal", "Relu", "Sigmoid", "Softmax", "Softsign", "Tanh")
_LONGEST_TAIL = 8
# FP16 has 32 values between this and 1.
_SATURATED = 1 - 2.0**-6
# A bias this many times the size of what it is added to takes four of its eleven bits.
_LARGE_BIAS = 16

Risk = tuple[Fault, list[Node]]


def diagnose_facts(
    stats: TensorStats, state: Mapping[str, str], scores: Collection[str]
) -> dict[str, Finding]:
    """`scores` are the outputs that lie between 0 and 1."""
    model, found = stats.model, dict[str, Finding]()
    carried = ((Fault.CARRIED, _blending(carried_path(model, *pair))) for pair in state.items())
    for fault, nodes in (
        *_guards(stats),
        *_exponentials(stats),
        *_phases(model),
        *_tails(stats, scores, state.values()),
        *carried,
    ):
        names = [
            n.id
            for n in model.in_order({n.id for n in nodes if n.id not in found} & model.pinnable & model.live)
        ]
        found |= {n: Finding(n, fault, Link.PRECAUTION, None if n == names[0] else names[0]) for n in names}
    return found


def _blending(path: list[Node]) -> list[Node]:
    """State that is only scaled, as by a mask, loses nothing from call to call."""
    return path if any(node.op_type in ("Add", "Mean", "Sub", "Sum") for node in path) else []


def _ways(model: Model, start: Node, is_end: Callable[[Node], bool], steps: int = _LONGEST_WAY) -> list[Node]:
    """The nodes on all short ways from this one to an end."""
    if is_end(start):
        return [start]
    found = []
    for reader in model.readers_past_movers(start) if steps else ():
        if reader.op_type in _ON_THE_WAY or is_end(reader):
            found += _ways(model, reader, is_end, steps - 1)
    return [start, *found] if found else []


def _inverts(model: Model, node: Node) -> bool:
    exponent = model.constant(node.inputs[1]) if node.op_type == "Pow" else None
    return node.op_type == "Reciprocal" or (exponent is not None and bool((exponent < 0).any()))


def _to_a_pole(model: Model, start: Node, steps: int = _LONGEST_WAY) -> list[Node]:
    """Up to the ops that are infinite at zero, and on to what an inverse is multiplied with."""

    def has_pole(node: Node) -> bool:
        divides = node.op_type == "Div" and model.constant(node.inputs[1]) is None
        return node is not start and (divides or node.op_type in ("Atanh", "Log") or _inverts(model, node))

    nodes = _ways(model, start, has_pole, steps)
    inverses = (node for node in nodes if _inverts(model, node))
    return nodes + [r for node in inverses for r in model.readers_past_movers(node) if r.op_type == "Mul"]


def _guards(stats: TensorStats) -> Iterator[Risk]:
    """Constants that keep a value off 0 or off 1, and that FP16 rounds to just that."""
    model = stats.model
    for node in model.nodes.values():
        if node.op_type in (
            "Add",
            "Clip",
            "Max",
            "Min",
            "Sub",
            "Sum",
            "Where",
        ) and not model.varying.isdisjoint(node.inputs):
            sizes = [stats.peak.get(name, 0.0) for name in node.inputs if name not in model.varying]
            if any(
                0 < size <= FP16.smallest / 2 or 0 < abs(size - 1) <= FP16.spacing(min(size, 1)) / 2
                for size in sizes
            ):
                yield Fault.GUARD, _to_a_pole(model, node)
            elif any(0 < size < 1 / FP16.largest for size in sizes):
                # It survives, but its inverse does not.
                nodes = _to_a_pole(model, node, steps=1)
                yield Fault.GUARD, nodes * any(each.op_type == "Reciprocal" for each in nodes)


def _exponentials(stats: TensorStats) -> Iterator[Risk]:
    """The usual headroom is next to none for these: they would overflow if their input doubled."""
    model = stats.model
    for node in model.nodes.values():
        if (
            node.op_type == "Exp"
            and node.outputs[0] in model.varying
            and stats.peak_of(node.outputs) ** 2 > FP16.largest
        ):
            yield Fault.EXPONENTIAL, _to_a_pole(model, node) or [node, *model.readers_past_movers(node)]


def _phases(model: Model) -> Iterator[Risk]:
    """From an integer that may be large, such as a position, to the Sin or Cos of a multiple of it."""
    measuring = (n for n in model.nodes.values() if n.has(Trait.MEASURES) and n.inputs[0] in model.varying)
    unbounded = model.varying | values_after(model, measuring if dynamic_inputs(model) else ())
    for node in (node for node in model.nodes.values() if node.op_type in ("Sin", "Cos")):
        nodes, counts = [node], False
        for each in nodes:
            for maker in model.feeders(each):
                if maker.op_type == "Range" or (
                    maker.op_type == "Cast" and maker.inputs[0] not in model.floats
                ):
                    counts |= maker.outputs[0] in model.floats and maker.outputs[0] in unbounded
                elif maker not in nodes and _scales_counts(model, maker):
                    nodes.append(maker)
        # A float input that is only scaled on its way there is a time or a place too.
        is_scaled = any(each.op_type in ("Div", "Einsum", "MatMul", "Mul") for each in nodes)
        read = [name for each in nodes for name in each.inputs if name in model.varying]
        makers = [model.producer.get(name) for name in read]
        if counts or (is_scaled and read and all(maker is None or maker in nodes for maker in makers)):
            yield Fault.PHASE, nodes


def _scales_counts(model: Model, node: Node) -> bool:
    """A product counts only as an outer product with frequencies, never as a layer with weights."""
    if node.op_type in ("MatMul", "Einsum"):
        return all(
            (weights := model.constant(name)) is None or weights.size == max(weights.shape, default=1)
            for name in node.inputs
        )
    return node.kind is Kind.MOVE or node.op_type in (*_SCALING, "Mod")


def tail_of(model: Model, values: Iterable[str]) -> list[Node]:
    """The last few nodes before these values, as far back as they work on each value by itself."""
    pending = [(model.producer[name], 0) for name in values if name in model.producer]
    tail: dict[Node, None] = {}
    for node, depth in pending:
        moves = node.kind is Kind.MOVE or node.op_type == "TopK"
        if (
            node not in tail
            and depth < _LONGEST_TAIL
            and (moves or node.op_type in (*_SCALING, *_ACTIVATIONS))
        ):
            tail[node] = None
            read = set(node.inputs) & model.varying & model.floats
            pending += [(model.producer[n], depth + (not moves)) for n in sorted(read) if n in model.producer]
    return list(tail)


def _tails(stats: TensorStats, scores: Collection[str], state: Collection[str]) -> Iterator[Risk]:
    """An output is FP32 in any case, so its last steps cost next to nothing in FP32."""
    model = stats.model
    ranked = [node.inputs[RANKING[node.op_type]] for node in model.nodes.values() if node.op_type in RANKING]
    tail = set(tail_of(model, [*(name for name in model.graph.outputs if name not in state), *ranked]))

    def onward(node: Node) -> list[Node]:
        nodes = [node]
        for each in nodes:
            nodes += [
                r for r in model.readers(each) if r not in nodes and (r in tail or r.op_type in RANKING)
            ]
        return nodes

    for name in (name for name in scores if stats.peak.get(name, 0) > _SATURATED):
        nodes = tail_of(model, [name])
        if any(node.op_type in ("Erf", "Exp", "Softsign", "Tanh") for node in nodes):
            yield Fault.SATURATED, nodes
    for node in model.in_order(node.id for node in tail):
        fixed, varied = (
            stats.peak_of([n for n in node.inputs if (n in model.varying) == side]) for side in (False, True)
        )
        # One that only weighs other values, as in SiLU, gives no scores.
        weighed = (
            n for r in model.readers(node) if r.op_type == "Mul" for n in r.inputs if n in model.varying
        )
        is_score = node.op_type in ("Sigmoid", "Softmax") and stats.peak_of(list(weighed)) <= 1
        if is_score and stats.peak_of(node.outputs) > _SATURATED:
            before = (n for n in tail_of(model, node.inputs) if not model.varying.issuperset(n.inputs))
            yield Fault.SATURATED, [*(n for n in before if not n.has(Trait.MOVES)), *onward(node)]
        elif node.op_type in ("Add", "Sub", "Sum") and 0 < _LARGE_BIAS * varied < fixed <= FP16.largest:
            yield Fault.BIAS, onward(node)
