"""An engine that misses by a little may have a kernel that sums in FP16.

Marking tensors would show that in nearly every deep product, harmful or not. So the emulator says where such
noise would harm the outputs most for the least cost, and builds say whether it was that.
"""

import contextlib
import math
from dataclasses import replace

from precbisect.common.spelling import counted
from precbisect.diagnose.accumulation import with_fp16_sums
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import severity
from precbisect.graph.ops import Trait
from precbisect.precision.assignment import Assignment
from precbisect.search import parts, policy
from precbisect.search.asking import Names, Oracles
from precbisect.search.bisection import eligible
from precbisect.search.core import Ask
from precbisect.search.costs import by_cost, pin_costs, total_cost, work_of
from precbisect.search.state import State
from precbisect.targets import Verdict
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


def _deep_products(state: State) -> Names:
    view = state.view
    products = (node for node in view.model.graph.nodes if node.has(Trait.PRODUCT))
    return eligible(state).intersection(n.id for n in products if view.work[n.id].depth >= policy.DEEP_SUM)


def _with_sums(state: State, oracle: Oracle, products: Names) -> Verdict:
    """On the worst of the user's samples, with no other rounding."""
    problem = oracle.problem
    index = next(index for index in oracle.active if index not in problem.edges)
    outputs = with_fp16_sums(state.view.interpreter, problem.feed(index), products)
    return problem.target.judge([problem.measure(outputs, index)])


def guard_sums(state: State, emulator: Oracle) -> State:
    """For a plan that no engine will judge: pin the few cheap products whose sums alone would do harm."""
    if emulator.verdict(state.assignment).risk <= 1 or emulator.problem.target.is_coarse:
        return state
    state = state.with_stats(emulator)
    view, costs = state.view, pin_costs(state.view)
    room, uses = policy.SUMS_COST * sum(work_of(view).values()), dict[str, float]()
    pending = [
        view.model.in_order(name for name in part if costs[name] <= room)
        for part in by_cost(view.model, _deep_products(state), costs)
    ]
    emulator.budget.progress("Emulating FP16 sums")
    while pending and not emulator.budget.limit_reached(builds=False):
        nodes = pending.pop()
        use = _with_sums(state, emulator, Names(node.id for node in nodes)).ratio if nodes else 0.0
        if use > policy.SUMS_HARM and nodes[1:]:
            pending += [nodes[len(nodes) // 2 :], nodes[: len(nodes) // 2]]
        elif use > policy.SUMS_HARM:
            uses[nodes[0].id] = use
    found = {}
    for name in sorted(uses, key=lambda name: -(uses[name] ** 2) / costs[name]):
        if costs[name] <= room:
            room -= costs[name]
            numbers = {"depth": view.work[name].depth, "allowance_used": uses[name]}
            found[name] = Finding(name, Fault.ACCUMULATION, Link.PRECAUTION, numbers=numbers)
    guarded = state.pinning(found)
    with contextlib.suppress(BudgetExceeded):
        if (
            found
            and emulator.trial(guarded.assignment, "precautions").met
            and not emulator.edge_misses(guarded.assignment)
        ):
            return guarded
    return state


def pin_accumulators(state: State, oracles: Oracles, missed: Trial) -> State:
    oracle = oracles.asked
    if not (missed.verdict and state.stats.peak) or oracles.is_gross(missed):
        return state
    state = state.with_stats(oracle)
    view, costs, deep = state.view, pin_costs(state.view), _deep_products(state)
    oracle.budget.progress(f"Emulating FP16 sums in {counted(len(deep), 'deep product')}")
    harms = {p: severity(_with_sums(state, oracle, p).error) for p in by_cost(view.model, deep, costs)}
    rounding, before = oracles.strict.verdict(state.assignment).error, missed.verdict.error
    if not harms or math.hypot(*harms.values()) < policy.EXPLAINED_SHARE * math.sqrt(
        max(before**2 - rounding**2, 0)
    ):
        return state
    ranked = sorted(harms, key=lambda part: -(harms[part] ** 2) / total_cost(costs, part))

    def search(ask: Ask[str]) -> Names | None:
        kept = parts.passing_parts(ranked, ask)
        return kept and parts.trim(
            [[n.id for n in view.model.in_order(part)] for part in ranked if part <= kept], ask
        )

    def pinning(extra: Names) -> Assignment:
        return replace(state.assignment, pins=state.assignment.pins | extra)

    if not (needed := oracles.run(search, pinning, "FP16 sums")):
        return state
    errors = {"engine_error_before": before, "engine_error_after": oracle.verdict(pinning(needed)).error}
    return state.pinning(
        {
            n: Finding(n, Fault.ACCUMULATION, numbers={"depth": view.work[n].depth, **errors})
            for n in sorted(needed)
        }
    )
