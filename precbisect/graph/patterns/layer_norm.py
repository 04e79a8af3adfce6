"""Split-up norms that compute exactly what LayerNormalization does.

Starting from a mean, each value that follows is given the term that it holds. That covers the spellings of
PyTorch, TensorFlow and JAX with one table.
"""

import heapq
from dataclasses import dataclass, replace

from precbisect.common.signature import Array
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

# Constant operands: a scalar by its value, "c" for any positive scalar, "w" for any at all.
_RULES = {
    ("ReduceMean", "x"): "mean",
    ("Sub", "x", "mean"): "centred",
    ("Pow", "centred", "2"): "square",
    ("Mul", "centred", "centred"): "square",
    ("ReduceMean", "square"): "variance",
    ("Pow", "x", "2"): "x^2",
    ("Mul", "x", "x"): "x^2",
    ("ReduceMean", "x^2"): "mean(x^2)",
    ("Pow", "mean", "2"): "mean^2",
    ("Mul", "mean", "mean"): "mean^2",
    ("Sub", "mean(x^2)", "mean^2"): "variance",
    ("Max", "variance", "0"): "variance",
    ("Relu", "variance"): "variance",
    ("Add", "variance", "c"): "shifted",
    ("Sqrt", "shifted"): "root",
    ("Pow", "shifted", "0.5"): "root",
    ("Pow", "shifted", "-0.5"): "inverse",
    ("Reciprocal", "root"): "inverse",
    ("Div", "1", "root"): "inverse",
    ("Div", "centred", "root"): "unit",
    ("Mul", "centred", "inverse"): "unit",
    ("Mul", "unit", "w"): "scaled",
    ("Mul", "inverse", "w"): "factor",
    ("Mul", "centred", "factor"): "scaled",
    ("Add", "scaled", "w"): "shifted and scaled",
    ("Mul", "x", "factor"): "x*factor",
    ("Mul", "mean", "factor"): "mean*factor",
    ("Sub", "w", "mean*factor"): "offset",
    ("Add", "x*factor", "offset"): "shifted and scaled",
    # Keras without a bias, and then without a gain.
    ("Neg", "mean"): "-mean",
    ("Mul", "-mean", "factor"): "-mean*factor",
    ("Add", "x*factor", "-mean*factor"): "scaled",
    ("Mul", "x", "inverse"): "x*inverse",
    ("Mul", "mean", "inverse"): "mean*inverse",
    ("Sub", "w", "mean*inverse"): "plain offset",
    ("Add", "x*inverse", "plain offset"): "shifted and scaled",
    ("Mul", "-mean", "inverse"): "-mean*inverse",
    ("Add", "x*inverse", "-mean*inverse"): "unit",
}
# tf2onnx writes a mean over all but the first two axes as a pooling.
_MEANS = ("ReduceMean", "GlobalAveragePool")
_COMMUTATIVE = ("Add", "Max", "Mul")
_RESULTS = ("unit", "scaled", "shifted and scaled")


@dataclass(frozen=True)
class LayerNorm:
    source: str
    # Negative, in rising order.
    axes: tuple[int, ...]
    # The nodes that it takes the place of. The last makes its result.
    nodes: tuple[Node, ...] = ()
    epsilon: float = 0.0
    gain: str | None = None
    bias: str | None = None
    # The lengths of `axes`.
    shape: tuple[int, ...] = ()

    @property
    def is_trailing(self) -> bool:
        return self.axes[0] == -len(self.axes)

    @property
    def means(self) -> list[Node]:
        """Of the values, and of their squares."""
        return [node for node in self.nodes if node.op_type in _MEANS]


def layer_norms(model: Model) -> list[LayerNorm]:
    found: list[LayerNorm] = []
    taken: set[Node] = set()
    for mean in (node for node in model.nodes.values() if node.op_type in _MEANS):
        source = model.origin(mean.inputs[0])
        axes = _axes(model, mean, source) if mean not in taken and source in model.floats else None
        if norm := axes and _match(model, LayerNorm(source, axes), mean):
            found.append(norm)
            taken.update(norm.nodes)
    return found


def _axes(model: Model, mean: Node, source: str) -> tuple[int, ...] | None:
    shape = model.shape_of(source)
    if mean.op_type == "GlobalAveragePool":
        return tuple(range(2 - len(shape), 0)) if shape else None
    given = model.constant(mean.inputs[1]) if any(mean.inputs[1:]) else mean.attribute("axes")
    if given is None or not len(given) or not mean.attribute("keepdims", 1):
        return None
    if shape is None and max(given) >= 0:
        return None
    return tuple(sorted(int(axis) if axis < 0 else int(axis) - len(shape or ()) for axis in given))


