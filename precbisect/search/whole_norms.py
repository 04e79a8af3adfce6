"""A shortcut for a TensorRT engine that misses: pin split-up normalizations whole.

The emulator needs only the square and the mean in FP32, and only where they overflow. The builder's warning
about FP16 LayerNorms names more than that, and TensorRT 8.6 gets ViT at batch 4 wrong unless norms that are
in range are pinned as well. Bisection would reach those nodes too, but only after many builds.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from precbisect.graph.norms import Norm, split_norms
from precbisect.search.context import Context
from precbisect.search.hollow import HollowPasses
from precbisect.search.parts import MOST_SINGLE_BUILDS
from precbisect.trials.judge import Judge
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate


def pin_norms_whole(
    context: Context, judge: Judge, missed: Candidate, watch: HollowPasses
) -> Candidate | None:
    """A passing candidate after at most two builds, or None after at most one."""

    def widened(norms: Iterable[Norm]) -> Candidate:
        return replace(missed, pins=missed.pins.union(*(norm.nodes for norm in norms)) - missed.forced_low)

    def passes(candidate: Candidate) -> bool:
        outcome = judge.judge(candidate, "whole norms")
        return outcome.met and not watch.check(outcome)

    norms = split_norms(context.model)
    best, begun = widened(norms), widened(norm for norm in norms if norm.nodes & missed.pins)
    # Among a few nodes, bisection soon finds the very one.
    if len(best.pins - missed.pins) <= MOST_SINGLE_BUILDS or not passes(best):
        return None
    with contextlib.suppress(Spent):
        if context.lightens and begun not in (missed, best) and passes(begun):
            best = begun
    context.norm_pins |= best.pins - missed.pins
    return best
