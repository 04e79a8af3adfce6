"""Loose checks that no part of an output is garbage, however little it weighs in the whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from precbisect.common.signature import Array, TensorSpec, is_float
from precbisect.common.spelling import number
from precbisect.targets.check import Measurement, Reading, Written, column, key, keyed, round_up, spell
from precbisect.targets.labels import Changes, count_changes
from precbisect.targets.structure import measure_structure

DEFAULT_LIMIT = 0.05
# A measurement holds this for a part that the output does not have.
_ABSENT = -1.0
# Where each kind of part lies, and what the limit is divided by there. Logits under an offset change their
# top class at errors that scores beside boxes bear well.
_PARTS = {
    "band": ("in its values of smaller scale", 1),
    "offset": ("under its common offset", 2),
    "mask": ("beside its masked values", 1),
}


def measure_guards(output: TensorSpec, reference: Array, actual: Array) -> Measurement:
    found = (measure_structure if is_float(output.dtype) else count_changes)(reference, actual)
    values = (_ABSENT if value is None else value for value in found)
    return keyed((f"guard.{field}" for field in found._fields), output.name, values)


def has_part(measurement: Measurement, part: str, name: str) -> bool:
    return measurement[key(f"guard.{part}", name)] != _ABSENT


def guard_use(measurements: Sequence[Measurement], name: str) -> float:
    """The share of the default limit that a float output uses."""
    part = _worst_part(measurements, name)
    return part.needed / DEFAULT_LIMIT if part else 0.0


def guard_warnings(measurements: Sequence[Measurement], name: str) -> Iterator[str]:
    """For a float output that the target leaves unguarded."""
    part = _worst_part(measurements, name)
    if part and part.needed > DEFAULT_LIMIT:
        yield (
            f"The output '{name}' has an error of {number(part.error)} {part.place}, which the target does "
            f"not guard. To mend it, add the target guards={spell(DEFAULT_LIMIT)}."
        )


class _Part(NamedTuple):
    error: float
    place: str
    divisor: int

    @property
    def needed(self) -> float:
        """The lowest limit that it meets."""
        return self.error * self.divisor


def _worst_part(measurements: Sequence[Measurement], name: str) -> _Part | None:
    """Among the kinds of part that a float output has."""
    parts = (_Part(max(column(measurements, f"guard.{part}", name)), *_PARTS[part]) for part in _PARTS)
    return max((part for part in parts if part.error != _ABSENT), key=lambda part: part.needed, default=None)


@dataclass(frozen=True)
class Guards(Written):
    """Every measurement holds their numbers."""

    # Those of the scope's outputs that are not floats.
    discrete: tuple[str, ...] = ()

    @property
    def stops_early(self) -> bool:
        return not self.discrete

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        readings = []
        for name in self.scope.names:
            if name in self.discrete:
                readings.append(self._read_changes(measurements, name))
            elif part := _worst_part(measurements, name):
                limit = self.limit / part.divisor
                readings.append(Reading.at_most(f"{name}: error", part.error, limit, f" {part.place}"))
        return readings

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        """The guards are for garbage, so they are only ever loosened."""
        floats = (name for name in self.scope.names if name not in self.discrete)
        needed = [part.needed for name in floats if (part := _worst_part(measurements, name))]
        for name in self.discrete:
            if not self._read_changes(measurements, name).met:
                changed, total = (sum(column(measurements, f"guard.{p}", name)) for p in ("changed", "total"))
                needed.append(changed / total)
        looser = replace(self, limit=max(self.limit, round_up(max(needed, default=0.0))))
        return looser.spec if all(reading.met for reading in looser.read(measurements)) else None

    def _read_changes(self, measurements: Sequence[Measurement], name: str) -> Reading:
        changes, totals, foregrounds = (column(measurements, f"guard.{f}", name) for f in Changes._fields)
        changed, total = sum(changes), sum(totals)
        # A mask that is mostly background must not lose its objects within the allowance.
        share = sum(min(self.limit * n, 1 + shown / 2) for n, shown in zip(totals, foregrounds, strict=True))
        # Among three values or more, one may always be a tie.
        allowed = int(share + 1e-9) + (total >= 3 and self.limit > 0)
        found = f"{name}: {changed:,.0f} of {total:,.0f} values changed"
        # The half keeps one allowed tie clear of the margin that a search leaves.
        return Reading(changed, allowed + 0.5, changed <= allowed, found, f", at most {allowed:,}")
