"""Take a node out of INT8, and so into FP16."""

from dataclasses import dataclass
from typing import ClassVar

from precbisect.diagnose.findings import Finding


@dataclass(frozen=True)
class Lift:
    finding: Finding
    pins: ClassVar[frozenset[str]] = frozenset()
    replaces: ClassVar[frozenset[str]] = frozenset()
