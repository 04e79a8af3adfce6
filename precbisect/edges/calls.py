"""A run of calls in which each call gets the state that the one before it gave."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from precbisect.backends.base import EmulationFailed, OneOff
from precbisect.common.signature import Array, Profile, Tensors
from precbisect.diagnose.measures import NOTABLE_ERROR, output_error, severity
from precbisect.edges.reruns import NEAR_TIE, spread_and_range
from precbisect.edges.roles import Roles, rows_of
from precbisect.graph.choices import choices, outputs_after
from precbisect.graph.model import Model
from precbisect.samples.profile import outside
from precbisect.targets.edges import EdgeError, edge_error
from precbisect.targets.ties import DEFAULT_CLOSENESS
from precbisect.targets.variation import CONTENDERS, error_among_best

FEWEST_CALLS, _MOST_CALLS = 64, 4096
# A run is as long as this many node executions, or this many values read, allow.
_MOST_STEPS, _MOST_VALUES = 60_000, 1 << 30
_CHECKED_CALLS, _PARTS = 64, 4
_SHORTEST_RUN = 4
# State that grows by more is not meant to be fed back for so long.
_RUNAWAY = 1e6
# Chance alone moves the error of rounding by less than this factor from call to call.
_STANDS_OUT = 4

Runner = Callable[[Tensors], Tensors]


@dataclass(frozen=True, eq=False)
class Calls:
    state: Mapping[str, str]
    # The first has every input, and the others all but the state.
    feeds: Sequence[Tensors]
    # FP32's outputs, by the number of the call.
    expected: Mapping[int, Tensors]
    # The output from which FP32 chose each next token, if the model is a decoder.
    logits: str | None
    # Outputs that a near tie may change in any call. They need only be finite, and the state shows any drift.
    chosen: Collection[str] = ()

    def play(self, run: Runner) -> dict[str, EdgeError]:
        """The error of each output in the worst quarter of the run."""
        found = {
            number: {name: np.array(outputs[name]) for name in self.expected[number]}
            for number, (_, outputs) in enumerate(self._each(run))
            if number in self.expected
        }
        errors = dict.fromkeys(self.state.values(), EdgeError())
        for name in self.expected[max(self.expected)]:
            parts = (part.tolist() for part in np.array_split(list(self.expected), _PARTS))
            each = [
                self._error(name, [(self.expected[n][name], found[n][name]) for n in part]) for part in parts
            ]
            broken = [error for error in each if error.nonfinite]
            worst = EdgeError() if name in self.chosen else EdgeError(*map(max, zip(*each, strict=True)))
            errors[name] = broken[0] if broken else worst
        return errors

    def faulty_call(self, exact: Runner, run: Runner) -> Tensors | None:
        """The inputs of the call in which `run` errs most, if that is far more than in the last call.

        Each call starts from FP32's state here, so that its error is its own.
        """
        worst, most, error = None, 0.0, 0.0
        for inputs, expected in self._each(exact):
            try:
                got = run(inputs)
            except EmulationFailed:
                return inputs
            error = severity(output_error(list(expected.values()), [got[name] for name in expected]))
            worst, most = (inputs, error) if error > most else (worst, most)
        return worst if most > _STANDS_OUT * max(error, NOTABLE_ERROR) else None

    def _each(self, run: Runner) -> Iterator[tuple[Tensors, Tensors]]:
        """Each call's inputs and outputs."""
        carried: Tensors = {}
        for feed in self.feeds:
            inputs = OneOff({**feed, **carried})
            outputs = run(inputs)
            yield inputs, outputs
            carried = {n: outputs[source].astype(self.feeds[0][n].dtype) for n, source in self.state.items()}

    def _error(self, name: str, pairs: list[tuple[Array, Array]]) -> EdgeError:
        alike = [pair for pair in pairs if pair[0].shape == pair[1].shape] or pairs[:1]
        has_rows = len({a.shape[-1:] for pair in alike for a in pair}) == 1 and alike[0][0].ndim
        width = alike[0][0].shape[-1:] if has_rows and alike[0][0].size else ()
        expected, got = (
            np.concatenate([a.reshape(-1, *width) for a in side]) for side in zip(*alike, strict=True)
        )
        error = edge_error(expected, got, 0.0)
        if name != self.logits or error.nonfinite or expected.shape != got.shape:
            return error
        return error._replace(among_best=error_among_best(expected, got), parting=parting(expected, got))


def parting(expected: Array, got: Array) -> float:
    """How far FP32 puts any chosen token behind its own choice. Up to 1 is a near tie."""
    best = np.sort(expected)[:, -CONTENDERS:].astype(np.float64)
    chosen = np.take_along_axis(expected, got.argmax(-1)[:, None], axis=-1)[:, 0]
    near = NEAR_TIE * DEFAULT_CLOSENESS * spread_and_range(best)[1][:, 0]
    return float(np.divide(best[:, -1] - chosen, near, out=np.zeros_like(near), where=near > 0).max())


