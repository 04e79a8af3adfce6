"""Raising a model's opset with onnx's converter, and restoring the names and meanings that it loses."""

from itertools import chain

import numpy as np
from onnx import GraphProto, NodeProto, defs, helper, version_converter

from precbisect.graph import protos
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import NameSource
from precbisect.graph.schemas import STANDARD_DOMAINS

# From these opsets on, Resize has other defaults, and Hardmax no longer flattens the axes after its own.
_RESIZE_MODES, _ONE_AXIS = 11, 13
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_DROPPED_MODE = b"tf_half_pixel_for_nn"
# The converter replaces these deprecated ops with new nodes.
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def require_raisable(model: Model, version: int) -> None:
    """For new rewrites. `at_opset` does not require this, so that saved plans still apply."""
    if model.opset < version and (node := unproved_resize(model)):
        raise RewriteNotApplicable(
            f"the model cannot be raised to opset {version}: the scales of '{node.id}' are computed"
        )


def at_opset(model: Model, version: int) -> Model:
    """The model with each op spelled as this opset wants it, unless its own is newer."""
    if (present := model.opset) >= version:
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
    if obstacle := _keep_meanings(model, graph, range(present + 1, version + 1)):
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
        if entry.domain in STANDARD_DOMAINS:
            entry.version = version
    return Model(model.identity, proto, model.weights, model.files)


def _restore_names(model: Model, converted: GraphProto) -> None:
    """The converter drops metadata, and gives no names to the nodes that it adds or replaces."""
    known = {node.name: node for node in protos.all_nodes(model.proto.graph.node)}
    names, nodes = NameSource(known), list(protos.all_nodes(converted.node))
    values: dict[str, str] = {}
    for old, new in _SUCCESSORS.items():
        successors = (node for node in nodes if node.op_type == new and not node.name)
        for successor, replaced in zip(
            successors, (node for node in known.values() if node.op_type == old), strict=False
        ):
            successor.name, values[successor.output[0]] = replaced.name, replaced.output[0]
    for node in nodes:
        for ends in (node.input, node.output):
            ends[:] = [values.get(name, name) for name in ends]
        if (authored := known.pop(node.name, None)) is None:
            node.name = names.claim(f"{node.op_type}_{node.output[0]}")
        elif not node.metadata_props:
            node.metadata_props.extend(authored.metadata_props)


def _keep_meanings(model: Model, converted: GraphProto, versions: range) -> str | None:
    """Correct the graph that the converter has taken through `versions`, or say what cannot be corrected.

    Before onnx 1.24 it leaves both ops as they were written.
    """
    for node in protos.all_nodes(converted.node):
        if (authored := model.nodes.get(node.name)) is None or node.domain:
            continue
        if node.op_type == "Resize" and _RESIZE_MODES in versions:
            if _rounds_either_way(model, authored):
                return f"runtimes disagree on which values '{node.name}' picks when it shrinks its input"
            written = {attribute.name for attribute in node.attribute}
            node.attribute.extend(
                helper.make_attribute(*p) for p in _OLD_RESIZE.items() if p[0] not in written
            )
        if _ONE_AXIS in versions and authored.attribute("coordinate_transformation_mode") == _DROPPED_MODE:
            return f"'{node.name}' uses a coordinate mode that opset {_ONE_AXIS} dropped"
        if node.op_type == "Hardmax" and _ONE_AXIS in versions and not _has_same_axes(model, authored, node):
            return f"the Hardmax '{node.name}' spans several axes, which only onnx 1.24 and later convert"
    return None


def unproved_resize(model: Model) -> Node | None:
    """A node that keeps its meaning in a later opset only if the scales that it is given are large enough."""
    old = (node for node in model.nodes.values() if _is_old_nearest(node))
    return next((node for node in old if model.constant(node.inputs[1]) is None), None)


def _is_old_nearest(node: Node) -> bool:
    """Only the Resize of opset 10 has two inputs. Upsample never shrinks."""
    is_old = node.op_type == "Resize" and not node.proto.domain and len(node.inputs) == 2
    return is_old and node.attribute("mode", b"nearest") == b"nearest"


def _rounds_either_way(model: Model, node: Node) -> bool:
    """To shrink by a step that is not whole, ONNX Runtime rounds coordinates up and TensorRT down."""
    scales = model.constant(node.inputs[1]) if _is_old_nearest(node) else None
    return scales is not None and bool(np.any(1 / scales[scales < 1] % 1))


def _has_same_axes(model: Model, authored: Node, converted: NodeProto) -> bool:
    is_flattened = converted.input[0] != authored.inputs[0]
    return is_flattened or authored.attribute("axis", 1) in (
        -1,
        len(model.shape_of(authored.inputs[0]) or ()) - 1,
    )
