"""From an ONNX file to a serialized engine."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precbisect.backends import cuda
from precbisect.backends.tensorrt import phases, timing_cache
from precbisect.backends.tensorrt.constraints import allow_low_precision, constrain_layers
from precbisect.common.files import write_file
from precbisect.common.options import Progress
from precbisect.common.signature import Profile
from precbisect.errors import BuildError, OptionError
from precbisect.plan.schema import BuildOptions, Route

if TYPE_CHECKING:
    # The worker process has no use for these, and they would delay its start.
    from precbisect.graph.model import Model
    from precbisect.precision.typing_rules import Typing

_TURING = (7, 5)


@dataclass(frozen=True)
class Constraints:
    """The arguments of `constrain_layers`.

    Beside Q/DQ nodes none is held to FP16. TensorRT 8.6 then compiles a transformer's floats in FP32, and
    builds nothing if a norm is held to FP16.
    """

    producers: Mapping[str, str]
    fp32: frozenset[str]
    fp16: frozenset[str]

    @classmethod
    def of(cls, model: "Model", typing: "Typing", options: BuildOptions) -> "Constraints":
        """Unpinned layers are left to the builder, as in the user's own build, unless told otherwise."""
        held_low = typing.low_nodes & model.pinnable if options.strict_fp16 else frozenset()
        producers = {value: node.id for value, node in model.producer.items()}
        fp16 = frozenset() if typing.quantization else held_low | typing.forced_low
        return cls(producers, typing.pinned | typing.without_fp16, fp16)

    @classmethod
    def of_types(cls, typed: "Model", typing: "Typing | None" = None) -> "Constraints":
        """A weakly typed builder takes a file's types for hints. These make them binding."""
        # A Cast has its own type, and a constraint on it would describe its input.
        nodes = [node for node in typed.nodes.values() if node.op_type != "Cast" and not node.subgraphs]
        fp32, fp16 = (
            frozenset(node.id for node in nodes if typed.type_name(node.outputs[0]) == name)
            for name in ("FLOAT", "FLOAT16")
        )
        if typing and typing.quantization:
            # Between Q/DQ nodes, the type FP32 stands for INT8.
            fp32, fp16 = fp32 & (typing.pinned | typing.without_fp16), frozenset()
        return cls({value: node.id for value, node in typed.producer.items()}, fp32, fp16)


@dataclass(frozen=True)
class Request:
    path: str
    options: BuildOptions
    profile: Profile
    shape_values: Profile
    # None if the file's own types stand: a strongly typed build, or a plain FP32 build.
    constraints: Constraints | None


def offers_constraints(trt: Any) -> bool:
    return hasattr(trt.BuilderFlag, "FP16") and hasattr(trt.ILayer, "precision")


def has_strong_typing(trt: Any) -> bool:
    return hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def is_rtx(trt: Any) -> bool:
    """It compiles kernels where the engine is loaded, so it builds for GPUs that it has never seen."""
    return hasattr(trt, "ComputeCapability")


def route_of(trt: Any, options: BuildOptions) -> Route:
    """The route follows from what the module offers, not from its version."""
    if not offers_constraints(trt):
        return "typed"
    if not options.strongly_typed:
        return "constraints"
    return "typed" if has_strong_typing(trt) else "held"


def configure(trt: Any, builder: Any, options: BuildOptions) -> Any:
    config = builder.create_builder_config()
    set_tf32(trt, config, options)
    if is_rtx(trt) and cuda.compute_capability() == _TURING:
        # By default its engines are for Ampere and later.
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    if options.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    if options.optimization_level is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise OptionError(f"TensorRT {trt.__version__} has no optimization levels. Drop that option.")
        config.builder_optimization_level = options.optimization_level
    if options.tactic_sources is not None:
        known = trt.TacticSource.__members__
        if unknown := set(options.tactic_sources) - known.keys():
            raise OptionError(
                f"TensorRT {trt.__version__} has no tactic source {min(unknown)}. Choose from "
                f"{', '.join(known)}."
            )
        config.set_tactic_sources(sum(1 << int(known[name]) for name in set(options.tactic_sources)))
    return config


