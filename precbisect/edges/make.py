"""Making the edge samples of a run. One counts only if FP32 gives finite outputs on it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Profile, Tensors
from precbisect.edges import corners, variants
from precbisect.edges.calls import record_calls
from precbisect.edges.edge import Edge
from precbisect.edges.roles import Roles, roles_of
from precbisect.edges.tables import of_tables
from precbisect.edges.variants import Change
from precbisect.precision.shaping import shape_inputs
from precbisect.targets.distance import MASK_MAGNITUDE
from precbisect.targets.edges import CASES, Case
from precbisect.targets.structure import thinned

# Up to so many weights and input values, a run costs next to nothing, and each change gets a sample of its
# own. A larger model gets fewer changes, and several of them in one sample.
_CHEAP_WEIGHTS, _CHEAP_INPUTS = 1 << 20, 1 << 16
_SCALED_SAMPLES = 4
# The outputs' usual sizes are taken from so many samples.
SIZED_SAMPLES = 8


class EdgeSample(NamedTuple):
    edge: Edge
    sample: Tensors
    reference: Tensors


@dataclass(frozen=True)
class EdgeMaker:
    interpreter: Interpreter
    # Gives FP32's outputs, or None if the model fails.
    run: Callable[[Tensors], Tensors | None]
    samples: Sequence[Tensors]
    # Of the first few samples.
    references: Sequence[Tensors]
    profile: Profile
    state: Mapping[str, str]

    def make(self, kinds: Collection[str]) -> Iterator[EdgeSample]:
        if not self.samples[0]:
            return
        yield from self._changed(kinds)
        if "shapes" in kinds:
            yield from self._at_corners()
        if "state" in kinds and self.state:
            yield from self._fed_back()

    @cached_property
    def _filled(self) -> list[Tensors]:
        """The samples with the fewest empty inputs. The others have less to change."""
        counts = [
            sum(not a.size for name, a in each.items() if name not in self.state) for each in self.samples
        ]
        fewest = min(counts)
        return [each for each, count in zip(self.samples, counts, strict=True) if count == fewest]

    @cached_property
    def _roles(self) -> Roles:
        return roles_of(self.interpreter.model, self._filled, self.state)

    @cached_property
    def _usual_sizes(self) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for name, array in (pair for each in self.references for pair in each.items()):
            if array.dtype.kind == "f":
                values = thinned(array).astype(np.float64)
                if (values := values[np.abs(values) < MASK_MAGNITUDE]).size:
                    sizes[name] = min(math.sqrt(np.square(values).mean()), sizes.get(name, math.inf))
        return sizes

    @cached_property
    def _infinite(self) -> set[str]:
        """The outputs that hold infinities on the user's samples too, as masked logits do."""
        return {name for name, a in self.references[0].items() if a.dtype.kind == "f" and np.isinf(a).any()}

    def _finite(self, sample: Tensors) -> Tensors | None:
        outputs = self.run(sample)
        for name, array in (outputs or {}).items():
            if (
                array.dtype.kind == "f"
                and (np.isnan(array) if name in self._infinite else ~np.isfinite(array)).any()
            ):
                return None
        return outputs

    def _edge(self, cases: Case, sample: Tensors, batch: corners.Batch | None = None) -> list[EdgeSample]:
        """One, or none if it does not count."""
        if (outputs := self._finite(sample)) is None:
            return []
        places = {name: variants.judged_places(self._roles, sample, a) for name, a in outputs.items()}
        judged = {name: where for name, where in places.items() if where is not None}
        return [EdgeSample(Edge(cases, self._usual_sizes, judged, batch or corners.Batch()), sample, outputs)]

    def _applying(self, changes: Sequence[Change], source: Tensors) -> list[EdgeSample]:
        sample = dict(source)
        for change in changes:
            sample |= change.apply(sample)
        if all(np.array_equal(sample[name], array) for name, array in source.items()):
            return []
        return self._edge(reduce(or_, (change.case for change in changes)), sample)

    def _changed(self, kinds: Collection[str]) -> Iterator[EdgeSample]:
        roles, first = self._roles, self._filled[0]
        weights = sum(array.size for array in self.interpreter.model.constants.values())
        is_cheap = weights <= _CHEAP_WEIGHTS and sum(array.size for array in first.values()) <= _CHEAP_INPUTS
        changes = [
            *(of_tables(self.interpreter, roles, first, is_cheap) if "tables" in kinds else ()),
            *variants.of_positions(roles, first, is_cheap),
            *variants.of_signals(roles, first, is_cheap),
            *variants.of_masks(roles, first),
            *(variants.of_blends(roles, self._filled) if is_cheap else ()),
        ]
        changes = [change for change in changes if CASES[change.case][0] in kinds]
        shared = [change for change in changes if change.shares and not is_cheap]
        together = self._applying(shared, first) if shared[1:] else []
        yield from together
        for change in changes:
            if not (together and change.shares):
                yield from self._applying([change], first)
        for source in self._filled[: _SCALED_SAMPLES if is_cheap else 1] if "amplitudes" in kinds else ():
            for change in variants.of_amplitudes(roles, is_cheap):
                yield from self._applying([change], source)

    def _fed_back(self) -> Iterator[EdgeSample]:
        model = self.interpreter.model
        if found := record_calls(model, self._finite, self.samples, self._roles, self.state, self.profile):
            calls, last, outputs = found
            yield EdgeSample(Edge(Case.DECODING if calls.logits else Case.CALLS, calls=calls), last, outputs)

    def _at_corners(self) -> Iterator[EdgeSample]:
        model, first = self.interpreter.model, self._filled[0]

        def is_new(bound: str) -> bool:
            shapes = {name: getattr(limits, bound) for name, limits in self.profile.items()}
            return all(
                any(each[name].shape != shape for name, shape in shapes.items()) for each in self.samples
            )

        def keeps_shape_inputs(sample: Tensors) -> bool:
            """An engine takes only the values of these that the samples have."""
            return all(np.array_equal(sample[name], first[name]) for name in shape_inputs(model))

        if is_new("min") and keeps_shape_inputs(sample := corners.smallest(model, first, self.profile)):
            yield from self._edge(Case.SMALLEST, sample)
        found = is_new("max") and corners.largest(model, first, self.profile, self.run)
        if found and keeps_shape_inputs(found[1].filled(found[0])):
            yield from self._edge(Case.LARGEST, *found)
