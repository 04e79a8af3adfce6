"""From the search's answer to a result: causes, proofs, figures and the plan."""

from dataclasses import dataclass, replace

from precbisect.api import remarks
from precbisect.api.bench import Bench
from precbisect.api.proofs import proof_of, with_earlier
from precbisect.api.result import Deliverables, Result
from precbisect.api.subject import Subject
from precbisect.backends.emulator.backend import EMULATED
from precbisect.findings import Figures, HeldOut, Trace
from precbisect.graph.precision import Typing, decide
from precbisect.options import Plugins
from precbisect.plan import FORMAT_VERSION, Culprit, Plan, pins_digest
from precbisect.search.context import Context
from precbisect.search.costs import work_of
from precbisect.trace.causes import Evidence, explain
from precbisect.trace.groups import group_instances
from precbisect.trace.ranges import live_nodes
from precbisect.trace.table import build_trace
from precbisect.trials.tasks import Candidate


@dataclass(frozen=True)
class Conclusion:
    best: Candidate
    forced_high: frozenset[str]
    # What was measured on engines for the latency comparison.
    figures: dict[str, Figures]
    held_out: HeldOut | None
    plugins: Plugins | None


def conclude(subject: Subject, bench: Bench, context: Context, conclusion: Conclusion) -> Result:
    model, judge, rehearsal, best = subject.model, bench.judge, bench.rehearsal, conclusion.best
    ledger, environment = judge.ledger, judge.job.environment
    ledger.progress("Explaining the result")
    engine = judge.engine(best)
    judge.store.keep_engines([best, context.plain_fp16, context.fp32])
    verdict = judge.verdict(best)
    typing = decide(model, best.pins, best.forced_low)

    given = _given(subject, conclusion.forced_high)
    on_engine = {name: context.engine_errors.get(name) for name in best.pins if context.engine_errors}
    is_cut_short = ledger.stop_reason or ledger.failures or context.fell_back
    unpruned = best.pins - context.guarded.pins if is_cut_short else frozenset()
    evidence = Evidence(
        model,
        context.survey,
        given,
        on_engine,
        context.leaps,
        unpruned,
        context.norm_pins,
        context.beside_marks,
    )
    instances = explain(evidence, typing.pinned)
    culprits = tuple(culprit for instance in instances for culprit in instance)
    groups = group_instances(model, instances)

    figures = _figures(bench, context, best) | conclusion.figures
    digest = pins_digest(typing.pinned, best.forced_low)
    proof = proof_of(judge, best, verdict, digest, engine)
    proofs = [proof.model_copy(update={"latency_ms": figures["mixed"].latency_ms})]
    warnings = [*bench.warnings, *context.warnings, *remarks.about_failed_builds(ledger.failures)]
    if not unpruned:
        warnings += remarks.about_thin_evidence(culprits, conclusion.held_out)
    warnings += verdict.unchecked
    warnings += remarks.unguarded_ranges(context, typing.pinned)

    if rehearsal is not judge:
        # The mixed ONNX is typed strictly, which an engine built from layer constraints is not.
        strict = rehearsal.insist(best, "mixed ONNX")
        proofs.append(proof_of(rehearsal, best, strict, digest))
        warnings += remarks.about_builder(context, judge, rehearsal, best)
    warnings += remarks.about_latency(figures)

    if verdict.met:
        sentence = remarks.success(len(culprits), groups, figures.get("fp16"), figures["mixed"], environment)
        if ledger.stop_reason:
            context.notes.append(f"The search stopped early: {ledger.stop_reason}. A cheaper plan may exist.")
        elif context.fell_back:
            context.notes.append("No smaller set of pins was built that passes. A cheaper plan may exist.")
    else:
        sentence = remarks.failure(context, ledger.stop_reason, figures["mixed"], environment)
    plan = Plan(
        format_version=FORMAT_VERSION,
        model=model.identity,
        target=subject.target.specs,
        target_met=verdict.met,
        stop_reason=(None if verdict.met else context.obstacle)
        or ledger.stop_reason
        or ("target met" if verdict.met else "no pins met the target"),
        error_before=figures["fp16"].error if "fp16" in figures else None,
        error_after=verdict.error,
        trials=len(ledger.records),
        engine_builds=ledger.builds,
        shapes=subject.samples.profile,
        build=best.options,
        fp32_nodes=culprits,
        fp16_nodes=tuple(node.id for node in model.in_order(best.forced_low)),
        proofs=with_earlier(subject.plan, model.identity, proofs),
    )
    warnings += remarks.about_other_misses(plan, proofs)
    work = work_of(model, context.survey)
    arithmetic = [node.id for node in model.nodes.values() if model.is_arithmetic(node)]
    low = [name for name in arithmetic if name in typing.low_nodes]
    if verdict.met and arithmetic and live_nodes(model).isdisjoint(low):
        warnings.append("Every arithmetic node is in FP32, so the plan gains no speed over an FP32 build.")
    return Result(
        plan=plan,
        verdict=sentence,
        environment=environment,
        trace=_trace(context, best, typing, culprits if verdict.met else None),
        groups=groups,
        trials=tuple(ledger.records),
        figures=figures,
        checks=verdict.checks,
        fp16_share=sum(work[name] for name in low) / (sum(work[name] for name in arithmetic) or 1),
        arithmetic_nodes=len(arithmetic),
        fp32_arithmetic_nodes=len(arithmetic) - len(low),
        samples=len(subject.samples.items),
        seconds=ledger.seconds,
        held_out=conclusion.held_out,
        notes=tuple(dict.fromkeys([*context.notes, *bench.notes])),
        warnings=tuple(dict.fromkeys(warnings)),
        _deliverables=Deliverables(model, judge.job.variant(best), engine, conclusion.plugins),
    )


def _figures(bench: Bench, context: Context, best: Candidate) -> dict[str, Figures]:
    """The errors that the search measured on its way: on the engine where it did, else emulated."""
    figures = {}
    for judge in (bench.rehearsal, bench.judge):
        for name, candidate in (("fp32", context.fp32), ("fp16", context.plain_fp16), ("mixed", best)):
            if (verdict := judge.measured(candidate)) and not (name == "fp32" and judge.emulated):
                figures[name] = Figures(verdict.error, judge.emulated)
    return figures


def _given(subject: Subject, forced: frozenset[str]) -> dict[str, Culprit]:
    earlier = {culprit.name: culprit for culprit in subject.plan.fp32_nodes} if subject.plan else {}
    given = {name: Culprit(name=name, reason="Forced to FP32 by the user.") for name in forced} | earlier
    nodes = subject.model.nodes
    return {
        name: culprit.model_copy(update={"op_type": nodes[name].op_type, "module": nodes[name].module})
        for name, culprit in given.items()
        if name in nodes
    }


def _trace(
    context: Context, best: Candidate, typing: Typing, sufficient: tuple[Culprit, ...] | None
) -> Trace | None:
    """`sufficient` are the culprits of a plan that meets the target."""
    survey = context.survey
    if not survey.peak:
        return None
    tables = survey.accumulated, survey.local, context.errors_under(best)
    trace = build_trace(context.model, survey, EMULATED, tables, typing.pinned)
    if sufficient is None:
        return trace
    # The plan is the better measurement: a weight that it rounds and still passes with does not matter.
    blamed = {
        c.name for c in sufficient if c.cause in ("underflow", "constant_out_of_range") and c.role == "source"
    }
    weights = tuple(
        replace(note, matters=note.layer in blamed or (note.matters and note.layer in typing.pinned))
        for note in trace.weights
    )
    return replace(trace, weights=weights, first_blow_up=trace.first_blow_up if sufficient else None)
