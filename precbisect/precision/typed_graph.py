"""The graphs that a runtime is given. Each is a new skeleton with its weights; the model is left alone."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from precbisect.common.formats import FP16, FP32, Format
from precbisect.graph import protos
from precbisect.graph.importers import RECURRENT, importer_of
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import LazyWeights, NameSource, Weights
from precbisect.graph.schemas import FLOAT, Kind, element_type
from precbisect.precision.qdq import insert_qdq
from precbisect.precision.quantization import Quantization
from precbisect.precision.typing_rules import Typing


def source_graph(
    model: Model, exposed: Iterable[str] = (), quantization: Quantization | None = None
) -> tuple[ModelProto, Weights]:
    """The FP32 model with any Q/DQ nodes, and the main graph's `exposed` tensors as extra outputs."""
    proto = protos.copy_of(model.proto)
    for name in (name for name in exposed if name not in model.graph.outputs):
        # A plugin's output may have no declared type.
        dtype = element_type(model.types, name) or FLOAT
        proto.graph.output.append(helper.make_tensor_value_info(name, dtype, None))
    if quantization:
        insert_qdq(proto, model, quantization)
    return proto, model.weights


def typed_graph(model: Model, typing: Typing, exposed: Iterable[str] = ()) -> tuple[ModelProto, Weights]:
    """The model with the typing spelled out in Casts. Every graph keeps its input and output types."""
    proto, weights = source_graph(model, exposed)
    writer = _CastWriter(model, typing, proto, LazyWeights(weights))
    writer.visit(proto.graph)
    if typing.quantization:
        insert_qdq(proto, model, typing.quantization)
    return proto, writer.weights


