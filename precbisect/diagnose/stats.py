"""Walking the FP32 run and the FP16 run side by side. Statistics are kept; tensors are not."""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.backends.emulator.sketches import stand_ins
from precbisect.common.formats import FP16
from precbisect.common.options import Progress
from precbisect.common.signature import Shape, Tensors
from precbisect.diagnose import measures
from precbisect.diagnose.measures import (
    NOTABLE_ERROR,
    comfort_limit,
    is_fp32_array,
    output_error,
    severity,
    worst,
)
from precbisect.diagnose.saturation import Edge, Saturation
from precbisect.diagnose.thinning import thinned
from precbisect.diagnose.weights import weight_notes
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind
from precbisect.precision.typing_rules import Typing
from precbisect.results.records import WeightNote

# Error that grows by this factor in one node was made there.
_LEAP = 2


@dataclass
class Errors:
    """One node's error under one typing, on the worst sample."""

    raw: float | None = None
    # Without the places where the FP32 value does not fit FP16.
    in_range: float | None = None

    def add(self, step: Step, outputs: Sequence[object], overflows: bool) -> float | None:
        error = output_error(step.outputs, outputs)
        self.merge(Errors(error, output_error(step.outputs, outputs, in_range=True) if overflows else error))
        return error

    def merge(self, other: "Errors") -> None:
        self.raw, self.in_range = worst([self.raw, other.raw]), worst([self.in_range, other.in_range])


ErrorTable = defaultdict[str, Errors]


@dataclass
class Work:
    """What one run asks of a node."""

    multiply_adds: int = 0
    elements: int = 0
    depth: int = 1


@dataclass(frozen=True, eq=False)
class TensorStats:
    """Statistics on one model. The functions here that learn more return a new one."""

    interpreter: Interpreter
    # The largest finite and the smallest non-zero magnitude of each float value, and its largest shape.
    peak: dict[str, float] = field(default_factory=dict)
    floor: dict[str, float] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    # By node, the same two magnitudes between the layers that TensorRT's parser makes of it.
    inner_peak: dict[str, float] = field(default_factory=dict)
    inner_floor: dict[str, float] = field(default_factory=dict)
    # The nodes that ran on any sample.
    reached: set[str] = field(default_factory=set)
    # For a value whose peak does not fit FP16, such as masked scores, the peak of what does.
    fitting_peak: dict[str, float] = field(default_factory=dict)
    harmful: set[Edge] = field(default_factory=set)
    accumulated: ErrorTable = field(default_factory=lambda: defaultdict(Errors))
    local: ErrorTable = field(default_factory=lambda: defaultdict(Errors))
    # The local error that FP16's resolution would cause if its range had no limits.
    resolution: dict[str, float] = field(default_factory=dict)
    # Where that error is notable, the input whose rounding causes the most of it.
    sensitive: dict[str, str] = field(default_factory=dict)
    # The nodes whose local error comes from values that are too small.
    underflows: set[str] = field(default_factory=set)
    work: defaultdict[str, Work] = field(default_factory=lambda: defaultdict(Work))
    weights: dict[tuple[str, str], WeightNote] = field(default_factory=dict)
    # The nodes whose local errors were estimated from a few rows, where they showed no fault.
    estimated: set[str] = field(default_factory=set)
    # The runs that the errors come from, so that a closer look can repeat them.
    compared: list[Tensors] = field(default_factory=list)

    @property
    def model(self) -> Model:
        return self.interpreter.model

    def peak_of(self, values: Sequence[str]) -> float:
        return max((self.peak.get(name, 0.0) for name in values), default=0.0)

    def peak_at(self, node: Node) -> float:
        """The largest magnitude that the node reads or makes."""
        return max(self.peak_of((*node.inputs, *node.outputs)), self.inner_peak.get(node.id, 0.0))

    def is_large(self, value: str) -> bool:
        return self.peak.get(value, 0.0) > comfort_limit(self.model, value)


