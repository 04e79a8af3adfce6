"""Reading what the user wants tried beyond the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

from precbisect.edges.state import check_state
from precbisect.errors import OptionError
from precbisect.graph.model import Model
from precbisect.plan.schema import EdgeKind, Plan
from precbisect.trials.run import RunOptions

EdgesLike = str | Sequence[str] | None
KINDS: tuple[EdgeKind, ...] = get_args(EdgeKind)
# INT8's ranges come from the samples, so larger inputs are clipped whatever the plan.
FOR_INT8 = tuple(kind for kind in KINDS if kind != "amplitudes")


def _kinds(edges: str | Sequence[str]) -> tuple[EdgeKind, ...]:
    words = [
        word.strip().lower()
        for part in ([edges] if isinstance(edges, str) else edges)
        for word in part.split(",")
    ]
    chosen = set(KINDS if words and all(word.startswith("no-") for word in words) else ())
    for word in words:
        named = {"all": KINDS, "none": ()}.get(
            word, [kind for kind in KINDS if kind == word.removeprefix("no-")]
        )
        if not named and word != "none":
            raise OptionError(
                f"'{word}' is no kind of edge sample. Give all, none, or any of {', '.join(KINDS)}; "
                "to leave one out, write it like no-zeros."
            )
        chosen = chosen - set(named) if word.startswith("no-") else chosen | set(named)
    return tuple(kind for kind in KINDS if kind in chosen)


def with_edges(
    options: RunOptions,
    model: Model,
    plan: Plan | None,
    edges: EdgesLike,
    state: Mapping[str, str] | None,
    default: tuple[EdgeKind, ...],
) -> RunOptions:
    """What is given replaces what the plan records. `default` serves where neither says."""
    kinds = default if plan is None or plan.edges is None else plan.edges
    if edges is not None:
        kinds = _kinds(edges)
    elif state:
        kinds = _kinds([*kinds, "state"])
    if state and "state" not in kinds:
        raise OptionError("A state was named, and the edge samples leave out 'state'. Drop one of the two.")
    named = dict(state or (plan.state if plan else {}))
    check_state(model, named)
    return replace(options, edges=kinds, state=named)
