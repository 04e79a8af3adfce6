"""Applying a plan to a network that the user built, in the user's process."""

import importlib
from typing import Any

from precbisect.backends.tensorrt.builder import Constraints, offers_constraints, set_tf32
from precbisect.backends.tensorrt.constraints import allow_low_precision, constrain_layers
from precbisect.errors import BackendError, PlanError
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions
from precbisect.precision.typing_rules import Typing


def apply_constraints(model: Model, typing: Typing, options: BuildOptions, network: Any, config: Any) -> None:
    trt: Any = importlib.import_module(type(network).__module__.partition(".")[0])
    strong = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    if not offers_constraints(trt) or (strong is not None and network.get_flag(strong)):
        raise BackendError(
            "This network is strongly typed, so it takes no per-layer precisions. Parse the mixed ONNX "
            "instead."
        )
    pins = Constraints.of(model, typing, options)
    # The network was parsed from the user's file, which has no Casts before its FP64 outputs.
    producers = {value: node.id for value, node in (model.with_fp64 or model).producer.items()}
    missing = constrain_layers(trt, network, producers, pins.fp32, pins.fp16) & model.pinnable
    if missing:
        raise PlanError(
            f"The network has no layer for {len(missing)} pinned node(s), first '{min(missing)}'. Parse the "
            "plan's model, and apply the plan before renaming layers or tensors."
        )
    allow_low_precision(trt, config)
    set_tf32(trt, config, options)