class _CastWriter:
    """Here FP32 also stands for the authored type of a value that is no float."""

    def __init__(self, model: Model, typing: Typing, proto: ModelProto, weights: LazyWeights) -> None:
        self.model, self.typing, self.weights = model, typing, weights
        graphs = protos.all_graphs(proto.graph)
        nodes = [node for graph in graphs for node in graph.node]
        self._node_names = NameSource(node.name for node in nodes)
        self._value_names = NameSource(model.value_names)
        self._outputs = {info.name for graph in graphs for info in graph.output}
        self._inputs = {info.name for graph in graphs for info in graph.input}
        # The formats in which each value is read.
        self._needed = defaultdict[str, set[Format]](set, {name: {FP32} for name in self._outputs})
        for node in model.nodes.values():
            for slot, value in enumerate(node.inputs):
                self._needed[value].add(self._input_format(node, slot))
        # The name under which a value is found in a format, where that is not the value's own.
        self._names: dict[tuple[str, Format], str] = {}
        # The values whose own names have another format than the author's.
        self._retyped: dict[str, Format] = {}
        self._cast_results: set[str] = set()

    def _input_format(self, node: Node, slot: int) -> Format:
        value = node.inputs[slot]
        if node.kind in (Kind.READ, Kind.MEASURE):
            return self.typing.value_format(value)
        return self.typing.node_format(node.id) if slot in node.low_inputs else FP32

    def visit(self, graph: GraphProto) -> None:
        body: list[NodeProto] = []
        for tensor in graph.initializer:
            self._convert_constant(tensor.name, tensor)
        for value in dict.fromkeys([*(i.name for i in graph.input), *(t.name for t in graph.initializer)]):
            body += self._casts_after(value)
        for original in graph.node:
            node = NodeProto()
            node.CopyFrom(original)
            if node.name in self.model.nodes:
                self._rewire(node)
                if node.op_type in RECURRENT and not node.domain and node.input[0] in self._cast_results:
                    body.append(self._copy_before(node))
                *before, node = self._between_casts(node)
                body += before
            elif node.attribute[0].HasField("t"):
                self._convert_constant(node.output[0], node.attribute[0].t)
            body.append(node)
            for slot, value in enumerate(original.output):
                body += self._casts_after(value)
                node.output[slot] = self._name_in(value, self.typing.value_format(value))
        del graph.node[:]
        graph.node.extend(body)
        for info in graph.value_info:
            if info.name in self._retyped and info.type.tensor_type.elem_type:
                info.type.tensor_type.elem_type = self._retyped[info.name].onnx_type
        self._declare_foreign_outputs(graph)

    def _declare_foreign_outputs(self, graph: GraphProto) -> None:
        """With no schema, a result's type follows from its readers, and a Cast in between hides those."""
        declared = {info.name for info in (*graph.value_info, *graph.output)}
        foreign = (node for node in graph.node if not defs.has(node.op_type, node.domain))
        for name in (name for node in foreign for name in node.output if name not in declared):
            if dtype := element_type(self.model.types, name):
                graph.value_info.append(helper.make_tensor_value_info(name, dtype, None))

    def _name_in(self, value: str, number_format: Format) -> str:
        return self._names.get((value, number_format), value)

    def _rewire(self, proto: NodeProto) -> None:
        node = self.model.nodes[proto.name]
        formats = [self._input_format(node, slot) for slot in range(len(node.inputs))]
        proto.input[:] = map(self._name_in, node.inputs, formats)
        if node.op_type == "Cast" and not proto.domain:
            to = next(attribute for attribute in proto.attribute if attribute.name == "to")
            if node.id in self.typing.low_nodes:
                to.i = self.typing.node_format(node.id).onnx_type
            reads_fp16 = FP16 in formats or element_type(self.model.types, node.inputs[0]) == FP16.onnx_type
            if reads_fp16 and to.i == FP16.onnx_type:
                # ONNX Runtime 1.23 cannot load a Cast from FP16 to FP16 on the CPU.
                proto.op_type = "Identity"
                del proto.attribute[:]
        for _, inner in protos.subgraphs(proto):
            self.visit(inner)

    def _copy_before(self, node: NodeProto) -> NodeProto:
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
        nodes = [*(self._cast(name, result, FP32) for name, result in wide.items()), proto]
        if node.low_outputs:
            proto.output[0] = self._value_names.claim(f"{node.outputs[0]}__unrounded")
            nodes.append(self._cast(proto.output[0], node.outputs[0], self.typing.node_format(node.id)))
        return nodes

    def _convert_constant(self, value: str, tensor: TensorProto) -> None:
        """Store a constant in the format that its readers need. With several, the builder folds a Cast."""
        if len(self._needed[value]) == 1 and FP32 not in self._needed[value] and value not in self._inputs:
            (stored,) = self._needed[value]
            tensor.data_type = stored.onnx_type
            convert = partial(stored.cast, self.model.constants[value])
            if protos.is_detached(tensor) and protos.bytes_of(tensor) > protos.INLINE_BYTES:
                key = f"{protos.key_of(tensor)}:{stored.name.lower()}"
                self.weights.makers[key] = convert
                protos.point_at(tensor, location=key)
            else:
                protos.embed(tensor, convert())
            self._retyped[value] = stored

    def _casts_after(self, value: str) -> list[NodeProto]:
        """The Casts that give a new value the other formats in which it is read."""
        made = self._retyped.get(value) or self.typing.value_format(value)
        # A graph's output keeps both its name and its type.
        named = FP32 if value in self._outputs else made
        if named != FP32:
            self._retyped[value] = named
        for other in (self._needed[value] | {made}) - {named}:
            self._names[value, other] = self._value_names.claim(f"{value}__{other.name.lower()}")
        others = sorted(self._needed[value] - {made}, key=lambda other: other.name)
        return [self._cast(self._name_in(value, made), self._name_in(value, to), to) for to in others]

    def _cast(self, source: str, result: str, to: Format) -> NodeProto:
        self._cast_results.add(result)
        name = self._node_names.claim(f"{result}__cast")
        return helper.make_node("Cast", [source], [result], name, to=to.onnx_type)
