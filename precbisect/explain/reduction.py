"""The words for what cutting a model down has found."""

from collections.abc import Iterator, Sequence

from precbisect.common.spelling import counted, number
from precbisect.explain.notes import limit_reached
from precbisect.explain.phrases import where
from precbisect.plan.schema import Environment
from precbisect.trials.budget import Budget


def nothing_fails(error: float, environment: Environment) -> str:
    return (
        f"Nothing to reduce: the model meets the target with an error of {number(error)} "
        f"({where(environment)})."
    )


def reduced(kept: int, total: int, specs: Sequence[str], error: float, environment: Environment) -> str:
    return (
        f"Kept {kept} of {total} nodes. The saved model misses {', '.join(specs)}: the error is "
        f"{number(error)} ({where(environment)})."
    )


def fails_only_once(error: float, environment: Environment) -> str:
    return (
        f"The model missed the target once (error {number(error)}, {where(environment)}) but not when it was "
        "built again, so nothing was saved. `precbisect verify --builds` measures how builds vary."
    )


def obstacles(budget: Budget) -> Iterator[str]:
    if budget.stopped_by:
        yield f"The cutting stopped early: {limit_reached(budget.stopped_by)}. A smaller model may fail too."
    if failures := [trial.message for trial in budget.records if trial.outcome == "failed"]:
        yield (
            f"{counted(len(failures), 'cut')} could not be built, and did not count as failing: {failures[0]}"
        )
