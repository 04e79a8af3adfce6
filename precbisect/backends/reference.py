"""The reference: the source model in ONNX Runtime, in FP32 on the CPU."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from precbisect.backends import sessions
from precbisect.backends.base import Setup, as_array
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.errors import ModelError, SampleError
from precbisect.files import writing
from precbisect.graph import protos
from precbisect.graph.model import Model
from precbisect.graph.protos import Weights
from precbisect.graph.rewrite import source_graph
from precbisect.graph.writing import write_model
from precbisect.signature import Array, Tensors

_UNKNOWN_OP = re.compile(r"not a registered function/op|No Op registered|Could not find an implementation")
_NEW_OPSET = re.compile(r"Opset (\d+) is under development.* till opset (\d+)", re.DOTALL)
_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")


class UnknownOperator(ModelError):
    """ONNX Runtime has no kernel for an op, so only an engine can give a reference."""


def _reason(error: Exception) -> str:
    return _STATUS_PREFIX.sub("", str(error)).strip().rstrip(".")


def _weights_as_inputs(proto: ModelProto, weights: Weights) -> dict[str, Array]:
    """Turn large FP32 initializers into inputs, which are read in place and need no copy on disk."""
    graph = proto.graph
    declared = {info.name for info in (*graph.input, *graph.output)}
    fed = {}
    for at, tensor in reversed(list(enumerate(graph.initializer))):
        if (
            protos.is_detached(tensor)
            and tensor.data_type == TensorProto.FLOAT
            and tensor.name not in declared
        ):
            fed[tensor.name] = protos.array_of(tensor, weights)
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[at]
    return fed


def run_reference(model: Model, samples: Sequence[Tensors], setup: Setup) -> list[dict[str, Array]]:
    name = model.identity.name
    proto, weights = source_graph(model)
    proto.ir_version = min(proto.ir_version, sessions.NEWEST_IR_VERSION)
    fed = _weights_as_inputs(proto, weights)
    options = sessions.session_options(setup.plugins.onnxruntime)
    # A packed copy of every weight would only pay off over many more runs.
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory(dir=setup.scratch, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "reference.onnx")
        with writing(path):
            write_model(proto, weights, path, external=True)
        try:
            session = sessions.cpu_session(str(path), options)
        except sessions.ORT_ERRORS as error:
            reason = _reason(error).replace(str(path), name)
            if newest := _NEW_OPSET.search(reason):
                raise ModelError(
                    f"'{name}' uses opset {newest[1]}, and ONNX Runtime {sessions.VERSION} "
                    f"ends at {newest[2]}. Upgrade it, or export with an older opset."
                ) from error
            if _UNKNOWN_OP.search(reason):
                raise UnknownOperator(
                    f"ONNX Runtime cannot run '{name}': {reason}. Load a custom-op library for that op, "
                    "or use the tensorrt backend with its plugin."
                ) from error
            raise ModelError(f"ONNX Runtime rejects '{name}': {reason}. Export it again.") from error

        # Only the emulator draws the same random numbers twice.
        draws = any(node.is_random for node in model.nodes.values())
        interpreter = Interpreter(model, setup.plugins.onnxruntime) if draws else None
        references = []
        for number, sample in enumerate(samples, start=1):
            try:
                values = session.run(None, {**fed, **sample})
            except sessions.ORT_ERRORS as error:
                raise SampleError(
                    f"'{name}' fails in FP32 on sample {number}: {_reason(error)}. "
                    "Give inputs that the model accepts."
                ) from error
            outputs = dict(zip(model.graph.outputs, map(as_array, values), strict=True))
            references.append(interpreter.run(sample, None) if interpreter else outputs)
        return references
