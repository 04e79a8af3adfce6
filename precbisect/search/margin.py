"""Widening a thin margin, where that takes only pins that cost no measurable time."""

import math
from functools import cache

from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import severity
from precbisect.search import core, policy
from precbisect.search.core import Answer
from precbisect.search.costs import costly_nodes, grouping_by_place, pin_costs, work_of
from precbisect.search.oracles import Names, pinning
from precbisect.search.ranking import rank, suspicion
from precbisect.search.state import State
from precbisect.trials.oracle import Oracle


def with_margin(state: State, emulator: Oracle) -> State:
    """The state's candidate has passed, on the edge samples too, and so has the result's."""
    assignment = state.assignment
    risks = {
        index: severity(emulator.verdict(assignment, [index]).risk)
        for index in {*emulator.active, *emulator.edges}
    }
    if (before := max(risks.values())) <= 1 or not (cheap := _cheap_suspects(state)):
        return state
    riskiest = sorted(
        (index for index in risks if risks[index] > 1 / 2), key=lambda index: (-risks[index], index)
    )

    @cache
    def risk(extra: Names) -> float:
        if not (extra and emulator.budget.allows_trial()):
            return math.inf
        verdict = emulator.check(
            pinning(assignment, extra), riskiest[: policy.MOST_INSPECTED_SAMPLES], "margin"
        )
        return severity(verdict.risk) if verdict.met else math.inf

    goal = max(1.0, risk(Names(cheap)) / policy.MARGIN)
    if goal > max(1.0, policy.MARGIN * before):
        return state
    needed = core.search(
        [Names([name]) for name in cheap],
        lambda extra: Answer.of(risk(extra) <= goal),
        first=4,
        group=grouping_by_place(state.stats.model, pin_costs(state.stats), cheap),
    )
    found = {name: Finding(name, Fault.MARGIN, Link.PRECAUTION) for name in sorted(needed or ())}
    return state.pinning_if_harmless(found, emulator, "margin")


def _cheap_suspects(state: State) -> list[str]:
    """The likeliest first, as many as are nearly free together. Products come last."""
    stats, built = state.stats, state.assignment.model(state.stats.model)
    costs, costly = pin_costs(stats), costly_nodes(stats.model)
    ranked = rank(stats.model, suspicion(stats, state.evidence, {}), state.unpinned & built.pinnable).ranked
    room, chosen = max(policy.FREE_SHARE * sum(work_of(stats).values()), policy.FREE_WORK), list[str]()
    for name in sorted(ranked, key=costly.__contains__):
        if costs[name] <= room and len(chosen) < policy.MOST_SINGLE_TRIALS:
            room -= costs[name]
            chosen.append(name)
    return chosen
