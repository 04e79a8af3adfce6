"""How the model's author can mend a fault once, in the model itself."""

from precbisect.diagnose.findings import Fault
from precbisect.explain.patterns import PATTERN_OF_FAULT, Pattern
from precbisect.plan.schema import Cause

_OPSET_17 = "Export at opset 17 or later, where torch's LayerNorm is one op."
_SQUARES = "Scale the input down before squaring, or export in FP16 with this norm in FP32."
_STREAM = "Carry the stream at a smaller scale; a norm that reads it undoes that."
# Whatever the cause.
_BY_PATTERN = {
    Pattern.WHOLE_NORM: "Export each norm as one op: LayerNorm from opset 17, RMSNorm from 23.",
    Pattern.MASK: "Mask with a value that fits FP16, such as -10,000.",
    Pattern.UNREACHED_BRANCH: "To let it run in FP16, add a sample that takes the branch.",
    Pattern.SATURATION: "Give out the logits, and apply the activation outside the model.",
    Pattern.LAST_BIAS: "Leave the bias out, or add it outside the model.",
    Pattern.STATE_UPDATE: "Keep the state's update in FP32 in an FP16 export.",
}
_BY_PATTERN_AND_CAUSE: dict[tuple[Pattern, Cause], str] = {
    (Pattern.SPLIT_LAYER_NORM, "overflow"): _OPSET_17,
    (Pattern.SPLIT_LAYER_NORM, "underflow"): _OPSET_17,
    (Pattern.SPLIT_LAYER_NORM, "lost_resolution"): _OPSET_17,
    (Pattern.RMS_NORM, "overflow"): _SQUARES,
    (Pattern.L2_NORM, "overflow"): _SQUARES,
    (Pattern.RESIDUAL_ADD, "overflow"): _STREAM,
    (Pattern.ATTENTION_SCORES, "overflow"): "Scale queries and keys down before their product.",
    (Pattern.ATTENTION_SOFTMAX, "lost_resolution"): "Subtract the mean key, or compute the scores in FP32.",
    (Pattern.EPSILON, "underflow"): "Use an epsilon of 1e-4 or more, if the model tolerates it.",
    (Pattern.PHASE, "lost_resolution"): "Wrap the angle to one turn in FP32, or precompute the table.",
    (Pattern.SAMPLING_GRID, "lost_resolution"): "Compute the grid and sample from it in FP32.",
    (Pattern.COMMON_OFFSET, "lost_resolution"): "Leave the offset out, or add it outside the model.",
    (Pattern.INDEX_CALCULATION, "lost_resolution"): "Calculate with the indices as integers throughout.",
}
_BY_CAUSE: dict[Cause, str] = {
    "overflow": "Scale the values down before this step, or keep it FP32 in an FP16 export.",
    "underflow": "Scale the values up before this step, or keep it FP32 in an FP16 export.",
    "constant_out_of_range": "Use a constant that fits FP16, or keep this step FP32 in an FP16 export.",
    "lost_resolution": "Centre the values before this step, or keep it FP32 in an FP16 export.",
}


def remedy(pattern: Pattern, cause: Cause) -> str:
    """Empty where the model is not at fault, or nothing shows why it is."""
    if pattern is Pattern.MARGIN:
        return ""
    return _BY_PATTERN.get(pattern) or _BY_PATTERN_AND_CAUSE.get((pattern, cause)) or _BY_CAUSE.get(cause, "")


def remedy_for_fault(fault: Fault) -> str:
    """For a rewrite that no group of culprits speaks of."""
    return _BY_PATTERN.get(PATTERN_OF_FAULT.get(fault, Pattern.OTHER), "")
