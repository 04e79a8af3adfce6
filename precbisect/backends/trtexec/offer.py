"""What one trtexec can do, in its own words."""

import re
from dataclasses import dataclass

from precbisect.errors import OptionError
from precbisect.plan.schema import BuildOptions, Route

_FLAG = re.compile(r"^ +(--\w+)", re.MULTILINE)
_GRAMMAR_OF_SOURCES = re.compile(r'lib +::= ((?:[\s|]*"\w+")+)')


@dataclass(frozen=True)
class Offer:
    flags: frozenset[str]
    tactic_sources: tuple[str, ...]
    version: str
    gpu: str

    @classmethod
    def read(cls, manual: str, version: str, gpu: str) -> "Offer":
        """`manual` is what `--help` prints."""
        sources = re.findall(r"\w+", "".join(_GRAMMAR_OF_SOURCES.findall(manual)))
        return cls(frozenset(_FLAG.findall(manual)), tuple(sources), version, gpu)

    def is_at_least(self, *version: int) -> bool:
        """For what the parser does, of which `--help` says nothing."""
        return tuple(map(int, self.version.split("."))) >= version

    def among(self, *flags: str) -> list[str]:
        return [flag for flag in flags if flag in self.flags]

    def route(self, options: BuildOptions) -> Route:
        return "typed" if options.strongly_typed or "--fp16" not in self.flags else "constraints"

    def check(self, options: BuildOptions) -> None:
        subject = f"The trtexec of TensorRT {self.version}"
        if options.strongly_typed and "--fp16" in self.flags and "--stronglyTyped" not in self.flags:
            raise OptionError(
                f"{subject} has no strong typing. Drop that option, or use TensorRT 10 or later."
            )
        if options.optimization_level is not None and "--builderOptimizationLevel" not in self.flags:
            raise OptionError(f"{subject} has no optimization levels. Drop that option.")
        if unknown := set(options.tactic_sources or ()) - set(self.tactic_sources):
            raise OptionError(
                f"{subject} has no tactic source {min(unknown)}. Choose from "
                f"{', '.join(self.tactic_sources)}."
            )
