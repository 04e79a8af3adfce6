"""One block of a model as a problem of its own."""

from dataclasses import replace

from precbisect.common.formats import FP16
from precbisect.diagnose.stats import TensorStats
from precbisect.errors import SampleError
from precbisect.graph.cutting import cut, outline
from precbisect.graph.interface import input_specs, output_specs
from precbisect.precision.assignment import Assignment
from precbisect.samples import load_samples
from precbisect.targets import parse_target
from precbisect.targets.check import round_up
from precbisect.trials.cache import digest
from precbisect.trials.problem import Problem


def block_problem(
    whole: Problem, index: int, assignment: Assignment, stats: TensorStats, nodes: frozenset[str]
) -> Problem | None:
    """These nodes, fed with FP32's tensors on one sample. `stats` are of the assignment's graph."""
    part = outline(stats.model, nodes)
    outputs = tuple(
        name
        for name in part.outputs
        if name in stats.model.varying and 0 < stats.peak.get(name, 0) < FP16.largest
    )
    if not outputs:
        return None
    values = stats.interpreter.values(whole.feed(index), {*part.inputs, *outputs})
    model, sample = cut(stats.model, replace(part, outputs=outputs), values)
    try:
        samples = load_samples([sample], input_specs(model))
    except SampleError:
        return None
    key = digest(whole.key, [(r.kind, r.parameters) for r in assignment.rewrites], sorted(nodes), index)
    references = [{name: values[name] for name in outputs}]
    return within(Problem(key, model, samples.items, samples.profile, whole.target, references), 1.0)


def within(problem: Problem, error: float) -> Problem:
    return replace(problem, target=parse_target(f"rel_l2={round_up(error)}", output_specs(problem.model)))
