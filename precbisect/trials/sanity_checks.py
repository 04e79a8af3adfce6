"""Checks that add no cure. They say when a comparison, or a pass, means less than it seems to."""

from collections.abc import Collection, Iterator
from itertools import product

from precbisect.common.notes import Event, Note, note
from precbisect.common.signature import Array
from precbisect.diagnose import stability
from precbisect.diagnose.measures import BLOCK, NOTABLE_ERROR, is_fp32_array
from precbisect.diagnose.precautions import diagnose_unreached, unreached
from precbisect.diagnose.stats import TensorStats
from precbisect.precision.assignment import Assignment
from precbisect.targets import Verdict, relative_l2
from precbisect.targets.check import key
from precbisect.trials.oracle import Oracle
from precbisect.trials.problem import Problem

# Outputs that were saved among the inputs show within this many samples, and are of the first few.
_MOST_COMPARED, _MOST_SOURCES = 256, 8


def check_reference(stats: TensorStats, oracle: Oracle) -> Iterator[Note]:
    """Bisection would only chase noise if FP32's own last digits decide the outputs."""
    node, verdict = _rerun(stats, oracle, stability.other_sums)
    if verdict is None or verdict.met or verdict.error <= NOTABLE_ERROR:
        return
    if node is None and (unperturbed := _rerun(stats, oracle, lambda *_: None)[1]) and not unperturbed.met:
        # Nothing magnified the change, and FP32 misses without it: an output may not fit its own type.
        return
    yield note(Event.FP32_IS_CHAOTIC, error=verdict.error, node=node, reachable=verdict.worth_offering)


def check_random_ops(stats: TensorStats, emulator: Oracle) -> Iterator[Note]:
    """Only the emulator draws the reference's random numbers. That does not matter if they are not used."""
    model = stats.model
    if drawing := [node.id for node in model.in_order(model.live) if node.is_random]:
        verdict = _rerun(stats, emulator, stability.other_draws)[1]
        if verdict and not verdict.met:
            yield note(Event.DRAWS_DIFFER, nodes=drawing, error=verdict.error)


def about_samples(problem: Problem) -> Iterator[Note]:
    """File names do not always tell expected outputs from inputs, but their values do."""
    if len(problem.model.graph.inputs) != 1:
        return
    given = [array for sample in problem.given[:_MOST_COMPARED] for array in sample.values()]
    for source, (own, outputs) in enumerate(zip(given[:_MOST_SOURCES], problem.references, strict=False)):
        for (name, made), (at, other) in product(outputs.items(), enumerate(given)):
            # A model may also leave its input nearly as it was.
            if _is_like(made, other) and not _is_like(made, own):
                yield note(Event.OUTPUT_AS_SAMPLE, sample=at, source=source, output=name)
                return


def about_coverage(
    stats: TensorStats, culprits: Collection[str], plain_fp16: Assignment, emulator: Oracle
) -> Iterator[Note]:
    is_held = all(name in culprits for name in diagnose_unreached(stats))
    for node, body in () if is_held else unreached(stats):
        yield note(Event.NEVER_RAN, node=node.id, body=body)
    plain = emulator.runner.cache.measurements(plain_fp16).values()
    for name in stats.model.graph.outputs:
        if any(measurement.get(key("reshaped", name)) for measurement in plain):
            yield note(Event.LENGTH_CHANGES, output=name)


def _is_like(made: Array, given: Array) -> bool:
    if made.shape != given.shape or not (is_fp32_array(made) and is_fp32_array(given)):
        return False
    first, second = made.reshape(-1)[:BLOCK], given.reshape(-1)[:BLOCK]
    return bool(first.any()) and relative_l2(first, second) < NOTABLE_ERROR


def _rerun(
    stats: TensorStats, oracle: Oracle, disturb: stability.Disturb
) -> tuple[str | None, Verdict | None]:
    problem, index = oracle.problem, oracle.active[0]
    if not stats.peak or problem.recordings:
        return None, None
    found = stability.rerun(stats.interpreter, problem.feed(index), disturb)
    verdict = problem.target.judge([problem.measure(found.outputs, index)]) if found.outputs else None
    return found.node, verdict
