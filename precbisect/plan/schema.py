"""The plan file: which nodes stay in FP32, why, and where that was proved."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core.core_schema import ValidationInfo

from precbisect.common.files import StrPath, reading, write_file
from precbisect.common.signature import ShapeRange
from precbisect.errors import PlanError
from precbisect.plan import migration

FORMAT_VERSION: Final = 3
TYPING_RULES = 3

Cause = Literal[
    "overflow",
    "underflow",
    "constant_out_of_range",
    "lost_resolution",
    "accumulation",
    "magnified_rounding",
    "outliers",
    "clipping",
    "uneven_channels",
    "packed_values",
    "coarse_weights",
    "engine_differs",
    "costly_conversions",
    "unexplained",
    "forced",
]
FaultName = Literal[
    "masked_row",
    "vanishing_epsilon",
    "steep_exponential",
    "phase",
    "saturation",
    "large_bias",
    "state_update",
    "unreached_branch",
    "margin",
    "fusion",
    "split_norm",
    "not_tried",
]
Role = Literal["source", "carrier", "headroom", "precaution"]
EdgeKind = Literal["zeros", "amplitudes", "masks", "tables", "positions", "shapes", "state"]
Route = Literal["emulated", "constraints", "typed", "held"]

# Strict JSON has no NaN or Infinity, so they are written as text.
Number = Annotated[
    float,
    PlainSerializer(lambda value: value if math.isfinite(value) else str(value), when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}),
]


class _Record(BaseModel):
    # Unknown keys are refused, so that a slip in a hand edit cannot silently drop a pin.
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, protected_namespaces=()
    )


class Culprit(_Record):
    """A node of the model as authored that FP16 harms."""

    name: str
    """The ONNX node name; an unnamed or repeated one is derived from the node's first output."""
    op_type: str = ""
    cause: Cause = "forced"
    fault: FaultName | None = None
    """Why it is listed, where that says more than the cause does."""
    role: Role = "source"
    """A source creates error, and a carrier passes its value on. The other two guard against other inputs."""
    reason: str = ""
    """One sentence with the numbers, for people to read."""
    module: str | None = None
    """The PyTorch module path, where the export records it."""
    line: str | None = None
    """The source line that made the node, as "model.py:42", where the export records it."""
    evidence: dict[str, Number] = {}
    cure: str = "pin"
    """A copy, for reading, of the kind of the rewrite that replaces this pin, if one does."""


class RewriteRecord(_Record):
    """A change to the graph that leaves its FP32 outputs as they were."""

    kind: str
    parameters: dict[str, JsonValue]
    reason: str = ""
    replaces: tuple[str, ...] = ()
    """The entries of fp32_nodes that it makes needless."""
    fallback: tuple[str, ...] = ()
    """What else is pinned where it cannot be applied."""


# A normal FP32 number, of which 128 steps are still finite.
SCALE_RANGE = (1.2e-38, 1e36)
_Scale = Annotated[float, Field(ge=SCALE_RANGE[0], le=SCALE_RANGE[1], allow_inf_nan=False)]


class Int8(_Record):
    """What runs in INT8. Nodes and tensors have their names in the rewritten model."""

    nodes: dict[str, tuple[int, ...]]
    """Each node in INT8, with the places among its inputs that are quantized, counted from 0."""
    scales: dict[str, _Scale | tuple[_Scale, ...]] = {}
    """By tensor: one step of INT8, whose range is 127 steps. A weight may have one for each output channel.

    A weight that is not listed is scaled to the largest magnitude of each output channel.
    """
    lifted: tuple[Culprit, ...] = ()
    """For reading: the nodes that were taken out of INT8, and why."""


class BuildOptions(_Record):
    """What the TensorRT builder is told, beside the pins."""

    tf32: bool = False
    workspace_mib: Annotated[int, Field(gt=0)] | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    tactic_sources: tuple[str, ...] | None = None
    """The tactic sources left on, by TensorRT's names; null is the builder's default."""
    timing_cache: str | None = None
    strongly_typed: bool = False
    """Build from the mixed ONNX even where TensorRT offers per-layer constraints.

    TensorRT 8 and 9 have no strong typing, so there constraints hold every layer to the file's types.
    """
    strict_fp16: bool = False
    """With per-layer constraints, hold unpinned layers to FP16 rather than leave them to the builder."""

    def without_cache(self) -> "BuildOptions":
        """For comparisons: a timing cache makes a build quicker, and is no part of what was asked for."""
        return self.model_copy(update={"timing_cache": None})


