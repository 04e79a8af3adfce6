"""What it would do to the outputs if a kernel summed in FP16. The emulator's trials leave that out."""

import contextlib
import math
from collections.abc import Collection

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.formats import FP16
from precbisect.common.signature import Array, Tensors
from precbisect.diagnose.measures import depth
from precbisect.diagnose.stability import disturbed_outputs
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.ops import Trait

# A tensor core adds this many products before it rounds their sum.
_TERMS_PER_ROUNDING = 16
# The root mean square of one rounding, over the value that is rounded.
_ROUNDING = FP16.spacing(1) / 5
# A shorter sum in FP16 errs little more than rounding its result does.
_DEEP_SUM = 256


def deep_products(stats: TensorStats) -> frozenset[str]:
    products = (node for node in stats.model.graph.nodes if node.has(Trait.PRODUCT))
    return frozenset(node.id for node in products if stats.work[node.id].depth >= _DEEP_SUM)


def with_fp16_sums(interpreter: Interpreter, sample: Tensors, products: Collection[str]) -> dict[str, Array]:
    """The FP32 outputs, when these products of the main graph get the noise of an FP16 accumulator."""

    def disturb(step: Step, random: np.random.Generator) -> Array | None:
        if step.node.id not in products:
            return None
        whole, half = step.outputs[0], _first_half(interpreter, step)
        # The sums on the way can be far larger than the result, and it is they that are rounded.
        size = np.sqrt((2 * np.square(half) + np.square(whole)) / 4)
        size *= _ROUNDING * math.sqrt(depth(step) / _TERMS_PER_ROUNDING)
        return np.asarray(whole + size * random.standard_normal(whole.shape, np.float32))

    return disturbed_outputs(interpreter, sample, disturb)


def _first_half(interpreter: Interpreter, step: Step) -> Array:
    """The result when only half of the terms have been summed."""
    node, (first, second, *rest) = step.node, step.inputs
    half = second.copy()
    if node.op_type == "Conv":
        taps = half.reshape(*half.shape[:2], -1)
        # A kernel goes through all channels of one tap before the next tap.
        terms = taps.swapaxes(0, 1 if taps.shape[2] == 1 else 2)
        terms[len(terms) // 2 :] = 0
    elif node.op_type in ("MatMul", "Gemm") and half.ndim > 1:
        terms = half.swapaxes(0, -1 if node.attribute("transB") else -2)
        terms[len(terms) // 2 :] = 0
    with contextlib.suppress(EmulationFailed):
        biases = (bias if bias is None else np.zeros_like(bias) for bias in rest)
        return np.asarray(interpreter.evaluate(node, [first, half, *biases], low=False)[0])
    return np.asarray(step.outputs[0])
