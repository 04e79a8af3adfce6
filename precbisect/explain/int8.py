"""An INT8 plan as it is recorded, and the layers that were kept out of INT8, in words."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from precbisect.common.spelling import counted, number, percent
from precbisect.cures.candidate import Candidate
from precbisect.cures.int8_records import quantization_in
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.graph.model import Model
from precbisect.plan.schema import Cause, Culprit, Int8
from precbisect.results.records import CulpritGroup
from precbisect.search.outcome import Outcome
from precbisect.targets.decisions import Classes
from precbisect.trials.problem import Problem

# With fewer rows than this, the ranges that the samples show are often too narrow.
_FEWEST_ROWS = 32
# Samples are varied enough if their answers name as many classes, or this share of all.
_LEAST_SHARE_OF_CLASSES = 0.1


class _Wording(NamedTuple):
    cause: Cause
    # Given the finding's numbers, spelled out.
    reason: Callable[..., str]
    remedy: str = ""


_WORDINGS = {
    Fault.OUTLIERS: _Wording(
        "outliers",
        lambda range, usual_input, **_: (
            f"A few outliers in its input set INT8's range at {range}, while "
            f"99.9% of the values are under {usual_input}, and clipping them is worse."
        ),
        "Train with a bounded activation, such as ReLU6, or with quantization in the loop.",
    ),
    Fault.CLIPPING: _Wording(
        "clipping",
        lambda range, max_input, **_: (
            f"Its input reaches {max_input}, and INT8 clips it at {range}. A wider range rounds too coarsely."
        ),
    ),
    Fault.UNEVEN_CHANNELS: _Wording(
        "uneven_channels",
        lambda max_input, small_channel, **_: (
            f"One channel of its input reaches {max_input} while many stay under "
            f"{small_channel}, but all share one INT8 scale."
        ),
    ),
    Fault.PACKED: _Wording(
        "packed_values",
        lambda max_input, smallest_part, **_: (
            f"Its input joins values up to {max_input} with values under "
            f"{smallest_part}, as boxes are joined with scores, and all share one INT8 scale."
        ),
        "Quantize nothing after that Concat, or make its parts separate outputs.",
    ),
    Fault.COARSE_WEIGHTS: _Wording(
        "coarse_weights",
        lambda weights_error, **_: f"Rounding its weights to INT8 already gives an error of {weights_error}.",
    ),
    Fault.SPREAD: _Wording(
        "magnified_rounding",
        lambda **_: "Its values suit INT8, but the layers after it magnify the rounding.",
    ),
    Fault.CONVERSIONS: _Wording(
        "costly_conversions",
        lambda: (
            "It is not at fault. It lies beside layers in FP16, and converting tensors for it would take "
            "longer than its INT8 saves."
        ),
    ),
    Fault.BUILDER: _Wording(
        "engine_differs",
        lambda emulated_error, engine_error="", **_: (
            f"The quantization is not at fault: the Q/DQ model has an error of {emulated_error} (emulated). "
            "But "
            + (f"the engine had {engine_error}" if engine_error else "TensorRT built no engine")
            + " until this layer was taken out of INT8."
        ),
    ),
}


def record_of(authored: Model, candidate: Candidate) -> Int8 | None:
    typing, model = candidate.assignment.typing(authored), candidate.assignment.model(authored)
    if not (typing.quantization and candidate.quantization):
        return None
    nodes = {
        node.id: typing.quantization.inputs[node.id] for node in model.in_order(typing.quantization.inputs)
    }
    scales = {
        name: scale for name, scale in candidate.quantization.scales.items() if name in model.value_names
    }
    lifted = (
        candidate.lifted[node.id] for node in model.in_order(candidate.lifted.keys() & model.nodes.keys())
    )
    return Int8(nodes=nodes, scales=scales, lifted=tuple(_culprit(model, each) for each in lifted))


def _culprit(model: Model, finding: Finding) -> Culprit:
    if finding.given:
        return finding.given
    node, wording = model.nodes[finding.node], _WORDINGS[finding.fault]
    if is_source := finding.link is Link.SOURCE:
        reason = wording.reason(**{name: number(value) for name, value in finding.numbers.items()})
        if error := finding.numbers.get("group_error"):
            reason += f" Alone in INT8, it moves the outputs by {percent(error)} (emulated)."
    else:
        reason = f"It shares its INT8 input or its kernel with '{finding.source}'."
    return Culprit(
        name=node.id,
        op_type=node.op_type,
        cause=wording.cause,
        role="source" if is_source else "carrier",
        reason=reason,
        module=node.module,
        line=node.line,
        evidence=dict(finding.numbers),
        cure="fp16",
    )


def groups_of(record: Int8 | None, lifted: Mapping[str, Finding]) -> Iterator[CulpritGroup]:
    """One for each cause and op type, the most harmful first."""
    culprits, alike = (
        {c.name: c for c in record.lifted} if record else {},
        dict[tuple[Cause, str], list[Culprit]](),
    )
    for culprit in sorted(culprits.values(), key=lambda each: -each.evidence.get("group_error", 0)):
        if lifted[culprit.name].source not in culprits:
            alike.setdefault((culprit.cause, culprit.op_type), []).append(culprit)
    remedies = {wording.cause: wording.remedy for wording in _WORDINGS.values()}
    for (cause, op_type), sources in alike.items():
        instances = [(s, *(c for c in culprits.values() if lifted[c.name].source == s.name)) for s in sources]
        members = [culprit for instance in instances for culprit in instance]
        is_one_op = all(culprit.op_type == op_type for culprit in members)
        title = counted(len(members), f"{op_type * is_one_op} node".strip())
        yield CulpritGroup(title, cause, sources[0].reason, tuple(instances), remedies.get(cause, ""))


def about_calibration(outcome: Outcome) -> Iterator[str]:
    problem = outcome.problem
    if not (quantization := outcome.state.assignment.quantization):
        return
    if (own := quantization_in(problem.model)) and quantization.scales.items() <= own.scales.items():
        # The scales are the model's own, and owe nothing to the samples.
        return
    rows = sum(
        max((len(each) for each in sample.values() if each.ndim > 1), default=1) for sample in problem.given
    )
    if rows < _FEWEST_ROWS:
        yield (
            f"There are too few samples to calibrate INT8 on: {counted(rows, 'example')} in all. "
            "Other inputs "
            f"may exceed their ranges and be clipped. Give at least {_FEWEST_ROWS}, and better some hundreds."
        )
    elif alike := next(_outputs_with_few_classes(problem), None):
        yield (
            "The samples are too much alike to show that INT8 keeps other inputs' answers: in "
            "'{}' they give only {} of {:,} classes. Add samples of other classes.".format(*alike)
        )
    elif not problem.held_out:
        yield (
            "The scales were calibrated and judged on the same samples. Give eight or more, so that some are "
            "held back to test them."
        )


def _outputs_with_few_classes(problem: Problem) -> Iterator[tuple[str, int, int]]:
    """Crops of one photo count as many examples, but have much the same lead over the next class."""
    for check in (check for check in problem.target.checks if isinstance(check, Classes)):
        for name in check.scope.names:
            seen, classes = check.classes_seen(
                name, (problem.references[at] for at in range(len(problem.given)))
            )
            if seen < min(_FEWEST_ROWS, _LEAST_SHARE_OF_CLASSES * classes):
                yield name, seen, classes
