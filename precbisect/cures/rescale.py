"""Carry large values at a power of two of their size, which changes no FP32 digit.

The region starts at the products and sums whose results do not fit, and grows for as long as ops pass a scale
on. It ends at a norm, or in the next constant factor.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.cures.pin import Pin
from precbisect.graph.editing import stands_for
from precbisect.graph.formats import LARGEST, SMALLEST
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.patterns.block import is_stream
from precbisect.graph.patterns.norm import split_norms, squares
from precbisect.graph.scaling import (
    Rule,
    exponents_of_inputs,
    power_of,
    rescaled,
    rule_of,
    seen_outside,
    wanted_exponents,
)
from precbisect.spelling import counted
from precbisect.targets.distance import MASK_MAGNITUDE
from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Fault, Finding, Link
from precbisect.trace.measures import CROWDED, FEEDER_HEADROOM
from precbisect.trace.ranges import find_hazards
from precbisect.trace.survey import Survey

# A region's largest value is brought down to this, which leaves twice the room that any pin is asked for.
_ROOMY = LARGEST / (2 * FEEDER_HEADROOM)
# FP16 holds both 2^15 and 2^-15.
_LARGEST_EXPONENT = 15


@dataclass(frozen=True, kw_only=True)
class Rescale(Rewrite):
    kind = "rescale"
    participle = "rescaled"

    # Each node whose results are carried at 2^-k of their size, with its k.
    exponents: tuple[tuple[str, int], ...]

    @classmethod
    def offer(cls, model: Model, survey: Survey, findings: Findings) -> Iterable[Cure]:
        too_large = {name for name, f in findings.items() if f.fault in (Fault.OVERFLOW, Fault.CONSTANT)}
        walk = _Walk(model, survey, too_large)
        exponents: dict[str, int] = {}
        replaces: set[str] = set()
        for region in walk.regions():
            freed = too_large & {name for node in walk.fitting(region) for name in stands_for(node)}
            if any(name in model.nodes and _is_costly(model, model.nodes[name]) for name in freed):
                exponents |= region
                replaces |= freed
        guards = dict(_epsilon_guards(model, exponents))
        if finding := first_finding(survey.model, findings, replaces):
            yield from (Pin(guard) for name, guard in guards.items() if name not in findings)
            ordered = tuple((node.id, exponents[node.id]) for node in model.in_order(exponents))
            yield cls(exponents=ordered, finding=finding, replaces=frozenset(replaces - guards.keys()))

    def apply(self, model: Model) -> Model:
        return rescaled(model, dict(self.exponents))

    def describe(self) -> str:
        # Squares in a norm have twice the exponent.
        least = min((exponent for _, exponent in self.exponents if exponent > 0), default=0)
        return (
            f"Carries the results of {counted(len(self.exponents), 'node')} at 2^-{least} of their size, or "
            "less."
        )


def _is_costly(model: Model, node: Node) -> bool:
    return node.has(Trait.PRODUCT) or is_stream(model, node)


class _Walk:
    """Gives each node a degree: the multiple of its region's exponent that its results have."""

    def __init__(self, model: Model, survey: Survey, too_large: set[str]) -> None:
        self._model, self._survey = model, survey
        self._harmful, self._outside = find_hazards(survey).values, seen_outside(model)
        self._degrees: dict[str, int] = {}
        seeds = self._seeds(too_large)
        for node in model.graph.nodes:
            degree = self._natural_degree(node) or int(node in seeds)
            if degree and self._wanted(node, degree, self._degrees) is not None:
                self._degrees[node.id] = degree
                self._fold_inputs(node)

    def _peak(self, name: str) -> float:
        peak = self._survey.peak.get(name, 0.0)
        return self._survey.fitting_peak.get(name, 0.0) if peak >= MASK_MAGNITUDE else peak

    def _is_large(self, name: str) -> bool:
        return self._peak(name) > LARGEST / FEEDER_HEADROOM

    def _seeds(self, too_large: set[str]) -> set[Node]:
        """The costly nodes that make large values, and the makers of the large values that they read."""
        model, seeds = self._model, set()
        pending = [node for node in model.graph.nodes if node.id in too_large and _is_costly(model, node)]
        for node in pending:
            if (
                node in seeds
                or squares(model, node)
                or rule_of(model, node) not in (Rule.SAME, Rule.PRODUCT, Rule.QUOTIENT)
            ):
                continue
            seeds |= {node} if any(map(self._is_large, node.outputs)) else set()
            pending += [model.producer[n] for n in node.inputs if n in model.producer and self._is_large(n)]
        return seeds

    def _wanted(self, node: Node, result: int, exponents: dict[str, int]) -> list[int] | None:
        return wanted_exponents(self._model, node, result, exponents_of_inputs(self._model, node, exponents))

    def _natural_degree(self, node: Node) -> int:
        """The degree that needs no change to the inputs, or 0 where a constant can undo the scale."""
        model, given = self._model, exponents_of_inputs(self._model, node, self._degrees)
        if not any(given):
            return 0
        match rule_of(model, node):
            case Rule.SAME:
                return max(given, key=abs)
            case Rule.POWER:
                return int(given[0] * (power_of(model, node) or 0))
            case Rule.PRODUCT | Rule.QUOTIENT as rule:
                degree = given[0] + (given[1] if rule is Rule.PRODUCT else -given[1])
                can_undo = degree == 1 and any(model.constant(name) is not None for name in node.inputs[:2])
                return 0 if can_undo and not any(map(self._is_large, node.outputs)) else degree
        return 0

    def _fold_inputs(self, node: Node) -> None:
        """Where an input needs a scale that it lacks, push that back into constants if they alone make it."""
        model, degree = self._model, self._degrees[node.id]
        given = exponents_of_inputs(model, node, self._degrees)
        wanted = self._wanted(node, degree, self._degrees) or given
        missing = {
            name: b - a for name, a, b in zip(node.inputs, given, wanted, strict=True) if name and not a and b
        }
        if rule_of(model, node) is Rule.PRODUCT and (
            factor := next((n for n in node.inputs[:2] if n in missing), "")
        ):
            # Either factor will do.
            either = sorted(node.inputs[:2], key=lambda name: model.constant(name) is None)
            chosen = next(filter(self._is_foldable, either), factor)
            missing[chosen] = missing.pop(factor)
        for name, lacking in missing.items():
            if model.constant(name) is None and self._is_foldable(name):
                self._degrees[model.producer[name].id] = lacking
                self._fold_inputs(model.producer[name])

    def _is_foldable(self, name: str) -> bool:
        model, node = self._model, self._model.producer.get(name)
        if model.constant(name) is not None:
            return True
        readers = [reader for reader in model.consumers[name] if not reader.has(Trait.MEASURES)]
        if (
            node is None
            or node.id in self._degrees
            or len(readers) > 1
            or name in self._outside
            or node.outputs[1:]
        ):
            return False
        if (rule := rule_of(model, node)) is Rule.PRODUCT:
            factors = sorted(node.inputs[:2], key=lambda factor: model.constant(factor) is None)
            return any(map(self._is_foldable, factors)) and all(
                map(self._is_foldable, filter(None, node.inputs[2:]))
            )
        return rule is Rule.SAME and all(self._is_foldable(node.inputs[slot]) for slot in node.low_inputs)

    def regions(self) -> Iterator[dict[str, int]]:
        """The exponents of each set of nodes that touch."""
        model, unseen = self._model, set(self._degrees)
        for start in model.in_order(self._degrees):
            region = [start] * (start.id in unseen)
            unseen.discard(start.id)
            for node in region:
                # Two scales that meet in one node must agree, even where they cancel.
                kin = [
                    *model.feeders(node),
                    *(f for r in model.readers(node) for f in (r, *model.feeders(r))),
                ]
                region += [other for other in dict.fromkeys(kin) if other.id in unseen]
                unseen -= {other.id for other in kin}
            peaks = (
                self._peak(name) for node in region if self._degrees[node.id] == 1 for name in node.outputs
            )
            exponent = math.ceil(math.log2(max(*peaks, _ROOMY, _ROOMY) / _ROOMY))
            if 0 < exponent <= _LARGEST_EXPONENT:
                yield {node.id: exponent * self._degrees[node.id] for node in region}

    def fitting(self, exponents: dict[str, int]) -> list[Node]:
        """The nodes in and after a region whose values now all have room."""
        model, members = self._model, self._model.in_order(exponents)

        def fits(name: str, exponent: int) -> bool:
            size = self._peak(name) * 2.0**-exponent
            if model.constant(name) is not None:
                return size <= LARGEST
            return size <= CROWDED or (name not in self._harmful and exponent >= 0)

        touched = list(
            dict.fromkeys([*members, *(reader for node in members for reader in model.readers(node))])
        )
        crowded: set[Node] = set()
        for node in touched:
            result, given = exponents.get(node.id, 0), exponents_of_inputs(model, node, exponents)
            for name, comes, needed in zip(
                node.inputs, given, self._wanted(node, result, exponents) or given, strict=True
            ):
                if not (fits(name, needed) and (fits(name, comes) or model.constant(name) is not None)):
                    crowded.add(node)
            if not all(
                fits(name, min(result, 0) if name in self._outside else result) for name in node.outputs
            ):
                crowded.add(node)
        return [node for node in touched if node not in crowded]


