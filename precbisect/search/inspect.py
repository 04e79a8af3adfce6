"""Looking inside a real engine that misses the target."""

from collections.abc import Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.common.signature import Tensors
from precbisect.diagnose.engine import trace_engine
from precbisect.errors import BuildError
from precbisect.graph.ops import Trait
from precbisect.precision.assignment import Assignment
from precbisect.search import parts
from precbisect.search.asking import Names, Oracles
from precbisect.search.core import Ask
from precbisect.search.costs import by_cost, pin_costs
from precbisect.search.state import State
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Trial


def inspect_engine(state: State, oracles: Oracles, assignment: Assignment) -> tuple[State, list[str]]:
    """Add to the evidence each node's error on the worst sample, and find tensors whose marking mends it."""
    oracle, stats, model = oracles.asked, state.view, state.view.model
    problem, index = oracle.problem, oracle.active[0]
    mending: list[tuple[str, ...]] = []
    # Of a run of calls only the last is traced. That passes by itself, with marks or without.
    is_single_call = index not in problem.edges or problem.edges[index].calls is None

    def expose(marked: tuple[str, ...]) -> Sequence[Tensors]:
        traced = replace(assignment, exposed=marked)
        results = oracle.runner.collect(traced, [index])
        verdict = problem.target.judge([problem.measure(results[0], index)])
        if is_single_call and oracles.answer(Trial(traced, verdict)):
            mending.append(marked)
        return results

    if not stats.peak:
        return state, []
    try:
        errors = trace_engine(stats, [problem.feed(index)], expose, oracle.budget.limits.memory_mib << 20)
    except BuildError as error:
        return state.noting(note(Event.NO_ENGINE_TRACE, error=str(error))), []
    on_engine = {name: found.in_range for name, found in errors.local.items()}
    state = replace(state, evidence=replace(state.evidence, on_engine=on_engine))
    try:
        marks = _narrow(state, oracles, assignment, mending[0]) if mending else []
    except BudgetExceeded:
        return state.noting(note(Event.MARKS_NOT_NARROWED)), []
    if not marks:
        return state, []
    beside = {node.id for value in marks for node in (model.producer[value], *model.consumers.get(value, ()))}
    event = Event.MARKS_MEND if marks[1:] else Event.ONE_MARK_MENDS
    state = state.noting(note(event, tensors=marks, node=model.producer[marks[0]].id))
    return replace(state, evidence=replace(state.evidence, beside_marks=Names(beside))), marks


def _narrow(state: State, oracles: Oracles, assignment: Assignment, marked: tuple[str, ...]) -> list[str]:
    model = state.view.model
    groups = by_cost(model, {model.producer[name].id for name in marked}, pin_costs(state.view))
    alike = [[name for name in marked if model.producer[name].id in group] for group in groups]
    # Builders fuse around products, so those are tried first, and together.
    products = [names for names in alike if model.producer[names[0]].has(Trait.PRODUCT)]
    alike = products + [names for names in alike if names not in products]

    def search(ask: Ask[str]) -> Names | None:
        kept = parts.passing_parts(list(map(Names, alike)), ask, first=len(products or alike))
        return kept and parts.trim([names for names in alike if names[0] in kept], ask)

    needed = oracles.run(
        search, lambda names: replace(assignment, exposed=tuple(sorted(names))), "marked tensors"
    )
    return [name for name in marked if name in (needed or ())]
