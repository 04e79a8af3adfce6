"""Targets that the user computes: a task metric, or a plain yes or no."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.common.spelling import number, percent
from precbisect.errors import TargetError
from precbisect.targets.check import Check, Measurement, Reading, beside, key, round_down, round_up, spell
from precbisect.targets.distance import worst

PREFIX = "metric:"
Predicate = Callable[[dict[str, Array], dict[str, Array]], bool | np.bool_]


@dataclass(frozen=True)
class Metric:
    """A task metric as a target.

    `function(outputs, reference, index)` gets one sample's outputs, the FP32 model's outputs for it,
    and its place among the samples as given, and returns a number. The bounds apply to every sample
    with `over="worst"`, and to the mean over the samples with `over="mean"`.

    A function with a parameter called `inputs` also gets the sample's inputs. `max_drop=0.01` lets the
    metric's mean be at most 1% of its size below the mean that FP32's own outputs get.
    """

    function: Callable[..., float]
    _: KW_ONLY
    at_most: float | None = None
    at_least: float | None = None
    max_drop: float | None = None
    over: Literal["worst", "mean"] = "worst"
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TargetError(
                f"Metric was given {self.function!r}, which cannot be called. "
                "Pass a function of (outputs, reference, index)."
            )
        subject = f"The metric '{self.name or _name_of(self.function)}'"
        bounds = [bound for bound in (self.at_least, self.at_most) if bound is not None]
        is_share = isinstance(self.max_drop, int | float | np.floating) and 0 <= self.max_drop < 1
        if self.max_drop is not None and (bounds or not is_share):
            raise TargetError(
                f"{subject} has max_drop={self.max_drop!r}. Give a share such as 0.01, and no other bound."
            )
        if not bounds and self.max_drop is None:
            raise TargetError(f"{subject} has no bound. Give at_most, at_least, both, or max_drop.")
        if not all(isinstance(bound, numbers.Real) and math.isfinite(bound) for bound in bounds):
            raise TargetError(f"{subject} has the bounds {bounds}. Give finite numbers.")
        if bounds != sorted(bounds):
            raise TargetError(f"{subject} has at_least above at_most, so nothing can meet it. Swap them.")
        if self.over not in ("worst", "mean"):
            raise TargetError(f"{subject} has over={self.over!r}. Use 'worst' or 'mean'.")


@dataclass(frozen=True)
class Callback(Check):
    function: Callable[..., Any]
    # Two lambdas have one name, so the key also holds the place among the callbacks.
    position: int

    @property
    def name(self) -> str:
        return _name_of(self.function)

    @property
    def key(self) -> str:
        return key(f"callback{self.position}", self.name)

    def _call(self, reference: Tensors, outputs: Tensors, index: int, *extra: int, **named: Any) -> Any:
        # Post-processing often works in place, and the reference serves every later trial.
        copies = [{output: array.copy() for output, array in side.items()} for side in (outputs, reference)]
        try:
            return self.function(*copies, *extra, **named)
        except Exception as error:
            call = (
                "(outputs, reference, index), where the first two are dicts of arrays by output name"
                if extra
                else "(outputs, reference), which are dicts of arrays by output name. If it takes an index "
                f"and returns a score, make the target Metric({self.name}, at_least=...)"
            )
            raise TargetError(
                f"The callback '{self.name}' raised {type(error).__name__} on sample {index}: {error}. "
                f"Mend it; it is called with {call}."
            ) from error


@dataclass(frozen=True)
class MetricCheck(Callback):
    metric: Metric
    samples: Sequence[Tensors] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return self.metric.name or super().name

    @property
    def spec(self) -> str:
        if self.metric.max_drop is not None:
            return self._spell_drop(self.metric.max_drop)
        return self._spell(self.metric.at_least, self.metric.at_most)

    @property
    def stops_early(self) -> bool:
        return self.metric.over == "worst" and self.metric.max_drop is None

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        measurement = {self.key: self._value(reference, outputs, index)}
        if self.metric.max_drop is not None:
            measurement[self._fp32_key] = self._value(reference, reference, index)
        return measurement

    @property
    def _fp32_key(self) -> str:
        return key("fp32", self.key)

    def _value(self, reference: Tensors, outputs: Tensors, index: int) -> float:
        named = {}
        if _takes_inputs(self.function):
            named["inputs"] = {name: array.copy() for name, array in self.samples[index].items()}
        value = self._call(reference, outputs, index, index, **named)
        try:
            return float(value)
        except (TypeError, ValueError) as error:
            raise TargetError(
                f"The metric '{self.name}' returned {type(value).__name__} for sample {index}. "
                "Return one number."
            ) from error

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        if (allowed := self.metric.max_drop) is not None:
            drop, own, fp32 = self._drop(measurements)
            found = f"{self.name}: mean {number(own)} against FP32's {number(fp32)}"
            return [Reading(drop, allowed, drop <= allowed, found, f", at most {percent(allowed)} lower")]
        lowest, highest = self._extremes(measurements)
        subject = f"{self.name}: {self.metric.over}"
        readings = []
        if (floor := self.metric.at_least) is not None:
            used = floor / lowest if floor > 0 and lowest > 0 else _offset(floor - lowest, floor)
            words = f"{subject} {beside(lowest, floor)}", f", at least {spell(floor)}"
            readings.append(Reading(used, 1.0, lowest >= floor, *words))
        if (ceiling := self.metric.at_most) is not None:
            used, room = (highest, ceiling) if ceiling >= 0 else (_offset(highest - ceiling, ceiling), 1.0)
            words = f"{subject} {beside(highest, ceiling)}", f", at most {spell(ceiling)}"
            readings.append(Reading(used, room, highest <= ceiling, *words))
        return readings

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        if self.metric.max_drop is not None:
            drop = self._drop(measurements)[0]
            return self._spell_drop(round_up(max(drop, 0))) if drop < 1 else None
        lowest, highest = self._extremes(measurements)
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            return None
        return self._spell(
            None if self.metric.at_least is None else round_down(lowest, 4),
            None if self.metric.at_most is None else round_up(highest, 4),
        )

    def unchecked(self, measurements: Sequence[Measurement]) -> Iterator[str]:
        """A score that is already at zero in FP32 cannot drop."""
        if self.metric.max_drop is not None and self._drop(measurements)[1:] == (0, 0):
            yield (
                f"FP32 itself scores 0 on the metric '{self.name}', so any outputs may pass. "
                "Check the function "
                "and its labels. If 0 is the best score, give at_least in place of max_drop."
            )

    def _drop(self, measurements: Sequence[Measurement]) -> tuple[float, float, float]:
        """The share by which the mean is below FP32's, and those two means."""
        own, fp32 = (
            sum(each.get(name, math.nan) for each in measurements) / len(measurements)
            for name in (self.key, self._fp32_key)
        )
        # Rounded, so that 99 right answers against 100 are a drop of 1%.
        return round((fp32 - own) / (abs(fp32) or 1.0), 12), own, fp32

    def _spell_drop(self, share: float) -> str:
        return f"{PREFIX}drop({self.name})<={spell(share)}"

    def _spell(self, at_least: float | None, at_most: float | None) -> str:
        name = f"mean({self.name})" if self.metric.over == "mean" else self.name
        bounds = ((">=", at_least), ("<=", at_most))
        return PREFIX + name + ",".join(sign + spell(bound) for sign, bound in bounds if bound is not None)

    def _extremes(self, measurements: Sequence[Measurement]) -> tuple[float, float]:
        values = [measurement[self.key] for measurement in measurements]
        if self.metric.over == "mean":
            # An exact sum, so that ten scores of 0.1 meet at_least=0.1. It refuses inf - inf.
            total = math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
            values = [total / len(values)]
        return -worst(-value for value in values), worst(values)


