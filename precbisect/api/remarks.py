"""The verdict in a sentence, and the warnings that go with it."""

from collections.abc import Iterator, Mapping, Sequence

from precbisect.findings import CulpritGroup, Figures, TrialRecord
from precbisect.graph.formats import LARGEST
from precbisect.plan import Environment
from precbisect.search.context import Context
from precbisect.trace.measures import HEADROOM
from precbisect.trace.ranges import find_hazards
from precbisect.trace.sentences import number

# An FP16 engine this close to the reference, where the emulator is far from it, did not compute in FP16.
_FP32_LIKE = 1 / 20
_SLOW = 1.1


def where(environment: Environment) -> str:
    if environment.route == "emulated":
        return "emulated"
    runtime = next(iter(environment.versions.items()), (environment.backend, ""))
    name = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX", "onnxruntime": "ONNX Runtime"}.get(
        runtime[0], runtime[0]
    )
    return f"measured with {name} {runtime[1]} on {environment.gpu}"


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
            if after.error <= 0.02
            else f"No node needs FP32: plain FP16 meets the target, although its relative L2 error is "
            f"{number(after.error)} ({where(environment)})."
        )
    titles = ", ".join(group.title for group in groups[:3]) + (" and more" if len(groups) > 3 else "")
    origin = f" from {number(before.error)}" if before else ""
    return (
        f"Target met: with {pins} node(s) in FP32, for {titles}, the error goes{origin} to "
        f"{number(after.error)} ({where(environment)})."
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
        node = max(exposed, key=lambda node: survey.peak_of(node.outputs))
        peak = survey.peak_of((*node.inputs, *node.outputs))
        fact = "overflow FP16" if peak > LARGEST else f"come within {HEADROOM}x of FP16's limit"
        yield (
            f"Values in {len(exposed)} unpinned node(s) {fact}: up to {number(peak)} at '{node.id}'. Other inputs "
            "may break there; add such samples, or use --force-fp32."
        )


def about_engines(
    figures: Mapping[str, Figures], emulated: Mapping[str, float], plain_met: bool
) -> Iterator[str]:
    """`emulated` holds the emulator's error for the same variants."""
    for name in ("fp16", "mixed"):
        found = figures.get(name)
        if found and not found.emulated and found.error < min(_FP32_LIKE * emulated.get(name, 0.0), 5e-5):
            yield (
                f"The builder kept the {name} engine in FP32: its error is {number(found.error)}, where real FP16 "
                f"gives {number(emulated[name])}. It gains no speed here, and another GPU or version may choose FP16."
            )
    if plain_met:
        yield (
            "The plain FP16 engine meets the target on this machine, but only by the builder's choices. "
            "The pins stay, so that the plan also holds on other GPUs and under strong typing."
        )
    plain, mixed = (figures[name].latency_ms if name in figures else None for name in ("fp16", "mixed"))
    if plain and mixed and mixed > _SLOW * plain and mixed - plain > 0.01:
        yield f"The pins cost time: the mixed engine takes {mixed / plain:.2f}x as long as plain FP16."


def about_failed_builds(trials: Sequence[TrialRecord]) -> Iterator[str]:
    if failed := [trial for trial in trials if trial.outcome == "failed"]:
        yield (
            f"{len(failed)} build(s) failed, so those candidates were not judged and the plan may hold more pins "
            f"than it needs. The first: {failed[0].message}"
        )
