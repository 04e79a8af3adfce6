"""Faults that the samples do not show, but that other inputs will."""

from collections.abc import Iterable, Iterator

from precbisect.common.formats import FP16
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.ranges import find_hazards
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Graph, Node
from precbisect.graph.patterns.mask import Mask, has_huge_constant, masks, toward_softmaxes

# The mildest mask in common use is -10,000, and scaling may have come before.
_SMALLEST_MASK = 1e3


def infinite_masks(stats: TensorStats) -> list[Mask]:
    """The masks that FP16 makes infinite: huge constants, and those that only the samples show."""
    model, steps = stats.model, toward_softmaxes(stats.model)
    read = {name for node in steps for name in node.inputs}
    given = (read - model.varying) | read.intersection(model.graph.inputs)
    large = {name for name in given if stats.peak.get(name, 0) >= _SMALLEST_MASK}
    # The logarithm of a gate plus an epsilon, which vanishes.
    sums = (model.producer.get(node.inputs[0]) for node in steps if node.op_type == "Log")
    gates = {n.inputs[0] for n in sums if n in steps and stats.floor.get(n.outputs[0], 1) < FP16.smallest}
    sure = gates | {name for name in large if stats.peak[name] > FP16.largest}

    def is_infinite(mask: Mask) -> bool:
        if has_huge_constant(model, mask.reader) or not sure.isdisjoint(mask.reader.inputs):
            return True
        # A row has finite places left if any masked score fits.
        fitting = (stats.fitting_peak.get(softmax.inputs[0], FP16.largest) for softmax in mask.softmaxes)
        return min(fitting) < _SMALLEST_MASK

    return [mask for mask in masks(model, large | gates) if is_infinite(mask)]


def diagnose_masks(stats: TensorStats) -> Findings:
    """An infinite mask is harmless until an input makes it take out a whole row."""
    found: dict[str, Finding] = {}
    infinite = infinite_masks(stats)
    # In such a row, a fixed mask beside it counts too.
    exposed = {softmax for mask in infinite if mask.varies for softmax in mask.softmaxes}
    for mask in (mask for mask in infinite if not exposed.isdisjoint(mask.softmaxes)):
        first, *others = (node.id for node in mask.nodes if node.id in stats.model.pinnable)
        found.setdefault(first, Finding(first, Fault.MASK, Link.NEAR_LIMIT))
        found |= {
            name: Finding(name, Fault.MASK, Link.SAME_FAULT, first) for name in others if name not in found
        }
    return found


def unreached(stats: TensorStats) -> Iterator[tuple[Node, str]]:
    """Each control-flow node that ran, with the name of a body of it that computes floats but never did."""
    for node in (node for node in stats.model.nodes.values() if node.id in stats.reached):
        for name, body in node.subgraphs.items():
            inner = [each.id for each in _nodes_in(body)]
            if stats.reached.isdisjoint(inner) and not stats.model.pinnable.isdisjoint(inner):
                yield node, name


def diagnose_unreached(stats: TensorStats) -> Findings:
    """Nothing shows what FP16 would do to such a body, so it stays in FP32, with any huge value it reads."""
    model, found = stats.model, {}
    for node, name in unreached(stats):
        nodes = (*_nodes_in(node.subgraphs[name]), *_large_makers(stats, node.subgraphs[name].captured))
        first, *others = (inner.id for inner in nodes if inner.id in model.pinnable)
        found[first] = Finding(first, Fault.UNREACHED, Link.PRECAUTION, victim=node.id)
        found |= {other: Finding(other, Fault.UNREACHED, Link.SAME_FAULT, first) for other in others}
    return found


def _large_makers(stats: TensorStats, values: Iterable[str]) -> list[Node]:
    """The nodes that take values beyond FP16's range to these, if no other reader has had them cured."""
    pending, makers, cured = list(values), [], find_hazards(stats).values
    for value in pending:
        maker = stats.model.producer.get(value)
        if maker and maker not in makers and value not in cured and stats.peak.get(value, 0) > FP16.largest:
            makers.append(maker)
            pending += maker.inputs
    return makers


def _nodes_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs.values():
            yield from _nodes_in(inner)
