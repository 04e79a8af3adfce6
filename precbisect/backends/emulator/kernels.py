"""Running one node at a time in ONNX Runtime.

Nodes that differ only in their names share a session, so ten thousand nodes need a few dozen, and no
session depends on the plan.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, defs, helper

from precbisect.backends import sessions
from precbisect.backends.emulator.offloading import Gpu, gains_from_gpu
from precbisect.common.files import StrPath
from precbisect.common.formats import FP16, Format
from precbisect.common.signature import Array
from precbisect.graph import ops
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import opsets_of
from precbisect.graph.writing import with_weights

# A loop over a growing tensor could otherwise open sessions without end.
_MAX_SESSIONS = 2048
# From this many values on, a tensor is worth threads and reused memory.
_LARGE = 1 << 18
# Beyond this many, results are rounded in place. That takes longer, but a session holds each three times.
_HUGE = 1 << 22
# The arena would keep a block for rounding more, such as a language model's head, that nothing else can fill.
_BEYOND_ARENA = 1 << 26

Slots = tuple[int, ...]
# The inputs and the outputs that a session rounds, and the ONNX type that it rounds them to.
_Rounding = tuple[Slots, Slots, int]
# A session, the place and name of each of its inputs, and the names of its outputs.
_Kernel = tuple[Any, list[tuple[int, str]], list[str]]


@cache
def _needs_shapes(op_type: str, domain: str) -> bool:
    """ONNX Runtime expands an op for which it has no kernel, and the expansion may depend on the shapes."""
    if ops.has(op_type, Trait.HEAVY) or not defs.has(op_type, domain):
        return False
    return bool(defs.get_schema(op_type, domain).has_context_dependent_function)  # type: ignore[attr-defined]


def _shape(node: Node, value: Any) -> tuple[int, ...] | None:
    """The shape to declare. With none, one session serves every shape."""
    return getattr(value, "shape", None) if _needs_shapes(node.op_type, node.proto.domain) else None


class Kernels:
    def __init__(
        self,
        model: Model,
        libraries: Sequence[StrPath],
        shared: "Kernels | None" = None,
        gpu: Gpu | None = None,
    ) -> None:
        self.gpu: Gpu | None = shared.gpu if shared else gpu
        self._model = model
        self._libraries = libraries
        self._keys: dict[Node, tuple[bytes, bool]] = {}
        self._sessions: dict[tuple[Any, ...], _Kernel] = shared._sessions if shared else {}
        self._opsets = repr(sorted(opsets_of(model.proto).items())).encode()
        self._input_bytes = 0

    def round(self, values: Array, low_format: Format = FP16) -> Array:
        """Round to the low format and back. This is many times faster than numpy."""
        if values.size > _BEYOND_ARENA:
            return self._round_in_place(np.array(values, order="C"), low_format)
        session = _rounder(low_format.onnx_type, values.size >= _LARGE)
        rounded: Array = sessions.run(session, ["y"], {"x": values})[0]
        return rounded

    def expect(self, input_bytes: int) -> None:
        """The arena's blocks keep their sizes, so those of a smaller sample would lie idle."""
        if input_bytes > self._input_bytes > 0:
            free_idle_memory()
        self._input_bytes = input_bytes

    def run(
        self,
        node: Node,
        inputs: Sequence[Any],
        round_in: Slots = (),
        round_out: Slots = (),
        low_format: Format = FP16,
    ) -> list[Any]:
        """`inputs` holds the node's inputs, then its captured values."""
        if found := self._run_on_gpu(node, inputs, (round_in, round_out, low_format.onnx_type)):
            return found
        size = max((getattr(value, "size", 0) for value in inputs), default=0)
        large = size >= _LARGE
        round_out, in_place = ((), round_out) if size > _HUGE else (round_out, ())
        rounding = round_in, round_out, low_format.onnx_type
        session, feeds, results = self._kernel(node, inputs, rounding, large)
        outputs = sessions.run(session, results, {name: inputs[slot] for slot, name in feeds})
        # In ONNX Runtime 1.23 a sequence's items can point into the inputs without keeping them alive.
        values = ([item.copy() for item in value] if isinstance(value, list) else value for value in outputs)
        outputs = [next(values) if name else None for name in node.outputs]
        for slot in in_place:
            self._round_in_place(outputs[slot], low_format)
        return outputs

    def _round_in_place(self, values: Array, low_format: Format) -> Array:
        flat = values.reshape(-1)
        for start in range(0, flat.size, _LARGE):
            flat[start : start + _LARGE] = self.round(flat[start : start + _LARGE], low_format)
        return values

    def _run_on_gpu(self, node: Node, inputs: Sequence[Any], rounding: _Rounding) -> list[Any] | None:
        if not (self.gpu and self.gpu.is_usable and gains_from_gpu(node, inputs)):
            return None
        session, feeds, results = self._kernel(node, inputs, rounding, True, self.gpu)
        return (
            self.gpu.run(session, results, {name: inputs[slot] for slot, name in feeds}) if session else None
        )

    def _kernel(
        self, node: Node, inputs: Sequence[Any], rounding: _Rounding, large: bool, gpu: Gpu | None = None
    ) -> _Kernel:
        if node.is_random:
            # A new session starts its generator afresh, so every run draws the same numbers.
            return self._compile(node, inputs, rounding, large, gpu)
        node_key, by_shape = self._keys.get(node) or self._key(node)
        types = [getattr(value, "dtype", None) for value in inputs]
        shapes = [_shape(node, value) for value in inputs] if by_shape else ()
        key = (node_key, rounding, large, gpu, *types, *shapes)
        if (kernel := self._sessions.get(key)) is None:
            if len(self._sessions) >= _MAX_SESSIONS:
                self._sessions.clear()
            kernel = self._sessions[key] = self._compile(node, inputs, rounding, large, gpu)
        return kernel

    def _anonymous(self, node: Node) -> NodeProto:
        proto = helper.make_node(
            node.op_type,
            [f"in{slot}" if name else "" for slot, name in enumerate(node.inputs)],
            [f"out{slot}" if name else "" for slot, name in enumerate(node.outputs)],
            domain=node.proto.domain,
        )
        proto.attribute.extend(node.proto.attribute)
        if node.is_random and node.attribute("seed") is None:
            seed = zlib.crc32(node.id.encode()) >> 8
            proto.attribute.append(
                helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )
        return proto

    def _key(self, node: Node) -> tuple[bytes, bool]:
        """What the nodes that share a session have in common, and whether their shapes must agree too."""
        containers = [info.SerializeToString() for name in node.inputs if (info := self._container(name))]
        key = b"".join([self._anonymous(node).SerializeToString(), self._opsets, *containers])
        self._keys[node] = key, _needs_shapes(node.op_type, node.proto.domain)
        return self._keys[node]

    def _container(self, name: str) -> Any:
        """The declared type of a sequence or optional, which a value alone does not show."""
        declared = self._model.types.get(name)
        return None if declared is None or declared.HasField("tensor_type") else declared

    def _compile(
        self, node: Node, inputs: Sequence[Any], rounding: _Rounding, large: bool, gpu: Gpu | None
    ) -> _Kernel:
        proto = self._anonymous(node)
        feeds = [(slot, name) for slot, name in enumerate((*proto.input, *node.captured)) if name]
        names = (*node.inputs, *node.captured)
        infos = [self._declare(name, names[at], inputs[at], _shape(node, inputs[at])) for at, name in feeds]
        results = [name for name in proto.output if name]
        round_in, round_out, onnx_type = rounding
        before, after = [], []
        for slot in round_in:
            before += _cast_and_back(proto.input[slot], f"rounded{slot}", onnx_type)
            proto.input[slot] = f"rounded{slot}"
        for slot in round_out:
            after += _cast_and_back(f"exact{slot}", proto.output[slot], onnx_type)
            proto.output[slot] = f"exact{slot}"
        source = self._model.proto
        kernel = _model_of([*before, proto, *after], infos, results, source.opset_import)
        kernel.functions.extend(source.functions)
        whole = with_weights(kernel, self._model.weights)
        threaded = large or node.has(Trait.HEAVY)
        return gpu.open(whole) if gpu else _open(whole, large, threaded, self._libraries), feeds, results

    def _declare(self, name: str, source: str, value: Any, shape: tuple[int, ...] | None) -> ValueInfoProto:
        if container := self._container(source):
            return helper.make_value_info(name, container)
        sample = value[0] if isinstance(value, list) else value
        declare = (
            helper.make_tensor_sequence_value_info
            if isinstance(value, list)
            else helper.make_tensor_value_info
        )
        return declare(name, helper.np_dtype_to_tensor_dtype(np.asarray(sample).dtype), shape)


