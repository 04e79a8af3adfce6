"""Recognising state: an output that the caller feeds back as an input of the next call."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from precbisect.common.signature import Tensors
from precbisect.common.spelling import quoted
from precbisect.errors import OptionError
from precbisect.graph.carrying import appended_to, carried_path, through_rnn
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.model import Model, Node

# What the two names of one state differ by, as in past_key_values.0.key and present.0.key, or h0 and hn.
_MARKERS = re.compile(
    r"key_values|(?<![a-z])(past|present|prev(ious)?|next|new|old|updated|init(ial)?|final|in(put)?|out(put)?)(?![a-z])"
)
_ENDINGS = ("", "n", "t", "out", "new")


def check_state(model: Model, state: Mapping[str, str]) -> None:
    inputs, outputs = (
        {spec.name: spec for spec in specs} for specs in (input_specs(model), output_specs(model))
    )
    for name, source in state.items():
        for given, known, noun in ((name, inputs, "input"), (source, outputs, "output")):
            if given not in known:
                raise OptionError(
                    f"The state '{name}={source}' names the {noun} '{given}', and the model's {noun}s are "
                    f"{quoted(list(known), 10)}. Write it as INPUT=OUTPUT."
                )


def check_shapes(state: Mapping[str, str], sample: Tensors, outputs: Tensors) -> None:
    for name, source in state.items():
        if not _fits(sample, outputs, name, source):
            raise OptionError(
                f"The output '{source}' ({outputs[source].dtype}, {outputs[source].shape}) cannot be fed "
                f"back as the input '{name}' ({sample[name].dtype}, {sample[name].shape}). Name another "
                "pair."
            )


def _fits(sample: Tensors, outputs: Tensors, name: str, source: str) -> bool:
    """It keeps its shape, or grows along one axis."""
    given, made = sample[name], outputs[source]
    if given.dtype != made.dtype or given.ndim != made.ndim or given.dtype.kind not in "fiub":
        return False
    growth = np.subtract(made.shape, given.shape)
    return bool((growth >= 0).all() and np.count_nonzero(growth) <= 1)


def _are_named_alike(name: str, source: str) -> bool:
    old, new = (re.sub(r"[\W_]", "", _MARKERS.sub("", each.lower())) for each in (name, source))
    # A number alone, as in input_1 and output_1, is no name.
    stems = {stem for stem in (old, old.removesuffix("0")) if stem and not stem.isdigit()}
    return any(new == stem + ending for stem in stems for ending in _ENDINGS)


def _passes_an_output(model: Model, path: list[Node], source: str) -> bool:
    """What is computed from the new state is not the new state."""
    others = set(model.graph.outputs) - {source}
    return any(not others.isdisjoint(node.outputs) for node in path)


def _candidates(
    model: Model, samples: Sequence[Tensors], outputs: Tensors
) -> Iterator[tuple[float, str, str]]:
    """Each likely pair, with a rank that is lower for better evidence."""
    sample, has_others = samples[0], len(outputs) > 1
    for spec in input_specs(model):
        name = spec.name
        is_dynamic = spec.shape is None or not all(isinstance(size, int) for size in spec.shape)
        starts_at_zero = sample[name].dtype.kind == "f" and any(not each[name].any() for each in samples)
        for source in (source for source in outputs if _fits(sample, outputs, name, source)):
            is_named = _are_named_alike(name, source)
            if outputs[source].shape != sample[name].shape:
                if is_dynamic and has_others and (is_named or appended_to(model, source) == name):
                    yield 0, name, source
                continue
            path = carried_path(model, name, source)
            ops = {node.op_type for node in path}
            is_blended = not ops.isdisjoint(("Mul", "Div", "Where")) and not ops.isdisjoint(
                ("Add", "Sub", "Sum")
            )
            if through_rnn(model, name, source) or (
                is_named and (has_others or starts_at_zero or is_blended)
            ):
                yield 1 - is_named / 2, name, source
            elif has_others + is_blended + starts_at_zero > 1 and not _passes_an_output(model, path, source):
                yield 2 + (len(path) or len(model.nodes)), name, source


def find_state(
    model: Model, samples: Sequence[Tensors], outputs: Tensors, named: Mapping[str, str]
) -> dict[str, str]:
    """The output that each state input is fed from. `outputs` are FP32's on the first sample."""
    check_shapes(named, samples[0], outputs)
    found = dict(named)
    for _, name, source in sorted(_candidates(model, samples, outputs), key=lambda each: each[0]):
        # Some input must bring what is new in each call.
        news = [
            n for n, array in samples[0].items() if n != name and n not in found and array.dtype.kind != "b"
        ]
        if news and name not in found and source not in found.values():
            found[name] = source
    return {name: found[name] for name in samples[0] if name in found}
