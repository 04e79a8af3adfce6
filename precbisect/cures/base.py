"""What every cure offers."""

from collections.abc import Iterable
from typing import Protocol

from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Finding
from precbisect.trace.survey import Survey


class Cure(Protocol):
    """Frozen and hashable."""

    @property
    def finding(self) -> Finding:
        """What called for it."""

    @property
    def pins(self) -> frozenset[str]:
        """The nodes that it keeps in FP32."""

    @classmethod
    def offer(cls, survey: Survey, findings: Findings) -> Iterable["Cure"]:
        """The cures of this kind that the findings call for."""
