"""Made-up findings for the report's tests: a stack of blocks whose RMSNorms overflow."""

import math
from dataclasses import replace

from precbisect.plan.schema import Culprit, Environment, ModelIdentity, Plan, Proof, pins_digest
from precbisect.results.records import (
    AppliedRewrite,
    CulpritGroup,
    Figures,
    Gain,
    HeldOut,
    Layer,
    SearchResult,
    Trace,
    TrialRecord,
    WeightNote,
)

EMULATOR = Environment(backend="emulator", route="emulated", versions={"onnxruntime": "1.23.0"})
ENGINE = Environment(
    backend="tensorrt", route="constraints", versions={"tensorrt": "10.3.0"}, gpu="Orin", on_engine=True
)
BLOCK = ("Add", "Pow", "ReduceMean", "Sqrt", "Div", "Mul", "MatMul", "Relu", "Gemm", "Reshape")
REASON = "Pow squares values up to 3,120 to 9.7e6; FP16 ends at 65,504."
REMEDY = "Compute this norm in FP32."
HOSTILE = (
    "</script><script>window.hacked=1</script><!--",
    '"><img src=x onerror="window.hacked=1">',
    "<b>%{x}</b><extra>$a^2$ &amp; {{ 7 * 7 }}",
    "[bold red]x[/nope] :smile:",
    "a\x1b[2Jb\nc\u202ed\x00\x9b",
    "=1+1",
    "层/é/שלום",
    "long" * 100,
)


def block_layers(block):
    """The first block is sound. The second overflows at its Pow, and NaN follows from its Div on."""
    names = [f"/block.{block}/{op}" for op in BLOCK]
    feeds = [(f"/block.{block - 1}/Reshape",) if block else (), *((name,) for name in names[:-1])]
    feeds[4] += (names[0],)
    peaks = (3120.0, 9.7e6, 81000.0, 284.0) if block else (12.0, 144.0, 9.0, 3.0)
    for step, (name, op) in enumerate(zip(names, BLOCK, strict=True)):
        index = block * len(BLOCK) + step
        sound = 0.0 if index == 0 else 4e-4 * (1.5 + math.sin(index)) * (1 + math.log10(index))
        measured = op != "Reshape"
        error = sound if index < 11 else math.inf if index < 14 else math.nan
        local = math.inf if block == 1 and op == "Pow" else 2e-4 + step * 1e-5
        yield Layer(
            name=name,
            op_type=op,
            module=f"blocks.{block}.norm" if 1 <= step <= 5 else None,
            producers=feeds[step],
            max_abs=(peaks[step] if step < 4 else 5.0 * step) if measured else None,
            min_abs=10 ** (-6 + 2 * math.sin(index)) if measured else None,
            error=error if measured else None,
            local_error=local if measured else None,
            error_after=sound if measured else None,
            pinned=block > 0 and 1 <= step <= 3,
        )


def overflowing(blocks=14, environment=ENGINE):
    layers = tuple(layer for block in range(blocks) for layer in block_layers(block))
    pins = tuple(
        Culprit(
            name=layer.name,
            op_type=layer.op_type,
            cause="overflow",
            role="source" if layer.op_type == "Pow" else "carrier",
            reason=REASON if layer.op_type == "Pow" else "It carries the square until it fits again.",
            module=layer.module,
            evidence={"max_abs": layer.max_abs, "local_error": layer.local_error},
        )
        for layer in layers
        if layer.pinned
    )
    emulated = environment.route == "emulated"
    proof = Proof(
        **environment.model_dump(),
        target=("rel_l2=1e-2",),
        target_met=True,
        error=1.8e-3,
        pins_sha256=pins_digest(pins, (), ()),
    )
    instances = tuple(pins[start : start + 3] for start in range(0, len(pins), 3))
    weights = (
        WeightNote("embedding", "/block.0/Gemm", 4096, 0, 31, 2, 1.2e-7, matters=False),
        WeightNote("epsilon", "/block.0/Add", 1, 0, 0, 1, 0.4, matters=True),
    )
    return SearchResult(
        plan=Plan(
            format_version=1,
            model=ModelIdentity(name="model.onnx", sha256="ab" * 32, graph_sha256="cd" * 32),
            target_met=True,
            trials=3,
            engine_builds=0 if emulated else 2,
            fp32_nodes=pins,
            proofs=(proof,),
        ),
        verdict="The plan meets the target.",
        environment=environment,
        trace=Trace(EMULATOR, layers, "/block.1/Pow", weights),
        groups=(CulpritGroup(f"{len(instances)} RMSNorms", "overflow", REASON, instances, REMEDY),),
        trials=(
            TrialRecord("emulator", "plain FP16", 0, "missed", math.nan, 0.31, cached=False),
            TrialRecord(
                "tensorrt", "bisect", 3, "failed", None, 41.0, cached=False, message="No tactic\nfits"
            ),
            TrialRecord(
                "tensorrt", "prove", len(pins), "met", 1.8e-3, 0.0, True, tightest="logits: top1 0.99"
            ),
        ),
        figures={
            "fp32": Figures(2e-6, emulated, None if emulated else 4.2),
            "fp16": Figures(math.nan, emulated, None if emulated else 1.5, met=False),
            "mixed": Figures(1.8e-3, emulated, None if emulated else 1.62),
        },
        checks=("logits: rel_l2 1.8e-3, at most 0.01",),
        fp16_share=0.964,
        arithmetic_nodes=blocks * 9,
        fp32_arithmetic_nodes=len(pins),
        samples=8,
        seconds=74.0,
        held_out=HeldOut(2, 2.1e-3, joined=False),
        advice=("Ship the engine.", "Deploy it."),
        readiness="ship",
        pinned=tuple(pin.name for pin in pins),
        model_folder="t5",
    )


