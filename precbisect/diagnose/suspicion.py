"""Ranking single nodes by the error that a trace shows them to make or magnify."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from precbisect.diagnose.diagnosis import Evidence
from precbisect.diagnose.measures import NOTABLE_ERROR, mild_limit, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model
from precbisect.graph.schemas import Kind

# A node that magnifies its input's rounding magnifies that of the nodes before it too, but less surely with
# each step back.
_UPSTREAM_DECAY = 0.6
# Beyond this, one error is as bad as another. Marking a tensor hides a fusion fault from the trace, so the
# nodes beside it get this score too.
_WORST_SCORE = 10.0


@dataclass(frozen=True)
class Suspects:
    # The most suspect first.
    ranked: tuple[str, ...]
    # Those whose own scores stand out.
    leading: frozenset[str]


def suspicion(
    stats: TensorStats, evidence: Evidence, accumulated: Mapping[str, float | None]
) -> dict[str, float]:
    """The error that each node creates or magnifies, times a bound on its effect on the outputs.

    All the error in a tensor travels on together. So a node's share in the error of its own output bounds
    its share in the final error, and a node that adds little to an already wrong tensor cannot matter.
    """
    scores, hazards = {}, find_hazards(stats)
    for name, errors in stats.local.items():
        own = max(
            stats.resolution.get(name, 0.0), 0.0 if name in hazards.nodes else severity(errors.in_range)
        )
        own = min(own, _WORST_SCORE)
        total = accumulated.get(name) or 0.0
        scores[name] = own * own / total if own < total < math.inf else own
    for seen in (
        evidence.error_jumps,
        evidence.on_engine,
        dict.fromkeys(evidence.beside_marks, _WORST_SCORE),
    ):
        scores |= {name: max(severity(error), scores.get(name, 0.0)) for name, error in seen.items()}
    return scores


def rank(model: Model, scores: Mapping[str, float], eligible: Collection[str]) -> Suspects:
    """The eligible nodes that an output depends on."""
    inherited: dict[str, float] = {}
    ranked: dict[str, float] = {}
    for node in reversed(model.nodes.values()):
        if node.id not in model.live or node.kind is Kind.MEASURE:
            continue
        score = max(min(scores.get(node.id, 0.0), _WORST_SCORE), inherited.get(node.id, 0.0))
        ranked[node.id] = score
        passed_back = score * _UPSTREAM_DECAY if node.kind is Kind.COMPUTE else score
        for feeder in model.feeders(node):
            inherited[feeder.id] = max(inherited.get(feeder.id, 0.0), passed_back)
    own = {name: scores.get(name, 0.0) for name in ranked if name in eligible}
    floor = max(NOTABLE_ERROR, mild_limit(own.values()))
    return Suspects(
        tuple(sorted(own, key=lambda name: -ranked[name])),
        frozenset(name for name, score in own.items() if score > floor),
    )
