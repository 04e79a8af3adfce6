"""The statements that the page, the notebook and the terminal share, so that they cannot disagree."""

from precbisect.plan import Environment
from precbisect.results import CulpritGroup, Figures, SearchResult, Trace, WeightNote
from precbisect.spelling import counted, duration, milliseconds, nan_last, number, percent, spaced

VARIANTS = {"fp32": "FP32", "fp16": "Plain FP16", "mixed": "With the plan"}
# By their keys in an environment's versions, which tell TensorRT from TensorRT-RTX as its backend does not.
RUNTIMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX", "onnxruntime": "ONNX Runtime"}
_ROUTES = {"constraints": "per-layer constraints", "typed": "typed graph"}


def variants(result: SearchResult) -> dict[str, tuple[str, Figures]]:
    """Each measured variant and its label. An emulated one says so where it stands beside an engine."""
    on_engine = result.environment.route != "emulated"
    return {
        key: (f"{label} (emulated)" if on_engine and figures.emulated else label, figures)
        for key, label in VARIANTS.items()
        if (figures := result.figures.get(key))
    }


def _runtime(environment: Environment) -> str:
    """By a fixed order, since the keys of a plan may come in any."""
    versions = environment.versions
    named = (f"{name} {versions[key]}" for key, name in RUNTIMES.items() if key in versions)
    return next(named, environment.backend)


def place(environment: Environment) -> str:
    if environment.route == "emulated":
        return "emulated FP16"
    return ", ".join(filter(None, (_runtime(environment), environment.gpu, _ROUTES[environment.route])))


def where(environment: Environment) -> str:
    is_emulated = environment.route == "emulated"
    return "emulated" if is_emulated else f"measured with {_runtime(environment)} on {environment.gpu}"


def proof(result: SearchResult) -> str:
    if result.environment.route == "emulated":
        return "Only emulated: no engine has confirmed this."
    return f"{'Proved' if result.target_met else 'Measured'} on {place(result.environment)}."


def pinned_arithmetic(result: SearchResult) -> str:
    total = counted(result.arithmetic_nodes, "arithmetic node")
    return f"{result.fp32_arithmetic_nodes:,} of {total} in FP32"


def effort(result: SearchResult) -> str:
    parts = [counted(result.samples, "sample"), counted(result.plan.trials, "trial")]
    if result.plan.engine_builds:
        parts.append(counted(result.plan.engine_builds, "engine build"))
    return ", ".join([*parts, duration(result.seconds)])


def held_out(result: SearchResult) -> str | None:
    if (held := result.held_out) is None:
        return None
    fact = f"Error on {counted(held.count, 'held-out sample')}: {number(held.error)}"
    return f"{fact}, a miss, so they joined the search." if held.joined else f"{fact}."


def headline(result: SearchResult) -> dict[str, list[str]]:
    """The main figures as labelled lines, for where there is no room for more."""
    measured = variants(result).values()
    errors = (f"{label} {number(figures.error)}" for label, figures in measured)
    latencies = (f"{label} {milliseconds(f.latency_ms)}" for label, f in measured if f.latency_ms is not None)
    rows = {
        "Error": (" | ".join(errors), held_out(result)),
        "Latency": (" | ".join(latencies),),
        "Target": result.checks,
        "In FP16": (f"{percent(result.fp16_share)} of the work; {pinned_arithmetic(result)}",),
        "Proof": (proof(result),),
    }
    return {label: shown for label, lines in rows.items() if (shown := [line for line in lines if line])}


def the_rest(result: SearchResult, *, groups: int, lines: int) -> str:
    """What is left for the report after so many groups, and so many lines of each other kind."""
    left_out = {
        "more group": len(result.groups) - groups,
        "more check": len(result.checks) - lines,
        "more warning": len(result.warnings) - lines,
        "more note": len(result.notes) - lines,
    }
    rest = ", ".join(counted(count, noun) for noun, count in left_out.items() if count > 0)
    return f"{effort(result)}. The report has {rest or 'the details'}."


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
