"""The part of the TensorRT backend that lives in the worker process."""

import ctypes
import importlib
import sys
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from precbisect.backends import cuda
from precbisect.backends.tensorrt import builder
from precbisect.backends.tensorrt.remedies import LEVELS, other_options
from precbisect.common.files import StrPath, write_file
from precbisect.common.options import Progress
from precbisect.common.signature import Array, Tensors
from precbisect.errors import BackendError, BuildError, OptionError
from precbisect.plan.schema import BuildOptions, Environment, Route

_MESSAGE_CHARACTERS = 1500


class Runtime:
    def __init__(self, module: str, plugins: Sequence[StrPath]) -> None:
        try:
            self._trt: Any = importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise BackendError(f"{module} cannot be imported: {error}") from error
        self._errors: list[str] = []
        self._logger = _logger(self._trt, self._errors)
        self._runner: Any = None
        self._loaded: Any = None
        # The context reads an input that holds a shape from host memory, anew on every run.
        self._feed: Tensors = {}
        # Each build times only the kernels that no earlier one has.
        self._timings: dict[Hashable, Any] = {}
        self._trt.init_libnvinfer_plugins(self._logger, "")
        for path in plugins:
            self._load_plugin(str(Path(path).absolute()))

    def _load_plugin(self, path: str) -> None:
        try:
            # By default, Windows would not search PATH for the libraries that it needs.
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL, winmode=0)
        except OSError as error:
            raise OptionError(f"Cannot load the TensorRT plugin library: {error}. Check its path.") from error
        # Older plugins register themselves as they load. Newer ones wait to be asked.
        if hasattr(library, "setLoggerFinder"):
            self._trt.get_plugin_registry().load_library(path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """TensorRT reports a failure by returning nothing. The reason goes to its logger."""
        self._errors.clear()
        try:
            yield
        except OptionError:
            raise
        except Exception as error:
            words = " ".join([str(error), *dict.fromkeys(self._errors)])
            runtime = f"{self._trt.__name__} {self._trt.__version__}"
            raise BuildError(f"{textwrap.shorten(words, _MESSAGE_CHARACTERS)} ({runtime})") from error

    @cached_property
    def _builder(self) -> Any:
        return self._trt.Builder(self._logger)

    @cached_property
    def _runtime(self) -> Any:
        return self._trt.Runtime(self._logger)

    def route(self, options: BuildOptions) -> Route:
        return builder.route_of(self._trt, options)

    def has_strong_typing(self) -> bool:
        return builder.has_strong_typing(self._trt)

    def describe(self, options: BuildOptions) -> Environment:
        cuda.require_runtime()
        with self._explained():
            builder.configure(self._trt, self._builder, options)
            if builder.is_rtx(self._trt):
                # It builds anywhere, and shows only on loading whether it supports this GPU.
                self._load(self._tiny_engine())
        versions = {self._trt.__name__: self._trt.__version__, "cuda_driver": cuda.driver_version()}
        return Environment(
            backend="tensorrt", route=self.route(options), versions=versions, gpu=cuda.gpu_name()
        )

    def _tiny_engine(self) -> bytes:
        network = self._builder.create_network(0)
        value = network.add_input("x", self._trt.float32, (1,))
        network.mark_output(network.add_activation(value, self._trt.ActivationType.RELU).get_output(0))
        config = builder.configure(self._trt, self._builder, BuildOptions())
        return bytes(self._builder.build_serialized_network(network, config))

    def missing_ops(self) -> frozenset[str]:
        has_norms = hasattr(self._trt, "INormalizationLayer")
        return frozenset() if has_norms else frozenset({"LayerNormalization"})

    def remedies(self, options: BuildOptions) -> dict[str, BuildOptions]:
        config = builder.configure(self._trt, self._builder, options)
        enabled = config.get_tactic_sources()
        known = self._trt.TacticSource.__members__
        sources = [name for name, bit in known.items() if enabled >> int(bit) & 1]
        levels = LEVELS if hasattr(config, "builder_optimization_level") else ()
        return other_options(options, sources, levels)

    def build(self, request: builder.Request, engine: Path, progress: Progress | None = None) -> None:
        self._unload()
        with self._explained():
            serialized = builder.build(
                self._trt, self._builder, self._logger, request, self._timings, progress
            )
        write_file(engine, serialized)

    def load(self, engine: Path) -> None:
        self._load(engine.read_bytes())

    def _load(self, serialized: bytes) -> None:
        from polygraphy.backend.trt import TrtRunner

        cuda.require_runtime()
        self._unload()
        with self._explained():
            engine = self._runtime.deserialize_cuda_engine(serialized)
            if engine is None:
                raise BuildError(
                    "TensorRT cannot load the engine. Build it again with this TensorRT version and GPU."
                )
            context, config = eager_context(self._trt, engine) if builder.is_rtx(self._trt) else (None, None)
            # A context must not outlive its engine or its configuration.
            self._loaded = engine, config
            runner = TrtRunner(context or engine)
            runner.activate()
            self._runner = runner

    def _unload(self) -> None:
        if self._runner is not None:
            self._runner.deactivate()
            self._runner = self._loaded = None

    def run(self, sample: Tensors) -> dict[str, Array]:
        with self._explained():
            wanted = self._runner.get_input_metadata(use_numpy_dtypes=False)
            if missing := wanted.keys() - sample.keys():
                raise BuildError(
                    f"The engine has an input '{min(missing)}' that the model lacks. "
                    "Give the model that it was built from."
                )
            # Before TensorRT 10, INT64 inputs become INT32.
            self._feed = {
                name: np.require(sample[name], spec.dtype.numpy(), ["C", "W"])
                for name, spec in wanted.items()
            }
            return dict(self._runner.infer(self._feed))

    def latency(self, sample: Tensors) -> float:
        # After one run the inputs and outputs are bound, so no copy is timed.
        self.run(sample)
        context, stream = self._runner.context, self._runner.stream.ptr

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise BuildError(
                    "TensorRT cannot run the engine to time it. Free some GPU memory, or pass --no-latency."
                )

        with self._explained():
            return cuda.median_milliseconds(enqueue, stream)


def eager_context(trt: Any, engine: Any) -> tuple[Any, Any]:
    """By default TensorRT-RTX runs a fallback kernel until a shape's own is compiled, and then swaps."""
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    context = engine.create_execution_context(config)
    if context is None:
        raise BuildError(
            "TensorRT cannot compile the engine for this GPU. "
            "Use a GPU that TensorRT-RTX supports, or --backend tensorrt."
        )
    return context, config


def _logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        refusal = ""

        def log(self, severity: Any, message: str) -> None:
            # Why the graph compiler gave up is only in a verbose line before the error.
            if message.startswith("Skipping tactic") and "due to" in message:
                self.refusal = message
            if int(severity) <= int(trt.ILogger.ERROR):
                if "Could not find any implementation" in message and self.refusal:
                    errors.append(self.refusal)
                self.refusal = ""
                errors.append(message)
                # If the process dies next, the parent finds its last words here.
                print(message, file=sys.stderr, flush=True)

    return Logger()
