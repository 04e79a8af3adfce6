"""What every kind of check offers, and the arithmetic of allowances that they share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple, Protocol

from precbisect.common.signature import Tensors
from precbisect.common.spelling import number

Measurement = dict[str, float]


class Reading(NamedTuple):
    """One check on one output: how much of its allowance it uses, and words that say so."""

    used: float
    allowed: float
    met: bool
    found: str
    """Short enough for a progress line."""
    rest: str = ""
    is_error: bool = False
    """Whether it reads an output's relative L2 error, which is what a verdict gives as the error."""

    @classmethod
    def at_most(cls, subject: str, value: float, limit: float, place: str = "") -> "Reading":
        found = f"{subject} {beside(value, limit)}{place}"
        return cls(value, limit, value <= limit, found, f", at most {readable(limit)}")

    @property
    def ratio(self) -> float:
        """`used` over `allowed`, held to the side of 1 that `met` says, whatever the rounding."""
        if math.isnan(self.used):
            return math.inf
        if self.used <= 0 and self.met:
            return 0.0
        # With no allowance the ratio stays finite, so that a search can still tell nearer from farther.
        ratio = self.used / self.allowed if self.allowed > 0 else 1 + self.used
        return min(ratio, 1.0) if self.met else max(ratio, math.nextafter(1.0, 2.0))


class Check(Protocol):
    @property
    def spec(self) -> str: ...

    @property
    def stops_early(self) -> bool:
        return True

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        """What it needs in a measurement, beside the numbers that are always there."""
        return {}

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]: ...

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        """The spec of this kind that the measurements just meet, if there is one."""


@dataclass(frozen=True)
class Scope:
    """The outputs that a spec covers, and the text before its colon (empty if it has none)."""

    text: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Written(Check):
    """A check that a spec spells as KIND=LIMIT, perhaps with options after it."""

    scope: Scope
    kind: str
    limit: float

    @property
    def options(self) -> str:
        return ""

    @property
    def terms(self) -> str:
        return f"{self.kind}={spell(self.limit)}{self.options}"

    @property
    def spec(self) -> str:
        return f"{self.scope.text}:{self.terms}" if self.scope.text else self.terms


def key(measure: str, output: str) -> str:
    return f"{measure}:{output}"


def keyed(measures: Iterable[str], output: str, values: Iterable[float]) -> Measurement:
    return {key(measure, output): float(value) for measure, value in zip(measures, values, strict=True)}


def column(measurements: Sequence[Measurement], measure: str, output: str) -> list[float]:
    return [measurement[key(measure, output)] for measurement in measurements]


def spell(value: float) -> str:
    """The shortest text that reads back as this very number."""
    return repr(float(value) + 0.0).removesuffix(".0")


def readable(limit: float) -> str:
    """In the notation of the value beside it, unless that would drop a digit."""
    return number(limit) if float(number(limit).replace(",", "")) == limit else spell(limit)


def beside(value: float, limit: float) -> str:
    """The value as people read it, with more digits if that would put it on the wrong side of its limit."""
    if not math.isfinite(value):
        return number(value)
    # The digits of a cosine or a share only begin to tell after its nines.
    first = 1 - math.floor(math.log10(1 - value)) if 0.99 < value < 1 and 0.5 < limit <= 1 else 0
    longer = (f"{value:.{digits}g}" for digits in range(max(first, 3), 19))
    texts = longer if first else (number(value), *longer)
    read = ((text, float(text.replace(",", ""))) for text in texts)
    return next(
        text for text, shown in read if (shown < limit, shown > limit) == (value < limit, value > limit)
    )


def round_up(value: float, digits: int = 2) -> float:
    return float(Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(value))))


def round_down(value: float, digits: int = 2) -> float:
    return -round_up(-value, digits)


def round_away_from_one(value: float) -> float:
    """Round a share or a cosine down, keeping two digits of its distance from 1."""
    gap = Context(prec=2, rounding=ROUND_CEILING).subtract(Decimal(1), Decimal(repr(value)))
    return float(1 - gap)
