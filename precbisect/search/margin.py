"""Widening a thin margin, where that takes only pins that cost no measurable time."""

import math
from dataclasses import replace
from functools import cache

from precbisect.cures.pin import Pin
from precbisect.diagnose.costs import costly_nodes, grouping_by_place, pin_costs, work_of
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import severity
from precbisect.diagnose.suspicion import rank, suspicion
from precbisect.search import core, policy
from precbisect.search.attempt import Attempt
from precbisect.search.core import Answer
from precbisect.search.moves import Names


def pin_for_margin(at: Attempt) -> list[Pin]:
    """The candidate has passed, on the edge samples too."""
    emulator, base, stats = at.judge, at.assignment, at.state.stats
    risks = {i: severity(emulator.verdict(base, [i]).risk) for i in {*emulator.active, *emulator.edges}}
    if (before := max(risks.values())) <= 1 or not (cheap := _cheap_suspects(at)):
        return []
    riskiest = sorted((i for i in risks if risks[i] > 1 / 2), key=lambda i: (-risks[i], i))

    @cache
    def risk(extra: Names) -> float:
        if not (extra and emulator.budget.allows_trial()):
            return math.inf
        samples = riskiest[: policy.MOST_INSPECTED_SAMPLES]
        verdict = emulator.check(replace(base, pins=base.pins | extra), samples, "margin")
        return severity(verdict.risk) if verdict.met else math.inf

    goal = max(1.0, risk(Names(cheap)) / policy.MARGIN)
    if goal > max(1.0, policy.MARGIN * before):
        return []
    group, moves = grouping_by_place(stats.model, pin_costs(stats), cheap), [Names([n]) for n in cheap]
    needed = core.search(moves, lambda extra: Answer.of(risk(extra) <= goal), first=4, group=group)
    return [Pin(Finding(name, Fault.MARGIN, Link.PRECAUTION)) for name in sorted(needed or ())]


def _cheap_suspects(at: Attempt) -> list[str]:
    """The likeliest first, as many as are nearly free together. Products come last."""
    stats = at.state.stats
    costs, costly = pin_costs(stats), costly_nodes(stats.model)
    names = rank(stats.model, suspicion(stats, at.state.evidence, {}), at.unpinned).ranked
    room, chosen = max(policy.FREE_SHARE * sum(work_of(stats).values()), policy.FREE_WORK), list[str]()
    for name in sorted(names, key=costly.__contains__):
        if costs[name] <= room and len(chosen) < policy.MOST_SINGLE_TRIALS:
            room -= costs[name]
            chosen.append(name)
    return chosen
