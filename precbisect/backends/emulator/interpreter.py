"""Running a model node by node, in FP32 or under a typing."""

import math
import sys
from collections import deque
from collections.abc import Callable, Collection, Container, Generator, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from precbisect.backends import sessions
from precbisect.backends.base import EmulationFailed, as_array
from precbisect.backends.emulator.control import is_control, run_control
from precbisect.backends.emulator.kernels import Kernels, Slots
from precbisect.backends.emulator.offloading import Gpu
from precbisect.backends.emulator.rounded_weights import RoundedWeights
from precbisect.backends.emulator.sketches import Sketch, Sketches, summaries
from precbisect.common.files import StrPath
from precbisect.common.formats import FP16, Format
from precbisect.common.options import Limits
from precbisect.common.signature import Array, Tensors
from precbisect.errors import ModelError
from precbisect.graph.importers import importer_of
from precbisect.graph.model import Graph, Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind
from precbisect.graph.splitting import Call, Layers, reduces_nothing
from precbisect.precision.quantization import Quantization, channel_axis, quantized, weight_of
from precbisect.precision.typing_rules import Typing

# The values that are alive. Constants are not among them.
Live = dict[str, Any]
_ALWAYS_ALLOWED_TRIPS = 256


class Step(NamedTuple):
    """One execution of a node. Keys rise through a run, so the steps of two runs can be paired."""

    key: tuple[int, ...]
    node: Node
    inputs: list[Any]
    outputs: list[Any]
    # The values that nothing needs after this step.
    spent: tuple[str, ...]


def _layers_of(node: Node, inputs: Sequence[Any]) -> Layers | None:
    layers = importer_of(node).layers
    return layers if layers and node.low_inputs and not reduces_nothing(node, inputs) else None


