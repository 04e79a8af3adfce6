"""What a trace and a search found, as plain data for the terminal, the report and the API."""

from dataclasses import dataclass
from typing import Literal

from precbisect.plan.schema import Cause, Culprit, Environment, Plan
from precbisect.targets.terms import Term

Readiness = Literal["ship", "not_yet", "no"]


@dataclass(frozen=True)
class Layer:
    """One node in execution order, over all samples.

    Errors are relative L2 against FP32 on the worst sample: infinite where FP16 made a new infinity or
    changed a shape, NaN where it made a new NaN, None where nothing was measured.
    """

    name: str
    op_type: str
    module: str | None
    # The nodes that feed this one.
    producers: tuple[str, ...]
    # The largest finite and the smallest non-zero magnitude in its FP32 outputs.
    max_abs: float | None
    min_abs: float | None
    # With everything before it in FP16, and with this node alone in FP16.
    error: float | None
    local_error: float | None
    # Under the plan. A trace alone has no plan.
    error_after: float | None = None
    pinned: bool = False
    # The engine's error on this node's own inputs, where a search looked inside an engine that missed.
    engine_error: float | None = None
    # Under the plan it holds infinities that later layers make finite again, as Softmax does a masked score.
    harmless_infinity: bool = False


@dataclass(frozen=True)
class WeightNote:
    """A weight with values that FP16 cannot hold well."""

    name: str
    layer: str
    size: int
    overflow: int
    subnormal: int
    vanished: int
    # The error in that layer's output when only these values are rounded.
    layer_error: float
    matters: bool


@dataclass(frozen=True)
class Trace:
    """FP16 against FP32, layer by layer."""

    environment: Environment
    layers: tuple[Layer, ...]
    first_blow_up: str | None
    weights: tuple[WeightNote, ...] = ()
    warnings: tuple[str, ...] = ()
    # After a search: the index of the sample that `error_after` is for, and, if the plan misses on the
    # emulator, the first layer at which its error jumps.
    sample: int | None = None
    plan_jump: str | None = None


@dataclass(frozen=True)
class CulpritGroup:
    """Culprits that repeat one pattern, such as the 13 RMSNorms of a transformer."""

    title: str
    cause: Cause
    # The worst instance's sentence.
    reason: str
    # Each instance is a source, then the nodes that are pinned for its sake.
    instances: tuple[tuple[Culprit, ...], ...]
    # How to mend the model itself, if that is known.
    remedy: str = ""
    # As "2 out-of-range constants" does.
    title_names_cause: bool = False

    @property
    def is_precaution(self) -> bool:
        """Whether no sample shows its fault, so that it is there only for other inputs."""
        return all(instance[0].role in ("headroom", "precaution") for instance in self.instances)


@dataclass(frozen=True)
class AppliedRewrite:
    """One of the plan's rewrites, in words."""

    kind: str
    # What a node that it cures is said to be, such as "rescaled".
    participle: str
    description: str
    # Whether it takes the place of pins. If not, no group of culprits speaks of it.
    cures_culprits: bool
    remedy: str = ""
    # The builder's fault that called for it, if one did.
    fault: str = ""
    # Each node that it changes, and how.
    nodes: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class NextCommand:
    """A command to run next, as a change to the `find` command that gave the result."""

    name: Literal["find", "verify", "export", "reduce"]
    # Flags with their values. They replace those of the same name.
    added: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrialRecord:
    """One candidate that was judged."""

    backend: str
    purpose: str
    pinned: int
    outcome: Literal["met", "missed", "failed"]
    # None if the build failed; `message` then holds the runtime's own words.
    error: float | None
    seconds: float
    cached: bool
    message: str = ""
    # The check that used most of its allowance, with its value, and whether it is a limit on `error`.
    tightest: str = ""
    tightest_is_error: bool = False
    # The number of nodes in INT8.
    quantized: int = 0


@dataclass(frozen=True)
class Figures:
    """The error (relative L2, worst output and sample) and median latency of one variant."""

    error: float
    emulated: bool
    latency_ms: float | None = None
    # The check that used most of its allowance, and top-1 agreement or cosine where an output suits them.
    tightest: str = ""
    terms: tuple[Term, ...] = ()
    met: bool = True
    # Whether the tightest check is a limit on `error`.
    tightest_is_error: bool = False


