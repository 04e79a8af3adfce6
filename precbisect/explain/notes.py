"""The words for what happened in a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from precbisect.common.notes import Event, Limit, Note
from precbisect.common.spelling import counted, number, quoted


def limit_reached(limit: Limit) -> str:
    amount = f"{limit.value:g} s" if limit.unit == "second" else counted(int(limit.value), limit.unit)
    return f"the limit of {amount} was reached"


def _reachable(specs: Sequence[str]) -> str:
    return f" The tightest target that it reaches is {' and '.join(specs)}." if specs else ""


def _passed_over(by_error: Mapping[str, Sequence[str]]) -> str:
    reasons = (f"{', '.join(labels)} ({error})" for error, labels in by_error.items())
    return f"Backends that could not be used: {'; '.join(reasons)}."


_MARKED = "Fusion fault: the error vanishes when"
_WARNINGS: dict[Event, Callable[..., str]] = {
    Event.EMPTY_REFERENCE: lambda output: (
        f"In FP32 the output '{output}' is empty, NaN or infinite on every sample, so the verdict says "
        "nothing about it. Give samples that produce values."
    ),
    Event.ZERO_REFERENCE: lambda output: (
        f"The samples leave the output '{output}' at zero, and so test nothing about it. Give samples that "
        "produce values."
    ),
    Event.OUTPUT_AS_SAMPLE: lambda sample, source, output: (
        f"Sample {sample} is the model's own output '{output}' for sample {source}, so expected outputs seem "
        "to be among the inputs. Pass only the inputs' files."
    ),
    Event.OUTPUT_OVERFLOWS: lambda output, peak: (
        f"The output '{output}' is declared FP16 but should hold values up to {number(peak)}, so it is "
        "infinite under any plan. Export it as FP32."
    ),
    Event.NOT_PARSED: lambda nodes, op_types: (
        f"TensorRT's parser has no {', '.join(op_types)} ({quoted(nodes, 1)}), so no engine will build. "
        "Export the model with standard ops and without ONNX Runtime's optimizer, or give a --plugin."
    ),
    Event.DRAWS_DIFFER: lambda nodes, error: (
        f"The model draws random numbers ({quoted(nodes, 1)}), and other draws alone give an error of "
        f"{number(error)}. The emulator holds them equal; an engine cannot, and so cannot be compared. Make "
        "the noise an input of the model, or give samples that scale it to zero."
    ),
    Event.NEVER_RAN: lambda node, body: (
        f"The {'loop body' if body == 'body' else body.replace('_', ' ')} of '{node}' never ran on any "
        "sample, so the verdict says nothing about it. Add a sample that reaches it."
    ),
    Event.LENGTH_CHANGES: lambda output: (
        f"The length of the output '{output}' depends on rounding: FP16 changes it. On other inputs it may "
        "change under this plan too."
    ),
    Event.NO_TRACE: lambda error: f"Layers could not be compared one by one, so the search is slow. {error}",
    Event.NO_ENGINE_TRACE: lambda error: f"The engine could not be traced: {error}",
    Event.NOT_TIMED: lambda error: f"An engine could not be timed: {error}",
    Event.PINS_DROPPED: lambda count, before, after: (
        f"This engine passes with {counted(count, 'node')} fewer in FP32, which took it from "
        f"{number(before)} to {number(after)} ms. Another GPU may need them: to keep them in FP32, search "
        "with --no-latency."
    ),
}
_NOTES: dict[Event, Callable[..., str]] = {
    Event.BACKENDS_PASSED_OVER: _passed_over,
    Event.ENGINE_IS_REFERENCE: lambda: (
        "ONNX Runtime cannot run this model, so the FP32 engine is the reference."
    ),
    Event.WIDENED: lambda formats: (
        "The model computes in 16 bits, so it was widened to FP32 for the reference."
        + f" Its weights were already rounded to {' and '.join(formats)}." * bool(formats)
    ),
    Event.REWRITE_NOT_APPLICABLE: lambda kind, error: f"The rewrite '{kind}' was dropped: {error}.",
    Event.REWRITE_INEXACT: lambda kind, check: (
        f"The rewrite '{kind}' was dropped, since it changes the FP32 outputs ({check})."
    ),
    Event.ONE_MARK_MENDS: lambda tensors, node: (
        f"{_MARKED} {quoted(tensors)} (from '{node}') is marked as an output, which stops the builder from "
        "fusing across it."
    ),
    Event.MARKS_MEND: lambda tensors, node: (
        f"{_MARKED} {len(tensors)} tensors are marked as outputs, which stops the builder from fusing across "
        f"them: {quoted(tensors)}."
    ),
    Event.MARKS_NOT_NARROWED: lambda: (
        f"{_MARKED} the engine's tensors are marked as outputs. The search ended before it found which of "
        "them matter."
    ),
    Event.FP32_ONLY_ROUNDS: lambda: (
        "The FP32 engine differs from the reference only by ordinary FP32 rounding."
    ),
    Event.FP32_DIVERGES: lambda node, op_type, error: (
        f"The FP32 engine first diverges at '{node}' ({op_type}), which adds an error of {number(error)}."
    ),
    Event.OPTIONS_DO_NOT_MEND: lambda options: f"These did not mend the FP32 engine: {'; '.join(options)}.",
    Event.OPTIONS_DO_NOT_BUILD: lambda options: f"These could not be built: {'; '.join(options)}.",
    Event.FP32_PASS_IGNORED: lambda nodes: (
        f"With {quoted(nodes, 1)} pinned, the builder kept the whole engine in FP32. Such passes were not "
        "counted."
    ),
    Event.FP32_PASS_DELIVERED: lambda nodes: (
        f"With {quoted(nodes, 1)} pinned, the builder kept the whole engine in FP32. The search found no "
        "pins that pass otherwise, so the plan's may not be the ones at fault."
    ),
    Event.NOT_NARROWED: lambda: (
        "No smaller set of FP32 nodes was found that passes. A cheaper plan may exist."
    ),
    Event.NOT_COMPARED: lambda engine, limit: (
        f"The {engine} engine was not built for comparison: {limit_reached(limit)}."
    ),
    Event.NOT_BUILT_YET: lambda: "No engine has been built yet.",
    Event.OUT_OF_TIME: lambda limit: f"No engine was finished before {limit_reached(limit)}.",
    Event.INTERRUPTED: lambda: "The comparison with the FP16 and FP32 engines was interrupted.",
    Event.FP32_IS_CHAOTIC: lambda error, node, reachable: (
        f"FP32 does not reproduce itself: changing its last digit gives an error of {number(error)}"
        + f", first at '{node}'" * bool(node)
        + ". No two runtimes will agree on this target. Judge what the task needs with a metric, such as a "
        "distance between spectrograms (--target metrics.py:function)." + _reachable(reachable)
    ),
    Event.NOTHING_TO_QUANTIZE: lambda: (
        "The plan has no INT8: no layer would gain from it. That takes a Conv, Gemm or MatMul in the main "
        "graph that is not pinned or forced, with constant weights and at least 16 channels and rows. For a "
        "dynamic batch, give the size that you run with --opt-shapes."
    ),
    Event.INT8_MISSES: lambda limit: (
        f"The plan has no INT8, since the search for it stopped early: {limit_reached(limit)}."
        if limit
        else "The plan has no INT8: with any of it, the target is missed or left with too little margin. The "
        "report shows what a looser target would allow."
    ),
    Event.INT8_NOT_FASTER: lambda int8, fp16: (
        "The plan has no INT8, since that is no faster on this GPU: the best INT8 engine that meets the "
        "target "
        f"takes {number(int8)} ms, and the FP16 one {number(fp16)} ms. A larger batch may change that."
    ),
    Event.INT8_NOT_TRIED: lambda: "INT8 was not tried, since it starts from a plan that holds in FP16.",
    Event.NO_RANGE: lambda tensors: (
        f"The samples leave {quoted(tensors)} at zero, which gives INT8 no range, so the readers stay in "
        "FP16. To quantize them, give samples with real values there: for a state, from later calls."
    ),
    Event.DEQUANTIZED: lambda: (
        "The model has Q/DQ nodes. Errors are against the same model without them, in FP32, where weights "
        "that were stored as integers stay rounded, and biases that the quantizer corrected stay changed."
    ),
    Event.GIVEN_SCALES_NOT_KEPT: lambda tensors: (
        f"The model's scales for {quoted(tensors)} were replaced: a tensor has one scale here, or if it is a "
        "weight, one for each output channel."
    ),
    Event.GIVEN_SCALES_MENDED: lambda tensors: (
        f"The plan has new scales for {quoted(tensors)}, which lose less than those that were given."
    ),
    Event.GIVEN_INT8_MISSES: lambda error, check: (
        "The quantization that was given loses the accuracy by itself, whatever builds it: emulated, it has "
        f"an error of {number(error)} ({check})."
    ),
    Event.FP32_MISSES: lambda reachable: (
        f"Even FP32 misses the target, so no plan can meet it.{_reachable(reachable)}"
    ),
    Event.FORCED_NODES_MISS: lambda nodes, reachable: (
        f"No plan can meet it with {counted(len(nodes), 'node')} forced to FP16: it is missed even with all "
        f"the others in FP32.{_reachable(reachable)}"
    ),
    Event.FP32_ENGINE_MISSES: lambda error, reachable: (
        f"The all-FP32 engine misses the target too (error {number(error)}), so FP32 nodes cannot help."
        f"{_reachable(reachable)}"
    ),
    Event.OPTION_MENDS: lambda option, error: f"With {option} it meets the target (error {number(error)}).",
}


def remarks(notes: Iterable[Note]) -> list[str]:
    return [sentence(note) for note in notes if note.event not in _WARNINGS]


def sentence(note: Note) -> str:
    return (_NOTES | _WARNINGS)[note.event](**note.facts)


def warnings(notes: Iterable[Note]) -> list[str]:
    return [sentence(note) for note in notes if note.event in _WARNINGS]
