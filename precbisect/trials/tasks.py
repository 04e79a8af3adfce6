"""The work that a pool sends to a backend. Everything here must be picklable, to reach another machine.

Each task takes the backend, the problem, and the engine file to load or to build.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from precbisect.backends.base import Backend, OneOff, Variant
from precbisect.common.signature import Array, Profile, ShapeRange, Tensors
from precbisect.diagnose.measures import output_error, worst
from precbisect.errors import BuildError
from precbisect.plan.schema import BuildOptions
from precbisect.precision.assignment import Assignment
from precbisect.targets import Measurement
from precbisect.targets.edges import REFUSED, edge_measurement
from precbisect.trials.problem import Problem

# TensorRT takes no larger input for a shape.
_LONGEST_SHAPE = 64


def shape_values(samples: Sequence[Tensors]) -> Profile:
    ranges = {}
    for name in samples[0] if samples else ():
        arrays = [sample[name] for sample in samples]
        first = arrays[0]
        if (
            first.dtype.kind == "i"
            and first.size <= _LONGEST_SHAPE
            and all(array.shape == first.shape for array in arrays)
        ):
            rows = np.stack([array.reshape(-1) for array in arrays])
            ranges[name] = ShapeRange(*(tuple(row.tolist()) for row in (rows.min(0), rows[0], rows.max(0))))
    return ranges


def variant_of(problem: Problem, assignment: Assignment) -> Variant:
    typing = assignment.typing(problem.model)
    return Variant(
        typing, assignment.options, problem.profile, assignment.exposed, shape_values(problem.given)
    )


def _prepare(backend: Backend, problem: Problem, engine: Path, assignment: Assignment) -> None:
    backend.prepare(assignment.model(problem.model), variant_of(problem, assignment), engine)


def _run(backend: Backend, problem: Problem, index: int, sample: Tensors | None = None) -> dict[str, Array]:
    outputs = dict(problem.outputs_of(backend.run, sample or problem.samples[index], index))
    if missing := set(problem.model.graph.outputs) - outputs.keys():
        raise BuildError(
            f"The engine lacks the model's output '{min(missing)}'. Give the model that it was built from."
        )
    return outputs


def _measure(backend: Backend, problem: Problem, index: int) -> Measurement:
    if (edge := problem.edges.get(index)) is None:
        return problem.measure(_run(backend, problem, index), index)
    reference = problem.references[index]
    try:
        if edge.calls:
            return problem.measure_run(backend.run, index)
        if backend.capabilities.is_batch_invariant or not edge.batch.axes:
            return problem.measure(_run(backend, problem, index), index)
        outputs = _run(backend, problem, index, OneOff(edge.batch.filled(problem.samples[index])))
        return problem.measure(
            {n: edge.batch.last_row(outputs[n], like) for n, like in reference.items()}, index
        )
    except BuildError:
        # It has run the user's samples, so this is a limit of the runtime, which no pin would lift.
        return edge_measurement(edge.cases, {}) | {REFUSED: 1.0}


def measure(
    backend: Backend,
    problem: Problem,
    engine: Path,
    assignment: Assignment,
    order: Sequence[int],
    stop_early: bool,
) -> tuple[dict[int, Measurement], float]:
    """The measurements of the samples in `order`, and the seconds that all this took."""
    start = time.monotonic()
    _prepare(backend, problem, engine, assignment)
    by_sample = {}
    for index in order:
        by_sample[index] = _measure(backend, problem, index)
        if stop_early and not problem.target.judge([by_sample[index]]).met:
            break
    return by_sample, time.monotonic() - start


def collect(
    backend: Backend, problem: Problem, engine: Path, assignment: Assignment, order: Sequence[int]
) -> list[dict[str, Array]]:
    """The outputs and the exposed tensors on each of these samples."""
    _prepare(backend, problem, engine, assignment)
    return [_run(backend, problem, index) for index in order]


@dataclass(frozen=True)
class Repeated:
    # Each run's measurement of each sample, and the largest difference from the first run.
    runs: list[list[Measurement]]
    spread: float
    outputs: list[Tensors]


def spread(first: Sequence[Tensors], second: Sequence[Tensors]) -> float:
    pairs = zip(first, second, strict=True)
    return worst(output_error(list(a.values()), [b[name] for name in a]) for a, b in pairs) or 0.0


def repeat(
    backend: Backend,
    problem: Problem,
    engine: Path,
    assignment: Assignment,
    runs: int,
    edges: Sequence[int],
    keep_outputs: bool,
) -> Repeated:
    """The edge samples are run once."""
    _prepare(backend, problem, engine, assignment)
    measurements: list[list[Measurement]] = [[] for _ in range(runs)]
    spreads, kept = [], []
    for index in range(len(problem.given)):
        results = [_run(backend, problem, index) for _ in range(runs)]
        for run, outputs in zip(measurements, results, strict=True):
            run.append(problem.measure(outputs, index))
        spreads.append(spread(results[:1] * (runs - 1), results[1:]))
        kept += results[:1] if keep_outputs else []
    beyond = [_measure(backend, problem, index) for index in edges]
    return Repeated([run + beyond for run in measurements], worst(spreads) or 0.0, list(kept))


def time_engine(
    backend: Backend, problem: Problem, engine: Path, assignment: Assignment, index: int
) -> float | None:
    _prepare(backend, problem, engine, assignment)
    return backend.latency(problem.samples[index])


def remedies(
    backend: Backend, problem: Problem, engine: Path, options: BuildOptions
) -> Mapping[str, BuildOptions]:
    return backend.remedies(options)


def missing_ops(backend: Backend, problem: Problem, engine: Path) -> frozenset[str]:
    return backend.missing_ops()
