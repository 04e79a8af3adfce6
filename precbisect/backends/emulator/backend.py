"""The emulator as a backend. A trial resumes from tensors kept ahead of the first node that changed."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from precbisect.backends import sessions
from precbisect.backends.base import Backend, Capabilities, OneOff, Setup, Variant
from precbisect.backends.emulator.interpreter import Interpreter, Live
from precbisect.backends.emulator.kernels import free_idle_memory
from precbisect.common.signature import Array, Tensors
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions, Environment

EMULATED = Environment(backend="emulator", route="emulated", versions={"onnxruntime": sessions.VERSION})
_CHECKPOINTS = 24


@dataclass
class _History:
    """What the last run on one sample left behind."""

    # Held so that its id cannot pass to another sample.
    sample: Tensors
    # The nodes in the low format, and those in INT8 with their scales.
    rounding: frozenset[tuple[str, Hashable]] = frozenset()
    # Whether any run could have resumed. Until then, keeping tensors only costs time and memory.
    resumes: bool = False
    # The live values other than the sample's, and their size, before the main-graph node at each place.
    checkpoints: dict[int, tuple[Live, int]] = field(default_factory=dict)


class Emulator(Backend):
    capabilities = Capabilities(builds_engines=False, is_batch_invariant=True)

    def __init__(self, setup: Setup, interpreter: Interpreter | None = None) -> None:
        self._setup = setup
        self._interpreter = interpreter
        self._histories: dict[int, _History] = {}
        # The other half is for the references and the trace.
        self._budget = self._spare_bytes = (setup.limits.memory_mib << 20) // 2

    def describe(self, options: BuildOptions) -> Environment:
        return EMULATED

    def missing_ops(self) -> frozenset[str]:
        return frozenset()

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        return {}

    def prepare(self, model: Model, variant: Variant, engine: Path) -> None:
        if self._interpreter is None or self._interpreter.model is not model:
            shared = (
                self._interpreter
                if self._interpreter and self._interpreter.model.identity == model.identity
                else None
            )
            self._forget()
            self._interpreter = Interpreter(
                model, self._setup.plugins.onnxruntime, shared, self._setup.limits.memory_mib
            )
        elif self._histories and self._variant.typing.low_format != variant.typing.low_format:
            # The kept tensors were rounded to another format.
            self._forget()
        self._variant: Variant = variant
        low, int8 = variant.typing.low_nodes, variant.typing.quantization
        scaled = ((name, int8.settings(model.nodes[name])) for name in int8.inputs) if int8 else ()
        self._rounding = frozenset[tuple[str, Hashable]]([*((name, None) for name in low), *scaled])

    def run(self, sample: Tensors) -> dict[str, Array]:
        interpreter, typing, exposed = self._interpreter, self._variant.typing, set(self._variant.exposed)
        assert interpreter is not None, "prepare() comes first"
        if isinstance(sample, OneOff):
            return interpreter.run(sample, typing)
        model = interpreter.model
        history = self._histories.setdefault(id(sample), _History(sample))
        changed = (model.nodes[name].top for name, _ in history.rounding ^ self._rounding)
        intact = 0 if exposed else min(changed, default=len(model.graph.nodes))
        for place in [place for place in history.checkpoints if place > intact]:
            self._spare_bytes += history.checkpoints.pop(place)[1]
        history.rounding = self._rounding
        start = max(history.checkpoints, default=0)
        live = {**sample, **(history.checkpoints[start][0] if start else {})}

        stride = -(-len(model.graph.nodes) // _CHECKPOINTS)
        history.resumes |= intact >= stride
        extra: dict[str, Array] = {}
        for step in interpreter.steps(sample, typing, live, start):
            if exposed:
                extra.update(
                    pair for pair in zip(step.node.outputs, step.outputs, strict=False) if pair[0] in exposed
                )
            is_stop = (step.node.top + 1) % stride == 0 and step.node is model.graph.nodes[step.node.top]
            if is_stop and history.resumes:
                # A sample's tensors may be mapped, and each map holds a file descriptor.
                made = {name: live[name] for name in live.keys() - sample.keys()}
                size = sum(getattr(value, "nbytes", 0) for value in made.values())
                if size <= self._spare_bytes:
                    self._spare_bytes -= size
                    history.checkpoints[step.node.top + 1] = made, size
        return extra | interpreter.outputs(live)

    def latency(self, sample: Tensors) -> float | None:
        return None

    def close(self) -> None:
        self._interpreter = None
        self._forget()
        free_idle_memory()

    def _forget(self) -> None:
        self._histories, self._spare_bytes = {}, self._budget
