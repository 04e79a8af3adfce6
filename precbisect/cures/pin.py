"""Keep a node in FP32. It mends any fault of FP16's, and costs time on products and residual streams."""

from dataclasses import dataclass

from precbisect.diagnose.findings import Finding


@dataclass(frozen=True)
class Pin:
    finding: Finding
    replaces: frozenset[str] = frozenset()

    @property
    def pins(self) -> frozenset[str]:
        return frozenset([self.finding.node])
