"""Try the candidate, and while it misses, let the next step add the cures that it calls for.

The emulator, one block's engine and the whole engine get the same loop. Their steps differ, because a build
costs far more than a run, and can show faults that the emulator does not have.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from precbisect.common.notes import Event, Note, note
from precbisect.cures.pin import Pin
from precbisect.diagnose.costs import pin_costs, total_cost
from precbisect.diagnose.diagnosis import as_untried, diagnose_needed, diagnose_ranges
from precbisect.diagnose.findings import Fault
from precbisect.errors import BuildError
from precbisect.search import policy
from precbisect.search.attempt import Attempt, Step
from precbisect.search.builder_faults import check_fp32
from precbisect.search.cuts import search_on_cuts
from precbisect.search.int8 import lift_engine_suspects
from precbisect.search.known_faults import (
    make_buildable,
    pin_offsets,
    pin_precautions,
    pin_ranges,
    pin_whole_norms,
)
from precbisect.search.oracles import Oracles
from precbisect.search.rewriting import prefer_rewrites
from precbisect.search.spread import take_next_curve_points
from precbisect.search.state import State, Update
from precbisect.search.sums import pin_sums
from precbisect.search.suspects import pin_emulated_suspects, pin_engine_suspects
from precbisect.trials.oracle import Trial
from precbisect.trials.sanity_checks import check_reference


def _reserving_fp32_build(step: Step, at: Attempt) -> list[Update]:
    """A step that may find nothing leaves a build for the FP32 engine, which is the answer of last resort."""
    with at.judge.budget.reserving(builds=1):
        return list(step(at))


# What costs the fewest trials comes first.
ON_EMULATOR: tuple[Step, ...] = (
    pin_ranges,
    pin_offsets,
    lambda at: check_reference(at.state.stats, at.judge),
    pin_emulated_suspects,
)
ON_CUT: tuple[Step, ...] = (check_fp32, pin_engine_suspects)
ON_ENGINE: tuple[Step, ...] = (
    make_buildable,
    pin_whole_norms,
    partial(_reserving_fp32_build, partial(search_on_cuts, lambda cut: search(ON_CUT, cut))),
    partial(_reserving_fp32_build, take_next_curve_points),
    partial(_reserving_fp32_build, pin_sums),
    *ON_CUT,
)
# The FP16 plan has passed, so these never need go beyond it.
FOR_INT8: tuple[Step, ...] = (take_next_curve_points, lift_engine_suspects)


def search(steps: Sequence[Step], start: Attempt) -> State:
    """The result may still miss the target.

    This is where a spent budget ends the search. Within a step, it only leaves each trial unresolved.
    """
    at, oracle, builds = start, start.judge, start.judge.runner.builds
    for step in steps:
        # The first step on the emulator needs no trial, so it is taken whatever the limits.
        if at.trial.met or at.state.obstacles or not (step is steps[0] or oracle.budget.allows_trial()):
            break
        oracle.put_worst_first(at.assignment)
        cured = at.state.after(step(at))
        is_new = cured.assignment != at.assignment
        trial = oracle.trial(cured.assignment, "cures", whole=builds) if is_new else at.trial
        if trial.limit:
            # On the emulator the proof is still to come, so even an untried cure is worth handing on.
            at = replace(at, state=cured) if oracle.budget.has_room and not builds else at
            break
        at = replace(at, state=cured, trial=trial)
    state = at.state if at.trial.met else _cheapest_that_passed(at)
    return state.after(_about_fp32_passes(start, state))


def choose_cures(state: State, emulator: Oracles) -> State:
    """First pins, which name the culprits, then rewrites that can take their place, then precautions."""
    # The user's rewrites, and those for a builder's fault, were not the emulator's to choose.
    own = [r for r in state.candidate.rewrites if r.finding.fault not in (Fault.GIVEN, Fault.BUILDER)]
    state = state.after([state.candidate.undoing(own)])
    at = Attempt(state, emulator, emulator.judge.trial(state.assignment, "given pins", always=True))
    if at.trial.met and state.candidate.is_from_plan:
        # A plan that holds stays as it is, and so its proofs from other GPUs do too.
        return state
    # The samples may pass by luck: an overflow can hide in a small part, or begin just beyond them.
    if at.trial.met and (pins := pin_ranges(at)) and at.trial_with(pins, "cures").met:
        at = replace(at, state=state.after(pins))
    state = search(ON_EMULATOR, at)
    for step in (prefer_rewrites, pin_precautions) if emulator.judge.has_passed(state.assignment) else ():
        state = state.after(step(passing(state, emulator)))
    return state


def add_if_harmless(steps: Iterable[Step], state: State, emulator: Oracles) -> State:
    """For pins that the samples did not ask for: more pins can be worse, on the edge samples too."""
    for step in steps:
        pinned = state.after(step(passing(state, emulator)))
        if (
            pinned.assignment != state.assignment
            and emulator.judge.trial(pinned.assignment, "precautions").met
        ):
            state = state if emulator.judge.edge_misses(pinned.assignment) else pinned
    return state


def passing(state: State, emulator: Oracles) -> Attempt:
    return Attempt(state, emulator, Trial(state.assignment, emulator.judge.verdict(state.assignment)))


def prove(state: State, oracles: Oracles) -> State:
    """Build the candidate, and go on searching on the engine if it misses."""
    first = oracles.judge.trial(state.assignment, "proof", whole=True, always=True)
    if first.limit:
        return replace(state, unproved=note(Event.OUT_OF_TIME, limit=first.limit))
    # A crash may not come again, and this is the one build that cannot be done without.
    if first.failure and not (again := oracles.judge.trial(state.assignment, "proof", whole=True)).limit:
        first = again
    state = search(ON_ENGINE, Attempt(state, oracles, first))
    if first.failure and state.assignment == first.assignment:
        limit = oracles.judge.budget.stopped_by
        when = f" within --max-{limit.unit}s {limit.value:g}" if limit else ""
        name = state.stats.model.identity.name
        raise BuildError(f"No engine could be built for '{name}'{when}. {first.failure}")
    return state


def _cheapest_that_passed(at: Attempt) -> State:
    """A limit or failed builds may end a search whose only passes were on the way to a smaller plan."""
    state, base, costs = at.state, at.assignment, pin_costs(at.state.stats)
    passed = [
        t for t in at.judge.passed() if replace(t.assignment, pins=t.assignment.pins & base.pins) == base
    ]
    if not passed:
        return state

    def price(trial: Trial) -> tuple[bool, float]:
        model, pins = state.stats.model, trial.assignment.pins
        return pins >= model.pinnable & model.live or at.oracles.passed_in_fp32(trial), total_cost(
            costs, pins
        )

    # Where the error is mild, a narrow pass is as likely to be luck.
    is_mild = not at.judge.runner.builds and at.trial.verdict and at.trial.verdict.error < policy.SPREAD_ERROR
    goal = policy.SPREAD_MARGIN if is_mild else 1.0
    best = min([trial for trial in passed if trial.ratio <= goal] or passed, key=price)
    extra, ranges = best.assignment.pins - base.pins, diagnose_ranges(state.stats)
    found = as_untried(diagnose_needed(state.stats, extra - ranges.keys(), {}, state.evidence))
    state = replace(state, obstacles=()).after(Pin(ranges.get(name) or found[name]) for name in sorted(extra))
    is_explained = at.judge.budget.stopped_by or at.oracles.passed_in_fp32(best)
    return state.after([note(Event.NOT_NARROWED)]) if extra and not is_explained else state


def _about_fp32_passes(start: Attempt, end: State) -> Iterator[Note]:
    """Name the smallest addition that the builder answered with an FP32 engine."""
    given = start.assignment.pins
    added = (t for t in start.judge.passed() if t.assignment.pins > given and not t.assignment.exposed)
    if assignments := [trial.assignment for trial in added if start.oracles.passed_in_fp32(trial)]:
        least = min((assignment.pins - given for assignment in assignments), key=len)
        event = Event.FP32_PASS_DELIVERED if end.assignment in assignments else Event.FP32_PASS_IGNORED
        yield note(event, nodes=[node.id for node in end.stats.model.in_order(least)])
