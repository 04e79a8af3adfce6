"""An engine that misses by a little may have a kernel that sums in FP16.

Marking tensors would show that in nearly every deep product, harmful or not. So the emulator says where such
noise would harm the outputs most for the least cost, and builds say whether it was that.
"""

import math
from dataclasses import replace

from precbisect.graph.ops import Trait
from precbisect.search import parts, policy
from precbisect.search.asking import Names, Oracles
from precbisect.search.bisection import eligible
from precbisect.search.core import Ask
from precbisect.search.costs import by_cost, pin_costs, total_cost
from precbisect.search.state import State
from precbisect.spelling import counted
from precbisect.trace.accumulation import with_fp16_sums
from precbisect.trace.findings import Fault, Finding
from precbisect.trace.measures import severity
from precbisect.trials.mix import Mix
from precbisect.trials.oracle import Trial


def pin_accumulators(state: State, oracles: Oracles, missed: Trial) -> State:
    oracle, problem = oracles.asked, oracles.asked.problem
    if not (missed.verdict and state.survey.peak) or oracles.is_gross(missed):
        return state
    state = state.surveyed(oracle)
    view, index, costs = state.view, oracle.active[0], pin_costs(state.view)
    products = (node for node in view.model.graph.nodes if node.has(Trait.PRODUCT))
    deep = {node.id for node in products if view.work[node.id].depth >= policy.DEEP_SUM} & eligible(state)

    def harm(part: Names) -> float:
        outputs = with_fp16_sums(view.interpreter, problem.feed(index), part)
        return severity(problem.target.judge([problem.measure(outputs, index)]).error)

    oracle.budget.progress(f"Emulating FP16 sums in {counted(len(deep), 'deep product')}")
    harms = {part: harm(part) for part in by_cost(view.model, deep, costs)}
    rounding, before = oracles.strict.verdict(state.mix).error, missed.verdict.error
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

    def pinning(extra: Names) -> Mix:
        return replace(state.mix, pins=state.mix.pins | extra)

    if not (needed := oracles.run(search, pinning, "FP16 sums")):
        return state
    errors = {"engine_error_before": before, "engine_error_after": oracle.verdict(pinning(needed)).error}
    return state.pinning(
        {
            n: Finding(n, Fault.ACCUMULATION, numbers={"depth": view.work[n].depth, **errors})
            for n in sorted(needed)
        }
    )
