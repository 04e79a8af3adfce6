"""The statements that the page, the notebook and the terminal share, so that they cannot disagree."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from precbisect.common.signature import ShapeRange
from precbisect.common.spelling import (
    counted,
    duration,
    listed,
    milliseconds,
    nan_last,
    near_one,
    number,
    percent,
    spaced,
)
from precbisect.plan.schema import Cause, Culprit, Environment
from precbisect.results.records import CulpritGroup, Figures, SearchResult, Trace, WeightNote

VARIANTS = {"fp32": "FP32", "fp16": "Plain FP16", "mixed": "With the plan"}
# By their keys in an environment's versions, which tell TensorRT from TensorRT-RTX as its backend does not.
RUNTIMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX", "onnxruntime": "ONNX Runtime"}
_ROUTES = {
    "constraints": "per-layer constraints",
    "typed": "typed graph",
    "held": "typed graph with every layer held to its type",
}
_NO_CAUSE = (
    " No node was shown to be at fault: the plan's precautions make the difference, or the kernels that the "
    "builder chose for it."
)
_LITTLE_FP16 = 0.1
_TERMS = {"top1": ("top-1 agreement", percent), "cosine": ("worst cosine", near_one)}


def is_unproved(result: SearchResult) -> bool:
    """Whether an engine was asked for, and none was measured."""
    is_emulated = result.environment.route == "emulated"
    return is_emulated and not result.target_met and result.plan.error_after is None


def has_missed(result: SearchResult) -> bool:
    """Whether the plan missed where it was measured, so that its culprits are not what is wrong now."""
    return not result.target_met and not (is_unproved(result) and result.figures["mixed"].met)


def status(result: SearchResult) -> str:
    if result.target_met:
        return "only FP32 meets the target" if result.readiness == "no" else "target met"
    return "not proved" if is_unproved(result) else "target not met"


def model_name(result: SearchResult) -> str:
    return "/".join(filter(None, (result.model_folder, result.plan.model.name)))


def is_about_error(figures: Figures) -> bool:
    """Whether the error tells how a variant fares, as it does not where a guard or a metric decides."""
    return not (figures.tightest and math.isfinite(figures.error)) or figures.tightest_is_error


def variants(result: SearchResult) -> dict[str, tuple[str, Figures]]:
    """Each measured variant and its label. An emulated one says so where it stands beside an engine."""
    on_engine = result.environment.route != "emulated"
    return {
        key: (f"{label} (emulated)" if on_engine and figures.emulated else label, figures)
        for key, label in VARIANTS.items()
        if (figures := result.figures.get(key))
    }


def _runtime_key(environment: Environment) -> str | None:
    """By a fixed order, since the keys of a plan may come in any."""
    return next((key for key in RUNTIMES if key in environment.versions), None)


def runtime_name(environment: Environment) -> str:
    return RUNTIMES[key] if (key := _runtime_key(environment)) else environment.backend


def _runtime(environment: Environment) -> str:
    key = _runtime_key(environment)
    return f"{RUNTIMES[key]} {environment.versions[key]}" if key else environment.backend


def place(environment: Environment) -> str:
    if environment.route == "emulated":
        return "emulated"
    return ", ".join(filter(None, (_runtime(environment), environment.gpu, _ROUTES[environment.route])))


def where(environment: Environment) -> str:
    is_emulated = environment.route == "emulated"
    return "emulated" if is_emulated else f"measured with {_runtime(environment)} on {environment.gpu}"


def proof(result: SearchResult) -> str:
    if result.environment.route == "emulated":
        formats = "FP16 and INT8 were" if is_about_int8(result) else "FP16 was"
        return f"Emulated means that {formats} simulated on the CPU. A real engine may differ."
    if result.hosts:
        return f"Proved on {', '.join(result.hosts)}. The figures are from {place(result.environment)}."
    return f"{'Proved' if result.target_met else 'Measured'} on {place(result.environment)}."


def plain_fp16(result: SearchResult) -> str:
    """How the model fares with no plan."""
    if (plain := result.figures.get("fp16")) is None:
        return "Plain FP16 was not measured."
    place = " (emulated)" * (plain.emulated and result.environment.route != "emulated")
    is_sound = result.target_met and all(group.is_precaution for group in result.groups)
    if not plain.met:
        fact = "gives NaN" if math.isnan(plain.error) else f"has an error of {number(plain.error)}"
        if math.isfinite(plain.error) and plain.tightest:
            fact = f"misses the target ({plain.tightest})"
        has_cause = not is_sound or any(each.fault or each.cures_culprits for each in result.rewrites)
        return f"Plain FP16{place} {fact}." + ("" if has_cause or plain.emulated else _NO_CAUSE)
    fact = f"FP16{place} meets the target on your samples, with an error of {number(plain.error)}."
    return f"Nothing. Plain {fact}" if is_sound else f"Plain {fact}"


def changes(result: SearchResult) -> str:
    parts = []
    if result.plan.int8:
        parts.append(f"puts {counted(len(result.plan.int8.nodes), 'node')} in INT8")
        parts += [f"keeps {counted(len(result.lifted), 'node')} out of it"] * bool(result.lifted)
    if result.pinned:
        parts.append(f"keeps {counted(len(result.pinned), 'node')} in FP32")
    if result.rewrites:
        parts.append("rewrites the graph without changing its FP32 outputs")
    if parts:
        *first, last = parts
        return f"The plan {', '.join(first)}{', and ' * bool(first)}{last}."
    return "Nothing. No node needs FP32." if result.target_met else "Nothing. The plan is plain FP16."


def speed(result: SearchResult) -> str:
    fp32, fp16, mixed = (each.latency_ms if (each := result.figures.get(key)) else None for key in VARIANTS)
    if not mixed:
        why = "is unknown without an engine" if result.environment.route == "emulated" else "was not measured"
        if result.plan.int8:
            return f"Speed {why}, and INT8 is not always faster than FP16."
        is_slow = result.readiness != "no" and result.pinned and result.fp16_share < _LITTLE_FP16
        cost = ", so expect the speed of an FP32 build. A looser target may leave more" if is_slow else ""
        share = percent(result.fp16_share).replace(">99.9", "100").replace("<0.1", "0")
        return f"Speed {why}. About {share} of the work is in FP16{cost}."
    others = {
        "plain FP16": fp16 if result.pinned or result.rewrites or result.plan.int8 else None,
        "FP32": fp32,
    }
    ratios = [
        f"{mixed / own:.2f}x the time of {name} ({milliseconds(own)})" for name, own in others.items() if own
    ]
    return f"One run takes {milliseconds(mixed)}{': ' * bool(ratios)}{' and '.join(ratios)}."


def effort(result: SearchResult) -> str:
    parts = [counted(result.samples, "sample"), counted(result.plan.trials, "trial")]
    if result.plan.engine_builds:
        parts.append(counted(result.plan.engine_builds, "engine build"))
    return ", ".join([*parts, duration(result.seconds)])


def held_out(result: SearchResult) -> str | None:
    if (held := result.held_out) is None:
        return None
    fact = (
        f"On {counted(held.count, 'sample')} that the search did not see, the error was {number(held.error)}"
    )
    return f"{fact}. That missed the target, so the search went on with them." if held.joined else f"{fact}."


def terms(result: SearchResult) -> list[str]:
    """The error in the task's own terms, a line for each output that has them."""
    values: dict[tuple[str, str], list[str]] = {}
    for key, (label, figures) in variants(result).items():
        for term in figures.terms if key != "fp32" else ():
            name, spell = _TERMS[term.measure]
            values.setdefault((term.output, name), []).append(f"{label} {spell(term.value)}")
    return [f"{output}, {name}: {' | '.join(each)}" for (output, name), each in values.items()]