def _epsilon_guards(model: Model, exponents: dict[str, int]) -> Iterator[tuple[str, Finding]]:
    """A split-up norm's epsilon shrinks with the square of the scale, and then a faint row would give NaN."""
    for norm in (norm for norm in split_norms(model) if exponents.get(norm.square.id)):
        nodes = [node for node in model.in_order(norm.nodes) if node.order >= norm.square.order]
        shift = next((node for node in nodes if node.op_type in ("Add", "Max", "Clip")), norm.square)
        given = (model.constant(name) for name in shift.inputs if shift is not norm.square)
        epsilon = next((abs(float(v.item())) for v in given if v is not None and v.size == 1), SMALLEST)
        epsilon *= 2.0 ** -exponents.get(shift.id, 0)
        # The root may go back to FP16 if its inverse fits.
        root = next(node for node in nodes[1:] if node.op_type in ("Sqrt", "Pow"))
        has_room = shift.order < root.order and epsilon**0.5 * LARGEST > 1
        numbers = {"smallest": epsilon}
        for node in (node for node in nodes if node.order <= root.order or not has_room):
            link, source = (Link.NEAR_LIMIT, None) if node is shift else (Link.SAME_FAULT, shift.id)
            yield node.id, Finding(node.id, Fault.FAINT_EPSILON, link, source, numbers=numbers)
