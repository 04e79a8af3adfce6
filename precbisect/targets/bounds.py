"""Checks on the size of the error, which every sample must pass by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from precbisect.signature import Array, Tensors
from precbisect.targets.check import (
    Measurement,
    Reading,
    Scope,
    allowance_used,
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


@dataclass(frozen=True)
class Bound:
    """A limit on rel_l2, max_abs, cosine or snr, all of which every measurement holds."""

    scope: Scope
    kind: str
    limit: float

    keys = ()
    stops_early = True

    @property
    def spec(self) -> str:
        return self.scope.spec(f"{self.kind}={spell(self.limit)}")

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        return {}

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
        return Bound(self.scope, self.kind, value).spec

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
        if self.kind == "cosine":
            ratio = allowance_used(1 - value, 1 - self.limit, value >= self.limit)
            return Reading(ratio, f"{name}: cosine {value:.8f}", f", at least {spell(self.limit)}")
        if self.kind == "snr":
            # Compared as amplitudes, so that the ratio is that of the equivalent rel_l2.
            used, allowed = (10 ** min(-decibels / 20, 308) for decibels in (value, self.limit))
            ratio = allowance_used(used, allowed, value >= self.limit)
            return Reading(
                ratio, f"{name}: snr {beside(value, self.limit)} dB", f", at least {spell(self.limit)}"
            )
        ratio = allowance_used(value, self.limit, value <= self.limit)
        return Reading(
            ratio, f"{name}: {self.kind} {beside(value, self.limit)}", f", at most {spell(self.limit)}"
        )


@dataclass(frozen=True)
class Tolerance:
    """Polygraphy's elementwise test: each value is within atol, or within rtol of the reference."""

    scope: Scope
    rtol: float
    atol: float

    stops_early = True

    @property
    def spec(self) -> str:
        return self.scope.spec(self._terms)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key(self._terms, name) for name in self.scope.names)

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        return {key(self._terms, n): self._used(reference[n], outputs[n]) for n in self.scope.names}

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        used = {name: worst(column(measurements, self._terms, name)) for name in self.scope.names}
        return [
            Reading(
                allowance_used(value, 1.0, value <= 1),
                f"{name}: the worst value is off by {beside(value, 1)}x what {self._terms} allows",
            )
            for name, value in used.items()
        ]

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        factor = worst(measurement[needed] for measurement in measurements for needed in self.keys)
        if math.isfinite(factor) and (self.rtol or self.atol):
            # The margin covers the rounding of the products.
            rtol, atol = (round_up(value * factor * (1 + 1e-9)) for value in (self.rtol, self.atol))
            return Tolerance(self.scope, rtol, atol).spec
        peak = worst(value for name in self.scope.names for value in column(measurements, "max_abs", name))
        if not math.isfinite(peak):
            return None
        return Tolerance(self.scope, self.rtol, round_up(peak * (1 + 1e-6))).spec

    @property
    def _terms(self) -> str:
        return f"rtol={spell(self.rtol)},atol={spell(self.atol)}"

    def _used(self, reference: Array, actual: Array) -> float:
        if reference.shape != actual.shape:
            return math.inf
        peaks = []
        with np.errstate(all="ignore"):
            for expected, got in blocks(reference, actual):
                difference = np.abs(np.subtract(got, expected, dtype=np.float64))
                allowed = np.maximum(self.rtol * np.abs(expected, dtype=np.float64), self.atol)
                used = difference / allowed
                if not math.isfinite(peak := float(used.max())):
                    used = np.where(allowed > 0, used, math.nextafter(1.0, 2.0) + difference)
                    peak = float(np.where(same(expected, got), 0.0, used).max())
                peaks.append(peak)
        return worst(peaks)
