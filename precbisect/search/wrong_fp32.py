"""When the all-FP32 engine misses the target too. Pins cannot help then, but other things may."""

import contextlib
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.cures.barrier import Barrier
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import FP32_NOISE, mild_limit, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.search.asking import Oracles
from precbisect.search.inspect import inspect_engine
from precbisect.search.state import State
from precbisect.trials import tasks
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


def check_fp32(state: State, oracles: Oracles, missed: Trial) -> State:
    verdict = oracles.asked.trial(state.all_pinned, "FP32", whole=True).verdict
    if verdict is None or verdict.met:
        return state
    obstacle = note(Event.FP32_ENGINE_MISSES, error=verdict.error, reachable=verdict.worth_offering)
    if verdict.error <= FP32_NOISE:
        state = replace(state, obstacles=(obstacle,)).noting(note(Event.FP32_ONLY_ROUNDS))
        return _without_futile_pins(state, oracles.asked)
    state = replace(state.with_stats(oracles.asked), obstacles=(obstacle,))
    with contextlib.suppress(BudgetExceeded):
        state, marks = inspect_engine(state, oracles, state.all_pinned)
        if marks and oracles.rewrites and (mended := _with_barrier(state, oracles, marks)):
            return replace(mended, obstacles=())
        if not marks:
            state = _locate(state)
            state = _try_options(state, oracles.asked)
    return _without_futile_pins(state, oracles.asked)


def _with_barrier(state: State, oracles: Oracles, marks: list[str]) -> State | None:
    """The first form that mends the fault. Speed has no say, so the outputs change only if they must."""
    oracle, model = oracles.asked, state.view.model
    found = {(node := model.producer[name].id): Finding(node, Fault.BUILDER) for name in marks}
    forms = [
        replace(state, candidate=state.candidate.adding([cure]))
        for cure in Barrier.offer(model, state.view, found)
        if cure.works_on(oracle.environment.route)
    ]

    def mends(form: State) -> bool:
        """If pins are missing too, only the FP32 engine shows it."""
        return any(
            oracle.trial(assignment, "barrier", whole=True).met
            for assignment in (form.assignment, form.all_pinned)
        )

    return next(filter(mends, forms), None)


def _locate(state: State) -> State:
    local = state.evidence.on_engine
    errors = {node: severity(local[node.id]) for node in state.view.model.in_order(local)}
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
        if trial.verdict and trial.met:
            mends = note(Event.OPTION_MENDS, option=label, error=trial.verdict.error)
            state = replace(state, obstacles=(*state.obstacles, mends))
            break
        failed.setdefault(
            Event.OPTIONS_DO_NOT_BUILD if trial.failure else Event.OPTIONS_DO_NOT_MEND, []
        ).append(label)
    return state.noting(*(note(event, options=labels) for event, labels in failed.items()))


def _without_futile_pins(state: State, oracle: Oracle) -> State:
    """The emulator pins most of a model only to chase a very tight target, which FP32 misses too."""
    findings = state.candidate.findings
    kept = find_hazards(state.stats).nodes | {n for n, f in findings.items() if f.fault is Fault.GIVEN}
    if 2 * len(findings.keys() - kept) <= len(state.stats.model.pinnable - kept):
        return state
    fewer = replace(state, candidate=state.candidate.without(findings.keys() - kept))
    with contextlib.suppress(BudgetExceeded):
        return state if oracle.trial(fewer.assignment, "proof", whole=True, always=True).failure else fewer
    return state
