"""What every export is made from, and the files that they refer to."""

from collections.abc import Mapping
from dataclasses import dataclass

from precbisect.common.signature import Profile
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions

MIXED_ONNX, FP32_ONNX = "model.mixed.onnx", "model.fp32.onnx"


@dataclass(frozen=True)
class Recipe:
    model: Model
    # The node that makes each tensor, and the nodes whose layers are held to each precision.
    producers: Mapping[str, str]
    fp32: frozenset[str]
    fp16: frozenset[str]
    # False if every node is pinned. The build is then plain FP32.
    allows_fp16: bool
    has_int8: bool
    options: BuildOptions
    # Dynamic inputs only: trtexec refuses shapes for a static model.
    shapes: Profile
    # Of the plan's latest proof on TensorRT. Empty if there is none.
    tensorrt_version: str
