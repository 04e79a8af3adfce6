"""Moves for an engine that misses by a little, since a kernel may sum in FP16.

Marking tensors would show that in nearly every deep product, harmful or not. So the emulator says where such
noise would harm the outputs most for the least cost, and builds say whether it was that.
"""

import math

from precbisect.common.spelling import counted
from precbisect.diagnose.accumulation import with_fp16_sums
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import severity
from precbisect.graph.ops import Trait
from precbisect.search import policy
from precbisect.search.costs import grouping_by_place, groups_by_cost, pin_costs, total_cost, work_of
from precbisect.search.oracles import Moves, Names, Oracles, pinning
from precbisect.search.state import State
from precbisect.targets import Verdict
from precbisect.trials.oracle import Oracle, Trial


def pin_sums(state: State, oracles: Oracles, missed: Trial) -> State:
    oracle = oracles.judge
    if not (missed.verdict and state.stats.peak) or oracles.exceeds_rounding_error(missed):
        return state
    state = state.with_built_stats(oracle)
    stats, costs, deep = state.built_stats, pin_costs(state.built_stats), _deep_products(state)
    oracle.budget.progress(f"Emulating FP16 sums in {counted(len(deep), 'deep product')}")
    harms = {
        p: severity(_with_sums(state, oracle, p).error) for p in groups_by_cost(stats.model, deep, costs)
    }
    rounding, before = oracles.emulator.verdict(state.assignment).error, missed.verdict.error
    unexplained = math.sqrt(max(before**2 - rounding**2, 0))
    if not harms or math.hypot(*harms.values()) < policy.EXPLAINED_SHARE * unexplained:
        return state
    ranked = sorted(harms, key=lambda part: -(harms[part] ** 2) / total_cost(costs, part))
    moves = Moves("FP16 sums", ranked, group=grouping_by_place(stats.model, costs, list(stats.model.nodes)))
    if not (needed := oracles.find_needed(moves, state.assignment)):
        return state
    after = oracle.verdict(pinning(state.assignment, needed)).error
    errors = {"engine_error_before": before, "engine_error_after": after}
    numbers = {name: {"depth": stats.work[name].depth, **errors} for name in sorted(needed)}
    return state.pinning({name: Finding(name, Fault.ACCUMULATION, numbers=numbers[name]) for name in numbers})


def pin_sums_as_precaution(state: State, emulator: Oracle) -> State:
    """For a plan that no engine will judge: pin the few cheap products whose sums alone would do harm."""
    # A plan for spread error has its margin already, and there every change looks harmful.
    if emulator.verdict(state.assignment).risk <= 1 or emulator.problem.target.is_coarse or state.curve:
        return state
    state = state.with_built_stats(emulator)
    built_stats, costs = state.built_stats, pin_costs(state.built_stats)
    room, uses = policy.SUMS_COST * sum(work_of(built_stats).values()), dict[str, float]()
    pending = [
        built_stats.model.in_order(name for name in part if costs[name] <= room)
        for part in groups_by_cost(built_stats.model, _deep_products(state), costs)
    ]
    emulator.budget.progress("Emulating FP16 sums")
    while pending and not emulator.budget.limit_reached(builds=False):
        nodes = pending.pop()
        use = _with_sums(state, emulator, Names(node.id for node in nodes)).ratio if nodes else 0.0
        if use > policy.SUMS_ERROR_SHARE and nodes[1:]:
            pending += [nodes[len(nodes) // 2 :], nodes[: len(nodes) // 2]]
        elif use > policy.SUMS_ERROR_SHARE:
            uses[nodes[0].id] = use
    found = {}
    for name in sorted(uses, key=lambda name: -(uses[name] ** 2) / costs[name]):
        if costs[name] <= room:
            room -= costs[name]
            numbers = {"depth": built_stats.work[name].depth, "allowance_used": uses[name]}
            found[name] = Finding(name, Fault.ACCUMULATION, Link.PRECAUTION, numbers=numbers)
    return state.pinning_if_harmless(found, emulator, "precautions")


def _deep_products(state: State) -> Names:
    built_stats = state.built_stats
    products = (node for node in built_stats.model.graph.nodes if node.has(Trait.PRODUCT))
    return state.unpinned.intersection(
        n.id for n in products if built_stats.work[n.id].depth >= policy.DEEP_SUM
    )


def _with_sums(state: State, oracle: Oracle, products: Names) -> Verdict:
    """On the worst of the user's samples, with no other rounding."""
    problem = oracle.problem
    index = next(index for index in oracle.active if index not in problem.edges)
    outputs = with_fp16_sums(state.built_stats.interpreter, problem.feed(index), products)
    return problem.target.judge([problem.measure(outputs, index)])
