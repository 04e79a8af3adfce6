"""What a run is about. Nothing in it changes once the FP32 reference is known."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.signature import Profile, Tensors
from precbisect.diagnose.measures import NOTABLE_ERROR, output_error, severity
from precbisect.edges.calls import Calls, Runner
from precbisect.edges.edge import Edge
from precbisect.edges.reruns import Reruns
from precbisect.graph.model import Model
from precbisect.plan.schema import EdgeKind, Environment, SampleSet
from precbisect.precision.assignment import Assignment
from precbisect.targets import Measurement, Target
from precbisect.targets.edges import Case, EdgeError, edge_measurement
from precbisect.targets.ties import DEFAULT_CLOSENESS, settle

# Where FP32's own last digits move an edge sample's outputs by more, it has no answer to compare with.
_UNSTABLE = 1e-3
# In these all scores may tie, so that any choice among them is right.
_FEATURELESS = Case.ZEROS | Case.NEAR_ZERO | Case.EMPTY
_TIES = "ties:"


@dataclass(frozen=True, eq=False)
class Problem:
    # The same for any two problems whose measurements are interchangeable.
    key: str
    model: Model
    # The user's, and then the edge samples.
    samples: Sequence[Tensors]
    profile: Profile
    target: Target
    references: Sequence[Tensors]
    sample_set: SampleSet | None = None
    # The samples that the search does not see, so that they can test its result.
    held_out: tuple[int, ...] = ()
    # For each sample, the outputs of plugins that only an engine can run.
    recordings: Sequence[Tensors] = ()
    # By the index of their sample, and the kinds of them that were asked for.
    edges: Mapping[int, Edge] = field(default_factory=dict)
    edge_kinds: tuple[EdgeKind, ...] = ()
    # The output that each state input is fed from.
    state: Mapping[str, str] = field(default_factory=dict)
    reruns: Reruns | None = None
    _own_errors: dict[int, Mapping[str, EdgeError]] = field(default_factory=dict, init=False)

    @property
    def given(self) -> Sequence[Tensors]:
        return self.samples[: len(self.samples) - len(self.edges)]

    def edges_for(self, environment: Environment) -> list[int]:
        """The edge samples that can be run there."""
        return [i for i, edge in self.edges.items() if environment.feeds_state_back or not edge.calls]

    def calls_of(self, index: int) -> Calls | None:
        """The run of calls that this sample stands for, if any."""
        return self.edges[index].calls if index in self.edges else None

    def feed(self, index: int) -> Tensors:
        """A sample as the emulator needs it."""
        return {**self.samples[index], **self.recordings[index]} if self.recordings else self.samples[index]

    def feeds_to_trace(self, index: int, interpreter: Interpreter, assignment: Assignment) -> list[Tensors]:
        """The sample, and before it, for a run of calls, any earlier call on which the assignment fails."""
        if (calls := self.calls_of(index)) is None:
            return [self.feed(index)]
        run = interpreter.on(assignment.model(self.model)).run
        exact, low = (partial(run, typing=each) for each in (None, assignment.typing(self.model)))
        return [*filter(None, [calls.faulty_call(exact, low)]), self.feed(index)]

    def measure(self, outputs: Tensors, index: int) -> Measurement:
        """Tensors that are marked for a trace are no outputs of the model, so no metric sees them."""
        reference = self.references[index]
        outputs = {name: tensor for name, tensor in outputs.items() if name in reference}
        if index in self.edges:
            return self.measure_edge(self._edge_errors(outputs, index), index)
        return self.target.measure(reference, self._settled(outputs, index, self._ties), index) | self._marks

    def measure_run(self, run: Runner, index: int) -> Measurement:
        """What `run` gives for this sample, which may be a run of calls."""
        if (calls := self.calls_of(index)) is None:
            return self.measure(self.outputs_of(run, self.feed(index), index), index)
        try:
            return self.measure_edge(calls.play(run), index)
        except EmulationFailed:
            broken = dict.fromkeys(self.references[index], EdgeError(math.nan, nonfinite=True))
            return edge_measurement(self.edges[index].cases, broken)

    def outputs_of(self, run: Runner, inputs: Tensors, index: int) -> Tensors:
        """With no result at all: NaN where that can be said, and the wrong shape elsewhere."""
        try:
            return run(inputs)
        except EmulationFailed:
            return {
                name: np.full_like(value, np.nan)
                if value.dtype.kind == "f" and value.size
                else np.zeros((0, *value.shape))
                for name, value in self.references[index].items()
            }

    def measure_edge(self, errors: Mapping[str, EdgeError], index: int) -> Measurement:
        """An output that FP32 does not reproduce there need only be finite."""
        if any(error.error > NOTABLE_ERROR or error.parting for error in errors.values()):
            own = self._own_error(index)
            errors = {
                name: error if error.nonfinite or own.get(name, error).error <= _UNSTABLE else EdgeError()
                for name, error in errors.items()
            }
        return edge_measurement(self.edges[index].cases, errors)

    def can_judge(self, measurement: Measurement, index: int) -> bool:
        """Whether a measurement that was made for another target serves this one."""
        marks = {name: value for name, value in measurement.items() if name.startswith(_TIES)}
        return (index in self.edges or marks == self._marks) and self.target.can_judge(measurement)

    @property
    def _ties(self) -> dict[str, float]:
        chosen = self.reruns.chosen_outputs if self.reruns else frozenset()
        return {name: closeness for name, closeness in self.target.ties.items() if name in chosen}

    @property
    def _marks(self) -> Measurement:
        return {_TIES + name: closeness for name, closeness in self._ties.items()}

    def _settled(self, outputs: Tensors, index: int, ties: Mapping[str, float]) -> Tensors:
        """Without the differences that FP32's own near ties explain."""
        reference, settled = self.references[index], dict(outputs)
        for name, closeness in ties.items():
            bearable = NOTABLE_ERROR if reference[name].dtype.kind == "f" else 0
            if self.reruns and severity(output_error([reference[name]], [outputs[name]])) > bearable:
                others = [
                    each[name] for each in self.reruns.alternatives(index, self.samples[index], closeness)
                ]
                kinds = name in self.reruns.reordered_outputs, name in self.reruns.rounded_outputs
                settled[name] = settle(reference[name], outputs[name], others, *kinds)
        return settled

    def _edge_errors(self, outputs: Tensors, index: int) -> dict[str, EdgeError]:
        edge, reference = self.edges[index], self.references[index]
        chosen = self.reruns.chosen_outputs if self.reruns else frozenset()
        if not edge.cases & _FEATURELESS:
            return edge.errors(
                reference, self._settled(outputs, index, dict.fromkeys(chosen, DEFAULT_CLOSENESS))
            )
        errors = edge.errors(reference, outputs)
        return errors | {name: EdgeError() for name in chosen if not errors[name].nonfinite}

    def _own_error(self, index: int) -> Mapping[str, EdgeError]:
        if index not in self._own_errors and self.reruns:
            calls = self.edges[index].calls
            run: Runner = self.reruns.with_other_sums
            try:
                found = calls.play(run) if calls else self._edge_errors(run(self.samples[index]), index)
            except EmulationFailed:
                found = {}
            self._own_errors[index] = found
        return self._own_errors.get(index, {})
