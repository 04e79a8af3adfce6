"""Checks that the choices which people make from an output stay FP32's, wherever FP32 shows no near tie.

A count of changed choices on a few hundred rows is mostly luck. So each row also gives its lead over the
runner-up and how far that lead moved. Pairing every lead with every move gives the share of changes to expect
on other inputs, and the larger of the two shares counts.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.errors import TargetError
from precbisect.targets.check import Measurement, Reading, spell
from precbisect.targets.distance import MASK_MAGNITUDE
from precbisect.targets.shares import Share
from precbisect.targets.structure import sums_to_one

# Two logits nearly tie within this, where one class has two thirds of the other's probability.
_TIED_LOGITS = 0.4
# From so many scores on, a near tie is also within a share of the way from the best down to the median.
_MANY = 8
# Leads and moves are counted in these bins, in units of a near tie.
_EDGES = 2 ** np.arange(0, 6, 1 / 3)
_MOST_VALUES, _MOST_QUERIES, _MOST_NEIGHBOURS = 1 << 21, 256, 1024
# A row this similar to the query is the query itself.
_SAME = 0.99999


class _Counts(NamedTuple):
    changed: float
    total: float
    leads: Array = np.zeros(len(_EDGES))
    moves: Array = np.zeros(len(_EDGES))


class Decisions(Share):
    tied_share: ClassVar[float]
    # What the samples must have for there to be any decision.
    needs: ClassVar[str]

    def _scores(self, name: str, reference: Array, actual: Array) -> tuple[Array, Array]:
        """Rows of which each is a choice of its largest value."""
        raise NotImplementedError

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        measurement: Measurement = {}
        for name in self.scope.names:
            expected, got = reference[name], outputs[name]
            reshaped = expected.shape != got.shape
            found = _Counts(reshaped, reshaped)
            if expected.shape == got.shape and expected.size:
                with np.errstate(all="ignore"):
                    found = _changes(
                        *self._scores(name, expected.astype(np.float32), got.astype(np.float32)),
                        self.tied_share,
                    )
            values = (found.changed, found.total, *found.leads, *found.moves)
            measurement |= {self._key(str(at), name): float(value) for at, value in enumerate(values)}
        return measurement

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        """Says where the share is not the one that was counted."""
        readings = []
        for subject, reading in zip(self.subjects, super().read(measurements), strict=True):
            hits, total, share = self._count(measurements, subject)
            if total and share < 1 - (total - hits) / total:
                rest = f" expected ({hits:,.0f} of {total:,.0f} here), at least {spell(self.limit)}"
                reading = reading._replace(rest=rest)
            readings.append(reading)
        return readings

    def unchecked(self, measurements: Sequence[Measurement]) -> Iterator[str]:
        """A warning for each output on which this check could not have failed."""
        for subject in self.subjects:
            if not self._count(measurements, subject)[1]:
                yield f"The target {self.kind} compared nothing in '{subject}'. {self.needs}"

    def _count(self, measurements: Sequence[Measurement], subject: str) -> tuple[float, float, float]:
        keys = [self._key(str(at), subject) for at in range(2 + 2 * len(_EDGES))]
        changed, total, *rest = np.sum([[each[key] for key in keys] for each in measurements], axis=0)
        leads, moves = np.split(np.array(rest), 2)
        # A lead gives way to each move in a higher bin, and to half of those in its own.
        expected = leads @ (np.cumsum(moves[::-1])[::-1] - moves / 2) / max(total, 1)
        return total - changed, total, float(1 - max(changed, expected) / total) if total else 1.0


def _changes(reference: Array, actual: Array, tied_share: float) -> _Counts:
    if reference.shape[1] < 2:
        return _Counts(0, 0)
    rows, best = np.arange(len(reference)), reference.argmax(1)
    behind = reference[rows, best, None] - reference
    tie = np.full(len(rows), _TIED_LOGITS)
    if reference.shape[1] >= _MANY:
        tie = np.minimum(tie, tied_share * np.median(behind, axis=1))
    changed = ~(behind[rows, actual.argmax(1)] <= tie) | np.isnan(actual).any(1)
    beyond = np.where(behind > tie[:, None], behind, np.inf)
    rival = beyond.argmin(1)
    lead = beyond[rows, rival]
    # Half of such moves are toward the rival, but there are other rivals too.
    move = np.abs(actual[rows, best] - actual[rows, rival] - lead)
    counts = np.isfinite(lead) & (lead < MASK_MAGNITUDE) & (tie > 0)
    leads, moves = (np.histogram((x / tie)[counts], [*_EDGES, np.inf])[0] for x in (lead, move))
    return _Counts(float(changed.sum()), len(rows), leads, moves)


def _evenly(rows: Array, most: int) -> Array:
    return rows[:: -(-len(rows) // max(most, 1)) or 1]


@dataclass(frozen=True)
class Classes(Decisions):
    """The best class of each row or pixel. A single score stands for two classes: above zero, and not."""

    tied_share = 0.25
    needs = "Give samples for which it is not empty."

    axis: int | None

    @property
    def options(self) -> str:
        return "" if self.axis is None else f",axis={self.axis}"

    def classes_seen(self, name: str, references: Iterable[Tensors]) -> tuple[int, int]:
        """How many classes are the best of some row, and how many there are."""
        seen, classes = set(), 0
        for values in (each[name].astype(np.float32) for each in references if each[name].size):
            scores = self._scores(name, values, values)[0]
            seen.update(scores.argmax(1).tolist())
            classes = max(classes, scores.shape[1])
        return len(seen), classes

    def _scores(self, name: str, reference: Array, actual: Array) -> tuple[Array, Array]:
        # Convolutional classifiers end in (batch, classes, 1, 1).
        last = max((at for at, size in enumerate(reference.shape) if size > 1 and at > 0), default=-1)
        axis = last if self.axis is None else self.axis
        if axis >= max(reference.ndim, 1):
            raise TargetError(
                f"The target '{self.spec}' finds no axis {axis} in output '{name}' of shape "
                f"{reference.shape}. Name the output that holds the scores, and their axis."
            )
        moved = [np.moveaxis(np.atleast_1d(each), axis, -1) for each in (reference, actual)]
        width = moved[0].shape[-1]
        expected, got = (_evenly(each.reshape(-1, width), _MOST_VALUES // width) for each in moved)
        if width == 1:
            other = float(((expected >= 0) & (expected <= 1)).all())
            expected, got = (np.hstack([each, other * (1 - each)]) for each in (expected, got))
        if sums_to_one(expected, -1):
            expected, got = (np.log(np.maximum(each, 1e-30)) for each in (expected, got))
        return expected, got


@dataclass(frozen=True)
class Neighbours(Decisions):
    """Each embedding's nearest, by cosine, among those that FP32 gives for all the samples."""

    tied_share = 0.1
    needs = f"Give samples that make at least {_MANY} embeddings of one length."

    known: Mapping[str, Array] = field(default_factory=dict, compare=False)

    def among(self, references: Sequence[Tensors]) -> "Neighbours":
        known, share = {}, max(_MOST_NEIGHBOURS // len(references), 1)
        for name in self.scope.names:
            chosen = (references[at][name] for at in _evenly(np.arange(len(references)), _MOST_NEIGHBOURS))
            rows = [_evenly(_directions(each), share).copy() for each in chosen if each.size]
            known[name] = np.vstack(
                [each for each in rows if each.shape[1] == rows[0].shape[1]] or [np.zeros((0, 0))]
            )
        return replace(self, known=known)

    def _scores(self, name: str, reference: Array, actual: Array) -> tuple[Array, Array]:
        queries, known = (
            [_evenly(_directions(each), _MOST_QUERIES) for each in (reference, actual)],
            self.known[name],
        )
        if known.shape[1] != queries[0].shape[1] or len(known) < _MANY:
            return np.zeros((0, 0)), np.zeros((0, 0))
        expected, got = (each @ known.T for each in queries)
        return np.where(expected > _SAME, -1, expected), np.where(expected > _SAME, -1, got)


def _directions(embeddings: Array) -> Array:
    width = next((size for size in reversed(embeddings.shape) if size > 1), 1)
    rows = embeddings.reshape(-1, width).astype(np.float32)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))