def _decoding(
    model: Model, roles: Roles, sample: Tensors, outputs: Tensors, profile: Profile
) -> tuple[str, str] | None:
    """The token input and the logits of a model that can be given one token at a time."""
    for name, lookups in roles.tokens.items():
        rows = {rows_of(model, node) for node in lookups}
        if name not in roles.positions and sample[name].ndim == 2 and profile[name].min[1] == 1:
            for output, array in outputs.items():
                if array.ndim in (2, 3) and array.shape[-1] in rows and len(array) == len(sample[name]):
                    return name, output
    return None


def _next_feed(roles: Roles, last: Tensors, fresh: Tensors, held: int | None, added: int) -> dict[str, Array]:
    """`held` is the length of a growing cache after the last call, and `added` what the next adds to it."""
    feed = dict(fresh)
    for name, array in last.items():
        if name in roles.positions:
            steps = array.shape[-1] if array.ndim and held is not None else 1
            feed[name] = array + (array.shape[-1] if array.ndim else 1)
            if steps > added > 0:
                feed[name] = np.ascontiguousarray(feed[name][..., :added])
        elif name in roles.masks and roles.masks[name][1] is not None and array.shape[-1] == held:
            more = np.full((*array.shape[:-1], added), roles.masks[name][1], array.dtype)
            feed[name] = np.concatenate([array, more], axis=-1)
    return {name: np.asarray(array) for name, array in feed.items()}


def record_calls(
    model: Model,
    run: Callable[[Tensors], Tensors | None],
    samples: Sequence[Tensors],
    roles: Roles,
    state: Mapping[str, str],
    profile: Profile,
) -> tuple[Calls, Tensors, Tensors] | None:
    """The run in FP32, and its last call's inputs and outputs. It ends early where FP32 or the profile does.

    The samples' other inputs take turns. A decoder gets FP32's best token instead.
    """
    first = feed = samples[0]
    if (outputs := run(first)) is None:
        return None
    axes = [
        (name, axis)
        for name, source in state.items()
        for axis, size in enumerate(outputs[source].shape)
        if size != first[name].shape[axis]
    ]
    growing = {state[name] for name, _ in axes}
    decoding = _decoding(model, roles, first, outputs, profile)
    turns = [
        each for each in samples if all(each[n].shape == first[n].shape for n in first if n not in state)
    ]
    values = sum(array.size for array in (*model.constants.values(), *first.values(), *outputs.values()))
    affordable = min(_MOST_STEPS // max(len(model.live), 1), _MOST_VALUES // max(values, 1), _MOST_CALLS)
    count = FEWEST_CALLS if growing or decoding else max(affordable, FEWEST_CALLS)
    ceiling = _RUNAWAY * max(
        1.0, *(float(np.abs(outputs[s].astype(float)).max(initial=0)) for s in state.values())
    )
    feeds: list[Tensors] = [first]
    expected: dict[int, Tensors] = {}
    stride = count // _CHECKED_CALLS
    while True:
        # The first calls are checked too, in case the run ends early.
        if len(feeds) % stride == 0 or len(feeds) <= _SHORTEST_RUN:
            expected[len(feeds) - 1] = {n: array.copy() for n, array in outputs.items() if n not in growing}
        if len(feeds) == count:
            break
        fresh = {name: array for name, array in turns[len(feeds) % len(turns)].items() if name not in state}
        held, added = None, 0
        for name, axis in axes[:1]:
            held = outputs[state[name]].shape[axis]
            added = held - feed[name].shape[axis]
        if decoding:
            tokens, logits = decoding[0], outputs[decoding[1]]
            fresh = {name: array for name, array in feed.items() if name not in state}
            fresh[tokens] = (
                logits.reshape(len(logits), -1, logits.shape[-1])[:, -1:]
                .argmax(-1)
                .astype(first[tokens].dtype)
            )
            added = 1
        news = _next_feed(roles, feeds[-1], fresh, held, added)
        following = news | {name: outputs[source] for name, source in state.items()}
        if outside(following, profile) or (made := run(following)) is None:
            break
        if any(np.abs(made[source].astype(float)).max(initial=0) > ceiling for source in state.values()):
            break
        feed, outputs = following, made
        feeds.append(news)
    if len(feeds) < _SHORTEST_RUN:
        return None
    best = decoding[1] if decoding else None
    chosen = outputs_after(model, choices(model)) - {best, *state.values()}
    return Calls(dict(state), feeds[: max(expected) + 1], expected, best, chosen), feed, outputs
