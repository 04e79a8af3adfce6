"""Which nodes a culprit's picture shows, and how they connect."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from precbisect.plan.schema import Culprit
from precbisect.results.records import Layer

_MOST_PINNED = 6
_MOST_NODES = 9


@dataclass(frozen=True)
class Neighbourhood:
    """One node to a row, in execution order, so that any graph can be drawn without overlap."""

    layers: tuple[Layer, ...]
    # The rows of the producer and the consumer.
    edges: tuple[tuple[int, int], ...]


class LayerGraph:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._index = {layer.name: index for index, layer in enumerate(layers)}
        self._adjacent: defaultdict[int, set[int]] = defaultdict(set)
        for consumer, layer in enumerate(layers):
            for producer in (self._index[name] for name in layer.producers if name in self._index):
                self._adjacent[consumer].add(producer)
                self._adjacent[producer].add(consumer)

    def around(self, instance: Sequence[Culprit]) -> Neighbourhood | None:
        """The pinned nodes nearest the instance's source, and their neighbours. None if none was traced."""
        traced = [culprit for culprit in instance if culprit.name in self._index]
        if not traced:
            return None
        source = self._index[min(traced, key=lambda culprit: culprit.role != "source").name]
        pinned = {self._index[culprit.name] for culprit in traced}
        rows = {source}
        while len(rows) < _MOST_PINNED and (reach := self._beside(rows) & pinned):
            rows.add(min(reach, key=lambda index: (abs(index - source), index)))
        nearest = sorted(self._beside(rows), key=lambda index: (min(abs(index - row) for row in rows), index))
        layers = tuple(self._layers[index] for index in sorted([*rows, *nearest][:_MOST_NODES]))
        row_of = {layer.name: row for row, layer in enumerate(layers)}
        edges = {
            (row_of[name], row)
            for row, layer in enumerate(layers)
            for name in layer.producers
            if name in row_of
        }
        return Neighbourhood(layers, tuple(sorted(edges)))

    def _beside(self, nodes: set[int]) -> set[int]:
        return {other for node in nodes for other in self._adjacent[node]} - nodes
