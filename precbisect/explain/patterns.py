"""The patterns that culprits are grouped by, and what each is called."""

from enum import Enum, auto

from precbisect.diagnose.findings import Fault


class Pattern(Enum):
    SPLIT_LAYER_NORM = auto()
    RMS_NORM = auto()
    L2_NORM = auto()
    WHOLE_NORM = auto()
    ATTENTION_SCORES = auto()
    ATTENTION_SOFTMAX = auto()
    MASK = auto()
    RESIDUAL_ADD = auto()
    CONSTANT = auto()
    EPSILON = auto()
    EXPONENTIAL = auto()
    PHASE = auto()
    SAMPLING_GRID = auto()
    COMMON_OFFSET = auto()
    INDEX_CALCULATION = auto()
    SATURATION = auto()
    LAST_BIAS = auto()
    STATE_UPDATE = auto()
    UNREACHED_BRANCH = auto()
    FUSION = auto()
    MARGIN = auto()
    NOT_TRIED = auto()
    FORCED = auto()
    SPREAD = auto()
    UNEXPLAINED = auto()
    OTHER = auto()


# For other faults, the place in the graph decides.
PATTERN_OF_FAULT = {
    Fault.SPLIT_NORM: Pattern.WHOLE_NORM,
    Fault.FUSION: Pattern.FUSION,
    Fault.UNTRIED: Pattern.NOT_TRIED,
    Fault.UNREACHED: Pattern.UNREACHED_BRANCH,
    Fault.MASK: Pattern.MASK,
    Fault.GUARD: Pattern.EPSILON,
    Fault.EXPONENTIAL: Pattern.EXPONENTIAL,
    Fault.PHASE: Pattern.PHASE,
    Fault.SATURATED: Pattern.SATURATION,
    Fault.BIAS: Pattern.LAST_BIAS,
    Fault.CARRIED: Pattern.STATE_UPDATE,
    Fault.MARGIN: Pattern.MARGIN,
}
# Each op type in one of these makes a group of its own.
PER_OP_TYPE = frozenset({Pattern.ATTENTION_SCORES, Pattern.OTHER})
# The name of each of these says what the cause is.
NAMES_ITS_CAUSE = frozenset({Pattern.CONSTANT, Pattern.FORCED, Pattern.SPREAD, Pattern.UNEXPLAINED})
# {s} and {es} are the plural's ending.
_NAMES = {
    Pattern.SPLIT_LAYER_NORM: "split-up LayerNorm{s}",
    Pattern.RMS_NORM: "RMSNorm{s}",
    Pattern.L2_NORM: "L2 norm{s}",
    Pattern.WHOLE_NORM: "split-up norm{s} kept whole in FP32",
    Pattern.ATTENTION_SCORES: "attention score {op_type}{s}",
    Pattern.ATTENTION_SOFTMAX: "attention Softmax{es}",
    Pattern.MASK: "mask{s} that could give NaN",
    Pattern.RESIDUAL_ADD: "residual Add{s}",
    Pattern.CONSTANT: "out-of-range constant{s}",
    Pattern.EPSILON: "vanishing epsilon{s}",
    Pattern.EXPONENTIAL: "steep exponential{s}",
    Pattern.PHASE: "angle{s} made from a position",
    Pattern.SAMPLING_GRID: "sampling grid{s}",
    Pattern.COMMON_OFFSET: "common offset{s}",
    Pattern.INDEX_CALCULATION: "index calculation{s}",
    Pattern.SATURATION: "saturating score{s}",
    Pattern.LAST_BIAS: "large last bias{es}",
    Pattern.STATE_UPDATE: "state update{s}",
    Pattern.UNREACHED_BRANCH: "unreached branch{es}",
    Pattern.FUSION: "node{s} at a fusion fault",
    Pattern.MARGIN: "node{s} whose rounding thins the margin",
    Pattern.NOT_TRIED: "node{s} not tried in FP16",
    Pattern.FORCED: "forced node{s}",
    Pattern.SPREAD: "node{s} whose rounding is magnified",
    Pattern.UNEXPLAINED: "unexplained node{s}",
    Pattern.OTHER: "{op_type} node{s}",
}


def counted_name(pattern: Pattern, count: int, op_type: str) -> str:
    """Such as "13 RMSNorms"."""
    s, es = ("", "") if count == 1 else ("s", "es")
    return f"{count} {_NAMES[pattern].format(op_type=op_type, s=s, es=es)}"
