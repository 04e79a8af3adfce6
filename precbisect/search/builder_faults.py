"""Looking inside an engine that misses, and mending it where even FP32 does. Pins cannot help there."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from precbisect.common.notes import Event, Note, note
from precbisect.common.signature import Tensors
from precbisect.cures.barrier import Barrier
from precbisect.cures.candidate import with_cures
from precbisect.cures.mark import Mark
from precbisect.diagnose.costs import groups_by_cost, pin_costs
from precbisect.diagnose.diagnosis import Evidence
from precbisect.diagnose.engine import trace_engine
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import FP32_NOISE, mild_limit, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.errors import BuildError
from precbisect.graph.ops import Trait
from precbisect.precision.assignment import Assignment
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves, Names
from precbisect.search.state import Update
from precbisect.trials import tasks
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


class Inspection(NamedTuple):
    # With each node's error on the engine.
    evidence: Evidence
    # The tensors whose marking as outputs mends the engine.
    marks: Sequence[Mark] = ()
    notes: Sequence[Note] = ()


def check_fp32(at: Attempt) -> Iterator[Update]:
    verdict = at.judge.trial(at.all_pinned, "FP32", whole=True).verdict
    if verdict is None or verdict.met:
        return
    notes = [note(Event.FP32_ONLY_ROUNDS)]
    if verdict.error > FP32_NOISE:
        evidence, marks, seen = inspect_engine(at, at.all_pinned)
        yield evidence
        yield from seen
        if marks and at.oracles.rewrites and (barrier := _mending_barrier(at, marks)):
            yield barrier
            return
        notes = [] if marks else [*_first_divergence(at, evidence), *_try_options(at.judge, at.all_pinned)]
    yield from (note(Event.FP32_ENGINE_MISSES, error=verdict.error, reachable=verdict.worth_offering), *notes)
    # The emulator pins most of a model only to chase a very tight target, which FP32 misses too.
    stats, findings = at.state.stats, at.state.candidate.findings
    kept = find_hazards(stats).nodes | {name for name, f in findings.items() if f.fault is Fault.GIVEN}
    if 2 * len(findings.keys() - kept) > len(stats.model.pinnable - kept):
        fewer = at.state.candidate.without(findings.keys() - kept)
        if at.judge.trial(fewer.assignment, "proof", whole=True, always=True).verdict:
            yield fewer


def _mending_barrier(at: Attempt, marks: Sequence[Mark]) -> Barrier | None:
    """The first form that mends the fault. Speed has no say, so the outputs change only if they must."""
    for barrier in Barrier.offer(at.stats.model, at.stats, {m.finding.node: m.finding for m in marks}):
        # If pins are missing too, only the FP32 engine shows that it does.
        bases = (at.assignment, at.all_pinned) if barrier.works_on(at.judge.environment.route) else ()
        if any(at.judge.trial(with_cures(base, [barrier]), "barrier", whole=True).met for base in bases):
            return barrier
    return None


def _first_divergence(at: Attempt, evidence: Evidence) -> Iterator[Note]:
    errors = {n: severity(evidence.on_engine[n.id]) for n in at.stats.model.in_order(evidence.on_engine)}
    # A small difference early on must not hide a gross one later.
    floor = max(FP32_NOISE, mild_limit(errors.values()))
    if first := next((node for node, error in errors.items() if error > floor), None):
        yield note(Event.FP32_DIVERGES, node=first.id, op_type=first.op_type, error=errors[first])


def _try_options(oracle: Oracle, fp32: Assignment) -> Iterator[Note]:
    pool, failed = oracle.runner.pool, dict[Event, list[str]]()
    remedies = pool.call(tasks.remedies, oracle.problem, None, fp32.options)
    oracle.prefetch(replace(fp32, options=options) for options in list(remedies.values())[: pool.jobs])
    for label, options in remedies.items():
        trial = oracle.trial(replace(fp32, options=options), label)
        if trial.verdict and trial.met:
            yield note(Event.OPTION_MENDS, option=label, error=trial.verdict.error)
        if trial.met or trial.limit:
            break
        event = Event.OPTIONS_DO_NOT_BUILD if trial.failure else Event.OPTIONS_DO_NOT_MEND
        failed.setdefault(event, []).append(label)
    yield from (note(event, options=labels) for event, labels in failed.items())


def inspect_engine(at: Attempt, assignment: Assignment) -> Inspection:
    """On the worst sample."""
    oracle, model, evidence = at.judge, at.stats.model, at.state.evidence
    problem, index, mending = oracle.problem, oracle.active[0], list[tuple[str, ...]]()
    # Of a run of calls only the last is traced. That passes by itself, with marks or without.
    is_single_call = problem.calls_of(index) is None

    def expose(marked: tuple[str, ...]) -> Sequence[Tensors]:
        traced = replace(assignment, exposed=marked)
        results = oracle.runner.collect(traced, [index])
        verdict = problem.target.judge([problem.measure(results[0], index)])
        if is_single_call and at.oracles.answer(Trial(traced, verdict)):
            mending.append(marked)
        return results

    if not at.stats.peak:
        return Inspection(evidence)
    try:
        errors = trace_engine(at.stats, [problem.feed(index)], expose, oracle.budget.limits.memory_mib << 20)
    except BudgetExceeded:
        return Inspection(evidence)
    except BuildError as error:
        return Inspection(evidence, notes=[note(Event.NO_ENGINE_TRACE, error=str(error))])
    evidence = replace(evidence, on_engine={name: found.in_range for name, found in errors.local.items()})
    if not (marks := _needed_marks(at, assignment, mending[0]) if mending else []):
        is_cut_short = bool(mending and oracle.budget.stopped_by)
        return Inspection(evidence, notes=[note(Event.MARKS_NOT_NARROWED)] * is_cut_short)
    tensors = [mark.tensor for mark in marks]
    beside = Names(
        n.id for value in tensors for n in (model.producer[value], *model.consumers.get(value, ()))
    )
    seen = note(
        Event.MARKS_MEND if marks[1:] else Event.ONE_MARK_MENDS, tensors=tensors, node=marks[0].finding.node
    )
    return Inspection(replace(evidence, beside_marks=beside), marks, [seen])


def _needed_marks(at: Attempt, base: Assignment, tensors: tuple[str, ...]) -> list[Mark]:
    model = at.stats.model
    marks = {name: Mark(Finding(model.producer[name].id, Fault.BUILDER), name) for name in tensors}
    places = groups_by_cost(model, {mark.finding.node for mark in marks.values()}, pin_costs(at.stats))
    alike = [[name for name in tensors if marks[name].finding.node in place] for place in places]
    # Builders fuse around products, so those are tried first, and together.
    products = [names for names in alike if model.producer[names[0]].has(Trait.PRODUCT)]
    alike = products + [names for names in alike if names not in products]
    moves = Moves(
        "marked tensors",
        [Move({name: marks[name] for name in names}) for names in alike],
        first=len(products or alike),
        group=lambda kept: [names for names in alike if names[0] in kept],
    )
    needed = at.oracles.find_needed(moves, base)
    return [mark for mark in marks.values() if mark in needed]