def healthy():
    findings = overflowing(1, EMULATOR)
    return replace(
        findings,
        plan=findings.plan.model_copy(update={"fp32_nodes": ()}),
        verdict="Plain FP16 meets the target.",
        trace=replace(findings.trace, first_blow_up=None, weights=()),
        groups=(),
        pinned=(),
        figures={"fp16": Figures(1.8e-3, emulated=True), "mixed": Figures(1.8e-3, emulated=True)},
        fp16_share=1.0,
    )


def missed_without_trace():
    findings = overflowing()
    return replace(
        findings,
        plan=findings.plan.model_copy(update={"target_met": False, "stop_reason": "The budget ran out."}),
        verdict="The best plan misses the target.",
        advice=("Do not ship.", "Search again."),
        readiness="no",
        trace=None,
        figures={"fp16": Figures(math.inf, True, met=False), "mixed": Figures(0.3, False, 1.62, met=False)},
        held_out=HeldOut(2, 0.5, joined=True),
        warnings=("The samples are random.",),
        notes=("Turning TF32 off mends the FP32 engine.",),
    )


def rewritten():
    """The last norm is rescaled, and a mask is clamped as a precaution."""
    findings = overflowing()
    (group,) = findings.groups
    last = tuple(culprit.model_copy(update={"cure": "rescale"}) for culprit in group.instances[-1])
    pins_alone, figures = Figures(1.7e-3, emulated=False, latency_ms=2.4), findings.figures
    return replace(
        findings,
        plan=findings.plan.model_copy(update={"fp32_nodes": (*findings.culprits[:-3], *last)}),
        groups=(replace(group, instances=(*group.instances[:-1], last)),),
        pinned=findings.pinned[:-3],
        rewrites=(
            AppliedRewrite(
                "rescale", "rescaled", "Scaled 3 nodes.", True, nodes=(("/block.13/Add", "divided by 4"),)
            ),
            AppliedRewrite("clamp_masks", "clamped", "Clamps the mask.", False, "Mask with -10,000."),
        ),
        gains=(
            Gain("Pins alone", replace(figures["fp16"], met=False), pins_alone),
            Gain("Rewrites", pins_alone, figures["mixed"], (0.8, 0.964)),
        ),
    )


def wrong_engine():
    findings = overflowing()
    layers = tuple(
        replace(layer, engine_error=0.3 if layer.name == "/block.9/Gemm" else 1e-6)
        for layer in findings.trace.layers
    )
    return replace(
        missed_without_trace(),
        trace=replace(findings.trace, layers=layers),
        advice=("Do not ship.", "Use `reduce --fp32`."),
    )


def hostile():
    """Every text that a model or a runtime can supply is one of HOSTILE."""
    findings = overflowing(2)
    layers = tuple(
        Layer(name, name, name, HOSTILE[max(0, i - 1) : i], 10.0**i, 1e-3, 10.0 ** (i - 6), 1e-4, 1e-7, True)
        for i, name in enumerate(HOSTILE)
    )
    pins = tuple(
        Culprit(name=n, op_type=n, cause="unexplained", reason=n, module=n, evidence={n: math.nan})
        for n in HOSTILE
    )
    weights = tuple(WeightNote(name, name, 1, 1, 0, 0, math.inf, matters=True) for name in HOSTILE)
    model = findings.plan.model.model_copy(update={"name": "</title>" + HOSTILE[0]})
    return replace(
        findings,
        plan=findings.plan.model_copy(update={"fp32_nodes": pins, "model": model}),
        verdict=" ".join(HOSTILE[:5]),
        environment=ENGINE.model_copy(update={"gpu": HOSTILE[4], "versions": {HOSTILE[1]: HOSTILE[0]}}),
        trace=Trace(EMULATOR, layers, HOSTILE[2], weights, HOSTILE),
        groups=tuple(
            CulpritGroup(pin.name, "unexplained", pin.name, ((pin,), (pin,)), pin.name) for pin in pins
        ),
        trials=tuple(TrialRecord(name, name, 1, "failed", None, 1.0, False, name) for name in HOSTILE),
        checks=HOSTILE,
        notes=HOSTILE[3:],
        advice=(HOSTILE[0], f"`{HOSTILE[1]}` {HOSTILE[0]}", HOSTILE[4]),
        command_line=HOSTILE[1],
        remaining_fault=HOSTILE[0],
        pinned=HOSTILE,
        rewrites=tuple(
            AppliedRewrite(name, "fused", name, False, name, name, ((name, name),)) for name in HOSTILE[:2]
        ),
        model_folder=HOSTILE[0],
        warnings=HOSTILE,
    )
