"""Rewrites of a model. Each returns a new skeleton with its weights, and leaves the model alone."""

from collections.abc import Iterable

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from precbisect.common.formats import LOW_TYPE, narrow
from precbisect.graph import protos
from precbisect.graph.importers import RECURRENT, importer_of
from precbisect.graph.model import Model
from precbisect.graph.protos import NameSource, Weights
from precbisect.graph.schemas import FLOAT, Kind, element_type
from precbisect.precision.typing_rules import Typing


def source_graph(model: Model, exposed: Iterable[str] = ()) -> tuple[ModelProto, Weights]:
    """The FP32 model, with the `exposed` tensors of the main graph as extra outputs."""
    proto = protos.copy_of(model.proto)
    for name in (name for name in exposed if name not in model.graph.outputs):
        # A plugin's output may have no declared type.
        dtype = element_type(model.types, name) or FLOAT
        proto.graph.output.append(helper.make_tensor_value_info(name, dtype, None))
    return proto, model.weights


def typed_graph(model: Model, typing: Typing, exposed: Iterable[str] = ()) -> tuple[ModelProto, Weights]:
    """The model with the typing spelled out in Casts. Every graph keeps its input and output types."""
    proto, weights = source_graph(model, exposed)
    rewrite = _Rewrite(model, typing, proto, dict(weights))
    rewrite.visit(proto.graph)
    return proto, rewrite.weights