@dataclass(frozen=True)
class Gain:
    """What some cures bought. Both figures are emulated, or neither is."""

    cures: str
    before: Figures
    after: Figures
    # The share of the work in FP16, before and after, where that is the point.
    fp16_shares: tuple[float, float] | None = None


@dataclass(frozen=True)
class CurvePoint:
    """What a plan with more or fewer pins gives on the samples. Without a latency, it is emulated."""

    # As `SearchResult.fp16_share`.
    fp16_share: float
    error: float
    met: bool
    int8_share: float = 0.0
    latency_ms: float | None = None
    # The check that used most of its allowance, with its value, unless that is a limit on `error`.
    other_check: str = ""


@dataclass(frozen=True)
class HeldOut:
    """The samples that the search did not see."""

    count: int
    error: float
    # They missed the target, so they joined the search; `error` is from before that.
    joined: bool


@dataclass(frozen=True)
class SearchResult:
    """Everything that a search learned."""

    plan: Plan
    # One or two sentences that stand alone.
    verdict: str
    # Where the verdict was measured. The route "emulated" means that no engine ran.
    environment: Environment
    # None if no trace could be made.
    trace: Trace | None
    groups: tuple[CulpritGroup, ...]
    trials: tuple[TrialRecord, ...]
    # By "fp32", "fp16" and "mixed". A variant that was not measured is absent.
    figures: dict[str, Figures]
    # One line for each part of the target, such as "logits: rel_l2 1.8e-3, at most 0.01".
    checks: tuple[str, ...]
    # The share of the arithmetic work, weighted by estimated time, that the plan leaves in FP16.
    fp16_share: float
    arithmetic_nodes: int
    fp32_arithmetic_nodes: int
    samples: int
    seconds: float
    held_out: HeldOut | None = None
    # Facts, such as why a better backend was passed over, or what mends a wrong FP32 engine.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rewrites: tuple[AppliedRewrite, ...] = ()
    gains: tuple[Gain, ...] = ()
    # Whether to ship, then what to do next.
    advice: tuple[str, ...] = ()
    readiness: Readiness = "no"
    next_command: NextCommand | None = None
    # That command as it is typed. Only the command line knows the files and options that it needs.
    command_line: str = ""
    # Where a plan that misses goes wrong, in a sentence.
    remaining_fault: str = ""
    # The nodes to set to FP32, by their names in the graph that the rewrites give.
    pinned: tuple[str, ...] = ()
    # The inputs whose shapes the model leaves open, and the plan's profile bounds.
    dynamic_inputs: tuple[str, ...] = ()
    # The name of the folder that holds the model, since so many are called model.onnx.
    model_folder: str = ""
    # What was tried beyond the samples where the verdict was measured, such as "zeroed inputs".
    beyond: tuple[str, ...] = ()
    # Where the error is spread over the model: what each share of the work in FP32 buys, the cheapest first.
    # For INT8, it runs from all of that to none.
    curve: tuple[CurvePoint, ...] = ()
    # The share of the work in INT8, and the engines that were built to choose it, the most INT8 first.
    int8_share: float = 0.0
    engines: tuple[CurvePoint, ...] = ()

    @property
    def hosts(self) -> tuple[str, ...]:
        """After a search on several hosts, those that each have a proved engine."""
        return ()

    @property
    def target_met(self) -> bool:
        return self.plan.target_met

    @property
    def culprits(self) -> tuple[Culprit, ...]:
        """The nodes that FP16 harms, each pinned or cured by a rewrite. The first blow-up comes first."""
        return self.plan.fp32_nodes

    @property
    def lifted(self) -> tuple[Culprit, ...]:
        """The nodes that INT8 harms, and that run in FP16 for that reason."""
        return self.plan.int8.lifted if self.plan.int8 else ()

    @property
    def precautions(self) -> tuple[Culprit, ...]:
        """Those of `culprits` that are there only for inputs beyond the samples."""
        groups = (group for group in self.groups if group.is_precaution)
        return tuple(culprit for group in groups for instance in group.instances for culprit in instance)
