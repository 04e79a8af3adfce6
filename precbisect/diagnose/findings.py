"""What is wrong, where, with numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from precbisect.plan.schema import Culprit


class Fault(Enum):
    OVERFLOW = auto()
    CONSTANT = auto()  # a constant is out of range
    UNDERFLOW = auto()
    RESOLUTION = auto()
    ACCUMULATION = auto()
    FUSION = auto()  # the engine's error vanishes when a tensor beside the node is marked as an output
    BUILDER = auto()  # the same in the FP32 engine, for the node's own result
    SPLIT_NORM = auto()  # builders mishandle norms that are written out in single ops
    MASK = auto()  # a fully masked row would give NaN
    UNREACHED = auto()  # no sample ran it
    GUARD = auto()  # a constant that keeps a value off a pole rounds away
    EXPONENTIAL = auto()  # it would overflow if its input doubled
    PHASE = auto()  # it makes an angle of an integer that may be large
    SATURATED = auto()  # scores near 1 would tie
    BIAS = auto()  # a last bias dwarfs what it is added to
    CARRIED = auto()  # its rounding would add up in the state
    MARGIN = auto()  # the pin is nearly free, and widens a thin margin
    FAINT_EPSILON = auto()  # rescaling has made a norm's epsilon too small
    SPREAD = auto()  # the model magnifies ordinary rounding from this node and many others
    OUTLIERS = auto()  # a few large values set INT8's range
    CLIPPING = auto()
    UNEVEN_CHANNELS = auto()
    PACKED = auto()  # a Concat joins values of unlike scale
    COARSE_WEIGHTS = auto()
    CONVERSIONS = auto()  # beside layers in FP16, they would cost more than its INT8 saves
    UNEXPLAINED = auto()  # bisection showed that the node matters, and no measurement says why
    UNTRIED = auto()  # the search ended before it could show even that
    GIVEN = auto()  # the user, or an earlier plan, asked for it


class Link(Enum):
    """What a node has to do with a fault."""

    SOURCE = auto()
    NEAR_LIMIT = auto()  # it would be the source on somewhat larger inputs
    PRECAUTION = auto()  # no sample shows a fault, and other inputs may
    READS = auto()  # it reads the source's large values
    FEEDS = auto()  # the source needs its result unrounded
    FOLLOWS = auto()  # it would round the source's result
    MOVES = auto()
    SAME_KERNEL = auto()  # a builder fuses it with the source
    SAME_FAULT = auto()  # it is pinned together with the source, in one piece


@dataclass(frozen=True)
class Finding:
    node: str
    fault: Fault
    link: Link = Link.SOURCE
    # The node that it belongs with: its fault's source or, for a source, an earlier one that it touches.
    source: str | None = None
    # Where the damage shows, if not at the node.
    victim: str | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)
    # The finding that this one repeats, in a block that was not itself looked into.
    seen_at: "Finding | None" = None
    # What the user or the earlier plan says of a pin, or of a rewrite.
    given: Culprit | None = None
    reason: str = ""
    # The tensor that loses the digits, if it comes before the one that the victim reads.
    origin: str | None = None
