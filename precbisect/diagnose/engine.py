"""The layer-by-layer comparison on a real runtime, by marking tensors as outputs, a window at a time."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.formats import FP16
from precbisect.common.signature import Tensors
from precbisect.diagnose.stats import Errors, ErrorTable, TensorStats
from precbisect.graph.model import Model, Node

# Builds with these tensors marked, and returns them for each sample.
Expose = Callable[[tuple[str, ...]], Sequence[Tensors]]


@dataclass
class EngineErrors:
    accumulated: ErrorTable = field(default_factory=lambda: defaultdict(Errors))
    # The runtime's output against an FP32 kernel that is fed the runtime's own inputs.
    local: ErrorTable = field(default_factory=lambda: defaultdict(Errors))


def trace_engine(stats: TensorStats, samples: Sequence[Tensors], expose: Expose, budget: int) -> EngineErrors:
    """A tensor inside a subgraph cannot be marked, so If, Loop and Scan count as single nodes."""
    interpreter, model, errors = stats.interpreter, stats.model, EngineErrors()
    walks = [interpreter.steps(sample, None) for sample in samples]
    for last, marked in _windows(model, stats, budget // len(samples)):
        for walk, tensors in zip(walks, expose(marked), strict=True):
            for step in walk:
                if step.node is model.graph.nodes[step.node.top]:
                    _compare(
                        interpreter, step, tensors, errors, stats.peak_of(step.node.outputs) > FP16.largest
                    )
                if step.node is last:
                    break
    return errors


def _compare(
    interpreter: Interpreter, step: Step, tensors: Tensors, errors: EngineErrors, overflows: bool
) -> None:
    node = step.node
    outputs = [tensors.get(name) for name in node.outputs]
    if all(value is None for value in outputs):
        return
    errors.accumulated[node.id].add(step, outputs, overflows)
    floats = interpreter.model.floats
    names = node.inputs + node.captured
    inputs = [
        tensors.get(n, value) if n in floats else value for n, value in zip(names, step.inputs, strict=True)
    ]
    with contextlib.suppress(EmulationFailed):
        exact = interpreter.evaluate(node, inputs, low=False)
        errors.local[node.id].add(step._replace(outputs=exact), outputs, overflows)


def _windows(model: Model, stats: TensorStats, budget: int) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """Runs of nodes whose inputs and outputs fit the budget: the last node, and the tensors to mark."""
    # A tensor that depends on no input's values is folded away, and marking it can fail the build.
    marked: dict[str, int] = {}
    size, previous = 0, None
    for node in model.graph.nodes:
        if node.id not in model.live:
            continue
        names = (*node.inputs, *node.captured)
        wanted = {
            name: 4 * math.prod(stats.shapes[name])
            for name in (*names, *node.outputs)
            if name in model.varying and name in model.producer and 0 not in stats.shapes.get(name, (0,))
        }
        extra = sum(nbytes for name, nbytes in wanted.items() if name not in marked)
        if previous and marked and size + extra > budget:
            yield previous, tuple(marked)
            marked, size, extra = {}, 0, sum(wanted.values())
        marked |= wanted
        size, previous = size + extra, node
    if previous:
        yield previous, tuple(marked)
