"""Whether FP32 itself can be trusted as the ruler."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Live, Step
from precbisect.common.signature import Array, Tensors
from precbisect.diagnose.measures import NOTABLE_ERROR, is_fp32_array
from precbisect.diagnose.stats import Errors
from precbisect.diagnose.table import jumps
from precbisect.errors import ModelError
from precbisect.graph.ops import Trait

# Two FP32 runtimes sum in other orders, and so differ by about this in each product.
_SUM_NOISE = 2e-7
# Drawing takes longer than the product itself, so the noise repeats. A prime period lines up with no axis.
_MOST_DRAWS = 65521

Disturb = Callable[[Step, np.random.Generator], Array | None]


@dataclass(frozen=True)
class Disturbed:
    # None if the run broke down.
    outputs: Tensors | None
    # The first node at which the difference leaps.
    node: str | None


def other_sums(step: Step, random: np.random.Generator) -> Array | None:
    result = step.outputs[0]
    if not (step.node.has(Trait.PRODUCT) and is_fp32_array(result)):
        return None
    noise = _SUM_NOISE * random.standard_normal(min(result.size, _MOST_DRAWS), np.float32)
    noise = np.resize(noise, result.shape)
    noise *= result
    # Sums of whole numbers are exact in any order.
    noise[result == np.rint(result)] = 0
    noise += result
    return noise


def other_draws(step: Step, random: np.random.Generator) -> Array | None:
    result = step.outputs[0]
    draws = step.node.is_random and (step.node.op_type != "Dropout" or step.inputs[2])
    return random.permutation(result.reshape(-1)).reshape(result.shape) if draws else None


def disturbed_steps(
    interpreter: Interpreter, sample: Tensors, live: Live, disturb: Disturb
) -> Iterator[Step]:
    """An FP32 run in which `live` goes on with each disturbed result."""
    random = np.random.default_rng(0)
    for step in interpreter.steps(sample, None, live):
        if (name := step.node.outputs[0]) in live and (other := disturb(step, random)) is not None:
            live[name] = other
        yield step


def disturbed_outputs(interpreter: Interpreter, sample: Tensors, disturb: Disturb) -> dict[str, Array]:
    live = dict(sample)
    try:
        deque(disturbed_steps(interpreter, sample, live, disturb), maxlen=0)
    except ModelError as error:
        # The plain run has worked, so the disturbance is at fault: it put an index out of range, say.
        raise EmulationFailed(str(error)) from error
    return interpreter.outputs(live)


def rerun(interpreter: Interpreter, sample: Tensors, disturb: Disturb) -> Disturbed:
    """Run in FP32 as another runtime might, beside the plain run."""
    live = dict(sample)
    errors: defaultdict[str, Errors] = defaultdict(Errors)
    plain = interpreter.steps(sample, None)
    try:
        for step in disturbed_steps(interpreter, sample, live, disturb):
            if (twin := next(plain, None)) and twin.key == step.key:
                errors[step.node.id].add(
                    twin, [live.get(step.node.outputs[0], step.outputs[0])], overflows=False
                )
        outputs = interpreter.outputs(live)
    except (EmulationFailed, ModelError):
        outputs = None
    error_jumps = jumps(interpreter.model, {name: error.raw for name, error in errors.items()}, NOTABLE_ERROR)
    return Disturbed(outputs, next(iter(error_jumps), None))
