"""Keep a node in FP32. It mends any fault of FP16's, and costs time on products and residual streams."""

from collections.abc import Iterable
from dataclasses import dataclass

from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Finding
from precbisect.trace.survey import Survey


@dataclass(frozen=True)
class Pin:
    finding: Finding

    @property
    def pins(self) -> frozenset[str]:
        return frozenset([self.finding.node])

    @classmethod
    def offer(cls, survey: Survey, findings: Findings) -> Iterable["Pin"]:
        return map(cls, findings.values())
