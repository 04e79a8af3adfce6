"""Loading a set of samples, and what is known about it as a whole."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from precbisect.common.signature import Array, Profile, Shape, ShapeRange, Tensors, TensorSpec
from precbisect.common.spelling import quoted
from precbisect.errors import SampleError
from precbisect.samples.fit import fit_record, unused_names
from precbisect.samples.folders import Names
from precbisect.samples.limits import Budget
from precbisect.samples.probing import Probe
from precbisect.samples.profile import Given, given_sizes, require_inside
from precbisect.samples.ranges import derive_profile
from precbisect.samples.room import Room
from precbisect.samples.sources import Reader
from precbisect.samples.synthetic import at_corners, synthesize

_FEWEST_TO_HOLD_OUT = 8


@dataclass(frozen=True)
class Samples:
    items: tuple[dict[str, Array], ...]
    """In the order given, each array in the model's type and in C order."""
    profile: dict[str, ShapeRange]
    synthetic: bool
    warnings: tuple[str, ...]
    digest: str
    """SHA-256 of the contents, however they were stored."""
    held_out: tuple[int, ...]
    """Indices that the search does not see, so that they can test its result."""
    misfits: tuple[str, ...] = ()
    """Those of the warnings that say which of the profile's bounds the model does not run."""


def load_samples(
    source: object,
    inputs: Sequence[TensorSpec],
    *,
    min_shapes: Mapping[str, Shape] | None = None,
    opt_shapes: Mapping[str, Shape] | None = None,
    max_shapes: Mapping[str, Shape] | None = None,
    optional: Collection[str] = (),
    outputs: Collection[str] = (),
    planned: Profile | None = None,
    probe: Probe | None = None,
    room: Room | None = None,
) -> Samples:
    """Read samples and check them against the model's inputs, or make some up if `source` is None.

    `optional` names the initializers that the model also lists as inputs, and `outputs` its outputs.
    A `planned` profile stands, except where shapes are given or samples fall outside it. With a `probe`,
    made-up samples get sizes that the model runs, and the profile reaches down to the smallest such sizes.
    With `room`, it also reaches beyond the largest sample, unless the largest shapes are given.
    """
    for spec in inputs:
        if spec.is_sequence:
            raise SampleError(
                f"Input '{spec.name}' is a sequence of tensors, which an engine cannot take. "
                "Export the model with one input for each tensor."
            )
    given = given_sizes([min_shapes or {}, opt_shapes or {}, max_shapes or {}], inputs)
    warnings: list[str] = []
    planned = planned or {}
    is_planned = source is None and bool(planned) and _fits(planned, inputs, given)
    if source is not None:
        items = _read(source, Reader(inputs, given, warnings, optional, Names(inputs, outputs)))
    elif is_planned:
        # Guessed sizes would stretch the plan's profile.
        items = at_corners(inputs, planned, "opt", "min")
    else:
        items = synthesize(inputs, given, probe) if inputs else [{}]
    misfits: list[str] = []
    profile = derive_profile(items, inputs, given, planned, probe, misfits, room)
    if is_planned:
        items = at_corners(inputs, profile, "opt", "max", "min" if given.min else "opt", "opt")
    warnings += misfits
    synthetic = source is None and bool(inputs)
    if synthetic:
        warnings.append(
            "No inputs were given, so the samples are synthetic. Real data can overflow where random data "
            "does not: pass real samples with --inputs before you rely on the result."
        )
    held_out = held_out_of(len(items))
    said = tuple(dict.fromkeys(warnings))
    return Samples(tuple(items), profile, synthetic, said, _digest(items), held_out, tuple(misfits))


def held_out_of(count: int) -> tuple[int, ...]:
    """Every fourth and not the last quarter, since data sets are often sorted by class or length."""
    return tuple(range(3, count, 4)) if count >= _FEWEST_TO_HOLD_OUT else ()


def _fits(planned: Profile, inputs: Sequence[TensorSpec], given: Given) -> bool:
    """Whether numbers of the planned ranks can be made up for all inputs."""
    return all(
        spec.name in planned
        and spec.dtype.kind not in "OSU"
        and len(planned[spec.name].opt) == given.ranks.get(spec.name, len(planned[spec.name].opt))
        for spec in inputs
    )


def _read(source: object, reader: Reader) -> list[dict[str, Array]]:
    inputs, warnings = reader.inputs, reader.warnings
    items, budget = [], Budget()
    unused: dict[str, None] = {}
    for origin, values in reader.records(source):
        unused.update(dict.fromkeys(unused_names(values, inputs, reader.optional, origin)))
        for where, sample in fit_record(values, inputs, origin, budget):
            require_inside(sample, inputs, reader.given, where)
            items.append(sample)
    if not items:
        raise SampleError(
            "The inputs hold no samples; a generator is empty after its first use. "
            "Pass at least one, or no inputs at all for synthetic data."
        )
    if reader.left_out:
        warnings.append(
            f"Left out, as labels, outputs or other files beside the samples: {quoted(reader.left_out)}. "
            "To feed one, name it in --inputs."
        )
    if unused:
        warnings.append(f"The samples hold {quoted(unused)}, which the model does not take; left out.")
    return items


def _digest(items: Sequence[Tensors]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(
            json.dumps([(name, array.dtype.name, array.shape) for name, array in item.items()]).encode()
        )
        for array in item.values():
            text = array.dtype.kind == "O"
            digest.update(
                json.dumps(array.tolist()).encode() if text else array.reshape(-1).view(np.uint8).data
            )
    return digest.hexdigest()
