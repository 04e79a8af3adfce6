"""The TensorRT backend, as the rest of the package sees it."""

import importlib.util
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from precbisect.backends import cuda
from precbisect.backends.base import Backend, Capabilities, NotInstalled, Setup, Variant
from precbisect.backends.tensorrt.builder import Constraints, Request
from precbisect.backends.tensorrt.runtime import Runtime
from precbisect.backends.worker_backend import WorkerBackend
from precbisect.errors import BackendError
from precbisect.graph.model import Model
from precbisect.graph.parsing import options_for
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.precision.typed_graph import source_graph, typed_graph

RTX = "tensorrt_rtx"
MODULES = ("tensorrt", RTX)
_HOW_TO_INSTALL = (
    "run `pip install tensorrt nvidia-cuda-runtime` (add `-cu12` to both with a CUDA 12 driver), or "
    "`pip install tensorrt-rtx`, which also builds with no GPU"
)


def installed_modules() -> list[str]:
    return [module for module in MODULES if importlib.util.find_spec(module)]


class TensorRT(WorkerBackend, Backend):
    capabilities = Capabilities(builds_engines=True, builds_here=True)

    def __init__(self, module: str, setup: Setup) -> None:
        # Polygraphy reads this once, as it is imported.
        environment = {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(module == RTX))}
        super().__init__(partial(Runtime, module, setup.plugins.tensorrt), setup, environment)
        self._module = module

    def describe(self, options: BuildOptions) -> Environment:
        if self._module not in installed_modules():
            raise NotInstalled(f"{self._module} is not installed", _HOW_TO_INSTALL)
        cuda.require_gpu()
        environment: Environment = self._worker.call("describe", options)
        return environment

    def missing_ops(self) -> frozenset[str]:
        missing: frozenset[str] = self._worker.call("missing_ops")
        return missing

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        remedies: dict[str, BuildOptions] = self._worker.call("remedies", options)
        return remedies

    def require_builder(self) -> None:
        if self._module not in installed_modules():
            raise NotInstalled(f"An engine needs TensorRT, which is not installed: {_HOW_TO_INSTALL}.")
        if self._module == RTX:
            return
        try:
            cuda.require_gpu()
        except BackendError as error:
            raise BackendError(
                f"TensorRT builds only on a GPU, and {error}. Build on the target machine, or run "
                "`pip install tensorrt-rtx`, which needs none."
            ) from error

    def build(self, model: Model, variant: Variant, engine: Path) -> None:
        typing, options = variant.typing, variant.options
        if self._worker.call("has_strong_typing"):
            options = options_for(model, options)
        route, constraints = self._worker.call("route", options), None
        if route == "constraints":
            graph = source_graph(model, variant.exposed, typing.quantization)
            if typing.is_mixed:
                constraints = Constraints.of(model, typing, options)
        else:
            graph = typed_graph(model, typing, variant.exposed)
            if route == "held" and typing.is_mixed:
                constraints = Constraints.of_types(Model(model.identity, *graph), typing)
        request = Request(
            self._model_file(model, *graph), options, variant.profile, variant.shape_values, constraints
        )
        self._worker.call("build", request, engine.absolute(), progress=self._setup.progress)

    def prepare(self, model: Model, variant: Variant, engine: Path) -> None:
        if not engine.exists():
            self.build(model, variant, engine)
        self._worker.call("load", engine.absolute())
