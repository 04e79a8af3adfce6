"""Keep a node in FP32. It mends any fault of FP16's, and costs time on products and residual streams."""

from collections.abc import Iterable
from dataclasses import dataclass

from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model


@dataclass(frozen=True)
class Pin:
    finding: Finding
    replaces: frozenset[str] = frozenset()

    @property
    def pins(self) -> frozenset[str]:
        return frozenset([self.finding.node])

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable["Pin"]:
        return [cls(finding) for finding in findings.values() if finding.fault is not Fault.BUILDER]
