"""Looking inside an engine that misses, and mending it where even FP32 does. Pins cannot help there."""

from collections.abc import Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.common.signature import Tensors
from precbisect.cures.barrier import Barrier
from precbisect.diagnose.engine import trace_engine
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import FP32_NOISE, mild_limit, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.errors import BuildError
from precbisect.graph.ops import Trait
from precbisect.precision.assignment import Assignment
from precbisect.search.costs import groups_by_cost, pin_costs
from precbisect.search.oracles import Moves, Names, Oracles
from precbisect.search.state import State
from precbisect.trials import tasks
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


def check_fp32(state: State, oracles: Oracles, missed: Trial) -> State:
    verdict = oracles.judge.trial(state.all_pinned, "FP32", whole=True).verdict
    if verdict is None or verdict.met:
        return state
    obstacle = note(Event.FP32_ENGINE_MISSES, error=verdict.error, reachable=verdict.worth_offering)
    if verdict.error <= FP32_NOISE:
        state = replace(state, obstacles=(obstacle,)).noting(note(Event.FP32_ONLY_ROUNDS))
        return _drop_pins_if_fp32_misses(state, oracles.judge)
    state = replace(state.with_built_stats(oracles.judge), obstacles=(obstacle,))
    state, marks = inspect_engine(state, oracles, state.all_pinned)
    if marks and oracles.rewrites and (mended := _with_barrier(state, oracles, marks)):
        return replace(mended, obstacles=())
    if not marks:
        state = _try_options(_note_first_divergence(state), oracles.judge)
    return _drop_pins_if_fp32_misses(state, oracles.judge)


def _with_barrier(state: State, oracles: Oracles, marks: list[str]) -> State | None:
    """The first form that mends the fault. Speed has no say, so the outputs change only if they must."""
    oracle, model = oracles.judge, state.built_stats.model
    found = {(node := model.producer[name].id): Finding(node, Fault.BUILDER) for name in marks}
    forms = [
        replace(state, candidate=state.candidate.adding([cure]))
        for cure in Barrier.offer(model, state.built_stats, found)
        if cure.works_on(oracle.environment.route)
    ]

    def mends(form: State) -> bool:
        """If pins are missing too, only the FP32 engine shows it."""
        return any(
            oracle.trial(assignment, "barrier", whole=True).met
            for assignment in (form.assignment, form.all_pinned)
        )

    return next(filter(mends, forms), None)


def _note_first_divergence(state: State) -> State:
    local = state.evidence.on_engine
    errors = {node: severity(local[node.id]) for node in state.built_stats.model.in_order(local)}
    # A small difference early on must not hide a gross one later.
    floor = max(FP32_NOISE, mild_limit(errors.values()))
    if first := next((node for node, error in errors.items() if error > floor), None):
        return state.noting(
            note(Event.FP32_DIVERGES, node=first.id, op_type=first.op_type, error=errors[first])
        )
    return state


def _try_options(state: State, oracle: Oracle) -> State:
    fp32, pool = state.all_pinned, oracle.runner.pool
    remedies = pool.call(tasks.remedies, oracle.problem, None, fp32.options)
    oracle.prefetch(replace(fp32, options=options) for options in list(remedies.values())[: pool.jobs])
    failed: dict[Event, list[str]] = {}
    for label, options in remedies.items():
        trial = oracle.trial(replace(fp32, options=options), label)
        if trial.limit:
            break
        if trial.verdict and trial.met:
            mends = note(Event.OPTION_MENDS, option=label, error=trial.verdict.error)
            state = replace(state, obstacles=(*state.obstacles, mends))
            break
        failed.setdefault(
            Event.OPTIONS_DO_NOT_BUILD if trial.failure else Event.OPTIONS_DO_NOT_MEND, []
        ).append(label)
    return state.noting(*(note(event, options=labels) for event, labels in failed.items()))


def _drop_pins_if_fp32_misses(state: State, oracle: Oracle) -> State:
    """The emulator pins most of a model only to chase a very tight target, which FP32 misses too."""
    findings = state.candidate.findings
    kept = find_hazards(state.stats).nodes | {n for n, f in findings.items() if f.fault is Fault.GIVEN}
    if 2 * len(findings.keys() - kept) <= len(state.stats.model.pinnable - kept):
        return state
    fewer = replace(state, candidate=state.candidate.without(findings.keys() - kept))
    return fewer if oracle.trial(fewer.assignment, "proof", whole=True, always=True).verdict else state


def inspect_engine(state: State, oracles: Oracles, assignment: Assignment) -> tuple[State, list[str]]:
    """Add to the evidence each node's error on the worst sample, and find tensors whose marking mends it."""
    oracle, stats, model = oracles.judge, state.built_stats, state.built_stats.model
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
    except BudgetExceeded:
        return state, []
    except BuildError as error:
        return state.noting(note(Event.NO_ENGINE_TRACE, error=str(error))), []
    on_engine = {name: found.in_range for name, found in errors.local.items()}
    state = replace(state, evidence=replace(state.evidence, on_engine=on_engine))
    marks = _needed_marks(state, oracles, assignment, mending[0]) if mending else []
    if mending and not marks and oracle.budget.stopped_by:
        return state.noting(note(Event.MARKS_NOT_NARROWED)), []
    if not marks:
        return state, []
    beside = {node.id for value in marks for node in (model.producer[value], *model.consumers.get(value, ()))}
    event = Event.MARKS_MEND if marks[1:] else Event.ONE_MARK_MENDS
    state = state.noting(note(event, tensors=marks, node=model.producer[marks[0]].id))
    return replace(state, evidence=replace(state.evidence, beside_marks=Names(beside))), marks


def _needed_marks(state: State, oracles: Oracles, base: Assignment, marked: tuple[str, ...]) -> list[str]:
    model = state.built_stats.model
    parts = groups_by_cost(model, {model.producer[name].id for name in marked}, pin_costs(state.built_stats))
    alike = [[name for name in marked if model.producer[name].id in part] for part in parts]
    # Builders fuse around products, so those are tried first, and together.
    products = [names for names in alike if model.producer[names[0]].has(Trait.PRODUCT)]
    alike = products + [names for names in alike if names not in products]
    moves = Moves(
        "marked tensors",
        list(map(Names, alike)),
        first=len(products or alike),
        group=lambda kept: [names for names in alike if names[0] in kept],
    )
    needed = oracles.find_needed(moves, base, lambda each, names: replace(each, exposed=tuple(sorted(names))))
    return [name for name in marked if name in (needed or ())]
