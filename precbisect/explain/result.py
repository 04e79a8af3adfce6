"""From a search's outcome to what people read, and to the plan."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from precbisect.backends.emulator.backend import EMULATED
from precbisect.diagnose.costs import work_of
from precbisect.diagnose.table import build_trace
from precbisect.explain import beyond, int8, notes, remaining, verdict, warnings
from precbisect.explain.advice import advise
from precbisect.explain.culprits import instances_of
from precbisect.explain.gains import figures_of, gains_of
from precbisect.explain.groups import group_instances
from precbisect.explain.rewrites import in_words, records_of
from precbisect.graph.interface import dynamic_inputs
from precbisect.graph.model import Model
from precbisect.graph.structure import structure_of
from precbisect.plan.schema import FORMAT_VERSION, Culprit, Plan, Proof, pins_digest
from precbisect.precision.typing_rules import Typing
from precbisect.results.records import CurvePoint, SearchResult, Trace
from precbisect.search.outcome import Outcome
from precbisect.search.state import Tradeoff
from precbisect.trials.proofs import proof_of, with_earlier


def explain(outcome: Outcome, earlier: Plan | None, input_warnings: Sequence[str]) -> SearchResult:
    """`earlier` is the plan that the search started from."""
    problem, state, final = outcome.problem, outcome.state, outcome.engine.verdicts["mixed"]
    model, candidate = problem.model, state.candidate
    rewrites, typing = records_of(model, candidate), state.assignment.typing(model)
    cures = {name: record.kind for record in rewrites for name in record.replaces}
    instances = instances_of(model, candidate.findings, candidate.authored.typing(model).pinned, cures)
    culprits = tuple(culprit for instance in instances for culprit in instance.culprits)
    quantized = int8.record_of(model, candidate)
    groups, figures, proofs = (
        (*int8.groups_of(quantized, candidate.lifted), *group_instances(model, instances)),
        figures_of(outcome),
        _proofs(
            outcome, pins_digest(culprits, candidate.forced_low, rewrites, candidate.typing_rules, quantized)
        ),
    )
    plan = Plan(
        format_version=FORMAT_VERSION,
        typing_rules=candidate.typing_rules,
        model=model.identity,
        target=problem.target.specs,
        edges=problem.edge_kinds,
        state=dict(problem.state),
        target_met=outcome.met,
        stop_reason=verdict.stop_reason(outcome),
        error_before=figures["fp16"].error if "fp16" in figures else None,
        error_after=None if state.unproved else final.error,
        trials=len(outcome.trials),
        engine_builds=outcome.builds,
        shapes=dict(problem.profile),
        build=state.assignment.options,
        fp32_nodes=culprits,
        fp16_nodes=tuple(node.id for node in model.in_order(state.assignment.forced_low)),
        rewrites=rewrites,
        int8=quantized,
        proofs=with_earlier(earlier, model.identity, proofs),
        structure=structure_of(model),
    )
    remarks = notes.remarks(outcome.notes)
    all_warnings = [*input_warnings, *notes.warnings(outcome.notes), *warnings.about_search(outcome)]
    all_warnings += beyond.untried(problem, outcome.measurements) if final.met else ()
    remarks += beyond.only_emulated(problem, outcome.engine.environment)
    all_warnings += int8.about_calibration(outcome)
    all_warnings += warnings.about_other_misses(plan, proofs)

    built, work = state.assignment.model(model), defaultdict(float, work_of(state.stats))
    arithmetic = [node.id for node in built.nodes.values() if built.is_arithmetic(node)]
    low = [name for name in arithmetic if name in typing.low_nodes or name in typing.in_int8_kernels]
    shares = (
        _share(model, candidate.authored.typing(model).low_nodes, work),
        _share(built, typing.low_nodes, work),
    )
    int8_share = _share(built, typing.in_int8_kernels, work)
    # An ArgMax is not in the counts, but may be most of the work.
    is_fp32 = bool(arithmetic) and built.live.isdisjoint(low) and shares[1] < 0.5
    if final.met and is_fp32:
        all_warnings.append(warnings.ALL_FP32)
    elif outcome.met and outcome.stopped_by:
        remarks.append(f"{verdict.stopped_early(outcome)} A faster plan may exist.")
    engines = (
        _curve_point(model, point, work, state.latencies.get(point.assignment)) for point in state.engines
    )
    advice, trace = advise(outcome, is_fp32), _trace(outcome, typing, culprits if final.met else None)
    extra_outputs = warnings.about_extra_outputs(model, built) if outcome.met else ()
    return SearchResult(
        plan=plan,
        verdict=verdict.headline(outcome, plan, is_fp32, int8_share),
        environment=outcome.engine.environment,
        trace=trace,
        groups=groups,
        trials=outcome.trials,
        figures=figures,
        checks=final.checks,
        fp16_share=shares[1],
        arithmetic_nodes=len(arithmetic),
        fp32_arithmetic_nodes=len(arithmetic) - len(low),
        samples=len(problem.given),
        seconds=outcome.seconds,
        held_out=state.held_out,
        notes=tuple(dict.fromkeys(remarks)),
        warnings=tuple(dict.fromkeys(all_warnings)),
        rewrites=tuple(map(partial(in_words, model), candidate.rewrites, rewrites)),
        gains=tuple(gains_of(outcome, shares)),
        advice=(advice.answer, advice.step.sentence, *extra_outputs),
        readiness=advice.readiness,
        next_command=advice.step.command,
        remaining_fault=remaining.remaining_fault(outcome, trace),
        pinned=tuple(node.id for node in built.in_order(typing.pinned | typing.without_fp16)),
        dynamic_inputs=dynamic_inputs(model),
        model_folder=model.files[0].absolute().parent.name if model.files else "",
        beyond=beyond.tried(problem, outcome.measurements),
        curve=tuple(_curve_point(model, point, work) for point in state.curve),
        int8_share=int8_share,
        engines=tuple(sorted(engines, key=lambda point: -point.int8_share)),
    )


def _curve_point(
    model: Model, point: Tradeoff, work: Mapping[str, float], latency: float | None = None
) -> CurvePoint:
    built, typing = point.assignment.model(model), point.assignment.typing(model)
    fp16, int8 = (_share(built, nodes, work) for nodes in (typing.low_nodes, typing.in_int8_kernels))
    verdict = point.verdict
    other_check = "" if verdict.tightest_is_error else verdict.tightest
    return CurvePoint(fp16, verdict.error, verdict.met, int8, latency, other_check)


def _share(model: Model, nodes: Collection[str], work: Mapping[str, float]) -> float:
    steps = [
        node.id
        for node in model.nodes.values()
        if model.is_arithmetic(node) or node.op_type in ("ArgMax", "ArgMin")
    ]
    low = sum(work[name] for name in steps if name in nodes)
    return low / (sum(work[name] for name in steps) or 1)


def _proofs(outcome: Outcome, digest: str) -> list[Proof]:
    assignment, engine, strict = outcome.state.assignment, outcome.engine, outcome.strict
    built = assignment.model(outcome.problem.model)
    proofs = [
        proof_of(
            outcome.problem,
            measured.environment,
            assignment.options,
            measured.verdicts["mixed"],
            digest,
            file,
            built,
        )
        for measured, file in ((engine, outcome.engine_file), (strict, None))
        if measured
    ]
    return [proofs[0].model_copy(update={"latency_ms": outcome.latencies["mixed"]}), *proofs[1:]]


def _trace(outcome: Outcome, typing: Typing, sufficient: tuple[Culprit, ...] | None) -> Trace | None:
    """`sufficient` are the culprits of a plan that meets the target."""
    stats = outcome.state.stats
    if not stats.peak:
        return None
    trace = build_trace(
        stats, EMULATED, (stats.accumulated, stats.local, outcome.state.errors), typing.pinned
    )
    on_engine = outcome.state.evidence.on_engine
    emulated = (outcome.strict or outcome.engine).verdicts.get("mixed")
    harmless = set(remaining.harmless_infinities(trace.layers, passes=bool(emulated and emulated.met)))
    layers = tuple(
        replace(layer, engine_error=on_engine.get(layer.name), harmless_infinity=layer.name in harmless)
        for layer in trace.layers
    )
    trace = replace(
        trace,
        layers=layers,
        warnings=tuple(warnings.about_trace(stats)),
        sample=_traced_sample(outcome),
        plan_jump=remaining.first_jump(outcome, layers),
    )
    if sufficient is None:
        return trace
    # The plan is the better measurement: a weight that it rounds and still passes with does not matter.
    blamed = {c.name for c in sufficient if c.cause == "underflow" and c.role == "source"}
    infinite = {c.name for c in sufficient if c.cause == "constant_out_of_range"}
    weights = tuple(
        replace(
            note,
            matters=note.layer in blamed
            or (note.overflow > 0 and note.layer in infinite)
            or (note.matters and note.layer in typing.pinned),
        )
        for note in trace.weights
    )
    return replace(trace, weights=weights, first_blow_up=trace.first_blow_up if sufficient else None)


def _traced_sample(outcome: Outcome) -> int | None:
    traced = outcome.state.stats.compared[:1]
    for index, sample in enumerate(outcome.problem.given):
        if any(all(each[name] is value for name, value in sample.items()) for each in traced):
            return index
    return None
