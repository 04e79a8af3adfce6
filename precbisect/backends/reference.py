"""The reference: the source model in ONNX Runtime, in FP32."""

import re
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper

from precbisect.backends import sessions
from precbisect.backends.base import Setup, as_array
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.spilling import Spiller
from precbisect.common.files import writing
from precbisect.common.signature import Array, Tensors
from precbisect.errors import ModelError, SampleError
from precbisect.graph import protos
from precbisect.graph.extents import expose_pooled_shapes, sized_by_values, window_fits
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import Weights
from precbisect.graph.writing import write_model
from precbisect.precision.typed_graph import source_graph

_UNKNOWN_OP = re.compile(r"not a registered function/op|No Op registered|Could not find an implementation")
_NEW_OPSET = re.compile(r"Opset (\d+) is under development.* till opset (\d+)", re.DOTALL)
_STATUS_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_LOOP_SECONDS = 30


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


class Reference:
    """One session, opened on first use, for both the trying of shapes and the reference outputs."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self.model, self._setup = model, setup
        # What TensorRT loses by having no FP64 must count as error.
        self._source = model = model.with_fp64 or model
        self._stack = ExitStack()
        self._session: Any = None
        self._refusal: ModelError | None = None
        self._fed: dict[str, Array] = {}
        self._pools: dict[str, Node] = {}
        self._has_loops = any(node.op_type == "Loop" for node in model.nodes.values())
        # Only the emulator draws the same random numbers twice.
        draws = any(node.is_random for node in model.nodes.values())
        self._drawing = Interpreter(model, setup.plugins.onnxruntime) if draws else None
        self._with_gpu: Interpreter | None = None
        # Each FP16 output that a Cast gives, and the value before that rounding.
        self._unrounded = {
            name: node.inputs[0]
            for name in model.graph.outputs
            if (node := model.producer.get(name))
            and node.op_type == "Cast"
            and node.attribute("to") == TensorProto.FLOAT16
            and node.inputs[0] in model.floats
        }
        # For each of those that the samples overflow, the largest value that it should have held.
        self.overflowing_outputs: dict[str, float] = {}

    def use_gpu_of(self, interpreter: Interpreter) -> None:
        """Go node by node, so that large products run there, unless the model needs what a session adds."""
        if interpreter.kernels.gpu and not (self.model.with_fp64 or self._unrounded or self._has_loops):
            self._with_gpu = interpreter

    def probe(self, feed: Tensors) -> dict[str, Array] | None:
        """Results that only too small a feed leaves empty, or None if ONNX Runtime cannot load the model.

        If the model does not run this feed, a SampleError gives the runtime's reason.
        """
        try:
            self._open()
        except ModelError:
            return None
        values = self._tried(feed)
        results = {name: values[name] for name in self.model.graph.outputs}
        for name, pool in self._pools.items():
            if not window_fits(pool, tuple(values[name])):
                results[pool.outputs[0]] = np.empty(0)
        return {name: results[name] for name in results.keys() - sized_by_values(self.model)}

    def outputs(self, feed: Tensors) -> dict[str, Array] | None:
        """On a feed that the user did not give. None if the model does not run it."""
        try:
            if self._drawing:
                return self._drawing.run(feed, None)
            self._open()
            values = self._by_node(feed) or self._tried(feed)
        except (SampleError, ModelError):
            return None
        return {name: values[name] for name in self.model.graph.outputs}

    def _tried(self, feed: Tensors) -> dict[str, Array]:
        options = ort.RunOptions()
        timer = threading.Timer(_LOOP_SECONDS, setattr, (options, "terminate", True))
        if self._has_loops:
            # On inputs that its author never meant, a loop may not end.
            timer.start()
        try:
            return self._values(feed, options)
        except sessions.OutOfMemory as error:
            raise SampleError("it needs more memory than this machine has") from error
        except sessions.ORT_ERRORS as error:
            raise SampleError(_reason(error)) from error
        finally:
            timer.cancel()

    def run(
        self, samples: Sequence[Tensors], spiller: Spiller | None = None, *, synthetic: bool = False
    ) -> list[Tensors]:
        """The outputs on each sample."""
        self._open()
        model, references, spiller = self.model, [], spiller or Spiller(self._setup.limits)
        for number, sample in enumerate(samples, start=1):
            try:
                values = self._by_node(sample) or self._values(sample)
            except sessions.ORT_ERRORS as error:
                subject, fix = f"sample {number}", "Give inputs that the model accepts"
                if synthetic:
                    subject = "the inputs that were guessed for it"
                    fix = "Give sizes that it takes with --opt-shapes, or pass --inputs"
                raise SampleError(
                    f"'{model.identity.name}' fails in FP32 on {subject}: {_reason(error)}. {fix}."
                ) from error
            outputs = {name: values[name] for name in model.graph.outputs} | self._overflowing(values)
            references.append(spiller.keep(self._drawing.run(sample, None) if self._drawing else outputs))
            del values, outputs
        return references

    def close(self) -> None:
        self._session, self._fed = None, {}
        self._stack.close()

    def _by_node(self, feed: Tensors) -> dict[str, Array] | None:
        """None where the session should run, if only to say what is wrong."""
        try:
            return self._with_gpu.run(feed, None) if self._with_gpu else None
        except (ModelError, sessions.OutOfMemory):
            return None

    def _values(self, feed: Tensors, options: Any = None) -> dict[str, Array]:
        values = sessions.run(self._session, None, {**self._fed, **feed}, options)
        names = (output.name for output in self._session.get_outputs())
        return dict(zip(names, map(as_array, values), strict=True))

    def _overflowing(self, values: Tensors) -> dict[str, Array]:
        """An infinity that only the output's type makes is no right answer, so those go unrounded."""
        found = {}
        for name, source in self._unrounded.items():
            lost = values[source][np.isinf(values[name]) & np.isfinite(values[source])]
            if lost.size:
                largest, found[name] = float(np.abs(lost).max()), values[source]
                self.overflowing_outputs[name] = max(largest, self.overflowing_outputs.get(name, 0))
        return found

    def _open(self) -> None:
        if self._session is None and self._refusal is None:
            try:
                self._session = self._load()
            except ModelError as error:
                self._refusal = error
        if self._refusal:
            raise self._refusal

    def _load(self) -> Any:
        name = self.model.identity.name
        proto, weights = source_graph(self._source, dict.fromkeys(self._unrounded.values()))
        proto.ir_version = min(proto.ir_version, sessions.NEWEST_IR_VERSION)
        self._pools = expose_pooled_shapes(self._source, proto)
        self._fed = _weights_as_inputs(proto, weights)
        options = sessions.session_options(self._setup.plugins.onnxruntime)
        # A packed copy of every weight would only pay off over many more runs.
        options.add_session_config_entry("session.disable_prepacking", "1")
        sessions.use_shared_arena(options)
        # Either plan holds a tensor's memory long after its last reader.
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        folder = tempfile.TemporaryDirectory(dir=self._setup.scratch, ignore_cleanup_errors=True)
        path = Path(self._stack.enter_context(folder), "reference.onnx")
        with writing(path):
            write_model(proto, weights, path, external=True)
        try:
            return sessions.cpu_session(str(path), options)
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


def run_reference(model: Model, samples: Sequence[Tensors], setup: Setup) -> Sequence[Tensors]:
    with closing(Reference(model, setup)) as reference:
        return reference.run(samples)
