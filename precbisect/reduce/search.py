"""Shrinking a failing model by cutting it. No tensor is marked, so a fusion fault survives."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Profile, Tensors, is_float
from precbisect.common.spelling import counted
from precbisect.errors import BuildError, ModelError, SampleError
from precbisect.graph.cutting import cut, outline, separable_nodes
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.model import Model
from precbisect.precision.assignment import Assignment
from precbisect.samples import load_samples
from precbisect.search import core, policy
from precbisect.search.core import Answer
from precbisect.targets import Measurement, Target, parse_target
from precbisect.targets.bounds import Bound
from precbisect.targets.check import round_down
from precbisect.targets.guards import Guards
from precbisect.targets.variation import Varies
from precbisect.trials import tasks
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.cache import digest
from precbisect.trials.oracle import Oracle
from precbisect.trials.problem import Problem

_DEFAULT_BOUND = 1e-2


def shrink(
    nodes: Sequence[str], feeders: Mapping[str, Collection[str]], fails: core.Ask[str]
) -> frozenset[str]:
    """Cut the end off, then the side branches, then the start. `nodes` are in order, and fail together."""
    prefix = core.passing_prefix(nodes, fails, first=len(nodes))
    assert prefix is not None
    backwards = list(reversed(nodes[: len(prefix)]))
    upstream = {backwards[0]}
    for node in backwards:
        if node in upstream:
            upstream.update(feeders[node])
    if fails(prefix & upstream):
        backwards = [node for node in backwards if node in upstream]
    # Lengths double from one: the fault is usually near the new end, and small cuts build quickly.
    window = core.passing_prefix(backwards, fails)
    assert window is not None
    if len(window) > policy.MOST_SINGLE_BUILDS:
        return window
    return core.prune(
        [node for node in nodes if node in window], lambda kept: fails(kept) if kept else Answer.FAIL
    )


@dataclass(frozen=True)
class Piece:
    """A model that was seen to fail, with all that it takes to see that again."""

    model: Model
    assignment: Assignment
    sample: Tensors
    profile: Profile
    target: Target


class Reducer:
    """Works on the worst sample of an assignment that `oracle` has found to miss the target."""

    def __init__(self, oracle: Oracle, assignment: Assignment, interpreter: Interpreter) -> None:
        self._oracle, self._mix, self._interpreter = oracle, assignment, interpreter
        oracle.put_worst_first(assignment)
        problem, self._index = oracle.problem, oracle.active[0]
        self._model, self._sample = problem.model, problem.feed(self._index)
        self._inner = _inner_target(problem.target, oracle.runner.cache.measurements(assignment)[self._index])
        self._whole = Piece(
            problem.model, assignment, problem.samples[self._index], problem.profile, problem.target
        )
        # Only the latest are kept, since each holds its inputs.
        self._failing: deque[Piece] = deque(maxlen=2)

    def run(self) -> list[Piece]:
        """Failing pieces, the smallest first and the whole model last. A spent budget ends the cutting."""
        model = self._model
        separable = [node.id for node in separable_nodes(model)]
        feeders: dict[str, set[str]] = {}
        inseparable = {node.id for node in model.graph.nodes} - set(separable)
        for node in model.graph.nodes:
            direct = {model.producer[v].id for v in (*node.inputs, *node.captured) if v in model.producer}
            feeders[node.id] = direct.union(*(feeders[name] for name in direct & inseparable))
        fails = cache(lambda kept: Answer.PASS if len(kept) == len(separable) else self._fails(kept))
        with suppress(BudgetExceeded):
            if separable:
                shrink(separable, feeders, fails)
        return [*reversed(self._failing), self._whole]

    def _fails(self, kept: frozenset[str]) -> Answer:
        """The cutting looks for a failure, so to the bisection that is a pass."""
        oracle = self._oracle
        oracle.budget.require(builds=oracle.runner.builds)
        part = outline(self._model, kept)
        if not part.outputs:
            return Answer.FAIL
        # A node's outputs can be replaced only all together.
        siblings = [name for output in part.outputs for name in self._model.producer[output].outputs if name]
        # The FP32 run is repeated for each cut: that is cheap beside a build, and keeps few tensors.
        values = self._interpreter.values(self._sample, {*part.inputs, *siblings})
        model, sample = cut(self._model, part, values)
        try:
            samples = load_samples([sample] if sample else None, input_specs(model))
        except SampleError:
            # Inputs that hold NaN, say, could not be read back from the saved file.
            return Answer.FAIL
        floats = {is_float(values[name].dtype) for name in part.outputs}
        specs = [self._inner if kind else "agree=1" for kind in sorted(floats, reverse=True)]
        target = parse_target(specs, output_specs(model))
        pins, forced = (ids.intersection(model.nodes) for ids in (self._mix.pins, self._mix.forced_low))
        piece = Piece(
            model, replace(self._mix, pins=pins, forced_low=forced), sample, samples.profile, target
        )
        references = {name: values[name] for name in part.outputs}
        key = digest(oracle.problem.key, sorted(kept))
        on_cut = oracle.on(Problem(key, model, samples.items, samples.profile, target, [references]))
        engine = on_cut.runner.cache.engine(piece.assignment)
        try:
            trial = on_cut.trial(
                piece.assignment, f"cut of {counted(len(model.graph.nodes), 'node')}", whole=True
            )
            if trial.met or trial.verdict is None:
                return Answer.FAIL if trial.met else Answer.UNRESOLVED
            [outputs] = oracle.runner.pool.call(tasks.collect, on_cut.problem, engine, piece.assignment, [0])
        except BuildError:
            return Answer.UNRESOLVED
        finally:
            # A cut's engine may be nearly as large as the model's.
            engine.unlink(missing_ok=True)
        # Before TensorRT 10, INT64 outputs come back as INT32.
        results = {name: outputs[name].astype(values[name].dtype) for name in part.outputs}
        if not self._spoils_model({name: values[name] for name in siblings} | results):
            return Answer.FAIL
        self._failing.append(piece)
        return Answer.PASS

    def _spoils_model(self, results: Tensors) -> bool:
        """Whether the model misses its own target when the rest of it reads these results, in FP32.

        Without this, the cutting would settle on the first harmless fault, such as a mask that becomes -inf.
        """
        problem = self._oracle.problem
        if problem.recordings:
            # A plugin's outputs are recordings, which would not pass the damage on.
            return True
        try:
            outputs = self._interpreter.run({**self._sample, **results}, None)
        except ModelError:
            return True
        return not problem.target.judge([problem.measure(outputs, self._index)]).met


def _inner_target(target: Target, measurement: Measurement) -> str:
    """What a cut's float outputs must meet. Other measures than these mean nothing for an inner tensor."""
    missed = [check for check in target.checks if not all(r.met for r in check.read([measurement]))]
    guards = {check.kind: check.terms for check in missed if isinstance(check, Guards | Varies)}
    error = target.judge([measurement]).error
    given = [check.limit for check in target.checks if isinstance(check, Bound) and check.kind == "rel_l2"]
    if bounds := [limit for limit in given if not error <= limit]:
        return f"rel_l2={min(bounds)}"
    if guards and all(isinstance(check, Guards | Varies) for check in missed):
        # The whole output's error is then ordinary rounding, and every cut would exceed half of it.
        return f"rel_l2={min(given, default=_DEFAULT_BOUND)},{','.join(guards.values())}"
    bound = min(_DEFAULT_BOUND, round_down(error / 2)) if 0 < error < math.inf else _DEFAULT_BOUND
    return f"rel_l2={bound}"