class _Rewrite:
    def __init__(self, model: Model, typing: Typing, proto: ModelProto, weights: Weights) -> None:
        self.model, self.typing, self.weights = model, typing, weights
        graphs = protos.all_graphs(proto.graph)
        nodes = [node for graph in graphs for node in graph.node]
        self._node_names = NameSource(node.name for node in nodes)
        self._value_names = NameSource({*model.types, *model.constants, *model.producer})
        self._outputs = {info.name for graph in graphs for info in graph.output}
        self._inputs = {info.name for graph in graphs for info in graph.input}
        self._needs_low: set[str] = set()
        self._needs_high = set(self._outputs)
        for node in model.nodes.values():
            for slot, value in enumerate(node.inputs):
                wish = self._wish(node.id, slot)
                if wish is not None:
                    (self._needs_low if wish else self._needs_high).add(value)
        # The name under which each value is found in the low format (True) and as authored (False).
        self._names: dict[tuple[str, bool], str] = {}
        self._retyped: set[str] = set()
        self._cast_results: set[str] = set()

    def _wish(self, node_id: str, slot: int) -> bool | None:
        """Whether this input must be in the low format. None if either will do."""
        node = self.model.nodes[node_id]
        if node.kind in (Kind.READ, Kind.MEASURE) and node.inputs[slot] not in self.model.constants:
            return None
        return node_id in self.typing.low_nodes and slot in node.low_inputs

    def visit(self, graph: GraphProto) -> None:
        body: list[NodeProto] = []
        for tensor in graph.initializer:
            self._narrow_constant(tensor.name, tensor)
        for value in dict.fromkeys([*(i.name for i in graph.input), *(t.name for t in graph.initializer)]):
            body += self._offer(value)
        for original in graph.node:
            node = NodeProto()
            node.CopyFrom(original)
            if node.name in self.model.nodes:
                self._rewire(node)
                if node.op_type in RECURRENT and not node.domain and node.input[0] in self._cast_results:
                    body.append(self._step_before(node))
                *before, node = self._between_casts(node)
                body += before
            elif node.attribute[0].HasField("t"):
                self._narrow_constant(node.output[0], node.attribute[0].t)
            body.append(node)
            for slot, value in enumerate(original.output):
                body += self._offer(value)
                if value in self.typing.low_values:
                    node.output[slot] = self._names[value, True]
        del graph.node[:]
        graph.node.extend(body)
        for info in graph.value_info:
            if info.name in self._retyped and info.type.tensor_type.elem_type:
                info.type.tensor_type.elem_type = LOW_TYPE
        self._declare_foreign_outputs(graph)

    def _declare_foreign_outputs(self, graph: GraphProto) -> None:
        """With no schema, a result's type follows from its readers, and a Cast in between hides those."""
        declared = {info.name for info in (*graph.value_info, *graph.output)}
        foreign = (node for node in graph.node if not defs.has(node.op_type, node.domain))
        for name in (name for node in foreign for name in node.output if name not in declared):
            if dtype := element_type(self.model.types, name):
                graph.value_info.append(helper.make_tensor_value_info(name, dtype, None))

    def _rewire(self, node: NodeProto) -> None:
        reads_low = False
        for slot, value in enumerate(node.input):
            wish = self._wish(node.name, slot)
            low = value in self.typing.low_values if wish is None else wish
            node.input[slot] = self._names.get((value, low), value)
            reads_low |= low or element_type(self.model.types, value) == LOW_TYPE
        if node.op_type == "Cast" and not node.domain:
            to = next(attribute for attribute in node.attribute if attribute.name == "to")
            if node.name in self.typing.low_nodes:
                to.i = LOW_TYPE
            if reads_low and to.i == LOW_TYPE:
                # ONNX Runtime 1.23 cannot load a Cast from FP16 to FP16 on the CPU.
                node.op_type = "Identity"
                del node.attribute[:]
        for _, inner in protos.subgraphs(node):
            self.visit(inner)

    def _step_before(self, node: NodeProto) -> NodeProto:
        """TensorRT-RTX fails to build a loop over a Cast's result. Unlike an Identity, this stays."""
        source = node.input[0]
        result = node.input[0] = self._value_names.claim(f"{source}__same")
        return helper.make_node("Max", [source, source], [result], self._node_names.claim(f"{result}__max"))

    def _between_casts(self, proto: NodeProto) -> list[NodeProto]:
        """The node alone or, if it must compute in FP32 on its low tensors, with the Casts for that."""
        node = self.model.nodes[proto.name]
        if node.id not in self.typing.low_nodes or not importer_of(node).needs_casts(node):
            return [proto]
        wide = {name: self._value_names.claim(f"{name}__widened") for name in dict.fromkeys(proto.input)}
        proto.input[:] = [wide[name] for name in proto.input]
        nodes = [*(self._cast(name, result, FLOAT) for name, result in wide.items()), proto]
        if node.low_outputs:
            proto.output[0] = self._value_names.claim(f"{node.outputs[0]}__unrounded")
            nodes.append(self._cast(proto.output[0], node.outputs[0], LOW_TYPE))
        return nodes

    def _narrow_constant(self, value: str, tensor: TensorProto) -> None:
        """Store a constant in the low format if nothing needs more. Otherwise the builder folds a Cast."""
        if value in self._needs_low and value not in self._needs_high and value not in self._inputs:
            tensor.data_type = LOW_TYPE
            protos.store(tensor, np.asarray(narrow(self.model.constants[value])), self.weights, "fp16")
            self._retyped.add(value)

    def _offer(self, value: str) -> list[NodeProto]:
        """The Cast, if one is needed, that offers a new value in its other type."""
        if value in self.typing.low_values:
            if value in self._outputs:
                low = self._names[value, True] = self._value_names.claim(f"{value}__fp16")
                return [self._cast(low, value, FLOAT)]
            self._retyped.add(value)
            self._names[value, True] = value
            if value in self._needs_high:
                high = self._names[value, False] = self._value_names.claim(f"{value}__fp32")
                return [self._cast(value, high, FLOAT)]
        elif value in self._needs_low and value not in self._retyped:
            low = self._names[value, True] = self._value_names.claim(f"{value}__fp16")
            return [self._cast(value, low, LOW_TYPE)]
        return []

    def _cast(self, source: str, result: str, to: int) -> NodeProto:
        self._cast_results.add(result)
        return helper.make_node("Cast", [source], [result], self._node_names.claim(f"{result}__cast"), to=to)
