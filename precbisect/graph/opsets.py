"""The ops whose meaning changes with the opset in ways that onnx's converter may miss."""

import numpy as np
from onnx import GraphProto, NodeProto, helper

from precbisect.graph import protos
from precbisect.graph.model import Model, Node

# From these opsets on, Resize has other defaults, and Hardmax no longer flattens the axes after its own.
_RESIZE_MODES, _ONE_AXIS = 11, 13
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_DROPPED_MODE = b"tf_half_pixel_for_nn"


def keep_meanings(model: Model, converted: GraphProto, versions: range) -> str | None:
    """Mend the graph that the converter has taken through `versions`, or say what cannot be mended.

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