class ModelIdentity(_Record):
    """The model that the plan is for."""

    name: str
    sha256: str
    """Covers the graph and the weights, however the file stores them."""
    graph_sha256: str
    """Covers the graph alone, so it survives retraining."""
    plugin_ops: tuple[str, ...] = ()
    """Local functions that stand for plugins, and so are not inlined."""


class Environment(_Record):
    """Where something was measured."""

    backend: str
    route: Route
    versions: dict[str, str]
    gpu: str | None = None
    on_engine: bool = False
    """It was a TensorRT engine that ran. A proof without this key gets it from its backend."""
    feeds_state_back: bool = True
    """The backend can run many calls in a row, as an edge sample of the kind `state` needs."""


class SampleSet(_Record):
    """What something was measured on."""

    count: int
    synthetic: bool
    sha256: str


class Proof(Environment):
    """One measurement of the plan's pins, with no extra outputs."""

    target: tuple[str, ...]
    target_met: bool
    error: Number
    """Relative L2 error of the worst output on the worst sample."""
    pins_sha256: str
    model_sha256: str | None = None
    samples: SampleSet | None = None
    stale: bool = False
    """The pins, the weights or the rewritten graph have changed since."""
    build: BuildOptions | None = None
    engine_sha256: str | None = None
    """Of the engine file that was measured; null if the build was not kept."""
    latency_ms: Number | None = None
    pin_form: bool = False
    """The plan's rewrites were left out, and their pins applied."""
    rewritten_sha256: str | None = None
    """Of the graph that the rewrites gave, without its weights. Null if there were none."""
    edges: tuple[EdgeKind, ...] = ()
    """The kinds of edge sample that were run too, as far as the model has inputs for them."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, proof: Any) -> Any:
        return migration.with_capabilities(proof)


def pins_digest(
    fp32: Iterable[Culprit],
    fp16: Iterable[str],
    rewrites: Iterable[RewriteRecord] = (),
    rules: int = 1,
    int8: Int8 | None = None,
) -> str:
    """With no rewrites and the first typing rules, it is what format 1 recorded."""
    changes = ([r.kind, r.parameters, sorted(set(r.replaces)), sorted(set(r.fallback))] for r in rewrites)
    parts = [sorted({culprit.name for culprit in fp32}), sorted(set(fp16)), *changes, *[rules] * (rules > 1)]
    parts += [[int8.nodes, int8.scales]] if int8 else []
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _allow_schema_key(schema: dict[str, Any]) -> None:
    """Editors add this key to find the schema."""
    schema["properties"]["$schema"] = {"type": "string"}


class Plan(_Record):
    """Which nodes of one model run in FP32 and in INT8. Every other node that can run in FP16 does."""

    model_config = ConfigDict(json_schema_extra=_allow_schema_key)

    format_version: Literal[1, 2, 3]
    typing_rules: Annotated[int, Field(ge=1, le=TYPING_RULES)] = 1
    low_precision: Literal["fp16"] = "fp16"
    model: ModelIdentity
    target: tuple[str, ...] = ()
    edges: tuple[EdgeKind, ...] | None = None
    """The kinds of edge sample that the plan must also hold on; null in a plan from before there were any."""
    state: dict[str, str] = {}
    """Each input that is fed back, with the output that it is fed from."""
    target_met: bool = False
    """With error_after, a copy of one proof's result. Both are cleared if no proof backs them."""
    stop_reason: str = ""
    error_before: Number | None = None
    error_after: Number | None = None
    trials: int = 0
    """Candidates judged, cached ones too."""
    engine_builds: int = 0
    shapes: dict[str, ShapeRange] = {}
    build: BuildOptions = BuildOptions()
    fp32_nodes: tuple[Culprit, ...]
    fp16_nodes: tuple[str, ...] = ()
    """Nodes that the user forced to FP16."""
    rewrites: tuple[RewriteRecord, ...] = ()
    """In the order in which they are applied."""
    int8: Int8 | None = None
    """Null if no node runs in INT8."""
    proofs: tuple[Proof, ...] = ()
    structure: dict[str, str] = {}
    """Each node's op and the shapes of its weights, by which the plan finds its nodes in another export."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: Any) -> Any:
        is_old = isinstance(document, dict) and document.get("format_version") in (1, 2)
        return migration.migrated(document) if is_old else document

    @field_validator("shapes")
    @classmethod
    def _check_shapes(cls, shapes: dict[str, ShapeRange]) -> dict[str, ShapeRange]:
        for name, limits in shapes.items():
            ends = limits.min, limits.opt, limits.max
            if len(set(map(len, ends))) > 1 or not all(
                0 <= a <= b <= c for a, b, c in zip(*ends, strict=True)
            ):
                raise ValueError(f"'{name}' needs one rank, and 0 <= min <= opt <= max on every axis")
        return shapes

    @field_validator("proofs")
    @classmethod
    def _mark_stale(cls, proofs: tuple[Proof, ...], info: ValidationInfo) -> tuple[Proof, ...]:
        fp32, fp16, rewrites = (info.data.get(key, ()) for key in ("fp32_nodes", "fp16_nodes", "rewrites"))
        digest = pins_digest(fp32, fp16, rewrites, info.data.get("typing_rules", 1), info.data.get("int8"))
        model = info.data.get("model")
        return tuple(
            proof
            if proof.pins_sha256 == digest and proof.model_sha256 in (None, model and model.sha256)
            else proof.model_copy(update={"stale": True})
            for proof in proofs
        )

    def own_proofs(self, *, pin_form: bool = False) -> list[Proof]:
        """The proofs of the plan as it stands: these pins, weights, target, edges and builder options."""
        return [
            proof
            for proof in self.proofs
            if not proof.stale and proof.pin_form == pin_form and proof.target == self.target
            if set(proof.edges) >= set(self.edges or ())
            if proof.build is None or proof.build.without_cache() == self.build.without_cache()
        ]

    def reviewed(self) -> "Plan":
        """The plan without the claims that an edit has overtaken."""
        plan = Plan(**dict(self))
        # As text, so that NaN equals NaN.
        backed = [(proof.target_met, str(proof.error)) for proof in plan.own_proofs()]
        if (plan.target_met, str(plan.error_after)) in [*backed, (False, "None")]:
            return plan
        return plan.model_copy(
            update={"target_met": False, "error_after": None, "stop_reason": "edited since it was measured"}
        )

    def save(self, path: StrPath) -> None:
        """Write the plan as strict JSON."""
        write_file(path, self.reviewed().model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, path: StrPath) -> "Plan":
        """Read a plan that this or any earlier release saved."""
        with reading("plan", path, PlanError):
            text = Path(path).read_bytes()
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise PlanError(
                f"The plan '{path}' is not valid JSON: {error}. "
                "Check that the model comes first and the plan "
                "second. If the plan is damaged, run `precbisect find` again."
            ) from error
        if not isinstance(document, dict):
            raise PlanError(
                f"'{path}' holds no JSON object. Pass the plan.json that `precbisect find` wrote."
            )
        for key, newest in (("format_version", FORMAT_VERSION), ("typing_rules", TYPING_RULES)):
            if isinstance(version := document.get(key), int) and version > newest:
                raise PlanError(
                    f"The plan '{path}' has {key} {version}; this release reads up to {newest}. "
                    "Upgrade precbisect."
                )
        document.pop("$schema", None)
        try:
            # As JSON, so that a fault is described in JSON's words.
            return cls.model_validate_json(json.dumps(document)).reviewed()
        except ValidationError as error:
            raise PlanError(f"The plan '{path}' is malformed: {describe_invalid(error)}. Mend it.") from error


def digest_of(plan: Plan) -> str:
    return pins_digest(plan.fp32_nodes, plan.fp16_nodes, plan.rewrites, plan.typing_rules, plan.int8)


def describe_invalid(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])


def _refuse_constant(name: str) -> None:
    raise ValueError(f'it holds a bare {name}, where a plan has the text "{float(name)}"')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key '{key}' is given twice")
        document[key] = value
    return document
