"""Faults that the samples do not show, but that other inputs will."""

from collections.abc import Iterator

import numpy as np

from precbisect.graph.formats import LARGEST
from precbisect.graph.model import Graph, Node
from precbisect.graph.patterns.mask import constants_of, masks
from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Fault, Finding, Link
from precbisect.trace.survey import Survey


def diagnose_masks(survey: Survey) -> Findings:
    """An infinite mask is harmless until an input makes it take out a whole row."""
    found: dict[str, Finding] = {}
    for mask in (mask for mask in masks(survey.model) if mask.varies):
        first, *others = (node.id for node in mask.nodes if node.id in survey.model.pinnable)
        found.setdefault(first, Finding(first, Fault.MASK, Link.NEAR_LIMIT))
        found |= {
            name: Finding(name, Fault.MASK, Link.SAME_FAULT, first) for name in others if name not in found
        }
    return found


def unreached(survey: Survey) -> Iterator[tuple[Node, str]]:
    """Each control-flow node that ran, with the name of a body of it that computes floats but never did."""
    for node in (node for node in survey.model.nodes.values() if node.id in survey.reached):
        for name, body in node.subgraphs.items():
            inner = [each.id for each in _nodes_in(body)]
            if survey.reached.isdisjoint(inner) and not survey.model.pinnable.isdisjoint(inner):
                yield node, name


def diagnose_unreached(survey: Survey) -> Findings:
    """Nothing shows how far the values from a huge constant spread there, so the whole body stays FP32."""
    model, found = survey.model, {}
    for node, name in unreached(survey):
        body = list(_nodes_in(node.subgraphs[name]))
        values = (np.abs(each[np.isfinite(each)]) for inner in body for each in constants_of(model, inner))
        if (size := max((float(each.max(initial=0)) for each in values), default=0.0)) > LARGEST:
            first, *others = (inner.id for inner in body if inner.id in model.pinnable)
            found[first] = Finding(
                first, Fault.UNREACHED, Link.NEAR_LIMIT, victim=node.id, numbers={"constant": size}
            )
            found |= {other: Finding(other, Fault.UNREACHED, Link.SAME_FAULT, first) for other in others}
    return found


def _nodes_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs.values():
            yield from _nodes_in(inner)
