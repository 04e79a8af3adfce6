"""Passes that show nothing: a weakly typed builder may answer a pin or a mark with an FP32 engine."""

from collections.abc import Iterator
from dataclasses import replace

from precbisect.targets import Verdict
from precbisect.trace.measures import FP32_NOISE, severity
from precbisect.trials.judge import Judge, Outcome
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

_FP32_LIKE = 1 / 20


def stayed_in_fp32(real: Verdict, strict: Verdict) -> bool:
    """An engine this close to the reference, where the emulator is far from it, did not compute in FP16."""
    return real.error < min(_FP32_LIKE * severity(strict.error), FP32_NOISE)


class HollowPasses:
    def __init__(self, emulator: Judge) -> None:
        self._emulator = emulator
        self._found: list[Candidate] = []
        # Passes with FP32's error that came as a limit struck.
        self._unchecked: dict[Candidate, Verdict] = {}

    def check(self, outcome: Outcome) -> bool:
        """Whether this is one. Only a pass with FP32's error costs an emulated trial."""
        real = outcome.verdict
        if not (real and real.met and real.error < FP32_NOISE):
            return False
        try:
            strict = self._emulator.judge(replace(outcome.candidate, exposed=()), "strict typing").verdict
        except Spent:
            self._unchecked[outcome.candidate] = real
            return True
        is_hollow = strict is not None and stayed_in_fp32(real, strict)
        if is_hollow and not outcome.candidate.exposed:
            self._found.append(outcome.candidate)
        return is_hollow

    def notes(self, base: Candidate, best: Candidate) -> Iterator[str]:
        """Name the smallest addition to `base` that the builder answered so."""
        # The result needs this trial in any case.
        if (real := self._unchecked.get(best)) and stayed_in_fp32(
            real, self._emulator.insist(best, "mixed ONNX")
        ):
            self._found.append(best)
        if self._found:
            least = min(self._found, key=lambda candidate: len(candidate.pins))
            first, *rest = self._emulator.job.model.in_order(least.pins - base.pins)
            more = f" and {len(rest)} more" if rest else ""
            result = (
                "The search found no pins that pass otherwise, so the plan's may not be the ones at fault."
                if best in self._found
                else "Such passes were not counted."
            )
            yield f"With '{first.id}'{more} pinned, the builder kept the whole engine in FP32. {result}"
