"""What a trial builds."""

from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from precbisect.graph.editing import is_always_fp32, stands_for
from precbisect.graph.model import Model
from precbisect.plan.schema import TYPING_RULES, BuildOptions
from precbisect.precision.typing_rules import Typing, decide


class GraphChange(Protocol):
    """Hashable, and equal to another of its kind with the same parameters."""

    @property
    def kind(self) -> str: ...

    @property
    def parameters(self) -> dict[str, Any]: ...

    def apply(self, model: Model) -> Model: ...


_CHANGED: WeakKeyDictionary[Model, dict[GraphChange, Model]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Assignment:
    """A graph and its precisions, without the reasons for them. Equal ones share their measurements."""

    # Nodes as they were authored.
    pins: frozenset[str] = frozenset()
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)
    # Tensors to return as well, for a trace.
    exposed: tuple[str, ...] = ()
    rewrites: tuple[GraphChange, ...] = ()
    typing_rules: int = TYPING_RULES

    def model(self, authored: Model) -> Model:
        model = authored
        for rewrite in self.rewrites:
            known = _CHANGED.setdefault(model, {})
            model = known.get(rewrite) or known.setdefault(rewrite, rewrite.apply(model))
        return model

    def typing(self, authored: Model) -> Typing:
        """The types in the rewritten model."""
        model, pins, low = self.model(authored), self.pins, self.forced_low
        if self.rewrites:
            low = frozenset(name for name in low if name in model.nodes)
            held = (node for node in model.nodes.values() if is_always_fp32(node) or stands_for(node) & pins)
            pins = (
                frozenset(node.id for node in held).union(model.pinnable if pins >= authored.pinnable else ())
                - low
            )
        return decide(model, pins, low, self.typing_rules)
