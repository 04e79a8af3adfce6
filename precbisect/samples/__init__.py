"""The inputs that a model is judged on: read or made up, checked, and with their range of shapes."""

from precbisect.samples.load import Samples, load_samples
from precbisect.samples.profile import require_in_profile
from precbisect.samples.shapes import parse_shapes

__all__ = ["Samples", "load_samples", "parse_shapes", "require_in_profile"]
