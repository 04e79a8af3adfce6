"""Move scale from an activation's large channels into the weights that it meets next.

An activation has one INT8 scale, so a few large channels leave the rest few steps. Weights have a scale for
each output channel, and bear more. This is SmoothQuant (Xiao et al., 2022), with factors that are powers of
two and so change no FP32 digit.

A channel counts for no more than its usual size. Scaling down those that happen to peak in the samples
would narrow the range, and the channels that peak on other inputs would be clipped.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from precbisect.cures.base import Rewrite
from precbisect.diagnose.calibration import Histogram
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.precision.quantization import weight_of

# A layer that stays in FP16 must keep its range and digits, on both sides of the product.
_LARGEST_EXPONENT = 5
# With no channel this far above the usual one, the extra Mul buys too little.
_LEAST_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class SmoothChannels(Rewrite):
    kind = "smooth_channels"
    participle = "smoothed"

    # The products that read one activation, and for each of its channels the k of a factor 2^-k.
    exponents: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]

    @classmethod
    def of(
        cls, model: Model, groups: Iterable[Iterable[str]], histograms: Mapping[str, Histogram]
    ) -> "SmoothChannels | None":
        """For those of the groups whose products read uneven channels."""
        found = []
        for products in (
            [n for n in model.in_order(group) if _input_axis(model, n) is not None] for group in groups
        ):
            histogram = histograms[products[0].inputs[0]] if products else Histogram()
            if histogram.channel_peaks is None or histogram.peak <= _LEAST_RATIO * histogram.channel_peak():
                continue
            rows = [np.abs(_weight(model, n)).max(1 - (_input_axis(model, n) or 0)) for n in products]
            # Half of the unevenness goes to the weights.
            sizes = np.maximum([histogram.channel_peaks, histogram.usual_channel_peaks()], 1e-20)
            shifts = np.log2(sizes / np.maximum(np.max(rows, 0), 1e-20)) / 2
            least = (shifts - np.median(shifts, 1, keepdims=True)).min(0)
            exponents = np.clip(np.rint(least), 0, _LARGEST_EXPONENT).astype(int)
            if exponents.any():
                found.append((tuple(node.id for node in products), tuple(exponents.tolist())))
        return cls(exponents=tuple(found), finding=Finding("", Fault.UNEVEN_CHANNELS)) if found else None

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for names, exponents in self.exponents:
            products, factors = (
                [find_node(model, name) for name in names],
                np.exp2(np.array(exponents, np.float32)),
            )
            for node in products:
                axis = _input_axis(model, node)
                if axis is None or _weight(model, node).shape[axis] != len(exponents):
                    raise RewriteNotApplicable(f"'{node.id}' is no product over {len(exponents)} channels")
                if node.inputs[0] != products[0].inputs[0]:
                    raise RewriteNotApplicable(f"'{node.id}' and '{names[0]}' read different tensors")
                raised = _weight(model, node) * np.expand_dims(factors, 1 - axis)
                editor.set_input(node, 1, editor.stored(f"{node.id}__smoothed_weight", raised))
            for first in products[:1]:
                inputs = [first.inputs[0], editor.constant(f"{first.id}__factors", 1 / factors)]
                smoothed = editor.add("Mul", inputs, first, "smooth", pinned_with=products)
                for node in products:
                    editor.set_input(node, 0, smoothed)
        return editor.finish()


def _weight(model: Model, node: Node) -> np.ndarray:
    weight = weight_of(model, node.inputs[1])
    assert weight is not None, "it has an input axis"
    return np.ascontiguousarray(weight)


def _input_axis(model: Model, node: Node) -> int | None:
    """For a product with a constant matrix, that matrix's axis which meets the input's last one."""
    if node.op_type not in ("MatMul", "Gemm") or node.attribute("transA") or node.id not in model.pinnable:
        return None
    weight = weight_of(model, node.inputs[1])
    return int(bool(node.attribute("transB"))) if weight is not None and weight.ndim == 2 else None
