"""The warnings that a search's measurements raise."""

from collections.abc import Iterator, Mapping, Sequence

from precbisect.common.formats import FP16
from precbisect.common.spelling import counted, number, percent
from precbisect.cures.barrier import Barrier
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.findings import Fault, Link
from precbisect.diagnose.measures import NOTABLE_ERROR, headroom_at, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.diagnose.stats import TensorStats
from precbisect.diagnose.table import harmless_overflows
from precbisect.explain.phrases import where
from precbisect.graph.model import Model
from precbisect.plan.schema import Plan, Proof
from precbisect.precision.typing_rules import as_authored
from precbisect.search.oracles import stayed_in_fp32
from precbisect.search.outcome import Outcome
from precbisect.search.policy import SPREAD_ERROR
from precbisect.search.speed import is_slower

_SLOW = 1.1
# Fresh samples often err up to twice as much as the worst of a few.
_THIN_MARGIN = 0.5
# Near ties do not change more top classes than this leaves room for.
_POOR_AGREEMENT = 0.75
ALL_FP32 = "Every arithmetic node is in FP32, so the plan is no faster than an FP32 build."
PIN_FORM_UNPROVED = (
    "A network that was parsed from the authored model takes the plan's pins in place of its rewrites, and "
    "no proof covers that. Run `precbisect verify --no-rewrites --record`, or parse the model that `export` "
    "writes."
)
EMULATOR_REPEATS = "The emulator gives the same numbers every time, so its spread says nothing about a GPU."
TRACE_HAS_INT8 = (
    "Some layers are in INT8, and the error up to a layer includes theirs. The emulated local error does "
    "not, so to find an INT8 layer at fault, look for where the error jumps."
)
MARKS_BLOCK_FUSION = "Marked tensors block fusion, so the plain engine may differ from this trace."


def about_search(outcome: Outcome) -> Iterator[str]:
    if failures := [trial.message for trial in outcome.trials if trial.outcome == "failed"]:
        yield (
            f"{counted(len(failures), 'build')} failed, so those candidates were not judged and the plan "
            f"may be slower than it need be. The first: {failures[0]}"
        )
    yield from _about_rewrites(outcome)
    yield from _about_thin_evidence(outcome)
    yield from outcome.engine.verdicts["mixed"].unchecked
    for term in outcome.engine.verdicts["mixed"].terms if outcome.met else ():
        if term.measure == "top1" and term.value < _POOR_AGREEMENT:
            yield (
                f"The top class of '{term.output}' is FP32's in only {percent(term.value)} of the rows. "
                "If it holds logits, add the target top1=0.99."
            )
    yield from _about_unguarded_ranges(outcome)
    yield from _about_builder(outcome)
    plain, mixed = outcome.latencies["fp16"], outcome.latencies["mixed"]
    if plain and mixed and is_slower(mixed, plain, _SLOW):
        yield f"The cures cost time: the mixed engine takes {mixed / plain:.2f}x as long as plain FP16."


def is_fragile(outcome: Outcome) -> bool:
    """Whether most pins answer no fault of their own, and no held-out sample has shown that they hold."""

    def is_builder_error(numbers: Mapping[str, float]) -> bool:
        rounding = max(NOTABLE_ERROR, 2 * severity(numbers.get("local_error")))
        return severity(numbers.get("engine_error")) > rounding

    findings, held_out = outcome.state.candidate.findings.values(), outcome.state.held_out
    sources = [
        f for f in findings if f.link is Link.SOURCE and not is_builder_error((f.seen_at or f).numbers)
    ]
    unexplained = sum(
        f.given.cause == "magnified_rounding" if f.given else f.fault in (Fault.UNEXPLAINED, Fault.SPREAD)
        for f in sources
    )
    is_unsure = outcome.engine.verdicts["mixed"].risk > 1 or outcome.problem.target.is_coarse
    return is_unsure and (held_out is None or held_out.joined) and 2 * unexplained > max(len(sources), 2)


def _is_tested_int8(outcome: Outcome) -> bool:
    """INT8 is meant to use most of the allowance, and its error is much the same on every input."""
    held_out = outcome.state.held_out
    return bool(outcome.state.assignment.quantization and held_out and not held_out.joined)


def thin_margin(outcome: Outcome) -> str:
    """A sentence, if the samples pass only narrowly."""
    verdict = outcome.engine.verdicts["mixed"]
    is_thin = _THIN_MARGIN < verdict.ratio <= 1 < verdict.risk and not outcome.problem.target.is_coarse
    if not is_thin or _is_tested_int8(outcome) or is_fragile(outcome):
        return ""
    return (
        f"The margin is thin: the worst sample uses {percent(verdict.ratio)} of what the target allows, so "
        "other inputs may miss it."
    )


