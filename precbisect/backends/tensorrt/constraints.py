"""Applies a precbisect plan to a parsed, weakly typed TensorRT network (8.5 to 10.x).

This text is also exported as a Polygraphy script, so it needs only Python 3.8 and NumPy.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from numpy.lib.stride_tricks import as_strided

_METADATA = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)", re.DOTALL)
# These route values or describe shapes. They compute nothing, and take no precision.
_UNTYPED_LAYERS = (
    *("SHAPE", "ASSERTION", "TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT"),
    *("CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT"),
)


def _tensors(count: int, get: Any) -> list[Any]:
    return [tensor for tensor in map(get, range(count)) if tensor is not None]


def attribute_layers(network: Any, producers: Mapping[str, str]) -> list[set[str]]:
    """For each layer, the ONNX nodes that it belongs to. `producers` maps tensor names to node names.

    One node can become several layers. Helpers, such as constants and broadcasts, carry no trace of their
    node, so they belong to whichever nodes read them.
    """
    nodes = set(producers.values())
    readers: dict[str, set[str]] = {}
    owners: list[set[str]] = []
    for index in reversed(range(network.num_layers)):
        layer = network.get_layer(index)
        outputs = [tensor.name for tensor in _tensors(layer.num_outputs, layer.get_output)]
        own = {producers[name] for name in outputs if name in producers}
        if not own and layer.type.name != "CONSTANT":
            own = nodes.intersection([*_METADATA.findall(getattr(layer, "metadata", "")), layer.name])
        own = own or {node for name in outputs for node in readers.get(name, ())}
        for tensor in _tensors(layer.num_inputs, layer.get_input):
            readers.setdefault(tensor.name, set()).update(own)
        owners.append(own)
    return owners[::-1]


def constrain_layers(
    trt: Any, network: Any, producers: Mapping[str, str], fp32: Collection[str], fp16: Collection[str]
) -> set[str]:
    """Hold the layers of these nodes to FP32 and FP16. Return the FP32 nodes that have no layer."""
    high, low = set(fp32), set(fp16)
    missing, held = set(fp32), []
    for index, owners in enumerate(attribute_layers(network, producers)):
        layer = network.get_layer(index)
        missing -= owners
        if layer.type.name in _UNTYPED_LAYERS:
            continue
        if owners & high:
            held.append(layer)
        elif owners and owners <= low and layer.type.name != "CONSTANT":
            _hold(trt, layer, trt.float16)
    if refuses_fp32_shuffles(trt.__version__):
        # The builder merges a Shuffle into a constant that has no other reader.
        constants = {layer.get_output(0).name for layer in held if layer.type.name == "CONSTANT"}
        held += copy_shared_constants(trt, network, held)
        held = [each for each in held if each.type.name != "SHUFFLE" or each.get_input(0).name in constants]
    for layer in held:
        _hold(trt, layer, trt.float32)
    return missing


def refuses_fp32_shuffles(version: str) -> bool:
    """TensorRT 8's graph compiler, which takes transformers whole, runs a Shuffle layer in FP16 alone.

    It builds nothing if one is held to FP32.
    """
    return version.startswith("8.")


def copy_shared_constants(trt: Any, network: Any, layers: Collection[Any]) -> list[Any]:
    """Give these layers Constant layers of their own, where Shuffles raise the rank of one that is shared."""
    every = map(network.get_layer, range(network.num_layers))
    readers = Counter(tensor.name for each in every for tensor in _tensors(each.num_inputs, each.get_input))
    makers = {layer.get_output(0).name: layer for layer in layers}
    added = []
    for layer in layers:
        for slot in range(layer.num_inputs):
            tensor = layer.get_input(slot)
            shuffle = None if tensor is None else makers.get(tensor.name)
            if shuffle is None or shuffle.type.name != "SHUFFLE" or tensor.dtype != trt.float32:
                continue
            source = shuffle.get_input(0)
            constant, padding = makers.get(source.name), len(tensor.shape) - len(source.shape)
            is_broadcast = padding > 0 and tuple(tensor.shape) == (1,) * padding + tuple(source.shape)
            if (
                is_broadcast
                and readers[source.name] > 1
                and constant is not None
                and constant.type.name == "CONSTANT"
            ):
                # The bindings give every layer as an ILayer, and leave the downcast to the caller.
                constant.__class__ = trt.IConstantLayer
                # Under NumPy 2, TensorRT 8's bindings give the weights a stride of zero.
                weights = as_strided(constant.weights, strides=(constant.weights.itemsize,))
                added.append(network.add_constant(tensor.shape, weights))
                layer.set_input(slot, added[-1].get_output(0))
    return added


def _hold(trt: Any, layer: Any, dtype: Any) -> None:
    def is_float(tensor: Any) -> bool:
        return tensor.dtype in (trt.float32, trt.float16) and not tensor.is_shape_tensor

    outputs = _tensors(layer.num_outputs, layer.get_output)
    if any(tensor.is_shape_tensor for tensor in outputs):
        return
    # A Cast layer's type is its own, and TensorRT refuses a constraint that says otherwise.
    if layer.type.name == "CAST" and (dtype != trt.float32 or outputs[0].dtype != dtype):
        return
    inputs = _tensors(layer.num_inputs, layer.get_input)
    if any(map(is_float, inputs or outputs)):
        layer.precision = dtype
    for slot, tensor in enumerate(outputs):
        # A network output keeps the type that the model declares.
        if is_float(tensor) and (dtype == trt.float32 or not tensor.is_network_output):
            layer.set_output_type(slot, dtype)


def allow_low_precision(trt: Any, config: Any, has_int8: bool = False) -> None:
    """Without INT8, the build fails rather than ignore a constraint.

    With it, constraints are only preferred: told to obey, TensorRT 8.6 fails on models that are partly in
    INT8, even if no layer has a constraint.
    """
    config.set_flag(trt.BuilderFlag.FP16)
    if has_int8:
        config.set_flag(trt.BuilderFlag.INT8)
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    else:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
