"""The two hashes by which a plan knows its model.

Saved plans hold them, so what goes into them must never change. They leave out what tools change in
passing: the order of nodes, initializers and attributes, metadata, declared shapes, and where and in
which field a tensor's data is stored.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from precbisect.graph import protos
from precbisect.graph.protos import Weights


def graph_hash(skeleton: ModelProto) -> str:
    return _Hasher(lambda tensor: "").model(skeleton)


def full_hash(skeleton: ModelProto, weights: Weights) -> str:
    def content(tensor: TensorProto) -> str:
        if tensor.data_type == TensorProto.STRING:
            return _digest([text.hex() for text in tensor.string_data])
        if protos.is_detached(tensor):
            data = protos.array_of(tensor, weights).reshape(-1).view(np.uint8).data
            return hashlib.sha256(data).hexdigest()
        return hashlib.sha256(ir.serde.deserialize_tensor(tensor).tobytes()).hexdigest()

    return _Hasher(content).model(skeleton)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Hasher:
    def __init__(self, content: Callable[[TensorProto], str]) -> None:
        self._content = content

    def model(self, model: ModelProto) -> str:
        used = {_domain(node.domain) for node in protos.nodes_with_functions(model)}
        opsets = {(_domain(entry.domain), entry.version) for entry in model.opset_import}
        functions = [
            _digest(
                *(f.domain, f.name, f.overload, list(f.input), list(f.output)),
                *(self._attributes(f.attribute_proto), self._nodes(f.node)),
            )
            for f in model.functions
        ]
        return _digest(self._graph(model.graph), sorted(functions), sorted(o for o in opsets if o[0] in used))

    def _graph(self, graph: GraphProto) -> str:
        initializers = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        inputs = [info.name for info in graph.input if info.name not in initializers]
        outputs = [info.name for info in graph.output]
        return _digest(inputs, outputs, sorted(initializers.items()), self._nodes(graph.node))

    def _nodes(self, nodes: Iterable[NodeProto]) -> list[str]:
        return sorted(
            _digest(
                *(_domain(node.domain), node.op_type, node.overload, node.name),
                *(list(node.input), list(node.output), self._attributes(node.attribute)),
            )
            for node in nodes
        )

    def _attributes(self, attributes: Iterable[AttributeProto]) -> list[str]:
        return sorted(
            _digest(
                *(a.name, a.ref_attr_name, [a.i, *a.ints], [value.hex() for value in (a.f, *a.floats)]),
                [text.hex() for text in (a.s, *a.strings)],
                self._tensor(a.t) if a.t.data_type else "",
                self._graph(a.g) if a.HasField("g") else "",
            )
            for a in attributes
        )

    def _tensor(self, tensor: TensorProto) -> str:
        return _digest(tensor.data_type, list(tensor.dims), self._content(tensor))
