"""How the model's author can mend a fault once, in the model itself."""

from precbisect.diagnose.findings import Fault
from precbisect.plan.schema import Cause

_OPSET_17 = "Export at opset 17 or later, where torch's LayerNorm is one op."
_SQUARES = "Scale the input down before squaring, or export in FP16 with this norm in FP32."
BY_FAULT = {
    Fault.SPLIT_NORM: "Export each norm as one op: LayerNorm from opset 17, RMSNorm from 23.",
    Fault.MASK: "Mask with a value that fits FP16, such as -10,000.",
    Fault.UNREACHED: "To let it run in FP16, add a sample that takes the branch.",
    Fault.SATURATED: "Give out the logits, and apply the activation outside the model.",
    Fault.BIAS: "Leave the bias out, or add it outside the model.",
    Fault.CARRIED: "Keep the state's update in FP32 in an FP16 export.",
}
# By the name of a group's pattern.
_BY_PATTERN: dict[tuple[str, Cause], str] = {
    ("split-up LayerNorm", "overflow"): _OPSET_17,
    ("split-up LayerNorm", "underflow"): _OPSET_17,
    ("split-up LayerNorm", "lost_resolution"): _OPSET_17,
    ("RMSNorm", "overflow"): _SQUARES,
    ("L2 norm", "overflow"): _SQUARES,
    ("residual Add", "overflow"): "Carry the stream at a smaller scale; a norm that reads it undoes that.",
    ("attention score MatMul", "overflow"): "Scale queries and keys down before their product.",
    ("attention Softmax", "lost_resolution"): "Subtract the mean key, or compute the scores in FP32.",
    ("vanishing epsilon", "underflow"): "Use an epsilon of 1e-4 or more, if the model tolerates it.",
    ("phase", "lost_resolution"): "Wrap the angle to one turn in FP32, or precompute the table.",
    ("sampling grid", "lost_resolution"): "Compute the grid and sample from it in FP32.",
    ("common offset", "lost_resolution"): "Leave the offset out, or add it outside the model.",
    ("index calculation", "lost_resolution"): "Calculate with the indices as integers throughout.",
}
_BY_CAUSE: dict[Cause, str] = {
    "overflow": "Scale the values down before this step, or keep it FP32 in an FP16 export.",
    "underflow": "Scale the values up before this step, or keep it FP32 in an FP16 export.",
    "constant_out_of_range": "Use a constant that fits FP16, or keep this step FP32 in an FP16 export.",
    "lost_resolution": "Centre the values before this step, or keep it FP32 in an FP16 export.",
}


def remedy(fault: Fault, pattern: str, cause: Cause) -> str:
    """Empty where the model is not at fault, or nothing shows why it is."""
    if fault is Fault.MARGIN:
        return ""
    return BY_FAULT.get(fault) or _BY_PATTERN.get((pattern, cause)) or _BY_CAUSE.get(cause, "")