def shapes(result: SearchResult) -> list[str]:
    """The profile, with inputs of one range on one line."""
    inputs: dict[str, list[str]] = {}
    for name in result.dynamic_inputs:
        if name in result.plan.shapes and name not in result.plan.state:
            inputs.setdefault(_range(result.plan.shapes[name], if_fixed=" only"), []).append(name)
    return [f"{', '.join(names)}: {text}" for text, names in inputs.items()]


def _range(limits: ShapeRange, if_fixed: str = "") -> str:
    least, best, most = (
        "x".join(map(str, each)) or "scalar" for each in (limits.min, limits.opt, limits.max)
    )
    return least + if_fixed if least == most else f"{least} to {most}, tuned for {best}"


def state(result: SearchResult) -> list[str]:
    """What is fed back, with the state of one range of shapes on one line."""
    pairs: dict[str, list[str]] = {}
    for name, source in result.plan.state.items():
        text = _range(result.plan.shapes[name])
        pairs.setdefault(text, []).append(f"{name} from {source}")
    return [
        f"{first}{f' and {len(more)} more' * bool(more)}: {text}" for text, (first, *more) in pairs.items()
    ]


def beyond(tried: Sequence[str]) -> str:
    return f"Edge cases made from the samples: {', '.join(tried)}." if tried else ""


def is_about_int8(result: SearchResult) -> bool:
    """Whether INT8 was searched, even if the plan has none."""
    return any(point.int8_share for point in result.curve)


def curve_points(result: SearchResult) -> list[str]:
    """Every other point, but for the last, which is FP32, or for INT8 the FP16 plan.

    FP16's curve also shows the last miss and the point after it, and INT8's the plan's own point.
    """
    if not is_about_int8(result):
        last = max((at for at, p in enumerate(result.curve) if not p.met), default=0)
        shown = [p for at, p in enumerate(result.curve[:-1]) if at % 2 == 0 or at in (last, last + 1)]
        return [f"{number(p.error)} at {1 - p.fp16_share:.0%}" for p in shown]
    shown = [p for at, p in enumerate(result.curve[:-1]) if at % 2 == 0 or p.int8_share == result.int8_share]
    # A share of answers can fall while the error over the answers that are kept does not.
    checks = (f" ({p.other_check.rpartition(': ')[2]})" * bool(p.other_check) for p in shown)
    return [f"{number(p.error)}{check} at {p.int8_share:.0%}" for p, check in zip(shown, checks, strict=True)]


