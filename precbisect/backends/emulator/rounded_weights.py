"""Rounded copies of weights, kept between trials for as far as memory allows."""

from collections.abc import Callable, Hashable

from precbisect.common.signature import Array
from precbisect.graph.model import Model

# Keeping less of the weights than this saves little time, and so large a model needs the memory.
_LEAST_SHARE = 0.25


class RoundedWeights:
    """Once it is full, the other weights are rounded as they are used.

    Every run reads the weights in the same order, so dropping the oldest would never leave one to be reused.
    """

    def __init__(self, model: Model, most_bytes: int) -> None:
        self._spare_bytes = most_bytes if most_bytes >= _LEAST_SHARE * model.weight_bytes else 0
        # By the way of rounding and the array's id. The array is held so that no other can take that id over.
        self._kept: dict[tuple[Hashable, int], tuple[Array, Array]] = {}

    def get(self, weight: Array, how: Hashable, make: Callable[[], Array]) -> Array:
        if kept := self._kept.get((how, id(weight))):
            return kept[1]
        rounded = make()
        if rounded.nbytes <= self._spare_bytes:
            self._spare_bytes -= rounded.nbytes
            self._kept[how, id(weight)] = weight, rounded
        return rounded
