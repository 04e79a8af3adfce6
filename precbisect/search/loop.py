"""The search: try the candidate, and while it misses, let the next step add the cures that it calls for.

The emulator and an engine get the same loop. Their steps differ, because an engine's trial costs a build and
can show faults that the emulator does not have.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from precbisect.common.notes import Event, note
from precbisect.common.signature import Array
from precbisect.diagnose.diagnosis import as_untried, diagnose_needed, diagnose_ranges
from precbisect.diagnose.facts import diagnose_facts
from precbisect.diagnose.findings import Fault, Link
from precbisect.diagnose.precautions import diagnose_masks, diagnose_unreached
from precbisect.errors import BuildError
from precbisect.precision.typing_rules import as_authored
from precbisect.search import accumulation, bisection, cuts, direct, policy, sanity_checks, wrong_fp32
from precbisect.search.asking import Oracles
from precbisect.search.costs import pin_costs, total_cost
from precbisect.search.rewriting import prefer_rewrites, undo_rewrites_for_speed
from precbisect.search.state import State
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Trial

# Takes a state whose candidate has missed, and that trial.
Step = Callable[[State, Oracles, Trial], State]

# Rewrites for these were not the emulator's to choose.
_SETTLED = (Fault.GIVEN, Fault.BUILDER)

# The precautions that go when the user turns off this kind of edge sample.
_KINDS = {Fault.GUARD: "zeros", Fault.EXPONENTIAL: "amplitudes", Fault.PHASE: "positions"}

ON_EMULATOR: tuple[Step, ...] = (
    undo_rewrites_for_speed,
    direct.pin_ranges,
    direct.pin_offsets,
    sanity_checks.check_reference,
    bisection.by_nodes,
)
ON_CUT: tuple[Step, ...] = (wrong_fp32.check_fp32, bisection.by_parts)


def _on_cuts(state: State, oracles: Oracles, missed: Trial) -> State:
    return cuts.search_on_cuts(
        lambda start, on_cut, trial: search(start, on_cut, ON_CUT, trial), state, oracles, missed
    )


def _guess(step: Step, state: State, oracles: Oracles, missed: Trial) -> State:
    """A guess leaves a build for the FP32 engine, which is the answer if no other is found."""
    with oracles.asked.budget.reserving(builds=1), contextlib.suppress(BudgetExceeded):
        return step(state, oracles, missed)
    return state


# What costs the fewest builds comes first.
ON_ENGINE: tuple[Step, ...] = (
    undo_rewrites_for_speed,
    direct.make_buildable,
    direct.pin_whole_norms,
    partial(_guess, _on_cuts),
    partial(_guess, accumulation.pin_accumulators),
    *ON_CUT,
)


def search(state: State, oracles: Oracles, steps: Sequence[Step], missed: Trial) -> State:
    """`missed` is the trial of the state's candidate. The result may still miss the target."""
    start = tried = state
    with contextlib.suppress(BudgetExceeded):
        for step in steps:
            if missed.met or state.obstacles:
                break
            state = step(state, oracles, missed)
            if state.assignment == missed.assignment:
                tried = state
            else:
                missed = oracles.asked.trial(state.assignment, "cures", whole=oracles.asked.runner.builds)
            tried = state
    # On the emulator the proof is still to come, so even an untried guess is worth handing on.
    state = state if oracles.asked.budget.has_room and not oracles.asked.runner.builds else tried
    if not missed.met:
        state = _cheapest_that_passed(state, oracles)
    return _noting_fp32_passes(start, state, oracles)


def choose_cures(state: State, emulator: Oracles) -> State:
    """Think on the emulator: first pins, which name the culprits, then rewrites that can take their place."""
    found_here = [each for each in state.candidate.rewrites if each.finding.fault not in _SETTLED]
    state = replace(state, candidate=state.candidate.undoing(found_here))
    first = emulator.asked.trial(state.assignment, "given pins", always=True)
    if first.met and state.is_planned:
        # A plan that holds stays as it is, and so its proofs from other GPUs do too.
        return state
    if first.met:
        state, first = direct.pin_headroom(state, emulator, first)
    state = search(state, emulator, ON_EMULATOR, first)
    if (verdict := emulator.asked.measured(state.assignment)) and verdict.met:
        if emulator.rewrites and state.stats.peak:
            state = prefer_rewrites(state, emulator)
        state = _with_precautions(state, emulator)
    return state