def curve(result: SearchResult) -> str:
    share = "INT8 (emulated, on the samples searched)" if is_about_int8(result) else "FP32 (emulated)"
    return f"Error by the share of work in {share}: {', '.join(curve_points(result))}."


def not_yet_said(result: SearchResult, lines: Iterable[str]) -> list[str]:
    """The warnings or notes that are not part of the verdict or the advice."""
    said = " ".join((result.verdict, result.remaining_fault, *result.advice))
    return [line for line in dict.fromkeys(lines) if line not in said]


def cure(result: SearchResult, culprit: Culprit) -> str:
    participles = {"pin": "kept in FP32", "fp16": "kept in FP16"} | {
        each.kind: each.participle for each in result.rewrites
    }
    return participles.get(culprit.cure) or spaced(culprit.cure)


def role(culprit: Culprit) -> str:
    """Only a measurement makes a node a source."""
    if culprit.fault == "not_tried":
        return "not tried"
    return "forced" if culprit.cause == "forced" else culprit.role


def is_lifted(group: CulpritGroup) -> bool:
    """Whether it is INT8 that harms these nodes, and not FP16."""
    return group.instances[0][0].cure == "fp16"


def with_cause(group: CulpritGroup) -> str:
    """Such as "13 RMSNorms (overflow)"."""
    if group.title_names_cause or group.cause in ("unexplained", "forced"):
        return group.title
    return f"{group.title} ({spaced(group.cause)}{' in INT8' * is_lifted(group)})"


def cures(result: SearchResult, group: CulpritGroup) -> str:
    """Such as "rescaled, partly kept in FP32". The sources' cure comes first."""
    culprits = [*(each[0] for each in group.instances), *(c for each in group.instances for c in each[1:])]
    first, *others = dict.fromkeys(cure(result, culprit) for culprit in culprits)
    return f"{first}, partly {' and '.join(others)}" if others else first


def sources(cause: Cause, instances: Sequence[Sequence[Culprit]]) -> list[Culprit]:
    """Where no fault was found, no node of an instance stands for the others."""
    firsts = [instance[0] for instance in instances]
    if cause in ("unexplained", "magnified_rounding"):
        return [each for instance in instances for each in instance if each.role == "source"] or firsts
    return firsts


def modules(group: CulpritGroup) -> list[str]:
    """The sources' modules. Those that differ only in their numbers are one, as in "block.{0-5}.norm"."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for module in dict.fromkeys(
        filter(None, (each.module for each in sources(group.cause, group.instances)))
    ):
        pieces = re.split(r"(?<=\.)([0-9]{1,9})(?=\.|$)", module)
        alike.setdefault(tuple(pieces[::2]), []).append(pieces)
    return [name for members in alike.values() for name in _folded(members)]


def _folded(members: list[list[str]]) -> Iterator[str]:
    columns = [list(dict.fromkeys(column)) for column in zip(*members, strict=True)]
    if math.prod(map(len, columns)) == len(members):
        yield "".join(column[0] if len(column) == 1 else _numbers(column) for column in columns)
        return
    # One pattern would name modules that are sound.
    at = max(index for index, column in enumerate(columns) if column[1:])
    for piece in columns[at]:
        yield from _folded([member for member in members if member[at] == piece])


def _numbers(texts: list[str]) -> str:
    """Such as "{1,3-10}"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(map(int, texts))), key=lambda pair: pair[1] - pair[0]):
        run = [str(each) for _, each in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if run[2:] else run
    return f"{{{','.join(parts)}}}"


def location(group: CulpritGroup) -> str:
    """By module where the export records that, since a name such as node_pow_1 tells the author nothing."""
    found = modules(group)
    first, *others = found or [each.name for each in sources(group.cause, group.instances)]
    line = f" ({source})" if (source := group.instances[0][0].line) else ""
    return f"{'in' if found else 'at'} {listed([first + line, *others], 2)}"


def ungrouped(result: SearchResult) -> list[Culprit]:
    grouped = {culprit.name for group in result.groups for each in group.instances for culprit in each}
    return [culprit for culprit in result.culprits if culprit.name not in grouped]


def blow_up_index(trace: Trace) -> int | None:
    return next((i for i, layer in enumerate(trace.layers) if layer.name == trace.first_blow_up), None)


def worst_weights(trace: Trace) -> list[WeightNote]:
    return sorted(trace.weights, key=lambda note: (note.matters, nan_last(note.layer_error)), reverse=True)


def weights(trace: Trace) -> str:
    if not trace.weights:
        return "No weight was found to overflow, go subnormal or vanish in FP16."
    fact = f"FP16 cannot hold some values well in {counted(len(trace.weights), 'weight')}"
    mattering = sum(note.matters for note in trace.weights)
    if not mattering:
        worst = worst_weights(trace)[0].layer_error
        change = f"a layer's output by at most {number(worst)}" if worst else "no layer's output"
        return f"{fact}. None matters: rounding them changes {change}."
    return f"{fact}; by measurement, {mattering:,} {'matters' if mattering == 1 else 'matter'}."
