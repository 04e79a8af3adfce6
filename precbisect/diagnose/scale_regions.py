"""Where large values can be carried at a smaller scale.

A region starts at the products and sums whose results do not fit, and grows for as long as ops pass a scale
on. It ends at a norm, or in the next constant factor.
"""

import math
from collections.abc import Iterator
from functools import partial

from precbisect.common.formats import FP16
from precbisect.diagnose.measures import FEEDER_HEADROOM, NEAR_FP16_MAX
from precbisect.diagnose.ranges import find_hazards
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.patterns.block import is_stream
from precbisect.graph.patterns.norm import split_norms, squares
from precbisect.graph.scaling import (
    LARGEST_EXPONENT,
    Rule,
    exponents_of_inputs,
    power_of,
    rule_of,
    seen_outside,
    wanted_exponents,
)
from precbisect.targets.distance import MASK_MAGNITUDE

# A region's largest value is brought down to this, which leaves twice the room that any pin is asked for.
_TARGET_PEAK = FP16.largest / (2 * FEEDER_HEADROOM)
# FP16 holds both 2^15 and 2^-15.
_LARGEST_SHIFT = 15
_LARGEST_DEGREE = LARGEST_EXPONENT // _LARGEST_SHIFT
# A constant that lies further back than this many nodes is not worth the one Mul that it would save.
_LONGEST_FOLD = 32
# A tensor with this share of the region's largest value is scaled to about 1, and keeps its digits.
_SMALLEST_SHARE = 1 / _TARGET_PEAK


def is_costly(model: Model, node: Node) -> bool:
    return node.has(Trait.PRODUCT) or is_stream(model, node)


class RegionFinder:
    """Gives each node a degree: the multiple of its region's exponent that its results have."""

    def __init__(self, model: Model, stats: TensorStats, too_large: set[str]) -> None:
        self._model, self._stats = model, stats
        self._harmful, self._outside = find_hazards(stats).values, seen_outside(model)
        self._norms = {name for norm in split_norms(model) for name in norm.nodes}
        self._degrees: dict[str, int] = {}
        seeds = self._seeds(too_large)
        for node in model.graph.nodes:
            degree = self._natural_degree(node) or int(node in seeds)
            if 0 < abs(degree) <= _LARGEST_DEGREE and self._wanted(node, degree, self._degrees) is not None:
                self._degrees[node.id] = degree
                self._fold_inputs(node)

    def _peak(self, name: str) -> float:
        peak = self._stats.peak.get(name, 0.0)
        return self._stats.fitting_peak.get(name, 0.0) if peak >= MASK_MAGNITUDE else peak

    def _is_large(self, name: str) -> bool:
        return self._peak(name) > FP16.largest / FEEDER_HEADROOM

    def _seeds(self, too_large: set[str]) -> set[Node]:
        """The costly nodes that make large values, and the producers of the large values that they read."""
        model, seeds = self._model, set()
        pending = [node for node in model.graph.nodes if node.id in too_large and is_costly(model, node)]
        for node in pending:
            if (
                node in seeds
                or squares(model, node)
                or rule_of(model, node) not in (Rule.SAME, Rule.PRODUCT, Rule.QUOTIENT)
            ):
                continue
            seeds |= {node} if any(map(self._is_large, node.outputs)) else set()
            pending += [model.producer[n] for n in node.inputs if n in model.producer and self._is_large(n)]
        smallest_peak = _SMALLEST_SHARE * max((self._peak(node.outputs[0]) for node in seeds), default=0.0)
        streams = (node for node in model.in_order(n.id for n in seeds) if is_stream(model, node))
        return seeds.union(*(self._back_to_constants(node, seeds, smallest_peak) for node in streams))

    def _back_to_constants(self, stream: Node, seeds: set[Node], smallest_peak: float) -> set[Node]:
        """The earlier part of a stream, if all of it can take the scale. A Mul on the way costs time."""
        model, nodes = self._model, [stream]
        for node in (node for node in nodes if rule_of(model, node) is Rule.SAME):
            for name in (node.inputs[slot] for slot in node.low_inputs):
                producer = model.producer.get(name)
                if producer in seeds or producer in nodes or self._is_foldable(name):
                    continue
                if producer is None or name in self._outside or self._peak(name) < smallest_peak:
                    return set()
                others = (
                    r
                    for r in model.readers_past_movers(producer)
                    if r not in nodes and r.id not in self._norms
                )
                if any(rule_of(model, reader) not in (Rule.NORM, Rule.BLIND) for reader in others):
                    return set()
                if rule_of(model, producer) is not Rule.SAME and not self._is_foldable(
                    name, readers=math.inf
                ):
                    return set()
                nodes.append(producer)

        return set(nodes)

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

    def _is_foldable(self, name: str, reach: int = _LONGEST_FOLD, readers: float = 1) -> bool:
        model, node = self._model, self._model.producer.get(name)
        if model.constant(name) is not None:
            return True
        if node is None or node.id in self._degrees or node.outputs[1:] or name in self._outside or not reach:
            return False
        if sum(not reader.has(Trait.MEASURES) for reader in model.consumers[name]) > readers:
            return False
        folds = partial(self._is_foldable, reach=reach - 1)
        if (rule := rule_of(model, node)) is Rule.PRODUCT:
            factors = node.inputs[:2]
            is_square = factors[0] == factors[1]
            return (
                not is_square and any(map(folds, factors)) and all(map(folds, filter(None, node.inputs[2:])))
            )
        return rule is Rule.SAME and all(map(folds, {node.inputs[slot] for slot in node.low_inputs}))

    def regions(self) -> Iterator[dict[str, int]]:
        """The exponents of each set of nodes that touch."""
        model, unseen = self._model, set(self._degrees)
        for start in model.in_order(self._degrees):
            region = [start] * (start.id in unseen)
            unseen.discard(start.id)
            for node in region:
                # Two scales that meet in one node must agree, even where they cancel.
                neighbours = [
                    *model.feeders(node),
                    *(f for r in model.readers(node) for f in (r, *model.feeders(r))),
                ]
                region += [other for other in dict.fromkeys(neighbours) if other.id in unseen]
                unseen -= {other.id for other in neighbours}
            peaks = (
                self._peak(name) for node in region if self._degrees[node.id] == 1 for name in node.outputs
            )
            exponent = math.ceil(math.log2(max([*peaks, _TARGET_PEAK]) / _TARGET_PEAK))
            if 0 < exponent <= _LARGEST_SHIFT:
                yield {node.id: exponent * self._degrees[node.id] for node in region}

    def fitting(self, exponents: dict[str, int]) -> list[Node]:
        """The nodes in and after a region whose values now all have room."""
        model, members = self._model, self._model.in_order(exponents)

        def fits(name: str, exponent: int) -> bool:
            size = self._peak(name) * 2.0**-exponent
            if model.constant(name) is not None:
                return size <= FP16.largest
            return size <= NEAR_FP16_MAX or (name not in self._harmful and exponent >= 0)

        def has_room(node: Node) -> bool:
            result, given = exponents.get(node.id, 0), exponents_of_inputs(model, node, exponents)
            wanted = self._wanted(node, result, exponents) or given
            # A true value is scaled in FP32 or in a constant, so only a scaled one must fit as it comes.
            return all(fits(name, result) for name in node.outputs) and all(
                fits(name, needed) and fits(name, comes or needed)
                for name, comes, needed in zip(node.inputs, given, wanted, strict=True)
            )

        touched = dict.fromkeys([*members, *(reader for node in members for reader in model.readers(node))])
        return list(filter(has_room, touched))
