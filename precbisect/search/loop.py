"""Try the candidate, and while it misses, let the next step add the cures that it calls for.

The emulator, one block's engine and the whole engine get the same loop. Their steps differ, because a build
costs far more than a run, and can show faults that the emulator does not have.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from precbisect.common.notes import Event, note
from precbisect.diagnose.diagnosis import as_untried, diagnose_needed, diagnose_ranges
from precbisect.diagnose.findings import Fault
from precbisect.errors import BuildError
from precbisect.search import policy
from precbisect.search.builder_faults import check_fp32
from precbisect.search.costs import pin_costs, total_cost
from precbisect.search.cuts import search_on_cuts
from precbisect.search.known_faults import pin_offsets, pin_precautions, pin_ranges, pin_whole_norms
from precbisect.search.oracles import Oracles, Step
from precbisect.search.refused_pins import make_buildable
from precbisect.search.rewriting import prefer_rewrites
from precbisect.search.sanity_checks import check_reference
from precbisect.search.spread import pin_next_curve_points
from precbisect.search.state import State
from precbisect.search.sums import pin_sums
from precbisect.search.suspects import pin_emulated_suspects, pin_engine_suspects
from precbisect.trials.oracle import Trial


def _on_cuts(state: State, oracles: Oracles, missed: Trial) -> State:
    return search_on_cuts(partial(search, ON_CUT), state, oracles, missed)


def _reserving_fp32_build(step: Step, state: State, oracles: Oracles, missed: Trial) -> State:
    """A step that may find nothing leaves a build for the FP32 engine, which is the answer of last resort."""
    with oracles.judge.budget.reserving(builds=1):
        return step(state, oracles, missed)


# What costs the fewest trials comes first.
ON_EMULATOR: tuple[Step, ...] = (pin_ranges, pin_offsets, check_reference, pin_emulated_suspects)
ON_CUT: tuple[Step, ...] = (check_fp32, pin_engine_suspects)
ON_ENGINE: tuple[Step, ...] = (
    make_buildable,
    pin_whole_norms,
    partial(_reserving_fp32_build, _on_cuts),
    partial(_reserving_fp32_build, pin_next_curve_points),
    partial(_reserving_fp32_build, pin_sums),
    *ON_CUT,
)


def search(steps: Sequence[Step], state: State, oracles: Oracles, missed: Trial) -> State:
    """`missed` is the trial of the state's candidate. The result may still miss the target.

    This is where a spent budget ends the search. Within a step, it only leaves each trial unresolved.
    """
    start, oracle = state, oracles.judge
    for step in steps:
        # The first step on the emulator needs no trial, so it is taken whatever the limits.
        if missed.met or state.obstacles or not (step is steps[0] or oracle.budget.allows_trial()):
            break
        oracle.put_worst_first(missed.assignment)
        cured = step(state, oracles, missed)
        is_new = cured.assignment != missed.assignment
        trial = oracle.trial(cured.assignment, "cures", whole=oracle.runner.builds) if is_new else missed
        if trial.limit:
            # On the emulator the proof is still to come, so even an untried cure is worth handing on.
            state = cured if oracle.budget.has_room and not oracle.runner.builds else state
            break
        state, missed = cured, trial
    if not missed.met:
        # Where the error is mild, a narrow pass is as likely to be luck.
        is_mild = not oracle.runner.builds and missed.verdict and missed.verdict.error < policy.SPREAD_ERROR
        state = _cheapest_that_passed(state, oracles, policy.SPREAD_MARGIN if is_mild else 1.0)
    return _noting_fp32_passes(start, state, oracles)


def choose_cures(state: State, emulator: Oracles) -> State:
    """First pins, which name the culprits, then rewrites that can take their place, then precautions."""
    oracle = emulator.judge
    # The user's rewrites, and those for a builder's fault, were not the emulator's to choose.
    own = [r for r in state.candidate.rewrites if r.finding.fault not in (Fault.GIVEN, Fault.BUILDER)]
    state = replace(state, candidate=state.candidate.undoing(own))
    first = oracle.trial(state.assignment, "given pins", always=True)
    if first.met and state.has_cures_from_plan:
        # A plan that holds stays as it is, and so its proofs from other GPUs do too.
        return state
    if first.met and (guarded := pin_ranges(state, emulator, first)).assignment != state.assignment:
        # The samples may pass by luck: an overflow can hide in a small part, or begin just beyond them.
        state = guarded if oracle.trial(guarded.assignment, "cures").met else state
    state = search(ON_EMULATOR, state, emulator, first)
    if not state.passes(oracle):
        return state
    if emulator.rewrites and state.stats.peak:
        state = prefer_rewrites(state, emulator)
    return pin_precautions(state, emulator)


def prove(state: State, oracles: Oracles) -> State:
    """Build the candidate, and go on searching on the engine if it misses."""
    first = oracles.judge.trial(state.assignment, "proof", whole=True, always=True)
    if first.limit:
        return replace(state, unproved=note(Event.OUT_OF_TIME, limit=first.limit))
    # A crash may not come again, and this is the one build that cannot be done without.
    if first.failure and not (again := oracles.judge.trial(state.assignment, "proof", whole=True)).limit:
        first = again
    state = search(ON_ENGINE, state, oracles, first)
    if first.failure and state.assignment == first.assignment:
        limit = oracles.judge.budget.stopped_by
        when = f" within --max-{limit.unit}s {limit.value:g}" if limit else ""
        name = state.stats.model.identity.name
        raise BuildError(f"No engine could be built for '{name}'{when}. {first.failure}")
    return state


def _cheapest_that_passed(state: State, oracles: Oracles, goal: float) -> State:
    """A limit or failed builds may end a search whose only passes were on the way to a smaller plan."""
    model, assignment, costs = state.stats.model, state.assignment, pin_costs(state.stats)
    passed = [
        trial
        for trial in oracles.judge.passed()
        if trial.assignment.pins >= assignment.pins
        and replace(trial.assignment, pins=assignment.pins) == assignment
    ]
    if not passed:
        return state

    def price(trial: Trial) -> tuple[bool, float]:
        is_fp32 = trial.assignment.pins >= model.pinnable & model.live or oracles.passed_in_fp32(trial)
        return is_fp32, total_cost(costs, trial.assignment.pins)

    best = min([trial for trial in passed if trial.ratio <= goal] or passed, key=price)
    extra, ranges = best.assignment.pins - assignment.pins, diagnose_ranges(state.stats)
    found = as_untried(diagnose_needed(state.stats, extra - ranges.keys(), {}, state.evidence))
    state = replace(state, obstacles=()).pinning({name: ranges.get(name) or found[name] for name in extra})
    is_explained = oracles.judge.budget.stopped_by or oracles.passed_in_fp32(best)
    return state.noting(note(Event.NOT_NARROWED)) if extra and not is_explained else state


def _noting_fp32_passes(start: State, state: State, oracles: Oracles) -> State:
    """Name the smallest addition that the builder answered with an FP32 engine."""
    added = (
        t
        for t in oracles.judge.passed()
        if t.assignment.pins > start.assignment.pins and not t.assignment.exposed
    )
    assignments = [trial.assignment for trial in added if oracles.passed_in_fp32(trial)]
    if not assignments:
        return state
    least = min((assignment.pins - start.assignment.pins for assignment in assignments), key=len)
    event = Event.FP32_PASS_DELIVERED if state.assignment in assignments else Event.FP32_PASS_IGNORED
    return state.noting(note(event, nodes=[node.id for node in state.stats.model.in_order(least)]))
