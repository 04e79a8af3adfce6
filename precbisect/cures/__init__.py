"""The ways to mend a fault. Each has a file here and an entry in `CURES`."""

from precbisect.cures.base import Cure
from precbisect.cures.pin import Pin

CURES: tuple[type[Cure], ...] = (Pin,)
