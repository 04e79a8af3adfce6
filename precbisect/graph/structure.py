"""Matching the nodes of two exports of one architecture, whatever they are called.

Saved plans hold these descriptions, so their order and their wording must never change.
"""

from collections.abc import Iterator, Mapping, Sequence

from precbisect.graph import ops
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

# Two exports that differ by more nodes than this are not compared any further.
_MOST_EDITS = 2000
# One architecture may gain or lose this share of its arithmetic, or so many nodes, and one product, as a
# head.
_SMALL_SHARE, _FEW_NODES, _FEW_PRODUCTS = 0.1, 2, 1


class Mismatch(Exception):
    """The message names the first difference."""


def structure_of(model: Model) -> dict[str, str]:
    """Each node's op and the shapes of its weights. A node comes after those that feed it, input by input."""
    ordered: dict[str, str] = {}
    pending = [
        (model.producer[name], False) for name in reversed(model.graph.outputs) if name in model.producer
    ]
    while pending:
        node, is_fed = pending.pop()
        if is_fed:
            ordered.setdefault(node.id, _describe(model, node))
        elif node.id not in ordered:
            pending += [(node, True), *((each, False) for each in reversed(model.feeders(node)))]
    return ordered


def _describe(model: Model, node: Node) -> str:
    weights = (model.constant(name) for name in node.inputs if name in model.floats)
    shapes = ("x".join(map(str, each.shape)) for each in weights if each is not None and each.size > 1)
    return " ".join([node.op_type, *(() if node.has(Trait.PLUMBING) else shapes)])


def match(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """The new id of each old node that is still there. Raises Mismatch for another architecture."""
    names, shapes = (list(old), list(new)), (list(old.values()), list(new.values()))
    pairs = dict(_common(*shapes))
    lost = [at for at in range(len(old)) if at not in pairs and _computes(shapes[0][at])]
    added = [at for at in sorted(set(range(len(new))) - set(pairs.values())) if _computes(shapes[1][at])]
    room = max(_FEW_NODES, _SMALL_SHARE * sum(map(_computes, shapes[0])))
    for places, side in ((lost, 0), (added, 1)):
        products = sum(ops.has(shapes[side][at].split()[0], Trait.PRODUCT) for at in places)
        if len(places) > room or products > _FEW_PRODUCTS:
            raise Mismatch(_first_difference(old, new))
    return {names[0][at]: names[1][other] for at, other in sorted(pairs.items())}


def _computes(description: str) -> bool:
    return not ops.has(description.partition(" ")[0], Trait.PLUMBING | Trait.MOVES)


def _first_difference(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    sides = ([f"{text} ('{name}')" for name, text in each.items() if _computes(text)] for each in (old, new))
    pairs = zip(*([*side, "nothing more"] for side in sides), strict=False)
    was, now = next(pair for pair in pairs if pair[0].partition(" ('")[0] != pair[1].partition(" ('")[0])
    return f"where the plan's model has {was}, it has {now}"


def _common(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The places of a longest common subsequence, by Myers's algorithm.

    difflib takes the longest run first, and so pairs a block with one of its repeats.
    """

    def came_from(furthest: Mapping[int, int], diagonal: int) -> tuple[int, int]:
        """The diagonal one edit earlier, and the place in `old` after that edit."""
        below, above = furthest.get(diagonal - 1, -2), furthest.get(diagonal + 1, -1)
        return (diagonal + 1, above) if above > below else (diagonal - 1, below + 1)

    rounds, goal = [{1: 0}], len(old) - len(new)
    for edits in range(_MOST_EDITS):
        furthest = {}
        for diagonal in range(-edits, edits + 1, 2):
            at = came_from(rounds[-1], diagonal)[1]
            while at < len(old) and at - diagonal < len(new) and old[at] == new[at - diagonal]:
                at += 1
            furthest[diagonal] = at
        rounds.append(furthest)
        if furthest.get(goal, -1) >= len(old):
            break
    else:
        return
    while rounds[1:]:
        end, (earlier, start) = rounds.pop()[goal], came_from(rounds[-1], goal)
        yield from ((at, at - goal) for at in range(start, end))
        goal = earlier