def _match(model: Model, start: LayerNorm, mean: Node) -> LayerNorm | None:
    """The longest norm with this mean that the rest of the graph sees only by its result."""
    terms: dict[str, tuple[str, LayerNorm]] = {start.source: ("x", start)}
    pending = [(node.order, node.id) for node in model.consumers[start.source]]
    heapq.heapify(pending)
    best = None
    while pending:
        node = model.nodes[heapq.heappop(pending)[1]]
        if node.outputs[0] in terms or not (step := _step(model, node, terms)):
            continue
        terms[node.outputs[0]] = step
        for reader in model.readers(node):
            heapq.heappush(pending, (reader.order, reader.id))
        if step[0] in _RESULTS and node.id in model.pinnable and mean in step[1].nodes:
            best = _complete(model, step[1]) or best
    return best


def _step(model: Model, node: Node, terms: dict[str, tuple[str, LayerNorm]]) -> tuple[str, LayerNorm] | None:
    known = [terms[name] for name in node.inputs if name in terms]
    norm = known[0][1]
    for _, other in known:
        if (other.epsilon and norm.epsilon not in (0.0, other.epsilon)) or (
            norm.gain and other.gain not in (None, norm.gain)
        ):
            return None
        norm = replace(
            norm,
            nodes=tuple(model.in_order({n.id for n in (*norm.nodes, *other.nodes, node)})),
            epsilon=norm.epsilon or other.epsilon,
            gain=norm.gain or other.gain,
            bias=norm.bias or other.bias,
        )
    if model.origin(node.outputs[0]) != node.outputs[0]:
        # A copy of the source belongs to whoever else reads it.
        return known[0] if known[0][0] == "x" else (known[0][0], norm)
    op_type, operands = (
        ("ReduceMean", node.inputs[:1]) if node.op_type in _MEANS else (node.op_type, node.inputs)
    )
    if node.proto.domain or (op_type == "ReduceMean" and _axes(model, node, norm.source) != norm.axes):
        return None
    constant = next((name for name in operands if name not in terms), "")
    value = model.constant(constant)
    for spelling in _spellings(value, len(model.shape_of(norm.source) or (1,))) if constant else [""]:
        key = tuple(terms[name][0] if name in terms else spelling for name in operands)
        orders = (key, key[::-1]) if op_type in _COMMUTATIVE else (key,)
        if not (term := next(filter(None, (_RULES.get((op_type, *order)) for order in orders)), None)):
            continue
        if spelling == "c" and value is not None:
            norm = replace(norm, epsilon=float(value.item()))
        elif spelling == "w":
            name = model.origin(constant)
            norm = replace(norm, gain=name) if op_type == "Mul" else replace(norm, bias=name)
        return term, norm
    return None


def _spellings(value: Array | None, rank: int) -> list[str]:
    """What the table may call a constant. A scalar with more axes than the source would add to its rank."""
    if value is None:
        return []
    if value.size != 1 or value.ndim > rank:
        return ["w"]
    return [f"{value.item():.9g}", *["c"] * (value.item() > 0), "w"]


def _complete(model: Model, norm: LayerNorm) -> LayerNorm | None:
    """With its shape, if that is known and the gain and bias have it."""
    inner = [name for node in norm.nodes[:-1] for name in node.outputs]
    readers = (reader for name in inner for reader in model.consumers[name] if not reader.has(Trait.MEASURES))
    if not set(readers) <= set(norm.nodes) or model.boundary.intersection(inner):
        return None
    weights = [model.constants[name].shape for name in (norm.gain, norm.bias) if name]
    declared, count = model.shape_of(norm.source) or (), len(norm.axes)
    lengths = [declared[axis] if -axis <= len(declared) else None for axis in norm.axes]
    if weights and not all(lengths) and min(weights[0][-count:], default=0) > 1:
        lengths = list(weights[0][-count:])
    shape = tuple(filter(None, lengths))
    fits = all(
        norm.is_trailing and len(w) <= max(len(declared), count) and w == (1,) * (len(w) - count) + shape
        for w in weights
    )
    return replace(norm, shape=shape) if len(shape) == count and fits else None
