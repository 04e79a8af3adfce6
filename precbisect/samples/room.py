"""Raising a profile's largest shapes, so that the engine takes the inputs that come after the samples."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from precbisect.common.signature import Tensors
from precbisect.samples.probing import Resizer
from precbisect.samples.profile import Dimension, Sizes
from precbisect.samples.relations import Relation, follow, is_cache

_FACTORS = (8, 4, 2)
# Where the graph shows no limit: the tokens in one call, and those in a cache.
_USUAL_TOKENS, _USUAL_CACHE = 512, 2048
_LONGEST_TABLE = 8192
# Some models keep the first rows of their position table for padding.
RESERVED_ROWS = 2
# An engine reserves memory for its largest shapes. These bound the values in any one tensor: with a longer
# input, and with a larger batch, which a caller can more easily split. The second also bounds an FP32 run.
_MOST_VALUES, _MOST_IN_BATCH = 1 << 28, 1 << 26
# A builder picks kernels that suit the largest shapes too, and those are slower on far smaller inputs. So the
# batch gets no room that takes a tensor beyond both this size and this multiple of the samples' largest.
_FREE_VALUES, _FREE_GROWTH = 1 << 24, 16


@dataclass(frozen=True)
class Room:
    """What the model's graph has to say."""

    # In rising order. A length that the model does not run beyond is its own limit.
    table_lengths: Sequence[int]
    # For an input of positions, the length of its table.
    positions: Mapping[str, int]
    # The inputs that an output appends to.
    caches: Collection[str]
    # The size of each node's result on a feed, or None if the model fails.
    tensor_sizes: Callable[[Tensors], Mapping[str, int] | None]


class _Footprint:
    """Predicts the largest tensor from how each one grows when a dimension doubles."""

    def __init__(
        self, measure: Callable[[Sizes], Mapping[str, int] | None], base: Sizes, free: Sequence[Dimension]
    ) -> None:
        self._base, self._sizes = base, measure(base) or {}
        self._doubled = {d: measure(base | {d: 2 * base[d]}) for d in free}

    def doubles(self, dimension: Dimension) -> bool:
        return self._doubled[dimension] is not None

    def at(self, sizes: Sizes) -> float:
        def grown(name: str, size: int) -> float:
            # Attention grows with the square of a length, which is assumed where nothing could be measured.
            rates = {
                d: 4 if other is None else other.get(name, size) / size for d, other in self._doubled.items()
            }
            return size * math.prod(
                max(rate, 1) ** math.log2(max(sizes[d] / self._base[d], 1)) for d, rate in rates.items()
            )

        return max((grown(name, size) for name, size in self._sizes.items() if size), default=math.inf)


def with_room(low: Sizes, high: Sizes, relations: Sequence[Relation], resizer: Resizer, room: Room) -> Sizes:
    """Lengths grow first, then caches, then the batch. Each takes the largest size that runs and fits."""
    free = [d for d in high if all(d != relation.dimension for relation in relations)]
    places = {
        d: [(n, axes.index(d), len(axes)) for n, axes in resizer.axes.items() if d in axes] for d in free
    }
    batches = [
        d for d in free if any(axis == 0 and rank > 1 for _, axis, rank in places[d]) and not is_cache(d)
    ]
    caches = [
        d for d in free if d not in batches and (is_cache(d) or all(n in room.caches for n, *_ in places[d]))
    ]
    lengths = [d for d in free if d not in (*batches, *caches)]
    if not free:
        return high
    few = {d: max(low[d], 1) for d in batches}

    def runs(sizes: Sizes) -> bool | None:
        return resizer.runs(follow(sizes, relations))

    def measure(sizes: Sizes) -> Mapping[str, int] | None:
        return room.tensor_sizes(resizer.feed(follow(sizes, relations)))

    start = {d: max(size, 1) for d, size in high.items()} | few
    footprint = _Footprint(measure, start, free)

    def fits(sizes: Sizes) -> bool:
        return footprint.at(sizes) <= _MOST_VALUES and footprint.at(sizes | few) <= _MOST_IN_BATCH

    def limit_of(d: Dimension) -> int | None:
        if rows := [
            n
            for name, n in room.positions.items()
            if d in caches or (d in lengths and d in resizer.axes[name])
        ]:
            return min(rows)
        tables = (n for n in room.table_lengths if high[d] <= n <= _LONGEST_TABLE)
        return next((n for n in tables if fits(high | {d: n}) and runs(start | {d: n + 1}) is False), None)

    def wanted(d: Dimension) -> Iterator[int]:
        limit = limit_of(d)
        if d in caches:
            limit = limit or _USUAL_CACHE
            rest = limit - sum(high[length] for length in lengths)
            yield from (size for size in (limit, rest, rest - RESERVED_ROWS, rest // 2, rest // 4))
        elif limit and caches:
            yield limit // 4
        elif limit:
            yield from range(limit, limit - RESERVED_ROWS - 1, -1)
        elif d in lengths and any(resizer.holds_integers(name) for name, *_ in places[d]):
            yield from (size for size in (_USUAL_TOKENS, _USUAL_TOKENS // 2) if size > _FACTORS[0] * high[d])
        # An image grows along two axes at once.
        is_side = d in lengths and any(
            sum(other in resizer.axes[n] for other in lengths) > 1 for n, *_ in places[d]
        )
        yield from (factor * high[d] for factor in (_FACTORS[-1:] if is_side else _FACTORS))

    most = min(max(_FREE_VALUES, _FREE_GROWTH * footprint.at(high)), _MOST_IN_BATCH)
    for d in (*lengths, *caches):
        larger = (high | {d: size} for size in wanted(d) if size > high[d])
        high = next((sizes for sizes in larger if fits(sizes) and runs(sizes | few)), high)
    for d in batches:
        larger = (high | {d: size} for size in wanted(d) if size > high[d])
        # A run of the whole batch costs too much, and is needed only where something may limit it.
        is_free = footprint.doubles(d) and not room.table_lengths
        high = next(
            (s for s in larger if footprint.at(s) <= most and (is_free or runs(low | {d: s[d]}))),
            high,
        )
    return follow(high, relations)
