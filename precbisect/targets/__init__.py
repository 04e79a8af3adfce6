"""Accuracy targets: what to measure on a sample, and whether the measurements are good enough."""

from precbisect.targets.check import Measurement
from precbisect.targets.distance import relative_l2
from precbisect.targets.metric import Metric
from precbisect.targets.spec import TargetLike, parse_target
from precbisect.targets.target import Target, Verdict
from precbisect.targets.terms import Term

__all__ = ["Measurement", "Metric", "Target", "TargetLike", "Term", "Verdict", "parse_target", "relative_l2"]
