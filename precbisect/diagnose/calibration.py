"""The magnitudes that tensors take over all samples, in one pass that keeps no tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.formats import INT8
from precbisect.common.signature import Array, Tensors

# A magnitude's bin is the top of its FP32 bits: the exponent and five more. So no range need be known first.
_DROPPED_BITS = 18
_BINS = 1 << (31 - _DROPPED_BITS)
_UPPER_EDGES = (np.arange(1, _BINS + 1, dtype=np.uint32) << _DROPPED_BITS).view(np.float32)
# Of a larger tensor, only about this many values are counted. The peaks are of all.
_MOST_COUNTED = 1 << 18
# Limits from the peak down to this share of it are compared.
_LOWEST_LIMIT = 2.0**-8
# In a geometric mean, a smaller share of the sample's peak counts as this one.
_LOWEST_CHANNEL = 2.0**-12


@dataclass
class Histogram:
    counts: Array = field(default_factory=lambda: np.zeros(_BINS))
    peak: float = 0.0
    # The largest magnitude in each channel. Empty if the number of channels varies.
    channel_peaks: Array | None = None
    # Over the samples that are not all zero: the sum of the logarithms of each channel's peak, and their
    # number.
    _log_peaks: Array | float = 0.0
    _samples: int = 0

    def add(self, values: Array, axis: int) -> None:
        if not values.size:
            return
        values = np.atleast_1d(values)
        others = tuple(at for at in range(values.ndim) if at != axis % values.ndim)
        peaks = np.maximum(values.max(others), -values.min(others))
        if not np.isfinite(peaks).all():
            self.add(np.nan_to_num(values, posinf=0, neginf=0), axis)
            return
        earlier = peaks if self.channel_peaks is None else self.channel_peaks
        self.channel_peaks = np.maximum(earlier, peaks) if earlier.shape == peaks.shape else np.zeros(0)
        if self.channel_peaks.size and peaks.any():
            self._log_peaks += np.log(
                np.maximum(peaks, _LOWEST_CHANNEL * float(peaks.max()), dtype=np.float64)
            )
            self._samples += 1
        self.peak = max(self.peak, float(peaks.max()))
        counted = values.reshape(-1)
        if counted.size > _MOST_COUNTED:
            # A stride could fall in step with the channels.
            counted = counted[np.random.default_rng(counted.size).integers(counted.size, size=_MOST_COUNTED)]
        bins = np.abs(counted[counted != 0]).view(np.uint32) >> _DROPPED_BITS
        self.counts += np.bincount(bins, minlength=_BINS) * (values.size / counted.size)

    def quantile(self, share: float) -> float:
        """Of the magnitudes other than zero."""
        at = np.searchsorted(np.cumsum(self.counts), share * self.counts.sum())
        return min(float(_UPPER_EDGES[min(at, _BINS - 1)]), self.peak)

    def errors(self, limit: float) -> tuple[float, float]:
        """The squared error from rounding and that from clipping, if INT8's range ends at this limit."""
        used = np.flatnonzero(self.counts)
        sizes, counts = np.minimum(_UPPER_EDGES[used], self.peak).astype(np.float64), self.counts[used]
        rounding = np.minimum(sizes**2, (limit / INT8.largest) ** 2 / 12) * (sizes <= limit)
        return float(counts @ rounding), float(counts @ np.maximum(sizes - limit, 0) ** 2)

    def best_limit(self) -> float:
        """The one with the least squared error."""
        limits = self.peak * np.geomspace(1, _LOWEST_LIMIT, 65)
        return float(min(limits, key=lambda limit: sum(self.errors(limit))))

    def usual_channel_peaks(self) -> Array:
        """The geometric mean over the samples, in which a channel that is seldom large is small."""
        return np.exp(np.divide(self._log_peaks, max(self._samples, 1)))

    def channel_peak(self, quantile: float = 0.5) -> float:
        """That of a usual channel, or of a smaller one. Channels that are all zero do not count."""
        peaks = np.zeros(0) if self.channel_peaks is None else self.channel_peaks[self.channel_peaks > 0]
        return float(np.quantile(peaks, quantile)) if peaks.size else self.peak


def calibrate(
    interpreter: Interpreter, samples: Iterable[Tensors], channel_axes: Mapping[str, int]
) -> dict[str, Histogram]:
    """Of these tensors, in FP32."""
    found = {name: Histogram() for name in channel_axes}
    for sample in samples:
        pending = set(found)
        for step in interpreter.steps(sample, None):
            for name, values in zip(step.node.inputs, step.inputs, strict=False):
                if name in pending:
                    pending.remove(name)
                    found[name].add(values, channel_axes[name])
    return found
