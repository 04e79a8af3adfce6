"""The statements that the page, the notebook and the terminal share, so that they cannot disagree."""

from precbisect.findings import CulpritGroup, Figures, Findings, Trace, WeightNote
from precbisect.plan import Environment
from precbisect.spelling import counted, duration, milliseconds, nan_last, number, percent, spaced

VARIANTS = {"fp32": "FP32", "fp16": "Plain FP16", "mixed": "With the plan"}
# By their keys in an environment's versions, which tell TensorRT from TensorRT-RTX as its backend does not.
RUNTIMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX", "onnxruntime": "ONNX Runtime"}
_ROUTES = {"constraints": "per-layer constraints", "typed": "typed graph"}


def variants(findings: Findings) -> dict[str, tuple[str, Figures]]:
    """Each measured variant and its label. An emulated one says so where it stands beside an engine."""
    on_engine = findings.environment.route != "emulated"
    return {
        key: (f"{label} (emulated)" if on_engine and figures.emulated else label, figures)
        for key, label in VARIANTS.items()
        if (figures := findings.figures.get(key))
    }


def place(environment: Environment) -> str:
    if environment.route == "emulated":
        return "emulated FP16"
    versions = environment.versions
    named = (f"{name} {versions[key]}" for key, name in RUNTIMES.items() if key in versions)
    runtime = next(named, environment.backend)
    return ", ".join(filter(None, (runtime, environment.gpu, _ROUTES[environment.route])))


def proof(findings: Findings) -> str:
    if findings.environment.route == "emulated":
        return "Only emulated: no engine has confirmed this."
    return f"{'Proved' if findings.target_met else 'Measured'} on {place(findings.environment)}."


def pinned_arithmetic(findings: Findings) -> str:
    total = counted(findings.arithmetic_nodes, "arithmetic node")
    return f"{findings.fp32_arithmetic_nodes:,} of {total} in FP32"


def effort(findings: Findings) -> str:
    parts = [counted(findings.samples, "sample"), counted(findings.plan.trials, "trial")]
    if findings.plan.engine_builds:
        parts.append(counted(findings.plan.engine_builds, "engine build"))
    return ", ".join([*parts, duration(findings.seconds)])


def held_out(findings: Findings) -> str | None:
    if (held := findings.held_out) is None:
        return None
    fact = f"Error on {counted(held.count, 'held-out sample')}: {number(held.error)}"
    return f"{fact}, a miss, so they joined the search." if held.joined else f"{fact}."


def headline(findings: Findings) -> dict[str, list[str]]:
    """The main figures as labelled lines, for where there is no room for more."""
    measured = variants(findings).values()
    errors = (f"{label} {number(figures.error)}" for label, figures in measured)
    latencies = (f"{label} {milliseconds(f.latency_ms)}" for label, f in measured if f.latency_ms is not None)
    rows = {
        "Error": (" | ".join(errors), held_out(findings)),
        "Latency": (" | ".join(latencies),),
        "Target": findings.checks,
        "In FP16": (f"{percent(findings.fp16_share)} of the work; {pinned_arithmetic(findings)}",),
        "Proof": (proof(findings),),
    }
    return {label: shown for label, lines in rows.items() if (shown := [line for line in lines if line])}


def the_rest(findings: Findings, *, groups: int, lines: int) -> str:
    """What is left for the report after so many groups, and so many lines of each other kind."""
    left_out = {
        "more group": len(findings.groups) - groups,
        "more check": len(findings.checks) - lines,
        "more warning": len(findings.warnings) - lines,
        "more note": len(findings.notes) - lines,
    }
    rest = ", ".join(counted(count, noun) for noun, count in left_out.items() if count > 0)
    return f"{effort(findings)}. The report has {rest or 'the details'}."


def group_size(group: CulpritGroup) -> str:
    return f"{spaced(group.cause)}, {counted(sum(map(len, group.instances)), 'node')}"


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
        worst = number(worst_weights(trace)[0].layer_error)
        return f"{fact}. None matters: rounding them changes a layer's output by at most {worst}."
    return f"{fact}; by measurement, {mattering:,} {'matters' if mattering == 1 else 'matter'}."