def _model_of(
    nodes: list[NodeProto],
    inputs: list[ValueInfoProto],
    outputs: list[str],
    imports: Iterable[OperatorSetIdProto] = (),
) -> ModelProto:
    graph = helper.make_graph(nodes, "kernel", inputs, [ValueInfoProto(name=name) for name in outputs])
    opsets = {"": 17} | {entry.domain: entry.version for entry in imports}
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=sessions.NEWEST_IR_VERSION,
    )


def free_idle_memory() -> None:
    """Give the system what the shared arena holds for reuse."""
    sessions.run(_rounder(FP16.onnx_type, True), ["y"], {"x": np.zeros(1, np.float32)}, sessions.shrinking())


@cache
def _rounder(onnx_type: int, large: bool) -> Any:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    return _open(_model_of(_cast_and_back("x", "y", onnx_type), [x], ["y"]), large, threaded=False)


def _open(model: ModelProto, large: bool, threaded: bool, libraries: Sequence[StrPath] = ()) -> Any:
    options = sessions.session_options(libraries)
    # An arena for each session would hold on to the largest tensor that it ever made.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    if large:
        sessions.use_shared_arena(options)
    # Each session has threads of its own, so only those with much work get any.
    options.intra_op_num_threads = sessions.THREADS if threaded else 1
    # A thread that spins takes a core from the next session, or from another process.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return sessions.cpu_session(model.SerializeToString(), options)


def _cast_and_back(source: str, result: str, onnx_type: int) -> list[NodeProto]:
    return [
        helper.make_node("Cast", [source], [f"{result}_low"], to=onnx_type),
        helper.make_node("Cast", [f"{result}_low"], [result], to=TensorProto.FLOAT),
    ]
