"""All that a search has measured, for the explanation to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from precbisect.common.notes import Limit, Note
from precbisect.plan.schema import Environment
from precbisect.results.records import TrialRecord
from precbisect.search.state import State
from precbisect.targets import Measurement, Verdict
from precbisect.trials.problem import Problem


@dataclass(frozen=True)
class Measured:
    """What one oracle knows of the variants "mixed", "fp16", "fp32" and "authored", which has pins alone."""

    environment: Environment
    verdicts: Mapping[str, Verdict]


@dataclass(frozen=True, eq=False)
class Outcome:
    problem: Problem
    state: State
    engine: Measured
    # None where the emulator gave the verdict, or cannot run the model.
    strict: Measured | None
    # The very engine that was measured.
    engine_file: Path | None
    # Of the plan, by sample, where the verdict was given.
    measurements: Mapping[int, Measurement]
    latencies: Mapping[str, float | None]
    trials: tuple[TrialRecord, ...]
    builds: int
    seconds: float
    stopped_by: Limit | None
    notes: tuple[Note, ...]

    @property
    def met(self) -> bool:
        """An emulated pass does not count where an engine was asked for."""
        return self.engine.verdicts["mixed"].met and self.state.unproved is None