def collect_stats(
    earlier: TensorStats, samples: Sequence[Tensors], typing: Typing, progress: Progress, compared: int = 1
) -> TensorStats:
    """Ranges come from every sample. Errors cost far more, so they come from the first `compared`."""
    stats = _copy(earlier)
    for number, sample in enumerate(samples):
        progress(f"Tracing sample {number + 1} of {len(samples)}")
        _Collector(stats).walk(sample, typing if number < compared else None, first=not stats.work)
    if _is_sketched(stats) and stats.interpreter.sketches.sample is None:
        # The trials to come will then have done most of the work of `accumulated_errors`.
        stats.interpreter.sketches.sample = stats.compared[0]
    return stats


def revisit(earlier: TensorStats, sample: Tensors, typing: Typing) -> tuple[TensorStats, ErrorTable]:
    """Compare one more sample under other pins: the statistics with its local errors, and the others."""
    stats, table = _copy(earlier), defaultdict[str, Errors](Errors)
    _Collector(stats, table).walk(sample, typing, first=False)
    return stats, table


def look_closer(earlier: TensorStats, samples: Iterable[Tensors], names: set[str]) -> TensorStats:
    """Measure these nodes' local errors on further samples, until each shows a fault."""
    stats = _copy(earlier)
    for sample in samples:
        is_new = not _is_compared(stats, sample)
        if wanted := names if is_new else names & stats.estimated:
            collector = _Collector(stats)
            for step in stats.interpreter.steps(sample, None):
                if step.node.id in wanted:
                    collector.measure_local(step, stats.peak_at(step.node) > FP16.largest)
            if faulty := {name for name in names if severity(stats.local[name].in_range) > NOTABLE_ERROR}:
                stats.compared.extend([sample] * is_new)
                names = names - faulty
    return stats


def accumulated_errors(stats: TensorStats, model: Model, typing: Typing) -> ErrorTable:
    """In the traced model or a rewrite of it, on the sample that the traced errors start from.

    If the model's tensors are large, the errors are estimated from sketches of them.
    """
    table: ErrorTable = defaultdict(Errors)
    interpreter, sample = stats.interpreter.on(model), stats.compared[0]
    if _is_sketched(stats):
        with contextlib.suppress(EmulationFailed):
            rounded, exact = interpreter.sketch(sample, typing), interpreter.sketch(sample, None)
            for name in (name for name in exact if name in stats.model.nodes):
                expected, found = stand_ins(exact[name], rounded[name])
                step = Step((), model.nodes[name], [], expected, ())
                table[name].add(step, found, stats.peak_of(step.node.outputs) > FP16.largest)
            return table
    for step, twin in _paired(interpreter, sample, typing):
        if twin and step.node.id in stats.model.nodes:
            table[step.node.id].add(step, twin.outputs, stats.peak_of(step.node.outputs) > FP16.largest)
    return table


def _is_sketched(stats: TensorStats) -> bool:
    """A sketch has one entry for each node, so it cannot follow branches and loops."""
    return bool(stats.estimated) and not any(node.subgraphs for node in stats.model.graph.nodes)


def _copy(stats: TensorStats) -> TensorStats:
    shared = {id(each): each for each in (stats.interpreter, *stats.compared)}
    return copy.deepcopy(stats, shared)


def _is_compared(stats: TensorStats, sample: Tensors) -> bool:
    return any(all(seen[name] is value for name, value in sample.items()) for seen in stats.compared)


def evaluate_unbounded(
    interpreter: Interpreter, node: Node, inputs: Sequence[Any], slots: Sequence[int]
) -> list[Any]:
    """Run a node with these inputs, and its results, rounded to FP16's resolution but not its range."""
    inputs = [FP16.round_mantissa(value) if at in slots else value for at, value in enumerate(inputs)]
    outputs = (
        interpreter.evaluate_layers(node, inputs, FP16.round_mantissa)
        if slots
        else interpreter.evaluate(node, inputs, low=False)
    )
    return [FP16.round_mantissa(v) if slots and at in node.low_outputs else v for at, v in enumerate(outputs)]


