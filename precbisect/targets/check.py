"""What every kind of check offers, and the arithmetic of allowances that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple, Protocol

from precbisect.signature import Tensors
from precbisect.spelling import number

Measurement = dict[str, float]


class Reading(NamedTuple):
    """One check on one output: its share of the allowance, and words that say so."""

    ratio: float
    found: str
    """Short enough for a progress line."""
    rest: str = ""

    @property
    def line(self) -> str:
        return self.found + self.rest


class Check(Protocol):
    @property
    def spec(self) -> str: ...

    @property
    def keys(self) -> tuple[str, ...]:
        """What it needs in a measurement, beside the numbers that are always there."""

    @property
    def stops_early(self) -> bool: ...

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement: ...

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]: ...

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        """The spec of this kind that the measurements just meet, if there is one."""


@dataclass(frozen=True)
class Scope:
    """The outputs that a spec covers, and the text before its colon (empty if it has none)."""

    text: str
    names: tuple[str, ...]

    def spec(self, terms: str) -> str:
        return f"{self.text}:{terms}" if self.text else terms


def key(measure: str, output: str) -> str:
    return f"{measure}:{output}"


def column(measurements: Sequence[Measurement], measure: str, output: str) -> list[float]:
    return [measurement[key(measure, output)] for measurement in measurements]


def spell(value: float) -> str:
    """The shortest text that reads back as this very number."""
    return repr(float(value) + 0.0).removesuffix(".0")


def beside(value: float, limit: float) -> str:
    """The value as people read it, with more digits if that would put it on the wrong side of its limit."""
    if not math.isfinite(value):
        return number(value)
    texts = (number(value), *(f"{value:.{digits}g}" for digits in range(3, 18)))
    read = ((text, float(text.replace(",", ""))) for text in texts)
    return next(
        text for text, shown in read if (shown < limit, shown > limit) == (value < limit, value > limit)
    )


def allowance_used(used: float, allowed: float, met: bool) -> float:
    """`used` over `allowed`, held to the side of 1 that `met` says, whatever the rounding."""
    if math.isnan(used):
        return math.inf
    if used <= 0 and met:
        return 0.0
    # With no allowance the ratio stays finite, so that a search can still tell nearer from farther.
    ratio = used / allowed if allowed > 0 else 1 + used
    return min(ratio, 1.0) if met else max(ratio, math.nextafter(1.0, 2.0))


def round_up(value: float, digits: int = 2) -> float:
    return float(Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(value))))


def round_down(value: float, digits: int = 2) -> float:
    return -round_up(-value, digits)


def round_away_from_one(value: float) -> float:
    """Round a share or a cosine down, keeping two digits of its distance from 1."""
    gap = Context(prec=2, rounding=ROUND_CEILING).subtract(Decimal(1), Decimal(repr(value)))
    return float(1 - gap)
