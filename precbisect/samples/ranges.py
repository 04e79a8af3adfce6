"""The profile: three sets of shapes that enclose the samples, each of which the model runs."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from precbisect.common.signature import Profile, ShapeRange, Tensors, TensorSpec
from precbisect.errors import SampleError
from precbisect.samples.probing import Probe, Resizer
from precbisect.samples.profile import BOUNDS, Dimension, Given, Sizes, dimensions, outside, sizes_of
from precbisect.samples.relations import Relation, declared_relations, find_relations, follow, is_cache
from precbisect.samples.room import Room, with_room
from precbisect.samples.shapes import spell_shapes

# Shapes that hold more than so many times the largest sample cost too much to try.
_LARGEST_TRIED = 4


def derive_profile(
    items: Sequence[Tensors],
    inputs: Sequence[TensorSpec],
    given: Given,
    planned: Profile,
    probe: Probe | None,
    warnings: list[str],
    room: Room | None = None,
) -> dict[str, ShapeRange]:
    ranks = _ranks(items, inputs, given)
    planned = {name: limits for name, limits in planned.items() if len(limits.opt) == ranks.get(name)}
    is_whole = planned.keys() == ranks.keys() and not any(given[:3])
    if is_whole and not any(outside(item, planned) for item in items):
        return dict(planned)
    earlier = [
        sizes_of({name: getattr(limits, bound) for name, limits in planned.items()}, inputs, "The plan")
        for bound in BOUNDS
    ]
    earlier = [{axis: given.clip(axis, size) for axis, size in sizes.items()} for sizes in earlier]
    full = [sizes_of({name: a.shape for name, a in item.items()}, inputs, "A sample") for item in items]
    declared = [r for r in declared_relations(full[0]) if all(r.size(s) == s[r.dimension] for s in full)]
    axes = _merged_axes(inputs, ranks, [*full, *given[:3], *earlier], declared)
    resizer = Resizer(probe, min(items, key=lambda item: sum(a.size for a in item.values())), axes)
    seen = [{dimension: sizes[dimension] for dimension in resizer.sizes} for sizes in full]
    for sizes in seen:
        resizer.assume_runs(sizes)
    relations = find_relations(seen, declared, resizer)

    # One sample sets opt for all inputs, so that the shapes agree with one another.
    counts = Counter(tuple(sizes.values()) for sizes in seen)
    usual = max(seen, key=lambda sizes: (counts[tuple(sizes.values())], resizer.elements(sizes)))
    best = _balanced(usual | earlier[1] | given.opt, relations, given.opt, 0)
    best = {dimension: given.clip(dimension, best[dimension]) for dimension in usual}
    points = [*seen, best, given.min, given.max, *earlier]
    low, high = (
        {d: given.clip(d, end(sizes[d] for sizes in points if d in sizes)) for d in usual}
        for end in (min, max)
    )
    low, high = _balanced(low, relations, given.min, -1), _balanced(high, relations, given.max, 1)
    affordable = _LARGEST_TRIED * max(map(resizer.elements, seen))
    answers = [
        follow(sizes, relations) == sizes if resizer.elements(sizes) > affordable else resizer.runs(sizes)
        for sizes in (best, high)
    ]
    low = _smallest(low, relations, {*given.min, *earlier[0]}, resizer)
    if room and answers[1] and not (given.max or planned):
        high = with_room(low, high, relations, resizer, room)

    corners = [resizer.shapes(sizes) for sizes in (low, best, high)]
    for bound, shapes, runs in zip(BOUNDS, corners, (resizer.runs(low), *answers), strict=True):
        if runs is False:
            warnings.append(
                f"The model did not run at the profile's {bound} shapes, {spell_shapes(shapes)}, so an "
                f"engine may not build. Give shapes that it runs with --{bound}-shapes."
            )
    return {name: ShapeRange(*(shapes[name] for shapes in corners)) for name in ranks}


def _ranks(items: Sequence[Tensors], inputs: Sequence[TensorSpec], given: Given) -> dict[str, int]:
    ranks = {spec.name: given.ranks.get(spec.name, items[0][spec.name].ndim) for spec in inputs}
    for name, rank in ranks.items():
        if len(found := {rank, *(item[name].ndim for item in items)}) > 1:
            raise SampleError(
                f"Input '{name}' has the ranks {sorted(found)} in the samples and shapes, and an engine "
                "takes only one. Reshape the samples."
            )
    return ranks


def _merged_axes(
    inputs: Sequence[TensorSpec], ranks: dict[str, int], points: Sequence[Sizes], declared: Sequence[Relation]
) -> dict[str, list[int | Dimension]]:
    """Axes at one place that never differ count as one dimension, whether or not they share a name."""
    related = {dimension for relation in declared for dimension in (relation.dimension, *relation.terms)}
    alike: dict[tuple[int | None, ...], Dimension] = {}
    merged: dict[Dimension, Dimension] = {dimension: dimension for dimension in related}
    axes = {spec.name: dimensions(spec, ranks[spec.name]) for spec in inputs}
    for each in axes.values():
        for place, axis in enumerate(each):
            if not isinstance(axis, int):
                if axis not in merged:
                    merged[axis] = alike.setdefault((place, *(sizes.get(axis) for sizes in points)), axis)
                each[place] = merged[axis]
    return axes


def _balanced(sizes: Sizes, relations: Sequence[Relation], stated: Collection[Dimension], way: int) -> Sizes:
    """Make the relations hold, by moving the sizes that were not stated down (-1), up (1) or either way."""
    sizes = dict(sizes)
    for relation in relations:
        gap = sizes[relation.dimension] - relation.size(sizes)
        if relation.dimension not in stated and gap * way <= 0:
            continue
        # A cache takes up the difference first, and only a cache may end up empty.
        free = [term for term in relation.terms if term not in stated]
        free.sort(key=lambda term: (is_cache(term), sizes[term]), reverse=True)
        for term, least in (*((term, 1) for term in free), *((term, 0) for term in free if is_cache(term))):
            gap = sizes[relation.dimension] - relation.size(sizes)
            if gap and gap * way >= 0:
                sizes[term] = max(sizes[term] + gap // relation.factor, min(least, sizes[term]))
    for relation in relations:
        if relation.dimension not in stated and (relation.size(sizes) - sizes[relation.dimension]) * way >= 0:
            sizes[relation.dimension] = relation.size(sizes)
    return sizes


def _smallest(
    sizes: Sizes, relations: Sequence[Relation], stated: Collection[Dimension], resizer: Resizer
) -> Sizes:
    """Lower each dimension that was not stated for as long as the model runs."""
    moving = [relation for relation in relations if relation.dimension not in stated]
    held = {*stated, *(relation.dimension for relation in relations)}
    held.update(term for relation in relations if relation not in moving for term in relation.terms)
    free = [dimension for dimension in sizes if dimension not in held]
    ceiling = sizes

    def lower(changes: Sizes) -> bool:
        nonlocal sizes
        tried = follow(sizes | changes, moving)
        is_sound = all(0 < tried[r.dimension] <= ceiling[r.dimension] for r in moving)
        if runs := is_sound and bool(resizer.runs(tried)):
            sizes = tried
        return runs

    # One small run settles most models.
    if not lower({dimension: min(sizes[dimension], 1) for dimension in free}):
        for dimension in free:
            _descend(sizes[dimension], dimension, lower)
    # A part of a sum, such as a cache before the first token, may be absent.
    for term in (term for r in moving if len(r.terms) > 1 or r.offset for term in r.terms if term in free):
        lower({term: 0})
    return sizes


def _descend(high: int, dimension: Dimension, lower: Callable[[Sizes], bool]) -> None:
    """Try powers of two, which also suit a model that needs a multiple, and then bisect below the first."""
    low, size = 0, 1
    while high - low > 1:
        low, high = (low, size) if lower({dimension: size}) else (size, high)
        size = 2 * low if size & (size - 1) == 0 and 0 < 2 * low < high else (low + high) // 2
