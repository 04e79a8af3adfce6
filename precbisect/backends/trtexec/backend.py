"""The trtexec backend, as the rest of the package sees it."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from precbisect.backends.base import Backend, Capabilities, PinsUnsupported, Setup, Variant
from precbisect.backends.tensorrt import timing_cache
from precbisect.backends.tensorrt.builder import Constraints
from precbisect.backends.tensorrt.remedies import LEVELS, other_options
from precbisect.backends.trtexec.flags import Unwritable, precision_flags, setting_flags
from precbisect.backends.trtexec.layers import list_layers
from precbisect.backends.trtexec.machine import STOPPED
from precbisect.backends.trtexec.program import CACHE, ENGINE, Feed, Program
from precbisect.common.files import copy_file, scratch_folder, sha256_of, write_file, writing
from precbisect.common.signature import Array, Profile, Tensors
from precbisect.errors import BuildError, OptionError
from precbisect.graph import protos
from precbisect.graph.interface import dynamic_inputs
from precbisect.graph.model import Model
from precbisect.graph.parsing import options_for
from precbisect.graph.schemas import FLOAT, element_type
from precbisect.graph.writing import WeightFile
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.precision.shaping import shape_inputs
from precbisect.precision.typed_graph import source_graph, typed_graph

_MODEL = "model.onnx"
# Before 8.4 the default is 16 MiB, in which many layers find no kernel.
_OLD_WORKSPACE_MIB = 1024


class TrtexecBackend(Backend):
    capabilities = Capabilities(builds_engines=True, feeds_state_back=False)

    def __init__(self, setup: Setup) -> None:
        self._scratch = scratch_folder(setup.scratch)
        self._folder = Path(self._scratch.name).absolute()
        self._program = Program(setup, self._folder)
        self._weights: dict[str, WeightFile] = {}
        self._feed: Callable[[Tensors], Feed] | None = None
        self._outputs: dict[str, np.dtype[Any]] = {}
        self._working = threading.RLock()
        self._closed = False

    @contextmanager
    def _work(self) -> Iterator[None]:
        with self._working:
            if self._closed:
                raise BuildError(STOPPED)
            try:
                yield
            except Unwritable as error:
                raise OptionError(f"{error} Use the backend 'tensorrt', or change the model.") from error

    def describe(self, options: BuildOptions) -> Environment:
        with self._work():
            offer = self._program.offer
            offer.check(options)
            # A wrong plugin path is better found now than at the first build.
            _ = self._program.common_flags
        versions = {"tensorrt": offer.version}
        return Environment(backend="trtexec", route=offer.route(options), versions=versions, gpu=offer.gpu)

    def missing_ops(self) -> frozenset[str]:
        return frozenset() if self._program.offer.is_at_least(8, 6) else frozenset({"LayerNormalization"})

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        offer = self._program.offer
        # From TensorRT 10 on, the library sources are off unless they are asked for.
        default = [name for name in offer.tactic_sources if not (offer.is_at_least(10) and name[:2] == "CU")]
        sources = default if options.tactic_sources is None else options.tactic_sources
        return other_options(options, sources, LEVELS if "--builderOptimizationLevel" in offer.flags else ())

    def build(self, model: Model, variant: Variant, engine: Path) -> None:
        with self._work():
            self._feed = None
            self._program.machine.remove([ENGINE])
            try:
                self._build(model, variant)
            except BaseException:
                self._program.machine.remove([ENGINE])
                raise
            finally:
                self._program.machine.remove([_MODEL, CACHE])
            copy_file(self._folder / ENGINE, engine)

    def _build(self, model: Model, variant: Variant) -> None:
        offer, options = self._program.offer, variant.options
        offer.check(options)
        if "--stronglyTyped" in offer.flags:
            options = options_for(model, options)
        flags = [f"--onnx={_MODEL}", *self._settings(options, _ranges(model, variant))]
        if offer.route(options) == "typed":
            proto, weights = typed_graph(model, variant.typing, variant.exposed)
            flags += offer.among("--stronglyTyped")
        else:
            proto, weights = source_graph(model, variant.exposed, variant.typing.quantization)
            if variant.typing.is_mixed:
                layers = list_layers(model, *self._held(model, variant), offer.version)
                flags += precision_flags(layers, bool(variant.typing.quantization))
                for node in protos.all_nodes(proto.graph.node):
                    node.name = layers.renamed.get(node.name, node.name)

        name = f"{model.identity.sha256}.data"
        data, reads = self._weights.setdefault(name, WeightFile(self._folder / name)), [name, _MODEL]
        cache = Path(options.timing_cache) if options.timing_cache else None
        known = timing_cache.read(cache) if cache else b""
        with writing(self._folder):
            data.write_model(proto, weights, self._folder / _MODEL)
            if known:
                (self._folder / CACHE).write_bytes(known)
                reads.append(CACHE)
        self._program.build([*flags, *[f"--timingCacheFile={CACHE}"] * bool(cache)], reads)
        if cache and (self._folder / CACHE).exists():
            learnt = (self._folder / CACHE).read_bytes()
            timing_cache.require_alike(cache, known, learnt)
            write_file(cache, learnt)

    def _settings(self, options: BuildOptions, ranges: Profile) -> list[str]:
        offer, flags = self._program.offer, []
        if "--memPoolSize" not in offer.flags:
            flags.append(f"--workspace={options.workspace_mib or _OLD_WORKSPACE_MIB}")
            options = options.model_copy(update={"workspace_mib": None})
        return [*setting_flags(options, ranges, offer.tactic_sources), *flags]

    def _held(self, model: Model, variant: Variant) -> tuple[frozenset[str], frozenset[str]]:
        """The nodes whose layers are held to FP32 and to FP16."""
        offer, pins = self._program.offer, Constraints.of(model, variant.typing, variant.options)
        if "--layerPrecisions" in offer.flags:
            return pins.fp32, pins.fp16
        if variant.typing.pinned or pins.fp16:
            raise PinsUnsupported(
                f"The trtexec of TensorRT {offer.version} cannot set a layer's precision, and this plan sets "
                f"{len(variant.typing.pinned | pins.fp16):,}. It can prove an engine file, plain FP16 or "
                "FP32, and a plan of rewrites alone. For pins, use TensorRT 8.4 or later."
            )
        return frozenset(), frozenset()

    def prepare(self, model: Model, variant: Variant, engine: Path) -> None:
        with self._work():
            self._feed, held = None, self._folder / ENGINE
            if not engine.exists():
                self.build(model, variant, engine)
            elif not (held.exists() and sha256_of(engine) == sha256_of(held)):
                self._program.machine.remove([ENGINE])
                with writing(self._folder):
                    shutil.copyfile(engine, held)
            has_int64 = self._program.offer.is_at_least(9)
            self._feed = partial(
                Feed, dynamic=dynamic_inputs(model), shape_inputs=shape_inputs(model), has_int64=has_int64
            )
            self._outputs = {
                name: helper.tensor_dtype_to_np_dtype(element_type(model.types, name) or FLOAT)
                for name in (*model.graph.outputs, *variant.exposed)
            }

    def run(self, sample: Tensors) -> dict[str, Array]:
        with self._work():
            assert self._feed
            return self._program.outputs(self._feed(sample), self._outputs)

    def latency(self, sample: Tensors) -> float | None:
        with self._work():
            assert self._feed
            return self._program.latency(self._feed(sample))

    def close(self) -> None:
        self._closed = True
        self._program.machine.close()
        with self._working:
            self._scratch.cleanup()


def _ranges(model: Model, variant: Variant) -> Profile:
    """trtexec refuses shapes for a static model, and would take 1 for any size that it is not told."""
    sources = dict.fromkeys(dynamic_inputs(model), variant.profile)
    sources |= dict.fromkeys(shape_inputs(model), variant.shape_values)
    if lacking := [name for name, ranges in sources.items() if name not in ranges]:
        raise OptionError(
            f"TensorRT needs the range of the input '{lacking[0]}'. Give samples with --inputs."
        )
    return {name: ranges[name] for name, ranges in sources.items()}
