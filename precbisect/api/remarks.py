"""The verdict in a sentence, and the warnings that go with it."""

from collections.abc import Iterator, Mapping, Sequence

from precbisect.findings import CulpritGroup, Figures, HeldOut
from precbisect.graph.formats import LARGEST
from precbisect.plan import Culprit, Environment, Plan, Proof
from precbisect.report.phrases import RUNTIMES
from precbisect.search.context import Context
from precbisect.search.hollow import stayed_in_fp32
from precbisect.search.speed import JITTER_MS
from precbisect.spelling import counted, number
from precbisect.trace.measures import NOTABLE_ERROR, headroom_at, severity
from precbisect.trace.ranges import find_hazards
from precbisect.trace.sentences import FUSED, UNPRUNED, WHOLE_NORM
from precbisect.trials.judge import Judge
from precbisect.trials.tasks import Candidate

_SLOW = 1.1
# What FP16 rounding adds up to in a deep, healthy network.
_ORDINARY_ERROR = 0.02


def where(environment: Environment) -> str:
    if environment.route == "emulated":
        return "emulated"
    module, version = next(iter(environment.versions.items()), (environment.backend, ""))
    return f"measured with {RUNTIMES.get(module, module)} {version} on {environment.gpu}"


def success(
    pins: int,
    groups: Sequence[CulpritGroup],
    before: Figures | None,
    after: Figures,
    environment: Environment,
) -> str:
    if not pins:
        return (
            f"No node needs FP32: the error of {number(after.error)} is ordinary FP16 rounding and meets the "
            f"target ({where(environment)})."
            if after.error <= _ORDINARY_ERROR
            else f"No node needs FP32: plain FP16 meets the target, although its relative L2 error is "
            f"{number(after.error)} ({where(environment)})."
        )
    tried = [g for g in groups if g.cause != "forced" and g.reason != UNPRUNED.reason]
    titles = [g.title for g in tried if g.instances[0][0].role == "source"]
    blame = f" To blame: {', '.join(titles[:3])}{' and more' if len(titles) > 3 else ''}." if titles else ""
    origin = ""
    if before and severity(before.error) > after.error:
        origin = f" from {number(before.error)}" + " (emulated)" * (before.emulated and not after.emulated)
    return (
        f"Target met: {counted(pins, 'node')} in FP32 {'takes' if pins == 1 else 'take'} the error{origin} "
        f"to {number(after.error)} ({where(environment)}).{blame}"
    )


def failure(context: Context, stop_reason: str | None, after: Figures, environment: Environment) -> str:
    reason = context.obstacle or (
        f"The search stopped early: {stop_reason}."
        if stop_reason
        else "No set of pins that was tried meets it."
    )
    return f"Target not met: the error is {number(after.error)} ({where(environment)}). {reason}"


def unguarded_ranges(context: Context, pinned: frozenset[str]) -> Iterator[str]:
    model, survey = context.model, context.survey
    exposed = model.in_order(find_hazards(model, survey).nodes - pinned)
    if exposed:
        node = max(exposed, key=survey.peak_at)
        peak = survey.peak_at(node)
        fact = "overflow FP16" if peak > LARGEST else f"come within {headroom_at(peak)}x of FP16's limit"
        yield (
            f"Values in {counted(len(exposed), 'unpinned node')} {fact}: up to {number(peak)} at "
            f"'{node.id}'. Other inputs may break there; add such samples, or use --force-fp32."
        )


def about_builder(context: Context, judge: Judge, emulator: Judge, best: Candidate) -> Iterator[str]:
    """Where the engines and the emulator disagree because the builder chose precisions of its own."""
    pairs = {
        name: (real, strict)
        for name, candidate in (("mixed", best), ("plain FP16", context.plain_fp16))
        if (real := judge.measured(candidate)) and (strict := emulator.measured(candidate))
    }
    for name, (real, strict) in reversed(pairs.items()):
        if stayed_in_fp32(real, strict):
            yield (
                f"The builder quietly kept the {name} engine in FP32: its error is "
                f"{number(real.error)}, where FP16 gives {number(strict.error)} (emulated). Another "
                "GPU or version may choose FP16."
            )
            break
    passes_by_luck = {name: strict for name, (real, strict) in pairs.items() if real.met and not strict.met}
    if "mixed" in passes_by_luck:
        yield (
            "The engine meets the target, but the mixed ONNX misses it under strict typing (emulated error "
            f"{number(passes_by_luck['mixed'].error)}). Use the engine, or verify the ONNX on its own "
            "runtime."
        )
    elif passes_by_luck:
        yield (
            "The plain FP16 engine meets the target on this machine, but only by the builder's choices. "
            "The pins stay, so that the plan also holds on other GPUs and under strong typing."
        )


def about_latency(figures: Mapping[str, Figures]) -> Iterator[str]:
    plain, mixed = (figures[name].latency_ms if name in figures else None for name in ("fp16", "mixed"))
    if plain and mixed and mixed > max(_SLOW * plain, plain + JITTER_MS):
        yield f"The pins cost time: the mixed engine takes {mixed / plain:.2f}x as long as plain FP16."


def about_failed_builds(failures: Sequence[str]) -> Iterator[str]:
    if failures:
        yield (
            f"{counted(len(failures), 'build')} failed, so those candidates were not judged and the plan "
            f"may hold more pins than it needs. The first: {failures[0]}"
        )


def about_thin_evidence(culprits: Sequence[Culprit], held_out: HeldOut | None) -> Iterator[str]:
    sources = [c for c in culprits if c.role == "source" and not _is_the_builders(c)]
    if held_out is None and 2 * sum(c.cause == "unexplained" for c in sources) > max(len(sources), 2):
        yield (
            "Most pins have no fault of their own: the model magnifies ordinary rounding from many "
            "nodes. Such a plan can fit only the samples that it saw. Give eight or more, so that some "
            "are held back."
        )


def _is_the_builders(culprit: Culprit) -> bool:
    """Whether the pin answers a fault of the engine, and so says nothing about the model."""
    rounding = max(NOTABLE_ERROR, 2 * severity(culprit.evidence.get("local_error")))
    on_engine = severity(culprit.evidence.get("engine_error"))
    return on_engine > rounding or culprit.reason in (FUSED.reason, WHOLE_NORM.reason)


def about_other_misses(plan: Plan, new: Sequence[Proof]) -> Iterator[str]:
    for proof in plan.own_proofs():
        if not proof.target_met and proof not in new:
            error = number(proof.error)
            yield f"These pins missed the target elsewhere: the error was {error} ({where(proof)})."
