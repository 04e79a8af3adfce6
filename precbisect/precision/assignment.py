"""What a trial builds."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from precbisect.common.formats import FP16, Format
from precbisect.graph.editing import is_always_fp32, stands_for
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset
from precbisect.plan.schema import TYPING_RULES, BuildOptions
from precbisect.precision.quantization import QDQ_OPSET, Quantization
from precbisect.precision.typing_rules import Typing, decide, with_quantization


class GraphChange(Protocol):
    """It is equal to another of its kind with the same parameters."""

    def __hash__(self) -> int: ...

    @property
    def kind(self) -> str: ...

    @property
    def parameters(self) -> dict[str, Any]: ...

    def apply(self, model: Model) -> Model: ...


def _rewritten(model: Model, rewrite: GraphChange) -> Model:
    return rewrite.apply(model)


@dataclass(frozen=True)
class Assignment:
    """A graph and its formats, without the reasons for them. Equal ones share their measurements."""

    # The nodes that are kept in FP32, and in the low format, by their ids in the model as authored.
    pins: frozenset[str] = frozenset()
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)
    # Tensors to return as well, for a trace.
    exposed: tuple[str, ...] = ()
    rewrites: tuple[GraphChange, ...] = ()
    typing_rules: int = TYPING_RULES
    # The format of the nodes that are not pinned.
    low_format: Format = FP16
    # Which of those go lower still, to INT8, by their ids in the rewritten model.
    quantization: Quantization | None = None

    def model(self, authored: Model) -> Model:
        model = authored
        for rewrite in self.rewrites:
            model = model.cached(_rewritten, rewrite)
        return model.cached(at_opset, QDQ_OPSET) if self.quantization else model

    def typing(self, authored: Model) -> Typing:
        """The types in the rewritten model."""
        model, pins, low = self.model(authored), self.pins, self.forced_low
        if model is not authored:
            low = frozenset(name for name in low if name in model.nodes)
            held = (node for node in model.nodes.values() if is_always_fp32(node) or stands_for(node) & pins)
            pins = (
                frozenset(node.id for node in held).union(model.pinnable if pins >= authored.pinnable else ())
                - low
            )
        typing = decide(model, pins, low, self.typing_rules, self.low_format)
        return (
            with_quantization(model, typing, self.quantization, self.typing_rules)
            if self.quantization
            else typing
        )
