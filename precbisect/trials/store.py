"""Finished trials on disk. They hold measurements, not verdicts, so a new target needs no rebuild."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from precbisect.files import STAGING_PREFIX, require_writable, write_file, writing
from precbisect.options import Progress
from precbisect.targets import Measurement
from precbisect.trials.tasks import Candidate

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
        for litter in [*folder.glob(f"{STAGING_PREFIX}*"), *folder.glob(f"{_TRIALS}/*/{STAGING_PREFIX}*")]:
            shutil.rmtree(litter, ignore_errors=True)
        with writing(folder):
            scratch = tempfile.TemporaryDirectory(
                prefix=STAGING_PREFIX, dir=folder, ignore_cleanup_errors=True
            )
        with scratch as name:
            yield Path(name).resolve()


class Store:
    """The trials of one model, set of samples and environment."""

    def __init__(self, work_folder: Path, key: str, is_lasting: bool) -> None:
        # Whether a later run can find it.
        self.is_lasting = is_lasting
        self._folder = work_folder / _TRIALS / key
        self._asked_for: set[Path] = set()

    def _path(self, candidate: Candidate, suffix: str) -> Path:
        options = candidate.options.without_cache().model_dump()
        name = digest(sorted(candidate.pins), sorted(candidate.forced_low), options, candidate.exposed)
        return self._folder / f"{name}{suffix}"

    def measurements(self, candidate: Candidate) -> dict[int, Measurement]:
        try:
            record = json.loads(self._path(candidate, ".json").read_bytes())
            return {int(index): dict(measurement) for index, measurement in record.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            # A missing or damaged record only costs the trial again.
            return {}

    def has_engine(self, candidate: Candidate) -> bool:
        return self._path(candidate, ".engine").exists()

    def engine(self, candidate: Candidate) -> bytes | None:
        path = self._path(candidate, ".engine")
        self._asked_for.add(path)
        return path.read_bytes() if path.exists() else None

    def save(self, candidate: Candidate, measurements: dict[int, Measurement], engine: bytes | None) -> None:
        record = self._path(candidate, ".json")
        if engine is not None:
            # Another build's measurements must never stand beside this engine.
            record.unlink(missing_ok=True)
            write_file(self._path(candidate, ".engine"), engine)
        write_file(record, json.dumps(measurements))

    def keep_engines(self, candidates: Collection[Candidate]) -> None:
        """Engines are large, so only those that the same command would load again stay."""
        kept = self._asked_for | {self._path(candidate, ".engine") for candidate in candidates}
        for path in set(self._folder.glob("*.engine")) - kept:
            path.unlink()
