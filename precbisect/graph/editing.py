"""Changing a model's graph. Nodes that stay keep their ids, so that pins still find them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, NodeProto, TensorProto, defs, helper, numpy_helper, version_converter
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precbisect.common.signature import Array
from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.model import Model, Node
from precbisect.graph.opsets import keep_meanings, unproved_resize
from precbisect.graph.protos import NameSource

_FOLLOWS = "precbisect.pinned_with"
_ALWAYS = "precbisect.always_fp32"
# From this opset on, the reductions take their axes as an input.
_AXES_AS_INPUT = 18
# From this one on, Slice takes its bounds as inputs, and a negative axis.
SLICE_OPSET = 11
_STANDARD_DOMAINS = ("", "ai.onnx")
# The opset converter replaces these deprecated ops with new nodes.
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}


class RewriteNotApplicable(ModelError):
    """A rewrite does not fit the graph that it is applied to."""


def stands_for(node: Node) -> frozenset[str]:
    """The authored nodes whose pins hold this node in FP32."""
    listed = (json.loads(entry.value) for entry in node.proto.metadata_props if entry.key == _FOLLOWS)
    return frozenset([node.id]).union(*listed)


def is_always_fp32(node: Node) -> bool:
    return any(entry.key == _ALWAYS for entry in node.proto.metadata_props)


def find_node(model: Model, name: str, *op_types: str) -> Node:
    node = model.nodes.get(name)
    if node is None or (op_types and node.op_type not in op_types):
        raise RewriteNotApplicable(f"the model has no {' or '.join(op_types) or 'node'} called '{name}'")
    return node


class Editor:
    """Works on a copy. New nodes may come in any order, and whatever they make needless is dropped."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.proto, self._weights = protos.copy_of(model.proto), dict(model.weights)
        graphs = protos.all_graphs(self.proto.graph)
        self._places = {node.name: (graph, node) for graph in graphs for node in graph.node}
        self._tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for _, node in self._places.values():
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._tensors[node.output[0]] = node.attribute[0].t
        self._node_names = NameSource(self._places)
        self.value_names = NameSource({*model.types, *model.constants, *model.producer})
        self._changed: dict[tuple[str, str], str] = {}

    def node(self, node: Node) -> NodeProto:
        """The copy, to change at will."""
        return self._places[node.id][1]

    def set_attribute(self, node: Node, name: str, value: Any) -> None:
        attributes = self.node(node).attribute
        kept = [attribute for attribute in attributes if attribute.name != name]
        del attributes[:]
        attributes.extend([*kept, helper.make_attribute(name, value)])

    def constant(self, name: str, value: Any, dtype: type[np.generic] = np.float32) -> str:
        tensor = numpy_helper.from_array(np.asarray(value, dtype), self.value_names.claim(name))
        self.proto.graph.initializer.append(tensor)
        return tensor.name

    def changed_constant(self, name: str, change: str, function: Callable[[Array], Array]) -> str:
        """A copy, since others may read the original. `change` names what `function` does."""
        if (name, change) not in self._changed:
            values, tensor = np.asarray(function(self.model.constants[name]), np.float32), TensorProto()
            tensor.CopyFrom(self._tensors.get(name) or numpy_helper.from_array(values))
            tensor.name = self._changed[name, change] = self.value_names.claim(f"{name}__{change}")
            del tensor.dims[:]
            tensor.dims.extend(values.shape)
            protos.store(tensor, values, self._weights, change)
            self.proto.graph.initializer.append(tensor)
        return self._changed[name, change]

    def add(
        self,
        op_type: str,
        inputs: Sequence[str],
        beside: Node,
        label: str,
        *,
        pinned_with: Iterable[Node] | None = (),
        output: str | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node to the graph that holds `beside`. If `pinned_with` is None, it is always in FP32."""
        name = self._node_names.claim(f"{beside.id}__{label}")
        if "axes" in attributes and opset_of(self.model) >= _AXES_AS_INPUT:
            inputs = [*inputs, self.constant(f"{name}_axes", attributes.pop("axes"), np.int64)]
        node = helper.make_node(
            op_type, inputs, [output or self.value_names.claim(f"{name}_output")], name, **attributes
        )
        self._mark(node, pinned_with)
        self._graph_of(beside).node.append(node)
        return node.output[0]

    def first_along(self, value: str, axis: int, beside: Node, label: str, from_end: bool = False) -> str:
        """The value's first entry on an axis, which stays. The model must be at `SLICE_OPSET` or later."""
        ends = (-1, np.iinfo(np.int32).max) if from_end else (0, 1)
        bounds = [self.constant(f"{value}__bound", [bound], np.int64) for bound in (*ends, axis)]
        return self.add("Slice", [value, *bounds], beside, label)

    def replace(
        self, old: Node, op_type: str, inputs: Sequence[str], pinned_with: Iterable[Node], **attributes: Any
    ) -> None:
        """Let another op make the node's result, under its id."""
        node = self.node(old)
        node.op_type = op_type
        del node.input[:], node.attribute[:]
        node.input.extend(inputs)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self._mark(node, pinned_with)

    def make_constant(self, node: Node, values: Array) -> None:
        """Store the node's only result in its place."""
        tensor = numpy_helper.from_array(values)
        if values.nbytes > protos.INLINE_BYTES:
            key = hashlib.sha256(tensor.SerializeToString()).hexdigest()
            self._weights[key] = values
            protos.point_at(tensor, location=key)
        self.replace(node, "Constant", [], (), value=tensor)

    def rename_result(self, node: Node, slot: int, label: str) -> str:
        """Give a result a new name, so that a new node can take over the old one."""
        outputs = self.node(node).output
        outputs[slot] = self.value_names.claim(f"{outputs[slot]}__{label}")
        return outputs[slot]

    def finish(self) -> Model:
        # Before version 4, every initializer had to be an input too.
        self.proto.ir_version = max(self.proto.ir_version, 4)
        edited = ir.from_proto(self.proto)
        edited.graph.sort()
        RemoveUnusedNodesPass()(edited)
        return Model(self.model.identity, ir.to_proto(edited), self._weights, self.model.files)

    def _graph_of(self, node: Node) -> GraphProto:
        return self._places[node.id][0]

    def _mark(self, node: NodeProto, pinned_with: Iterable[Node] | None) -> None:
        if pinned_with is None:
            node.metadata_props.add(key=_ALWAYS, value="1")
        # A plan lists movers as pins only because they are FP32 anyway, so they must decide nothing.
        elif ids := {
            name for other in pinned_with if other.id in self.model.pinnable for name in stands_for(other)
        }:
            node.metadata_props.add(key=_FOLLOWS, value=json.dumps(sorted(ids)))


def opset_of(model: Model) -> int:
    return max(entry.version for entry in model.proto.opset_import if entry.domain in _STANDARD_DOMAINS)


def require_raisable(model: Model, version: int) -> None:
    """For new rewrites. `at_opset` does not insist on this, so that saved plans still apply."""
    if opset_of(model) < version and (node := unproved_resize(model)):
        raise RewriteNotApplicable(
            f"the model cannot be raised to opset {version}: the scales of '{node.id}' are computed"
        )


def at_opset(model: Model, version: int) -> Model:
    """The model with each op spelled as this opset wants it, unless its own is newer."""
    if (present := opset_of(model)) >= version:
        return model
    refusal = f"the model cannot be raised to opset {version}"
    for function in model.proto.functions:
        for node in (node for node in protos.all_nodes(function.node) if defs.has(node.op_type, node.domain)):
            if not node.domain and defs.get_schema(node.op_type, version).since_version > present:
                raise RewriteNotApplicable(
                    f"{refusal}, because of the {node.op_type} in its function '{function.name}'"
                )
    try:
        graph = version_converter.convert_version(model.proto, version).graph
    except (RuntimeError, version_converter.ConvertError, ValueError) as error:
        # Its messages start with a place in its own source.
        raise RewriteNotApplicable(
            f"{refusal}: {str(error).rpartition('failed: ')[2].strip().rstrip('.')}"
        ) from error
    _restore_names(model, graph)
    if obstacle := keep_meanings(model, graph, range(present + 1, version + 1)):
        raise RewriteNotApplicable(f"{refusal}: {obstacle}")
    proto = protos.copy_of(model.proto)
    # The rest stays as authored, since the converter writes the shapes that it infers into the interface.
    for field in ("node", "initializer"):
        proto.graph.ClearField(field)
        getattr(proto.graph, field).extend(getattr(graph, field))
    proto.ir_version = max(
        proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    )
    for entry in chain(proto.opset_import, *(function.opset_import for function in proto.functions)):
        if entry.domain in _STANDARD_DOMAINS:
            entry.version = version
    return Model(model.identity, proto, model.weights, model.files)


def _restore_names(model: Model, converted: GraphProto) -> None:
    """The converter drops metadata, and gives no names to the nodes that it adds or replaces."""
    known = {node.name: node for node in protos.all_nodes(model.proto.graph.node)}
    names, nodes = NameSource(known), list(protos.all_nodes(converted.node))
    values: dict[str, str] = {}
    for old, new in _SUCCESSORS.items():
        heirs = (node for node in nodes if node.op_type == new and not node.name)
        for heir, gone in zip(heirs, (node for node in known.values() if node.op_type == old), strict=False):
            heir.name, values[heir.output[0]] = gone.name, gone.output[0]
    for node in nodes:
        for ends in (node.input, node.output):
            ends[:] = [values.get(name, name) for name in ends]
        if (authored := known.pop(node.name, None)) is None:
            node.name = names.claim(f"{node.op_type}_{node.output[0]}")
        elif not node.metadata_props:
            node.metadata_props.extend(authored.metadata_props)