def make_parser(trt: Any, network: Any, logger: Any) -> Any:
    parser = trt.OnnxParser(network, logger)
    # From 8.6.1 to 9.x it is off, and InstanceNormalization then becomes a plugin that needs cuDNN.
    if (flag := getattr(getattr(trt, "OnnxParserFlag", None), "NATIVE_INSTANCENORM", None)) is not None:
        parser.set_flag(flag)
    return parser


def build(
    trt: Any,
    builder: Any,
    logger: Any,
    request: Request,
    timings: dict[Hashable, Any],
    progress: Progress | None = None,
) -> bytes:
    """`timings` keeps the timing caches of this process's builds, for the builds that follow."""
    name = "STRONGLY_TYPED" if route_of(trt, request.options) == "typed" else "EXPLICIT_BATCH"
    # Where a mode is the only one, its flag may be gone.
    flag = getattr(trt.NetworkDefinitionCreationFlag, name, None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = make_parser(trt, network, logger)
    if not parser.parse_from_file(request.path):
        faults = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BuildError(
            f"TensorRT cannot parse the model: {faults}. "
            "Export it without that node, or give a --plugin for it."
        )

    config = configure(trt, builder, request.options)
    _add_profile(builder, config, network, request)
    if pins := request.constraints:
        layers = map(network.get_layer, range(network.num_layers))
        allow_low_precision(trt, config, any(layer.type.name == "QUANTIZE" for layer in layers))
        # A node with no layer was folded into a constant by the parser, which works in FP32.
        constrain_layers(trt, network, pins.producers, pins.fp32, pins.fp16)
    if progress and hasattr(config, "progress_monitor"):
        # The local name keeps the Python object alive for as long as the builder calls it.
        config.progress_monitor = monitor = phases.monitor(trt, progress)  # noqa: F841
    with _timing_cache(trt, config, request, timings, progress):
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise BuildError(
                "TensorRT cannot build the engine. If its message speaks of memory, raise --workspace-mib. "
                "Otherwise try another --optimization-level or TensorRT version."
            )
    return bytes(engine)


@contextmanager
def _timing_cache(
    trt: Any, config: Any, request: Request, timings: dict[Hashable, Any], progress: Progress | None
) -> Iterator[None]:
    """Attach the user's file, which a good build then replaces, or else this process's own cache."""
    path = Path(request.options.timing_cache) if request.options.timing_cache else None
    if path:
        content = timing_cache.read(path)
        timing_cache.require_alike(path, content, bytes(config.create_timing_cache(b"").serialize()))
    if is_rtx(trt):
        # There a cache changes nothing, except that the builder then wants a GPU.
        if path and progress:
            progress(f"TensorRT-RTX times no kernels, so '{path}' is not used")
        yield
    elif path:
        cache = config.create_timing_cache(content)
        if cache is None or not config.set_timing_cache(cache, False):
            raise timing_cache.refusal(path)
        yield
        write_file(path, bytes(config.get_timing_cache().serialize()))
    else:
        # A cache holds only for the settings that it was made with.
        if (settings := (request.options, request.constraints is None)) not in timings:
            timings[settings] = config.create_timing_cache(b"")
        config.set_timing_cache(timings[settings], False)
        yield


def set_tf32(trt: Any, config: Any, options: BuildOptions) -> None:
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)


def _add_profile(builder: Any, config: Any, network: Any, request: Request) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    varying = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    if not varying:
        return
    profile = builder.create_optimization_profile()
    for tensor in varying:
        ranges = request.shape_values if tensor.is_shape_tensor else request.profile
        if tensor.name not in ranges:
            raise OptionError(
                f"TensorRT needs the range of the input '{tensor.name}'. Give samples with --inputs."
            )
        limits = ranges[tensor.name]
        setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
        setter(tensor.name, limits.min, limits.opt, limits.max)
    config.add_optimization_profile(profile)
