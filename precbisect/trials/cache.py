"""Finished trials on disk. They hold measurements, not verdicts, so a new target needs no rebuild."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from precbisect.common.files import STAGING_PREFIX, require_writable, write_file, writing
from precbisect.common.options import Progress
from precbisect.plan.schema import Environment
from precbisect.precision.assignment import Assignment
from precbisect.targets import Measurement
from precbisect.trials.problem import Problem

_TRIALS = "trials"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@contextmanager
def locked(folder: Path, progress: Progress) -> Iterator[None]:
    """Hold the work folder against other runs. One thread may hold it more than once."""
    require_writable(folder)
    lock = FileLock(folder.resolve() / "precbisect.lock", is_singleton=True)
    with writing(folder):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            progress(f"Waiting for another run in '{folder}'")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claim(folder: Path, progress: Progress) -> Iterator[Path]:
    """Hold the work folder, clear what a killed run left there, and yield a place for temporary files."""
    with locked(folder, progress):
        # Deeper folders may belong to other runs, which this lock does not hold off.
        for leftover in [*folder.glob(f"{STAGING_PREFIX}*"), *folder.glob(f"{_TRIALS}/*/{STAGING_PREFIX}*")]:
            shutil.rmtree(leftover, ignore_errors=True)
        with writing(folder):
            scratch = tempfile.TemporaryDirectory(
                prefix=STAGING_PREFIX, dir=folder, ignore_cleanup_errors=True
            )
        with scratch as name:
            yield Path(name).resolve()


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    # Whether a later run can find it.
    is_lasting: bool


class Cache:
    """The measurements and engines of one problem in one environment."""

    def __init__(self, folder: WorkFolder, problem: Problem, environment: Environment) -> None:
        self.is_lasting = folder.is_lasting
        self._folder = folder.path / _TRIALS / digest(problem.key, environment.model_dump())
        self._problem = problem
        self._known: dict[Assignment, dict[int, Measurement]] = {}
        self._loaded: set[Path] = set()

    def _path(self, assignment: Assignment, suffix: str) -> Path:
        options, rewrites = (
            assignment.options.without_cache().model_dump(),
            [(r.kind, r.parameters) for r in assignment.rewrites],
        )
        name = digest(
            sorted(assignment.pins),
            sorted(assignment.forced_low),
            options,
            assignment.exposed,
            rewrites,
            assignment.typing_rules,
            assignment.low_format.name,
            assignment.quantization and (assignment.quantization.inputs, assignment.quantization.scales),
        )
        return self._folder / f"{name}{suffix}"

    def measurements(self, assignment: Assignment) -> dict[int, Measurement]:
        """By sample."""
        if assignment not in self._known:
            problem = self._problem
            # Nothing tells whether a callback is the one that an earlier run had.
            stored = {} if problem.target.has_callbacks else self._read(assignment)
            self._known[assignment] = {index: m for index, m in stored.items() if problem.can_judge(m, index)}
        return self._known[assignment]

    def _read(self, assignment: Assignment) -> dict[int, Measurement]:
        """A missing or damaged record only costs the trial again."""
        path = self._path(assignment, ".json")
        try:
            checksum, record = json.loads(path.read_bytes())
        except (OSError, ValueError, TypeError):
            return {}
        return (
            {int(index): found for index, found in record.items()}
            if checksum == digest(path.name, record)
            else {}
        )

    def save(self, assignment: Assignment, measurements: dict[int, Measurement]) -> None:
        self._known[assignment] = measurements
        path, record = (
            self._path(assignment, ".json"),
            {str(index): found for index, found in measurements.items()},
        )
        write_file(path, json.dumps([digest(path.name, record), record]))

    def forget_record(self, assignment: Assignment) -> None:
        """For before a build: another build's measurements must never stand beside its engine."""
        self._path(assignment, ".json").unlink(missing_ok=True)

    def engine(self, assignment: Assignment) -> Path:
        """Where its engine is, or would be."""
        return self._path(assignment, ".engine")

    def load_engine(self, assignment: Assignment) -> Path:
        """The same, for an engine that the same command would want again."""
        self._loaded.add(self.engine(assignment))
        return self.engine(assignment)

    def keep_engines(self, assignments: Iterable[Assignment]) -> None:
        """Engines are large, so only these and the loaded ones stay."""
        for path in set(self._folder.glob("*.engine")) - self._loaded - set(map(self.engine, assignments)):
            path.unlink(missing_ok=True)
