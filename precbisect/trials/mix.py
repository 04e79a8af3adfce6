"""What a trial builds."""

from dataclasses import dataclass, field

from precbisect.graph.model import Model
from precbisect.graph.precision import Typing, decide
from precbisect.plan import BuildOptions


@dataclass(frozen=True)
class Mix:
    """A mix of precisions, without the reasons for it. Equal mixes share their measurements."""

    pins: frozenset[str] = frozenset()
    forced_low: frozenset[str] = frozenset()
    options: BuildOptions = field(default_factory=BuildOptions)
    # Tensors to return as well, for a trace.
    exposed: tuple[str, ...] = ()

    def typing(self, model: Model) -> Typing:
        return decide(model, self.pins, self.forced_low)
