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
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
    field_validator,
)
from pydantic_core.core_schema import ValidationInfo

from precbisect.errors import PlanError
from precbisect.files import StrPath, write_file
from precbisect.signature import ShapeRange

FORMAT_VERSION: Final = 1
TYPING_RULES = 1

Cause = Literal[
    "overflow",
    "underflow",
    "constant_out_of_range",
    "lost_resolution",
    "accumulation",
    "unexplained",
    "forced",
]
Role = Literal["source", "carrier", "headroom"]
Route = Literal["emulated", "constraints", "typed"]

# Strict JSON has no NaN or Infinity, so they are written as text.
Number = Annotated[
    float,
    PlainSerializer(lambda value: value if math.isfinite(value) else str(value), when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}),
]


class _Record(BaseModel):
    # Unknown keys are refused, so that a slip in a hand edit cannot silently drop a pin.
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Culprit(_Record):
    """A node that the plan keeps in FP32."""

    name: str
    """The ONNX node name; an unnamed or repeated one is derived from the node's first output."""
    op_type: str = ""
    cause: Cause = "forced"
    role: Role = "source"
    """A source creates error, a carrier passes a source's value on, headroom guards a near miss."""
    reason: str = ""
    """One sentence with the numbers."""
    module: str | None = None
    """The PyTorch module path, where the export records it."""
    evidence: dict[str, Number] = {}


class BuildOptions(_Record):
    """What the TensorRT builder is told, beside the pins."""

    tf32: bool = False
    workspace_mib: Annotated[int, Field(gt=0)] | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    tactic_sources: tuple[str, ...] | None = None
    """The tactic sources left on, by TensorRT's names; null is the builder's default."""
    timing_cache: str | None = None
    strongly_typed: bool = False
    """Build from the mixed ONNX even where TensorRT offers per-layer constraints."""
    strict_fp16: bool = False
    """With per-layer constraints, hold unpinned layers to FP16 rather than leave them to the builder."""


class ModelIdentity(_Record):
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


class Proof(Environment):
    """One measurement of the plan's pins, with no extra outputs."""

    target: tuple[str, ...]
    target_met: bool
    error: Number
    """Relative L2 error of the worst output on the worst sample."""
    pins_sha256: str
    stale: bool = False
    """The pins or the weights have changed since."""
    build: BuildOptions | None = None
    engine_sha256: str | None = None
    latency_ms: Number | None = None


def pins_digest(fp32: Iterable[str], fp16: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps([sorted(set(fp32)), sorted(set(fp16))]).encode()).hexdigest()


class Plan(_Record):
    """Which nodes of one model stay in FP32. Every other node that can run in FP16 does."""

    format_version: Literal[1]
    typing_rules: Literal[1] = 1
    low_precision: Literal["fp16"] = "fp16"
    model: ModelIdentity
    target: tuple[str, ...] = ()
    target_met: bool = False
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
    proofs: tuple[Proof, ...] = ()

    @field_validator("proofs")
    @classmethod
    def _mark_stale(cls, proofs: tuple[Proof, ...], info: ValidationInfo) -> tuple[Proof, ...]:
        pins = [node.name for node in info.data.get("fp32_nodes", ())]
        digest = pins_digest(pins, info.data.get("fp16_nodes", ()))
        return tuple(p if p.pins_sha256 == digest else p.model_copy(update={"stale": True}) for p in proofs)

    def save(self, path: StrPath) -> None:
        """Write the plan as strict JSON."""
        write_file(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, path: StrPath) -> "Plan":
        """Read a plan that this or any earlier release saved."""
        try:
            document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        except OSError as error:
            raise PlanError(f"Cannot read the plan '{path}': {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise PlanError(
                f"The plan '{path}' is not valid JSON: {error}. Mend it, or run `precbisect find` again."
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
        # Editors add this key to find the schema.
        document.pop("$schema", None)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise PlanError(f"The plan '{path}' is malformed: {describe_invalid(error)}.") from error


def describe_invalid(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key '{key}' is given twice")
        document[key] = value
    return document
