"""The work that a pool sends to a backend. Everything here must be picklable, to reach another machine."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from precbisect.backends.base import Backend, Derailed, Variant
from precbisect.errors import BuildError
from precbisect.graph.model import Model
from precbisect.graph.precision import decide
from precbisect.plan import BuildOptions, Environment, SampleSet
from precbisect.signature import Array, Profile, ShapeRange, Tensors
from precbisect.targets import Measurement, Target
from precbisect.trace.measures import output_error, worst

_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Candidate:
    pins: frozenset[str]
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)
    exposed: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Job:
    """What all the trials of one run share."""

    key: str
    environment: Environment
    model: Model
    samples: Sequence[Tensors]
    profile: Profile
    target: Target
    references: Sequence[Tensors]
    sample_set: SampleSet | None = None

    def variant(self, candidate: Candidate) -> Variant:
        typing = decide(self.model, candidate.pins, candidate.forced_low)
        return Variant(typing, candidate.options, self.profile, candidate.exposed, shape_values(self.samples))

    def measure(self, outputs: Tensors, index: int) -> Measurement:
        """Tensors that are marked for a trace are no outputs of the model, so no metric sees them."""
        reference = self.references[index]
        return self.target.measure(reference, {n: t for n, t in outputs.items() if n in reference}, index)


@dataclass(frozen=True)
class Measured:
    by_sample: dict[int, Measurement]
    engine: bytes | None
    seconds: float


def shape_values(samples: Sequence[Tensors]) -> Profile:
    ranges = {}
    for name in samples[0] if samples else ():
        arrays = [sample[name] for sample in samples]
        first = arrays[0]
        is_short = first.ndim <= 1 and first.size <= _LONGEST_SHAPE
        if first.dtype.kind == "i" and is_short and all(array.shape == first.shape for array in arrays):
            rows = np.stack([array.reshape(-1) for array in arrays])
            ranges[name] = ShapeRange(*(tuple(row.tolist()) for row in (rows.min(0), rows[0], rows.max(0))))
    return ranges


def _prepare(backend: Backend, job: Job, candidate: Candidate, engine: bytes | None) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.engine")
        if engine is not None:
            path.write_bytes(engine)
        backend.prepare(job.model, job.variant(candidate), path)
        return path.read_bytes() if path.exists() else None


def _run(backend: Backend, job: Job, index: int) -> dict[str, Array]:
    try:
        outputs = backend.run(job.samples[index])
    except Derailed:
        # No result at all: NaN where that can be said, and the wrong shape elsewhere.
        return {
            name: np.full_like(value, np.nan)
            if value.dtype.kind == "f" and value.size
            else np.zeros((0, *value.shape))
            for name, value in job.references[index].items()
        }
    if missing := set(job.model.graph.outputs) - outputs.keys():
        raise BuildError(f"The engine lacks the model's output '{min(missing)}'.")
    return outputs


def measure(
    backend: Backend,
    job: Job,
    candidate: Candidate,
    order: Sequence[int],
    stop_early: bool,
    engine: bytes | None,
) -> Measured:
    """Build the candidate, or load `engine`, and measure it on the samples in `order`."""
    start = time.monotonic()
    engine = _prepare(backend, job, candidate, engine)
    by_sample = {}
    for index in order:
        by_sample[index] = job.measure(_run(backend, job, index), index)
        if stop_early and not job.target.judge([by_sample[index]]).met:
            break
    return Measured(by_sample, engine, time.monotonic() - start)


def expose(
    backend: Backend, job: Job, candidate: Candidate, order: Sequence[int], engine: bytes | None
) -> tuple[bytes | None, list[dict[str, Array]]]:
    """The engine, and the candidate's outputs and exposed tensors on each of these samples."""
    engine = _prepare(backend, job, candidate, engine)
    return engine, [_run(backend, job, index) for index in order]


def collect(backend: Backend, job: Job, candidate: Candidate, order: Sequence[int]) -> list[dict[str, Array]]:
    return expose(backend, job, candidate, order, None)[1]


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
    backend: Backend, job: Job, candidate: Candidate, engine: bytes | None, runs: int, keep_outputs: bool
) -> Repeated:
    _prepare(backend, job, candidate, engine)
    measurements: list[list[Measurement]] = [[] for _ in range(runs)]
    spreads, kept = [], []
    for index in range(len(job.samples)):
        results = [_run(backend, job, index) for _ in range(runs)]
        for run, outputs in zip(measurements, results, strict=True):
            run.append(job.measure(outputs, index))
        spreads.append(spread(results[:1] * (runs - 1), results[1:]))
        kept += results[:1] if keep_outputs else []
    return Repeated(measurements, worst(spreads) or 0.0, list(kept))


def time_engine(
    backend: Backend, job: Job, candidate: Candidate, index: int, engine: bytes | None
) -> float | None:
    _prepare(backend, job, candidate, engine)
    return backend.latency(job.samples[index])


def remedies(backend: Backend, job: Job, options: BuildOptions) -> Mapping[str, BuildOptions]:
    return backend.remedies(options)
