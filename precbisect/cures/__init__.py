"""The ways to mend a fault: a pin, or a rewrite. Each rewrite has a file here and an entry in `REWRITES`."""

from precbisect.cures.barrier import Barrier
from precbisect.cures.base import Rewrite
from precbisect.cures.centre_keys import CentreKeys
from precbisect.cures.clamp_masks import ClampMasks
from precbisect.cures.fold_constants import FoldConstants
from precbisect.cures.fuse_norms import FuseNorms
from precbisect.cures.rescale import Rescale
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.cures.unfuse_norms import UnfuseNorms

# In the order in which they are offered and applied. Each sees the pins that the earlier ones have left.
REWRITES: tuple[type[Rewrite], ...] = (
    FuseNorms,
    CentreKeys,
    ClampMasks,
    Rescale,
    FoldConstants,
    Barrier,
    SmoothChannels,
    UnfuseNorms,
)
