"""The mixed ONNX on ONNX Runtime's CUDA provider."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnx import TensorProto, helper

from precbisect.backends import cuda, sessions
from precbisect.backends.base import Backend, Capabilities, Setup, Variant, as_array
from precbisect.backends.tensorrt.remedies import other_options
from precbisect.backends.worker_backend import WorkerBackend
from precbisect.common.files import StrPath
from precbisect.common.signature import Array, Tensors
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.precision.typed_graph import typed_graph


class OnnxRuntimeCuda(WorkerBackend, Backend):
    capabilities = Capabilities(builds_engines=False, targets_tensorrt=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(partial(_Runtime, setup.plugins.onnxruntime), setup, {})

    def describe(self, options: BuildOptions) -> Environment:
        sessions.require_cuda()
        environment: Environment = self._worker.call("describe")
        return environment

    def missing_ops(self) -> frozenset[str]:
        return frozenset()

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        return other_options(options, sources=(), levels=(0,))

    def prepare(self, model: Model, variant: Variant, engine: Path) -> None:
        proto, weights = typed_graph(model, variant.typing, variant.exposed)
        proto.ir_version = min(proto.ir_version, sessions.NEWEST_IR_VERSION)
        self._worker.call("open", self._model_file(model, proto, weights), variant.options)


class _Runtime:
    """The part that lives in the worker."""

    def __init__(self, libraries: Sequence[StrPath]) -> None:
        self._libraries = libraries
        self._session: Any = None
        ort.preload_dlls()

    def describe(self) -> Environment:
        value = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy"]
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", value[:1], value[1:])
        probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self.open(probe.SerializeToString(), BuildOptions())
        versions = {"onnxruntime": sessions.VERSION, "cuda_driver": cuda.driver_version()}
        return Environment(backend="onnxruntime", route="typed", versions=versions, gpu=cuda.gpu_name())

    def open(self, model: str | bytes, options: BuildOptions) -> None:
        self._session = None
        settings = sessions.session_options(self._libraries, optimize=options.optimization_level != 0)
        self._session = sessions.cuda_session(model, settings, {"use_tf32": int(options.tf32)})

    def run(self, sample: Tensors) -> dict[str, Array]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, map(as_array, self._session.run(names, sample)), strict=True))

    def latency(self, sample: Tensors) -> float:
        binding = self._session.io_binding()
        for name, array in sample.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0))
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cuda")
        # A run returns once its own stream is done, so events on the default stream bracket it.
        return cuda.median_milliseconds(lambda: self._session.run_with_iobinding(binding), stream=0)