def _with_precautions(state: State, emulator: Oracles) -> State:
    """Pin against the faults that the samples do not show, where no rewrite has seen to them."""
    stats, problem = state.stats, emulator.asked.problem
    covered = state.assignment.pins.union(
        as_authored(stats.model, state.assignment.typing_rules),
        *(each.fallback for each in state.candidate.rewrites),
    )
    outputs = problem.references[: min(len(problem.given), policy.CLOSER_LOOKS)]
    scores = [name for name in outputs[0] if all(_are_scores(each[name]) for each in outputs)]
    risks = diagnose_facts(stats, problem.state, scores)
    facts = {name: f for name, f in risks.items() if _KINDS.get(f.fault) in (None, *problem.edge_kinds)}
    found = {**facts, **diagnose_masks(stats), **diagnose_unreached(stats)}
    # What the samples show at an output may be the reason for a pin that bisection could not explain.
    shown = {name for name, f in facts.items() if f.fault in (Fault.SATURATED, Fault.BIAS)}
    unclear = {
        n for n in state.assignment.pins & shown if state.candidate.findings[n].fault is Fault.UNEXPLAINED
    }
    state = state.pinning({n: replace(facts[n], link=Link.SOURCE, source=None) for n in sorted(unclear)})
    careful = state.pinning({name: finding for name, finding in found.items() if name not in covered})
    with contextlib.suppress(BudgetExceeded):
        if (
            careful.assignment != state.assignment
            and emulator.asked.trial(careful.assignment, "precautions").met
        ):
            return careful
    return state


def _are_scores(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(((values >= 0) & (values <= 1)).all())


def prove(state: State, oracles: Oracles) -> State:
    """Build the candidate, and go on searching on the engine if it misses."""
    first = oracles.asked.trial(state.assignment, "proof", whole=True, always=True)
    if first.failure:
        # A crash may not come again, and this is the one build that cannot be done without.
        with contextlib.suppress(BudgetExceeded):
            first = oracles.asked.trial(state.assignment, "proof", whole=True)
    state = search(state, oracles, ON_ENGINE, first)
    if first.failure and state.assignment == first.assignment:
        raise BuildError(f"No engine could be built for '{state.stats.model.identity.name}'. {first.failure}")
    return state


def _cheapest_that_passed(state: State, oracles: Oracles) -> State:
    """A limit or failed builds may end a search whose only passes were on the way to a smaller plan."""
    model, assignment, costs = state.stats.model, state.assignment, pin_costs(state.stats)
    passed = [
        trial
        for trial in oracles.asked.passed()
        if trial.assignment.pins >= assignment.pins
        and replace(trial.assignment, pins=assignment.pins) == assignment
    ]
    if not passed:
        return state

    def price(trial: Trial) -> tuple[bool, float]:
        is_fp32 = trial.assignment.pins >= model.pinnable & model.live or oracles.passed_in_fp32(trial)
        return is_fp32, total_cost(costs, trial.assignment.pins)

    best = min(passed, key=price)
    extra, ranges = best.assignment.pins - assignment.pins, diagnose_ranges(state.stats)
    found = as_untried(diagnose_needed(state.stats, extra - ranges.keys(), {}, state.evidence))
    state = replace(state, obstacles=()).pinning({name: ranges.get(name) or found[name] for name in extra})
    is_explained = oracles.asked.budget.stopped_by or oracles.passed_in_fp32(best)
    return state.noting(note(Event.NOT_NARROWED)) if extra and not is_explained else state


def _noting_fp32_passes(start: State, state: State, oracles: Oracles) -> State:
    """Name the smallest addition that the builder answered with an FP32 engine."""
    added = (
        t
        for t in oracles.asked.passed()
        if t.assignment.pins > start.assignment.pins and not t.assignment.exposed
    )
    assignments = [trial.assignment for trial in added if oracles.passed_in_fp32(trial)]
    if not assignments:
        return state
    least = min((assignment.pins - start.assignment.pins for assignment in assignments), key=len)
    event = Event.FP32_PASS_DELIVERED if state.assignment in assignments else Event.FP32_PASS_IGNORED
    return state.noting(note(event, nodes=[node.id for node in state.stats.model.in_order(least)]))
