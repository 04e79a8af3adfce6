"""The builder options that could mend a wrong FP32 build."""

from collections.abc import Sequence
from typing import Any

from precbisect.plan.schema import BuildOptions

_DEFAULT_LEVEL = 3
LEVELS = (_DEFAULT_LEVEL, 2, 0)


def other_options(
    options: BuildOptions, sources: Sequence[str], levels: Sequence[int]
) -> dict[str, BuildOptions]:
    """By description. `sources` are the tactic sources that are on, and `levels` those to try."""
    changes: dict[str, dict[str, Any]] = {"TF32 off": {"tf32": False}} if options.tf32 else {}
    for source in sources:
        changes[f"tactic source {source} off"] = {"tactic_sources": tuple(s for s in sources if s != source)}
    present = _DEFAULT_LEVEL if options.optimization_level is None else options.optimization_level
    for level in levels:
        if level != present:
            changes[f"optimization level {level}"] = {"optimization_level": level}
    return {label: options.model_copy(update=change) for label, change in changes.items()}
