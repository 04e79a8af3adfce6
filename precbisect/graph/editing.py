"""Changing a model's graph. Nodes that stay keep their ids, so that pins still find them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, numpy_helper
from onnx_ir.convenience import convert_attributes, create_value_mapping, get_const_tensor
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precbisect.common.signature import Array
from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import NameSource

_PINNED_WITH = "precbisect.pinned_with"
_ALWAYS_FP32 = "precbisect.always_fp32"
# From this opset on, the reductions take their axes as an input.
_AXES_AS_INPUT = 18
# From this one on, Slice takes its bounds as inputs, and a negative axis.
SLICE_OPSET = 11


class RewriteNotApplicable(ModelError):
    """A rewrite does not fit the graph that it is applied to."""


def stands_for(node: Node) -> frozenset[str]:
    """The authored nodes whose pins hold this node in FP32."""
    listed = (json.loads(entry.value) for entry in node.proto.metadata_props if entry.key == _PINNED_WITH)
    return frozenset([node.id]).union(*listed)


def is_always_fp32(node: Node) -> bool:
    return any(entry.key == _ALWAYS_FP32 for entry in node.proto.metadata_props)


def find_node(model: Model, name: str, *op_types: str) -> Node:
    node = model.nodes.get(name)
    if node is None or (op_types and node.op_type not in op_types):
        raise RewriteNotApplicable(f"the model has no {' or '.join(op_types) or 'node'} called '{name}'")
    return node


class Editor:
    """Works on a copy in onnx-ir. New nodes may come in any order, and what they make needless is dropped.

    It takes the model's nodes and the names of values, since patterns are found in the model itself.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._weights = model, dict(model.weights)
        self._copy = ir.from_proto(protos.copy_of(model.proto))
        self._nodes = {node.name or "": node for node in self._copy.graph.all_nodes()}
        self._values = create_value_mapping(self._copy.graph)
        self._node_names, self._value_names = NameSource(self._nodes), NameSource(model.value_names)
        self._changed: dict[tuple[str, str], str] = {}

    def set_input(self, node: Node, slot: int, value: str) -> None:
        self._nodes[node.id].replace_input_with(slot, self._values[value])

    def set_attributes(self, node: Node, **attributes: Any) -> None:
        self._nodes[node.id].attributes.update({each.name: each for each in convert_attributes(attributes)})

    def constant(self, name: str, value: Any, dtype: type[np.generic] = np.float32) -> str:
        return self._add_initializer(name, numpy_helper.from_array(np.asarray(value, dtype)))

    def changed_constant(self, name: str, change: str, function: Callable[[Array], Array]) -> str:
        """A copy, since others may read the original. `change` names what `function` does."""
        if (name, change) not in self._changed:
            values = np.asarray(function(self.model.constants[name]), np.float32)
            tensor = ir.to_proto(get_const_tensor(self._values[name]) or ir.tensor(values))
            tensor.dims[:] = values.shape
            protos.store(tensor, values, self._weights, change)
            self._changed[name, change] = self._add_initializer(f"{name}__{change}", tensor)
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
        if "axes" in attributes and self.model.opset >= (13 if op_type == "ReduceSum" else _AXES_AS_INPUT):
            inputs = [*inputs, self.constant(f"{name}_axes", attributes.pop("axes"), np.int64)]
        output = output or self._value_names.claim(f"{name}_output")
        result = self._values.setdefault(output, ir.Value(name=output))
        operands, graph = [self._values[value] for value in inputs], self._nodes[beside.id].graph
        self._mark(
            ir.node(op_type, operands, attributes, outputs=[result], name=name, graph=graph), pinned_with
        )
        return output

    def slice_one(self, value: str, axis: int, beside: Node, label: str, index: int = 0) -> str:
        """One entry of the value on an axis, which stays. The model must be at `SLICE_OPSET` or later."""
        ends = index, index + 1 or np.iinfo(np.int32).max
        bounds = [self.constant(f"{value}__bound", [bound], np.int64) for bound in (*ends, axis)]
        return self.add("Slice", [value, *bounds], beside, label)

    def add_output(self, name: str, shape: Sequence[int | None] | None) -> None:
        """Make a float value of the main graph one of its outputs."""
        value = self._values[name]
        value.dtype, value.shape = ir.DataType.FLOAT, None if shape is None else ir.Shape(shape)
        self._copy.graph.outputs.append(value)

    def replace(
        self, old: Node, op_type: str, inputs: Sequence[str], pinned_with: Iterable[Node], **attributes: Any
    ) -> None:
        """Let another op make the node's result, under its id."""
        node = self._nodes[old.id]
        node.op_type = op_type
        node.resize_inputs(len(inputs))
        for slot, value in enumerate(inputs):
            self.set_input(old, slot, value)
        node.attributes.clear()
        self.set_attributes(old, **attributes)
        self._mark(node, pinned_with)

    def make_constant(self, node: Node, values: Array) -> None:
        """Store the node's only result in its place."""
        self.replace(node, "Constant", [], (), value=self._tensor(values))

    def stored(self, name: str, values: Array) -> str:
        """A new constant, which may be as large as a weight."""
        return self._add_initializer(name, self._tensor(np.asarray(values)))

    def _tensor(self, values: Array) -> TensorProto:
        tensor = numpy_helper.from_array(values)
        if values.nbytes > protos.INLINE_BYTES:
            key = hashlib.sha256(tensor.SerializeToString()).hexdigest()
            self._weights[key] = values
            protos.point_at(tensor, location=key)
        return tensor

    def rename_result(self, node: Node, slot: int, label: str) -> str:
        """Give a result a new name, so that a new node can take over the old one and its readers."""
        old, name = self._nodes[node.id].outputs[slot], node.outputs[slot]
        new = self._values[name] = ir.Value(
            name=name, type=old.type, shape=old.shape, doc_string=old.doc_string
        )
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, old.type, old.shape = self._value_names.claim(f"{name}__{label}"), None, None
        self._values[old.name] = old
        return old.name

    def finish(self) -> Model:
        # Before version 4, every initializer had to be an input too.
        self._copy.ir_version = max(self._copy.ir_version, 4)
        self._copy.graph.sort()
        RemoveUnusedNodesPass()(self._copy)
        return Model(self.model.identity, ir.to_proto(self._copy), self._weights, self.model.files)

    def _add_initializer(self, name: str, tensor: TensorProto) -> str:
        tensor.name = self._value_names.claim(name)
        self._values[tensor.name] = ir.val(tensor.name, const_value=ir.from_proto(tensor))
        self._copy.graph.register_initializer(self._values[tensor.name])
        return tensor.name

    def _mark(self, node: ir.Node, pinned_with: Iterable[Node] | None) -> None:
        if pinned_with is None:
            node.metadata_props[_ALWAYS_FP32] = "1"
        # A plan lists movers as pins only because they are FP32 anyway, so they must decide nothing.
        elif ids := {
            name for other in pinned_with if other.id in self.model.pinnable for name in stands_for(other)
        }:
            node.metadata_props[_PINNED_WITH] = json.dumps(sorted(ids))