def _paired(
    interpreter: Interpreter, sample: Tensors, typing: Typing | None
) -> Iterator[tuple[Step, Step | None]]:
    """Each FP32 step with its FP16 twin, unless that run took another branch or broke down."""

    def twins() -> Iterator[Step]:
        if typing:
            with contextlib.suppress(EmulationFailed):
                for step in interpreter.steps(sample, typing):
                    # Only the results are compared, so the inputs can go.
                    step.inputs.clear()
                    yield step

    others = twins()
    twin = next(others, None)
    for step in interpreter.steps(sample, None):
        while twin and twin.key < step.key:
            twin = next(others, None)
        is_paired = twin is not None and twin.key == step.key
        yield step, twin if is_paired else None
        # In this order, the two runs never both hold a node's inputs and its results.
        step.inputs.clear()
        twin = next(others, None) if is_paired else twin


def _only_rearranges(step: Step) -> bool:
    given = step.inputs[0] if step.node.has(Trait.SELECTS) else None
    return is_fp32_array(given) and given.size == step.outputs[0].size


class _Collector:
    """One sample's walk."""

    def __init__(self, stats: TensorStats, table: ErrorTable | None = None) -> None:
        self._interpreter, self._model, self._stats = stats.interpreter, stats.model, stats
        self._table = stats.accumulated if table is None else table
        self._saturation = Saturation(stats.interpreter, stats.harmful)
        # Of this walk: each value's peak and floor, and its error in the FP16 run.
        self._ranges: dict[str, tuple[float, float]] = {}
        self._errors: dict[str, float] = {}

    def walk(self, sample: Tensors, typing: Typing | None, first: bool) -> None:
        stats = self._stats
        if typing and not _is_compared(stats, sample):
            stats.compared.append(sample)
        for step, twin in _paired(self._interpreter, sample, typing):
            node = step.node
            stats.reached.add(node.id)
            peaks = self._measure_ranges(step)
            large = {name for name, peak in peaks.items() if peak > comfort_limit(self._model, name)}
            self._saturation.see(step, large)
            overflows = max([*peaks.values(), self._measure_inner(step)]) > FP16.largest
            error = math.inf if twin is None else self._compare(step, twin, overflows)
            given = max((self._errors.get(name, 0.0) for name in node.inputs), default=0.0)
            # A fault in a single row shows here too, unless an earlier one hides it.
            leaps = twin is not None and error > max(NOTABLE_ERROR, _LEAP * given)
            del twin
            notes_weights = first and node.id not in stats.work
            is_rounded = (typing or notes_weights) and self._rounded_slots(step)
            may_thin = is_rounded and (overflows or not leaps)
            few = thinned(self._interpreter, step, with_extremes=error > NOTABLE_ERROR) if may_thin else None
            if typing:
                self.measure_local(step, overflows, few)
            if notes_weights:
                notes = weight_notes(self._interpreter, step, few)
                stats.weights.update({(node.id, note.name): note for note in notes})
            if first:
                self._count_work(step)

    def _compare(self, step: Step, twin: Step, overflows: bool) -> float:
        error = severity(self._table[step.node.id].add(step, twin.outputs, overflows))
        self._errors.update(dict.fromkeys(step.node.outputs, error))
        return error

    def _measure_ranges(self, step: Step) -> dict[str, float]:
        """Return the peak of each float input and output, as it is in this step."""
        node, stats, peaks = step.node, self._stats, {}
        for name, value in (
            *zip(node.inputs, step.inputs, strict=False),
            *zip(node.outputs, step.outputs, strict=False),
        ):
            if not is_fp32_array(value):
                continue
            if name in self._model.constants and name in stats.peak:
                self._ranges[name] = stats.peak[name], stats.floor[name]
            # A body's inputs have no producer, and change from one trip to the next.
            elif name in node.outputs or name not in self._model.producer:
                is_copy = name in node.outputs and _only_rearranges(step)
                peak, floor = self._ranges[node.inputs[0]] if is_copy else measures.magnitudes(value)
                self._ranges[name] = peak, floor
                stats.peak[name] = max(stats.peak.get(name, 0.0), peak)
                stats.floor[name] = min(stats.floor.get(name, math.inf), floor)
                stats.shapes[name] = max(value.shape, stats.shapes.get(name, value.shape), key=math.prod)
                if peak > FP16.largest:
                    fitting = measures.magnitudes(value, FP16.largest)[0]
                    stats.fitting_peak[name] = max(stats.fitting_peak.get(name, 0.0), fitting)
            peaks[name] = self._ranges[name][0]
        return peaks

    def _measure_inner(self, step: Step) -> float:
        """Return the peak between the node's layers, as it is in this step."""
        name, stats = step.node.id, self._stats
        if (found := self._interpreter.inner_range(step.node, step.inputs)) is None:
            return 0.0
        stats.inner_floor[name] = min(stats.inner_floor.get(name, math.inf), found[0])
        stats.inner_peak[name] = max(stats.inner_peak.get(name, 0.0), found[1])
        return found[1]

    def measure_local(self, whole: Step, overflows: bool, few: Step | None = None) -> None:
        """A few rows of the step can show that it has no fault. If they do not, all are measured."""
        step = few or whole
        node, stats, interpreter = step.node, self._stats, self._interpreter
        slots = self._rounded_slots(step)
        if not slots:
            return

        def unbounded_error(*slots: int) -> float:
            outputs = evaluate_unbounded(interpreter, node, step.inputs, slots)
            return severity(output_error(step.outputs, outputs))

        try:
            if node.kind is Kind.COMPUTE:
                outputs = interpreter.evaluate(node, step.inputs, low=True)
            else:
                rounding = interpreter.kernels.round
                inputs = [rounding(value) if at in slots else value for at, value in enumerate(step.inputs)]
                outputs = interpreter.evaluate(node, inputs, low=False)
            errors = Errors()
            resolution = error = severity(errors.add(step, outputs, overflows))
            del outputs
            if overflows or error > NOTABLE_ERROR:
                resolution = unbounded_error(*slots)
            if few and (resolution if overflows else error) > NOTABLE_ERROR / 2:
                self.measure_local(whole, overflows)
                return
            stats.local[node.id].merge(errors)
            stats.estimated.update([node.id] if few else [])
            if resolution > max(NOTABLE_ERROR, stats.resolution.get(node.id, 0.0)):
                stats.sensitive[node.id] = node.inputs[max(slots, key=unbounded_error)]
        except EmulationFailed:
            # A plugin cannot run here at all, and an op that can has met a bad index.
            return
        stats.resolution[node.id] = max(stats.resolution.get(node.id, 0.0), resolution)
        if not overflows and measures.is_underflow(error, resolution):
            stats.underflows.add(node.id)

    def _rounded_slots(self, step: Step) -> Sequence[int]:
        """A node that cannot run in FP16 still reads what FP16 nodes have rounded."""
        node = step.node
        if node.kind is Kind.COMPUTE:
            return node.low_inputs
        if node.kind in (Kind.MOVE, Kind.MEASURE) or node.subgraphs:
            return ()
        computed = (at for at, name in enumerate(node.inputs) if name in self._model.producer)
        return [at for at in computed if is_fp32_array(step.inputs[at])]

    def _count_work(self, step: Step) -> None:
        work = self._stats.work[step.node.id]
        work.depth = measures.depth(step)
        results = sum(value.size for value in step.outputs if is_fp32_array(value))
        work.multiply_adds += results * work.depth
        work.elements += results + sum(value.size for value in step.inputs if is_fp32_array(value))
