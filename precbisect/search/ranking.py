"""The order in which to try pins for faults that are not overflow."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from precbisect.graph.model import Model
from precbisect.graph.schemas import Kind
from precbisect.trace.measures import NOTABLE_ERROR, mild_limit, severity
from precbisect.trace.ranges import Hazards, live_nodes
from precbisect.trace.survey import Survey

# A node that magnifies its input's rounding magnifies that of the nodes before it too, but less surely
# with each step back.
_FADE = 0.6
_WORST = 10.0


@dataclass(frozen=True)
class Suspects:
    # The most suspect first.
    ranked: tuple[str, ...]
    # Those whose own scores stand out.
    leading: frozenset[str]


def suspicion(
    survey: Survey, hazards: Hazards, leaps: Mapping[str, float], accumulated: Mapping[str, float | None]
) -> dict[str, float]:
    """The error that each node creates or magnifies, times a bound on its effect on the outputs.

    All the error in a tensor travels on together. So a node's share in the error of its own output bounds
    its share in the final error, and a node that adds little to an already wrong tensor cannot matter.
    """
    scores = {}
    for name, errors in survey.local.items():
        own = max(
            survey.resolution.get(name, 0.0), 0.0 if name in hazards.nodes else severity(errors.in_range)
        )
        own = min(own, _WORST)
        total = accumulated.get(name) or 0.0
        scores[name] = own * own / total if own < total < math.inf else own
    return scores | {name: max(error, scores.get(name, 0.0)) for name, error in leaps.items()}


def rank(model: Model, scores: Mapping[str, float], eligible: Collection[str]) -> Suspects:
    """The eligible nodes that an output depends on."""
    live = live_nodes(model)
    inherited: dict[str, float] = {}
    ranked: dict[str, float] = {}
    for node in reversed(model.nodes.values()):
        if node.id not in live or node.kind is Kind.MEASURE:
            continue
        score = max(min(scores.get(node.id, 0.0), _WORST), inherited.get(node.id, 0.0))
        ranked[node.id] = score
        passed_back = score * _FADE if node.kind is Kind.COMPUTE else score
        for feeder in model.feeders(node):
            inherited[feeder.id] = max(inherited.get(feeder.id, 0.0), passed_back)
    own = {name: scores.get(name, 0.0) for name in ranked if name in eligible}
    floor = max(NOTABLE_ERROR, mild_limit(own.values()))
    return Suspects(
        tuple(sorted(own, key=lambda name: -ranked[name])),
        frozenset(name for name, score in own.items() if score > floor),
    )
