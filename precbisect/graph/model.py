"""A loaded model: the skeleton, its weights, and an index of its nodes and values."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from precbisect.common.formats import Format
from precbisect.common.signature import Array
from precbisect.graph import ops, protos
from precbisect.graph.ops import Trait
from precbisect.graph.origins import module_path, source_line
from precbisect.graph.protos import Weights
from precbisect.graph.schemas import (
    FLOAT,
    STANDARD_DOMAINS,
    Kind,
    Slots,
    allows,
    element_type,
    infer_types,
    opsets_of,
    slots_of,
)
from precbisect.plan.schema import ModelIdentity

T = TypeVar("T")


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    id: str
    op_type: str
    # The place in execution order, and that of the main-graph node which holds it.
    order: int
    top: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Values of enclosing graphs that its subgraphs read.
    captured: tuple[str, ...]
    subgraphs: dict[str, "Graph"]
    kind: Kind
    low_inputs: tuple[int, ...]
    low_outputs: tuple[int, ...]
    proto: NodeProto

    @property
    def module(self) -> str | None:
        return module_path(self.proto)

    @property
    def line(self) -> str | None:
        return source_line(self.proto)

    @property
    def is_random(self) -> bool:
        # A Dropout draws only if its third input can put it in training mode.
        return self.has(Trait.RANDOM) or (self.op_type == "Dropout" and any(self.inputs[2:]))

    def has(self, trait: Trait) -> bool:
        return not self.proto.domain and ops.has(self.op_type, trait)

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Constant nodes are not steps; their values are in `Model.constants`.
    nodes: tuple[Node, ...]
    # For each node, the values that nothing needs after it.
    spent: tuple[tuple[str, ...], ...]
    captured: tuple[str, ...]


class QuantizedInput(NamedTuple):
    node: str
    slot: int
    scale: Array
    # Of the scale, if it has several values.
    axis: int


class Model:
    """Read-only. Node names are unique ids and value names are unique, across subgraphs too."""

    def __init__(
        self,
        identity: ModelIdentity,
        proto: ModelProto,
        weights: Weights,
        files: Iterable[Path] = (),
        with_fp64: "Model | None" = None,
        quantized_inputs: tuple[QuantizedInput, ...] = (),
    ) -> None:
        # Where the file had Q/DQ nodes, which this graph lacks.
        self.quantized_inputs = quantized_inputs
        # What it was read from, and so must never be written to.
        self.files = tuple(files)
        # The model that this one was narrowed from. The right answers are its own.
        self.with_fp64 = with_fp64
        self.identity = identity
        self.proto = proto
        self.weights = weights
        self.types = infer_types(proto)
        self.floats = frozenset(name for name, t in self.types.items() if t.tensor_type.elem_type == FLOAT)
        self.constants: dict[str, Array] = {}
        self.nodes: dict[str, Node] = {}
        self.producer: dict[str, Node] = {}
        self.consumers: defaultdict[str, list[Node]] = defaultdict(list)
        # Outputs of the main graph and of subgraphs. They keep their types.
        self.boundary: set[str] = set()
        self._opsets = opsets_of(proto)
        self.graph = self._index(proto.graph, None)
        self.live = self._live_nodes()
        self.pinnable = frozenset(node.id for node in self.nodes.values() if node.kind is Kind.COMPUTE)
        self._cache: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.identity, self.proto, self.weights)

    def cached(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(self, *arguments)`, worked out once and kept for as long as this model lives."""
        key = (function, *arguments)
        if key not in self._cache:
            # Of two threads that get here at once, both must return the same object.
            self._cache.setdefault(key, function(self, *arguments))
        result: T = self._cache[key]
        return result

    def _index(self, graph: GraphProto, top: int | None) -> Graph:
        self.constants.update({t.name: protos.array_of(t, self.weights) for t in graph.initializer})
        nodes: list[Node] = []
        for proto in graph.node:
            if (value := self._constant_value(proto)) is not None:
                self.constants[proto.output[0]] = value
            else:
                nodes.append(self._add(proto, len(nodes) if top is None else top))
        inputs, outputs = tuple(i.name for i in graph.input), tuple(o.name for o in graph.output)
        self.boundary.update(outputs)

        own = {*inputs, *(name for node in nodes for name in node.outputs)}
        last_use = {name: at for at, n in enumerate(nodes) for name in (*n.inputs, *n.captured, *n.outputs)}
        spent: list[list[str]] = [[] for _ in nodes]
        for name in last_use.keys() & own - {"", *outputs}:
            spent[last_use[name]].append(name)
        local = own | {t.name for t in graph.initializer} | {name for n in graph.node for name in n.output}
        captured = tuple(name for name in dict.fromkeys((*last_use, *outputs)) if name and name not in local)
        return Graph(inputs, outputs, tuple(nodes), tuple(map(tuple, spent)), captured)

    def _add(self, proto: NodeProto, top: int) -> Node:
        subgraphs = {name: self._index(inner, top) for name, inner in protos.subgraphs(proto)}
        slots = slots_of(proto, self._opsets, self.types)
        node = Node(
            id=proto.name,
            op_type=proto.op_type,
            order=len(self.nodes),
            top=top,
            inputs=tuple(proto.input),
            outputs=tuple(proto.output),
            captured=tuple(dict.fromkeys(name for inner in subgraphs.values() for name in inner.captured)),
            subgraphs=subgraphs,
            kind=slots.kind,
            low_inputs=slots.inputs,
            low_outputs=slots.outputs,
            proto=proto,
        )
        self.nodes[node.id] = node
        self.producer.update(dict.fromkeys(filter(None, node.outputs), node))
        for name in dict.fromkeys(filter(None, node.inputs)):
            self.consumers[name].append(node)
        return node

    def _constant_value(self, proto: NodeProto) -> Array | None:
        if proto.op_type != "Constant" or proto.domain or len(proto.attribute) != 1:
            return None
        value = helper.get_attribute_value(proto.attribute[0])
        if isinstance(value, TensorProto):
            return protos.array_of(value, self.weights)
        if proto.attribute[0].name in ("value_float", "value_floats"):
            return np.array(value, np.float32)
        return None

    def _live_nodes(self) -> frozenset[str]:
        """The nodes that some output depends on."""
        needed, live = set(self.graph.outputs), set()
        for node in reversed(self.nodes.values()):
            if not needed.isdisjoint(node.outputs):
                live.add(node.id)
                needed.update(node.inputs, *(inner.outputs for inner in node.subgraphs.values()))
        return frozenset(live)

    @property
    def opset(self) -> int:
        """That of the standard ops."""
        return max(self._opsets[domain] for domain in STANDARD_DOMAINS if domain in self._opsets)

    @property
    def value_names(self) -> set[str]:
        return {*self.types, *self.constants, *self.producer}

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.constants.values())

    @cached_property
    def varying(self) -> frozenset[str]:
        """The values that depend on a graph's input values. A builder folds the others."""
        varying = {
            name
            for graph in protos.all_graphs(self.proto.graph)
            for info in graph.input
            if (name := info.name)
        }
        varying -= self.constants.keys()
        for node in self.nodes.values():
            if node.is_random or (
                node.kind is not Kind.MEASURE and varying.intersection(node.inputs + node.captured)
            ):
                varying.update(node.outputs)
        return frozenset(varying - {""})

    def origin(self, value: str) -> str:
        """The value that this one is a plain copy of, or itself."""
        while (node := self.producer.get(value)) and node.op_type in ("Identity", "Cast"):
            if node.op_type == "Cast" and not self.floats.issuperset((value, node.inputs[0])):
                break
            value = node.inputs[0]
        return value

    def constant(self, value: str) -> Array | None:
        return self.constants.get(self.origin(value))

    def shape_of(self, value: str) -> tuple[int | None, ...] | None:
        """As far as the graph shows it."""
        if value not in self.types or not (declared := self.types[value].tensor_type).HasField("shape"):
            return None
        return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)

    def type_name(self, value: str) -> str:
        return TensorProto.DataType.Name(element_type(self.types, value))

    def allows(self, node: Node, low_format: Format) -> bool:
        """Whether the node is valid ONNX in this format, at this model's opset."""
        return allows(
            node.proto, self._opsets, Slots(node.kind, node.low_inputs, node.low_outputs), low_format
        )

    def is_arithmetic(self, node: Node) -> bool:
        """Whether the node counts in the published figures: it has a float output and is no plumbing."""
        return not node.has(Trait.PLUMBING) and not self.floats.isdisjoint(node.outputs)

    def in_order(self, ids: Iterable[str]) -> list[Node]:
        return sorted((self.nodes[name] for name in ids), key=lambda node: node.order)

    def feeders(self, node: Node) -> list[Node]:
        """The nodes whose results this one reads. For control flow, those that end its bodies too."""
        names = (*node.inputs, *(name for inner in node.subgraphs.values() for name in inner.outputs))
        return list(dict.fromkeys(self.producer[name] for name in names if name in self.producer))

    def readers(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(reader for name in node.outputs for reader in self.consumers.get(name, ())))

    def readers_past_movers(self, node: Node) -> list[Node]:
        readers = self.readers(node)
        for reader in readers:
            if reader.kind is Kind.MOVE:
                readers += [other for other in self.readers(reader) if other not in readers]
        return [reader for reader in readers if reader.kind is not Kind.MOVE]

    def downstream(self, node: Node) -> set[str]:
        """The nodes that depend on this one."""
        found: set[str] = set()
        pending = [node]
        for current in pending:
            fresh = [reader for reader in self.readers(current) if reader.id not in found]
            found.update(reader.id for reader in fresh)
            pending += fresh
        return found

    def foreign_nodes(self) -> list[Node]:
        """The main graph's nodes that are neither standard ops nor local functions."""
        local = {function.name for function in self.proto.functions}
        unknown = (node for node in self.graph.nodes if not defs.has(node.op_type, node.proto.domain))
        return [node for node in unknown if node.op_type not in local]