class Interpreter:
    def __init__(
        self,
        model: Model,
        libraries: Sequence[StrPath] = (),
        shared: "Interpreter | None" = None,
        memory_mib: int = Limits.memory_mib,
        gpu: Gpu | None = None,
    ) -> None:
        self.model, self._libraries = model, libraries
        self.kernels: Kernels = Kernels(model, libraries, shared.kernels if shared else None, gpu)
        self._rounded: RoundedWeights = (
            shared._rounded if shared else RoundedWeights(model, (memory_mib << 20) // 2)
        )
        self.sketches: Sketches = shared.sketches if shared else Sketches()

    def on(self, model: Model) -> "Interpreter":
        """For a rewrite or a cut of this model. It shares the sessions and the rounded weights."""
        return self if model is self.model else Interpreter(model, self._libraries, self)

    def run(self, sample: Tensors, typing: Typing | None) -> dict[str, Array]:
        live = dict(sample)
        deque(self.steps(sample, typing, live), maxlen=0)
        return self.outputs(live)

    def values(self, sample: Tensors, names: Collection[str]) -> dict[str, Array]:
        """These values in FP32. The run ends as soon as it has them."""
        values = {name: sample[name] for name in names if name in sample}
        for step in self.steps(sample, None):
            pairs = zip(step.node.outputs, step.outputs, strict=False)
            values.update((name, np.asarray(value)) for name, value in pairs if name in names)
            if len(values) == len(names):
                break
        return values

    def outputs(self, live: Live) -> dict[str, Array]:
        names = self.model.graph.outputs
        return dict(zip(names, map(as_array, self.fetch(names, live)), strict=True))

    def steps(
        self, sample: Tensors, typing: Typing | None, live: Live | None = None, start: int = 0
    ) -> Generator[Step, None, Any]:
        """Run the main graph from its node `start`. With no typing, nothing is rounded."""
        self.kernels.expect(sum(getattr(value, "nbytes", 0) for value in sample.values()))
        run = _Run(self, sample, typing, dict(sample) if live is None else live)
        steps = run.graph(self.model.graph, (), start)
        return (
            self._sketching(steps, sample, typing) if sample is self.sketches.sample and not start else steps
        )

    def sketch(self, sample: Tensors, typing: Typing | None) -> Sketch:
        """That of an earlier run, if there was one on `sketches.sample`."""
        if (kept := self.sketches.find(self.model, sample, typing)) is not None:
            return kept
        return {step.node.id: summaries(step.outputs) for step in self.steps(sample, typing)}

    def _sketching(
        self, steps: Iterable[Step], sample: Tensors, typing: Typing | None
    ) -> Generator[Step, None, None]:
        sketch: Sketch = {}
        for step in steps:
            sketch[step.node.id] = summaries(step.outputs)
            yield step
        self.sketches.keep(self.model, sample, typing, sketch)

    def evaluate(
        self,
        node: Node,
        inputs: Sequence[Any],
        low: bool,
        rounded: Container[str] = (),
        low_format: Format = FP16,
    ) -> list[Any]:
        """Run one node, in `low_format` if it is `low`. `rounded` holds the values already in that format."""
        round_in: list[int] = []
        round_out: tuple[int, ...] = ()
        if low and node.op_type == "Gather" and node.inputs[0] in self.model.constants:
            # Rounding the rows that are picked saves a copy of a whole embedding table.
            round_out = node.low_outputs
        elif low:
            inputs = list(inputs)
            for slot in node.low_inputs:
                name = node.inputs[slot]
                if name in self.model.constants:
                    inputs[slot] = self.rounded_constant(name, low_format)
                elif name not in rounded:
                    round_in.append(slot)
            if (node.kind is Kind.COMPUTE and not node.has(Trait.EXACT)) or not node.low_inputs:
                round_out = node.low_outputs
        if low and _layers_of(node, inputs):
            store = partial(self.kernels.round, low_format=low_format)
            given = [store(value) if slot in round_in else value for slot, value in enumerate(inputs)]
            return [store(result) for result in self.evaluate_layers(node, given, store)]
        return self._run(node, inputs, tuple(round_in), round_out, low_format)

    def evaluate_layers(
        self, node: Node, inputs: Sequence[Any], store: Callable[[Array], Array]
    ) -> list[Any]:
        """Run one node in FP32, with `store` applied between the layers that the parser makes of it."""

        def whole(first: Array) -> Array:
            return np.asarray(self._run(node, [np.asarray(first), *inputs[1:]])[0])

        if not (layers := _layers_of(node, inputs)):
            return self._run(node, inputs)
        with np.errstate(all="ignore"):
            return [np.asarray(layers(Call(node, inputs, whole, lambda values: store(np.asarray(values)))))]

    def inner_range(self, node: Node, inputs: Sequence[Any]) -> tuple[float, float] | None:
        """The smallest non-zero and the largest magnitude between the layers that the parser makes of a node.

        They are those of FP32, and count no infinity. None if the node hides no values.
        """
        floor, peak = math.inf, 0.0

        def watch(values: Array) -> Array:
            nonlocal floor, peak
            sizes = np.abs(values)
            counts = np.isfinite(sizes) & (sizes > 0)
            floor = float(sizes.min(initial=floor, where=counts))
            peak = float(sizes.max(initial=peak, where=counts))
            return values

        if not _layers_of(node, inputs):
            return None
        self.evaluate_layers(node, inputs, watch)
        return floor, peak

    def _run(
        self,
        node: Node,
        inputs: Sequence[Any],
        round_in: Slots = (),
        round_out: Slots = (),
        low_format: Format = FP16,
    ) -> list[Any]:
        try:
            return self.kernels.run(node, inputs, round_in, round_out, low_format)
        except sessions.ORT_ERRORS as error:
            raise EmulationFailed(f"'{node.id}' ({node.op_type}) cannot run: {error}") from error

    def rounded_constant(self, name: str, low_format: Format = FP16) -> Array:
        values = self.model.constants[name]
        return self._rounded.get(values, low_format, partial(self.kernels.round, values, low_format))

    def quantize(self, node: Node, inputs: Sequence[Any], quantization: Quantization) -> list[Any]:
        """The node's inputs, as its Q/DQ nodes leave them."""

        def rounded(slot: int) -> Array:
            return quantized(inputs[slot], *quantization.scale_at(self.model, node, slot))

        results = list(inputs)
        for slot, scale in quantization.settings(node):
            weight, how = (
                weight_of(self.model, node.inputs[slot]),
                (scale, channel_axis(self.model, node, slot)),
            )
            results[slot] = (
                rounded(slot) if weight is None else self._rounded.get(weight, how, partial(rounded, slot))
            )
        return results

    def fetch(self, names: Iterable[str], live: Live) -> list[Any]:
        constants = self.model.constants
        return [live[name] if name in live else constants.get(name) for name in names]


class _Run:
    def __init__(self, interpreter: Interpreter, sample: Tensors, typing: Typing | None, live: Live) -> None:
        self._interpreter, self._sample, self._typing, self._live = interpreter, sample, typing, live
        self._longest_loop = 0

    def graph(self, graph: Graph, key: tuple[int, ...], start: int = 0) -> Generator[Step, None, list[Any]]:
        interpreter, live = self._interpreter, self._live
        low_nodes = self._typing.low_nodes if self._typing else ()
        low_values = self._typing.low_values if self._typing else ()
        low_format = self._typing.low_format if self._typing else FP16
        quantization = self._typing.quantization if self._typing else None
        for at in range(start, len(graph.nodes)):
            node = graph.nodes[at]
            inputs = interpreter.fetch(node.inputs + node.captured, live)
            if quantization and node.id in quantization.inputs:
                inputs = interpreter.quantize(node, inputs, quantization)
            try:
                if node.outputs and node.outputs[0] in self._sample:
                    # A sample may bring the recorded outputs of a plugin that cannot run here.
                    outputs = [self._sample.get(name) for name in node.outputs]
                elif node.subgraphs and is_control(node):
                    outputs = yield from self._control(node, inputs, (*key, node.order))
                else:
                    outputs = interpreter.evaluate(node, inputs, node.id in low_nodes, low_values, low_format)
            except (EmulationFailed, ValueError) as error:
                if self._typing:
                    raise EmulationFailed(str(error)) from error
                raise ModelError(
                    f"The emulator cannot run this model in FP32: {error} "
                    "Export it without that node, or report this as a bug."
                ) from error
            live.update(zip(node.outputs, outputs, strict=False))
            live.pop("", None)
            for name in graph.spent[at]:
                live.pop(name, None)
            yield Step((*key, node.order, sys.maxsize), node, inputs, outputs, graph.spent[at])
        return interpreter.fetch(graph.outputs, live)

    def _control(
        self, node: Node, inputs: list[Any], key: tuple[int, ...]
    ) -> Generator[Step, None, list[Any]]:
        def run_body(body: Graph, arguments: Sequence[Any], trip: int) -> Generator[Step, None, list[Any]]:
            if self._typing and trip > _ALWAYS_ALLOWED_TRIPS and trip > 4 * self._longest_fp32_loop:
                raise EmulationFailed(f"The loop '{node.id}' does not end.")
            self._longest_loop = max(self._longest_loop, trip)
            self._live.update(zip(body.inputs, arguments, strict=True))
            return self.graph(body, (*key, trip))

        return run_control(self._interpreter.model, node, inputs, run_body)

    @cached_property
    def _longest_fp32_loop(self) -> int:
        """A rounded counter can stall for ever, so loops are held to a multiple of their FP32 length."""
        exact = _Run(self._interpreter, self._sample, None, dict(self._sample))
        deque(exact.graph(self._interpreter.model.graph, ()), maxlen=0)
        return exact._longest_loop
