"""Pins for products whose kernels may sum in FP16.

Marking tensors would show that in nearly every deep product, harmful or not. So the emulator says where such
noise would harm the outputs most for the least cost, and builds say whether it was that.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from precbisect.common.spelling import counted
from precbisect.cures.pin import Pin
from precbisect.diagnose.accumulation import deep_products, with_fp16_sums
from precbisect.diagnose.costs import groups_by_cost, pin_costs, total_cost, work_of
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import severity
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves
from precbisect.targets import Verdict

# Before any build, a product is pinned if its FP16 sums alone would use this share of the allowance:
# engines have erred three times as much as was emulated. Such pins may take the second share of the work.
_HARMFUL_SHARE, _MOST_WORK = 0.2, 0.05


def pin_sums(at: Attempt) -> Iterator[Pin]:
    if not (at.trial.verdict and at.state.stats.peak) or at.oracles.exceeds_rounding_error(at.trial):
        return
    model, costs, deep = at.stats.model, pin_costs(at.stats), deep_products(at.stats) & at.unpinned
    at.judge.budget.progress(f"Emulating FP16 sums in {counted(len(deep), 'deep product')}")
    found = {n: Finding(n, Fault.ACCUMULATION, numbers={"depth": at.stats.work[n].depth}) for n in deep}
    base, index, is_coarse = at.assignment, at.judge.active[0], at.judge.problem.target.is_coarse
    effects = {place: _with_sums(at, place, index) for place in groups_by_cost(model, deep, costs)}
    rounding = at.oracles.emulator.check(base, [index], "strict typing").error
    unexplained = max(at.judge.verdict(base, [index]).error ** 2 - rounding**2, 0)
    # The sums are believed if they give half of the error that rounding leaves unexplained.
    if math.hypot(*(severity(each.error) for each in effects.values())) < math.sqrt(unexplained) / 2:
        return

    def harm(verdict: Verdict) -> float:
        """The check that missed may be a guard, or on an edge sample, which the error does not show."""
        return severity(max(verdict.error if is_coarse else verdict.ratio, verdict.edge_ratio))

    moves = [
        Move.pinning(place, found, harm(effect) ** 2, total_cost(costs, place))
        for place, effect in effects.items()
    ]
    needed = at.needed(Moves("FP16 sums", moves, group=at.by_place(list(model.nodes))))
    if after := needed and at.trial_with(needed, "FP16 sums").verdict:
        errors = {"engine_error_before": at.trial.verdict.error, "engine_error_after": after.error}
        yield from (Pin(replace(pin.finding, numbers={**pin.finding.numbers, **errors})) for pin in needed)


def may_pin_sums(at: Attempt) -> bool:
    # A plan for spread error has its margin already, and there every change looks harmful.
    is_risky = at.judge.verdict(at.assignment).risk > 1
    return is_risky and not (at.judge.problem.target.is_coarse or at.state.curve)


def pin_sums_as_precaution(at: Attempt) -> Iterator[Pin]:
    """Pin the few cheap products whose sums alone would do harm."""
    if not may_pin_sums(at):
        return
    stats, uses = at.state.stats, dict[str, float]()
    model, costs, room = stats.model, pin_costs(stats), _MOST_WORK * sum(work_of(stats).values())
    pending = [
        [node.id for node in model.in_order(place) if costs[node.id] <= room]
        for place in groups_by_cost(model, deep_products(stats) & at.unpinned, costs)
    ]
    index = next(index for index in at.judge.active if index not in at.judge.problem.edges)
    if not at.oracles.with_sums:
        at.judge.budget.progress("Emulating FP16 sums")
    while pending and not at.judge.budget.limit_reached(builds=False):
        if (names := pending.pop()) and (use := _with_sums(at, names, index).ratio) > _HARMFUL_SHARE:
            if names[1:]:
                pending += [names[len(names) // 2 :], names[: len(names) // 2]]
            else:
                uses[names[0]] = use
    for name in sorted(uses, key=lambda name: -(uses[name] ** 2) / costs[name]):
        if costs[name] <= room:
            room -= costs[name]
            numbers = {"depth": stats.work[name].depth, "allowance_used": uses[name]}
            yield Pin(Finding(name, Fault.ACCUMULATION, Link.PRECAUTION, numbers=numbers))


def _with_sums(at: Attempt, products: Iterable[str], index: int) -> Verdict:
    """On one sample, with no other rounding."""
    problem, known, names = at.judge.problem, at.oracles.with_sums, frozenset(products)
    if (names, index) not in known:
        run = partial(with_fp16_sums, at.state.stats.interpreter, products=names)
        known[names, index] = problem.target.judge([problem.measure_run(run, index)])
    return known[names, index]
