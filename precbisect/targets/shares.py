"""Checks on the share of answers that stay the same, counted over all samples together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.errors import TargetError
from precbisect.targets.check import Measurement, Reading, Written, beside, key, round_away_from_one, spell
from precbisect.targets.rows import match_rows

# A fresh set of as many samples has a sampling error of its own. It falls short by more about one time in 20.
_STANDARD_ERRORS = 3


class Share(Written):
    @property
    def subjects(self) -> tuple[str, ...]:
        """What is counted separately."""
        return self.scope.names

    @property
    def stops_early(self) -> bool:
        return self.limit == 1

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        readings = []
        for subject in self.subjects:
            hits, total, share = self._count(measurements, subject)
            found = f"{subject}: {self.kind} {beside(share, 1 if share > self.limit else self.limit)}"
            rest = f" ({hits:,.0f} of {total:,.0f}), at least {spell(self.limit)}"
            readings.append(Reading(1 - share, 1 - self.limit, share >= self.limit, found, rest))
        return readings

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        share = min((self._count(measurements, subject)[2] for subject in self.subjects), default=1.0)
        limit = round_away_from_one(share) or share
        return replace(self, limit=limit).spec if limit else None

    def holds_beyond_chance(self, measurements: Sequence[Measurement]) -> bool:
        """The standard error comes from whole samples, since the answers of one fail together."""
        for subject in self.subjects if measurements[1:] and self.limit < 1 else ():
            hits, totals, _ = np.transpose([self._count([each], subject) for each in measurements])
            if totals.any():
                share = hits.sum() / totals.sum()
                error = np.std(hits - share * totals, ddof=1) * len(totals) ** 0.5 / totals.sum()
                if share - _STANDARD_ERRORS * error < self.limit:
                    return False
        return True

    def _key(self, part: str, subject: str) -> str:
        return key(f"{self.kind}{self.options}.{part}", subject)

    def _count(self, measurements: Sequence[Measurement], subject: str) -> tuple[float, float, float]:
        hits, total = (sum(m[self._key(part, subject)] for m in measurements) for part in ("hits", "total"))
        return hits, total, hits / total if total else 1.0


class Agreement(Share):
    """Values that are exactly equal. Every measurement holds the counts."""


@dataclass(frozen=True)
class TopK(Share):
    """The k highest-scoring classes that are also among the reference's k highest."""

    k: int
    axis: int | None

    @property
    def options(self) -> str:
        return "" if self.axis is None else f",axis={self.axis}"

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        measurement = {}
        for name in self.scope.names:
            hits, total = self._hits(name, reference[name], outputs[name])
            measurement[self._key("hits", name)] = float(hits)
            measurement[self._key("total", name)] = float(total)
        return measurement

    def _hits(self, name: str, reference: Array, actual: Array) -> tuple[int, int]:
        if reference.size == 0:
            return 0, 0
        # Convolutional classifiers end in (batch, classes, 1, 1).
        last = max((i for i, size in enumerate(reference.shape) if size > 1 and i > 0), default=-1)
        axis = last if self.axis is None else self.axis
        if not -reference.ndim <= axis < reference.ndim:
            raise TargetError(
                f"The target '{self.spec}' finds no class axis in output '{name}' of shape "
                f"{reference.shape}. Name the output that holds the scores, and its axis= if need be."
            )
        k = min(self.k, reference.shape[axis])
        total = reference.size // reference.shape[axis] * k
        if reference.shape != actual.shape:
            return 0, total
        return top_k_hits(np.moveaxis(reference, axis, -1), np.moveaxis(actual, axis, -1), k), total


def top_k_hits(reference: Array, actual: Array, k: int) -> int:
    if k == 1:
        chosen, cut = actual.argmax(-1, keepdims=True), reference.max(-1, keepdims=True)
    else:
        chosen = np.argpartition(actual, -k)[..., -k:]
        cut = np.partition(reference, -k)[..., -k, None]
    # By score and not by place, so that any of the classes tied in the reference will do.
    return int(chosen.size) - int(np.count_nonzero(np.take_along_axis(reference, chosen, -1) < cut))


@dataclass(frozen=True)
class Rows(Share):
    """Rows, such as detections, that have a partner in the reference, in any order."""

    tol: float
    axis: int | None

    @property
    def options(self) -> str:
        return f",tol={spell(self.tol)}" + ("" if self.axis is None else f",axis={self.axis}")

    @property
    def subjects(self) -> tuple[str, ...]:
        return (", ".join(self.scope.names),)

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        match = match_rows({name: reference[name] for name in self.scope.names}, outputs, self.tol, self.axis)
        return {self._key(part, self.subjects[0]): float(value) for part, value in match._asdict().items()}

    def matched_errors(self, measurements: Sequence[Measurement]) -> list[float]:
        """Each sample's relative L2 error over the rows that were paired."""
        return [measurement[self._key("rel_l2", self.subjects[0])] for measurement in measurements]
