"""Checks on the size of the error, which every sample must pass by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.targets.check import (
    Measurement,
    Reading,
    Written,
    beside,
    column,
    key,
    round_away_from_one,
    round_down,
    round_up,
    spell,
)
from precbisect.targets.distance import blocks, same, worst

# The SNR offered for outputs that match exactly; float64 resolves no more.
_EXACT_SNR = 320.0


class Bound(Written):
    """A limit on rel_l2, max_abs, cosine or snr, all of which every measurement holds."""

    @property
    def relative_limit(self) -> float | None:
        """The relative L2 error that it allows, if it is about one."""
        if self.kind == "cosine":
            return math.sqrt(2 * (1 - self.limit))
        if self.kind == "snr":
            return float(10 ** min(-self.limit / 20, 308))
        return self.limit if self.kind == "rel_l2" else None

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        return [self._reading(name, self._worst(measurements, [name])) for name in self.scope.names]

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        value = self._worst(measurements, self.scope.names)
        if self.kind == "snr":
            value = min(value, _EXACT_SNR)
        if not math.isfinite(value):
            return None
        if self.kind == "cosine":
            value = round_away_from_one(value)
        else:
            value = round_down(value, 3) if self.kind == "snr" else round_up(value)
        return replace(self, limit=value).spec

    def _worst(self, measurements: Sequence[Measurement], names: Sequence[str]) -> float:
        measure = "rel_l2" if self.kind == "snr" else self.kind
        values = [value for name in names for value in column(measurements, measure, name)]
        if self.kind == "cosine":
            return -worst([-1.0, *(-value for value in values)])
        error = worst(values)
        if self.kind == "snr":
            return -20 * math.log10(error) if error else math.inf
        return error

    def _reading(self, name: str, value: float) -> Reading:
        met, rest = value >= self.limit, f", at least {spell(self.limit)}"
        if self.kind == "cosine":
            return Reading(1 - value, 1 - self.limit, met, f"{name}: cosine {value:.8f}", rest)
        if self.kind == "snr":
            # Compared as amplitudes, so that the ratio is that of the equivalent rel_l2.
            used, allowed = (10 ** min(-decibels / 20, 308) for decibels in (value, self.limit))
            return Reading(used, allowed, met, f"{name}: snr {beside(value, self.limit)} dB", rest)
        reading = Reading.at_most(f"{name}: {self.kind}", value, self.limit)
        return reading._replace(is_error=self.kind == "rel_l2")


@dataclass(frozen=True)
class Tolerance(Written):
    """Polygraphy's elementwise test: each value is within atol, or rtol (the limit), of the reference."""

    atol: float

    @property
    def relative_limit(self) -> float:
        """The absolute tolerance stands in for it where the relative one was left at next to nothing."""
        return max(self.limit, self.atol)

    @property
    def options(self) -> str:
        return f",atol={spell(self.atol)}"

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        return {key(self.terms, n): self._used(reference[n], outputs[n]) for n in self.scope.names}

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        readings = []
        for name in self.scope.names:
            used = worst(column(measurements, self.terms, name))
            found = f"{name}: the worst value is off by {beside(used, 1)}x what {self.terms} allows"
            readings.append(Reading(used, 1.0, used <= 1, found))
        return readings

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        factor = worst(value for name in self.scope.names for value in column(measurements, self.terms, name))
        if math.isfinite(factor) and (self.limit or self.atol):
            # The margin covers the rounding of the products.
            rtol, atol = (round_up(value * factor * (1 + 1e-9)) for value in (self.limit, self.atol))
            return replace(self, limit=rtol, atol=atol).spec
        peak = worst(value for name in self.scope.names for value in column(measurements, "max_abs", name))
        if not math.isfinite(peak):
            return None
        return replace(self, atol=round_up(peak * (1 + 1e-6))).spec

    def _used(self, reference: Array, actual: Array) -> float:
        if reference.shape != actual.shape:
            return math.inf
        peaks = []
        with np.errstate(all="ignore"):
            for expected, got in blocks(reference, actual):
                difference = np.abs(np.subtract(got, expected, dtype=np.float64))
                allowed = np.maximum(self.limit * np.abs(expected, dtype=np.float64), self.atol)
                used = difference / allowed
                if not math.isfinite(peak := float(used.max())):
                    used = np.where(allowed > 0, used, math.nextafter(1.0, 2.0) + difference)
                    peak = float(np.where(same(expected, got), 0.0, used).max())
                peaks.append(peak)
        return worst(peaks)
