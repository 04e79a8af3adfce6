"""The builder options that could mend a wrong FP32 build."""

from collections.abc import Sequence
from typing import Any

from precbisect.plan.schema import BuildOptions

_DEFAULT_LEVEL = 3
LEVELS = (_DEFAULT_LEVEL, 2, 0)


class OptionChange(str):
    """The description of a change to the builder's options, with the flag that asks for it."""

    flag: str

    @classmethod
    def of(cls, description: str, flag: str) -> "OptionChange":
        change = cls(description)
        change.flag = flag
        return change


def other_options(
    options: BuildOptions, sources: Sequence[str], levels: Sequence[int]
) -> dict[str, BuildOptions]:
    """`sources` are the tactic sources that are on, and `levels` those to try."""
    changes: dict[OptionChange, dict[str, Any]] = {}
    if options.tf32:
        changes[OptionChange.of("TF32 off", "--no-tf32")] = {"tf32": False}
    for source in sources:
        others = tuple(each for each in sources if each != source)
        flag = f"--tactic-sources {','.join(others) or 'none'}"
        changes[OptionChange.of(f"tactic source {source} off", flag)] = {"tactic_sources": others}
    present = _DEFAULT_LEVEL if options.optimization_level is None else options.optimization_level
    for level in levels:
        if level != present:
            change = OptionChange.of(f"optimization level {level}", f"--optimization-level {level}")
            changes[change] = {"optimization_level": level}
    return {change: options.model_copy(update=fields) for change, fields in changes.items()}