def _about_thin_evidence(outcome: Outcome) -> Iterator[str]:
    if thin := thin_margin(outcome):
        yield thin
    elif is_fragile(outcome) and not _is_tested_int8(outcome):
        yield (
            "Most of the FP32 nodes have no fault of their own: the model magnifies ordinary rounding from "
            "many nodes. Such a plan may fit only the samples that it saw. Give eight samples or more, so "
            "that some are held back to test it."
        )
        plain = outcome.engine.verdicts.get("fp16")
        if plain and plain.worth_offering and plain.error < SPREAD_ERROR:
            specs = " ".join(f"--target '{spec}'" for spec in plain.worth_offering)
            yield f"If it will do, plain FP16 meets {specs} on these samples."


def _about_rewrites(outcome: Outcome) -> Iterator[str]:
    model, emulated = outcome.problem.model, (outcome.strict or outcome.engine).verdicts
    yield from about_extra_outputs(model, outcome.state.assignment.model(model))
    if "authored" in emulated and emulated["mixed"].met and not emulated["authored"].met:
        yield (
            "The plan needs its rewrites: with FP32 nodes in their place, it misses the target "
            f"({emulated['authored'].tightest}, emulated). If the graph must stay as it is, search with "
            "--no-rewrites."
        )


def about_extra_outputs(authored: Model, built: Model) -> Iterator[str]:
    if extra := [name for name in built.graph.outputs if name not in authored.graph.outputs]:
        yield (
            f"The engine has {counted(len(extra), 'extra output')}, to keep the builder from fusing there. "
            f"Bind a buffer to each, and ignore what it holds: {', '.join(map(repr, extra))}."
        )


def about_idle_barriers(candidate: Candidate) -> Iterator[str]:
    if any(isinstance(each, Barrier) and not each.works_on("typed") for each in candidate.rewrites):
        yield (
            "The plan's inline barrier has no effect in a strongly typed build, as in TensorRT 11 and "
            "TensorRT-RTX. Run `precbisect find --from-plan` there: it adds another form if the fault shows."
        )


def _about_unguarded_ranges(outcome: Outcome) -> Iterator[str]:
    """A search pins these, unless the user or a given plan says otherwise, or a limit ends it."""
    stats, model = outcome.state.stats, outcome.problem.model
    candidate = outcome.state.candidate
    guarded = candidate.findings.keys() | as_authored(model, candidate.typing_rules)
    left = candidate.assignment.model(model).nodes.keys() - guarded
    if exposed := model.in_order(find_hazards(stats).nodes & left):
        node = max(exposed, key=stats.peak_at)
        peak = stats.peak_at(node)
        fact = "overflow" if peak > FP16.largest else f"come within {headroom_at(peak)}x of FP16's limit"
        yield (
            f"Values in {counted(len(exposed), 'node')} left in FP16 {fact}: up to {number(peak)} at "
            f"'{node.id}'."
            + " Other inputs may break there; add such samples, or use --force-fp32."
            * outcome.met
        )


def _about_builder(outcome: Outcome) -> Iterator[str]:
    """Where the engines and the emulator disagree because the builder chose precisions of its own."""
    built, emulated = outcome.engine.verdicts, outcome.strict.verdicts if outcome.strict else {}
    labels = {"fp16": "plain FP16", "mixed": "mixed"}
    pairs = {name: (built[name], emulated[name]) for name in labels if name in built and name in emulated}
    for name, (real, strict) in pairs.items():
        if stayed_in_fp32(real, strict):
            yield (
                f"The builder quietly kept the {labels[name]} engine in FP32: its error is "
                f"{number(real.error)}, where FP16 gives {number(strict.error)} (emulated). Another "
                "GPU or version may choose FP16."
            )
            break
    engine_only_passes = {
        name: strict for name, (real, strict) in pairs.items() if real.met and not strict.met
    }
    if "mixed" in engine_only_passes:
        yield (
            "The engine meets the target, but the mixed ONNX misses it under strict typing (emulated error "
            f"{number(engine_only_passes['mixed'].error)}). Use the engine, or verify the ONNX on its own "
            "runtime."
        )
    elif engine_only_passes:
        yield (
            "The plain FP16 engine meets the target on this machine, but only by the builder's choices. "
            "The pins stay, so that the plan also holds on other GPUs and under strong typing."
        )


def about_other_misses(plan: Plan, new: Sequence[Proof]) -> Iterator[str]:
    for proof in plan.own_proofs():
        if not proof.target_met and proof not in new:
            error = number(proof.error)
            yield f"These pins missed the target elsewhere: the error was {error} ({where(proof)})."


def about_trace(stats: TensorStats) -> Iterator[str]:
    if harmless := harmless_overflows(stats):
        others = f", like that of {len(harmless) - 1} more," if harmless[1:] else ""
        yield (
            f"The output of '{harmless[0]}'{others} overflows FP16 harmlessly: later ops give the same "
            "result from the infinity. The errors by layer leave those values out."
        )


def about_engine_file(proof: Proof, is_listed: bool) -> Iterator[str]:
    if not is_listed:
        yield "The plan does not list this engine, so nothing shows that it was built with these pins."
    elif proof.stale:
        yield "This engine was built before the pins or the weights changed, so it does not prove the plan."
