"""What was tried beyond the samples, and what could not be."""

from collections.abc import Iterator, Mapping

from precbisect.common.spelling import counted, listed, quoted
from precbisect.plan.schema import Environment
from precbisect.targets import Measurement
from precbisect.targets.edges import CASES, REFUSED, Case, cases_in
from precbisect.trials.problem import Problem


def _words(problem: Problem, indices: list[int]) -> tuple[str, ...]:
    words: dict[Case, str] = {}
    for edge in (problem.edges[index] for index in indices):
        words |= {case: CASES[case][1] for case in cases_in(edge.cases)}
        if calls := edge.calls:
            noun = "greedy token" if calls.logits else "call"
            words[edge.cases] = f"{counted(len(calls.feeds), noun)} with the state fed back"
    return tuple(dict.fromkeys(words[case] for case in CASES if case in words))


def tried(problem: Problem, measurements: Mapping[int, Measurement]) -> tuple[str, ...]:
    """`measurements` are those of the runtime that gave the verdict."""
    return _words(problem, [i for i in problem.edges if i in measurements and REFUSED not in measurements[i]])


def untried(problem: Problem, measurements: Mapping[int, Measurement]) -> Iterator[str]:
    if refused := [index for index in problem.edges if REFUSED in measurements.get(index, ())]:
        yield (
            f"The runtime refused to run {listed(_words(problem, refused), 4)}, which the FP32 model takes. "
            "If such inputs can occur, keep them from the engine."
        )
    cases = {case for edge in problem.edges.values() for case in cases_in(edge.cases)}
    if problem.state and not any(edge.calls for edge in problem.edges.values()):
        yield (
            f"The state ({quoted(problem.state, 1)}) could not be fed back, since the profile or the FP32 "
            "model does not take the next call. Add a sample from a later call."
        )
    if "shapes" in problem.edge_kinds and Case.LARGEST not in cases:
        for name, limits in problem.profile.items():
            if all(sample[name].shape != limits.max for sample in problem.given):
                yield (
                    f"No sample reaches the largest shape of input '{name}', {limits.max}, and none could be "
                    "made. Some overflow shows only there: add a sample of that shape."
                )
                # A decoder's cache would repeat this for every layer.
                break


def only_emulated(problem: Problem, environment: Environment) -> Iterator[str]:
    if len(problem.edges_for(environment)) < len(problem.edges):
        yield (
            f"{environment.backend} starts afresh for each call, so the engine was not run with its state "
            "fed back. To do that, verify it with --backend tensorrt."
        )