class PredicateCheck(Callback):
    @property
    def spec(self) -> str:
        return f"{PREFIX}{self.name}=true"

    def measure(self, reference: Tensors, outputs: Tensors, index: int) -> Measurement:
        passed = self._call(reference, outputs, index)
        if not isinstance(passed, bool | np.bool_):
            raise TargetError(
                f"The target '{self.name}' returned {type(passed).__name__}; a bare function must return a "
                "bool. To bound a number, pass Metric(function, at_most=...) or "
                "Metric(function, at_least=...)."
            )
        return {self.key: float(passed)}

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        passed, count = sum(measurement[self.key] == 1 for measurement in measurements), len(measurements)
        line = f"{self.name}: passes on {passed} of {count} samples"
        return [Reading((count - passed) / count, 0.0, passed == count, line)]

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        return self.spec if self.read(measurements)[0].met else None


def _takes_inputs(function: Callable[..., Any]) -> bool:
    """Whether it has a parameter called `inputs` besides the three that are given by position."""
    try:
        signature = inspect.signature(function)
        signature.bind(None, None, 0, inputs=None)
    except (TypeError, ValueError):
        return False
    return "inputs" in signature.parameters


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _offset(excess: float, bound: float) -> float:
    """A stand-in for the ratio where the signs make a quotient meaningless."""
    return 1 + excess / (abs(bound) or 1.0)
