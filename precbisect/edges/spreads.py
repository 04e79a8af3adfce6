"""How much each output varies between the samples, allowing for samples that are much alike."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Array, Tensors
from precbisect.graph.choices import reordered_outputs
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.targets.variation import Spread, spread_of

# Features that vary by less than this share of their size come from like samples, such as video frames.
_UNLIKE = 1 / 8
_LAST_PRODUCTS = 3
_COMPARED_SAMPLES = 4


def _features(model: Model, output: str) -> set[str]:
    """What the last products and sums before an output read, and give."""
    found, pending = set(), {output: 0}
    for node in reversed(model.graph.nodes):
        if depths := [pending[name] for name in node.outputs if name in pending]:
            depth = min(depths) + node.has(Trait.HEAVY)
            inputs = {*node.inputs, *node.captured} & model.varying & model.floats
            if node.has(Trait.HEAVY | Trait.SUMS):
                found |= set(node.outputs[:1]) & model.floats & model.varying
            if depth < _LAST_PRODUCTS and not node.has(Trait.SUMS):
                pending |= {name: min(depth, pending.get(name, depth)) for name in inputs}
    return found


def _variation(arrays: Sequence[Array]) -> float:
    if len({array.shape for array in arrays}) > 1:
        return 1.0
    values = np.stack(arrays).astype(np.float64)
    energy = float(np.square(values).mean()) if values.size else 0.0
    return math.sqrt(values.var(0, ddof=1).mean() / energy) if 0 < energy < math.inf else 0.0


def spreads_of(
    interpreter: Interpreter, samples: Sequence[Tensors], references: Sequence[Tensors]
) -> dict[str, Spread]:
    """An output that varies little only because the model's features do has no offset to blame."""
    model, spreads = interpreter.model, {}
    # In sorted values, each place holds much the same whatever the input.
    unsorted = sorted(set(model.graph.outputs) - reordered_outputs(model))
    for name in (name for name in unsorted if references[0][name].dtype.kind == "f"):
        if spread := spread_of(references, name):
            if features := _features(model, name):
                runs = [interpreter.values(sample, features) for sample in samples[:_COMPARED_SAMPLES]]
                variation = max(_variation([run[feature] for run in runs]) for feature in features)
                if not variation:
                    continue
                spread = replace(spread, deviation=spread.deviation * max(_UNLIKE / variation, 1))
            spreads[name] = spread
    return spreads
