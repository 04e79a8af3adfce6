"""Mark a tensor as an output, to see whether a fault goes when the builder cannot fuse across it."""

from dataclasses import dataclass
from typing import ClassVar

from precbisect.diagnose.findings import Finding


@dataclass(frozen=True)
class Mark:
    finding: Finding
    tensor: str
    pins: ClassVar[frozenset[str]] = frozenset()
    replaces: ClassVar[frozenset[str]] = frozenset()
