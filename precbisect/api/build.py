"""Building from a saved plan: a whole engine, or constraints on the user's own network."""

import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_planned, shapes_for
from precbisect.api.pytorch import as_onnx
from precbisect.backends.base import Variant
from precbisect.backends.choice import open_builder
from precbisect.backends.tensorrt.own_network import apply_constraints
from precbisect.common.files import StrPath, protect, require_writable
from precbisect.common.options import Plugins, Progress, Trtexec
from precbisect.cures.candidate import Candidate
from precbisect.errors import PlanError
from precbisect.explain.warnings import PIN_FORM_UNPROVED
from precbisect.graph.model import Model
from precbisect.graph.widening import was_widened
from precbisect.plan.schema import BuildOptions, Plan
from precbisect.results.progress import WarningLine
from precbisect.samples.sources import sample_files
from precbisect.trials.run import RunOptions


class NotRunWarning(UserWarning):
    """An engine was built, but nothing has measured it."""


def build_engine(
    model: Any,
    plan: PlanLike,
    path: StrPath,
    *,
    inputs: Any = None,
    backend: str = "auto",
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    rewrites: bool = True,
    accept_retrained: bool = False,
    build: BuildOptions | None = None,
    plugins: Plugins | None = None,
    trtexec: Trtexec | None = None,
    progress: Progress | None = None,
) -> None:
    """Build an engine from a plan and write it to `path`. `verify_plan` can then prove it.

    `inputs` are needed only for a model with an input whose values are a shape.
    """
    require_writable(Path(path).parent)
    model, inputs = as_onnx(model, inputs)
    planned = load_planned(model, plan, accept_retrained, build, plugins, rewrites)
    protect([plan, *planned.model.files, *sample_files(inputs)], [path])
    assignment = planned.candidate.assignment
    profile, values, shape_warnings = shapes_for(planned, inputs, (min_shapes, opt_shapes, max_shapes))
    if progress and shape_warnings:
        progress(WarningLine.of(" ".join(shape_warnings)))
    variant = Variant(assignment.typing(planned.model), assignment.options, profile, (), values)
    options = RunOptions(backend, plugins=plugins, progress=progress, trtexec=trtexec)
    build_unproved(planned.model, planned.candidate, variant, options, path)


def build_unproved(
    model: Model, candidate: Candidate, variant: Variant, options: RunOptions, path: StrPath
) -> None:
    name, builder = open_builder(options.backend_name, options.setup)
    with closing(builder):
        assignment = candidate.for_runtime(builder.missing_ops()).assignment
        builder.build(assignment.model(model), replace(variant, typing=assignment.typing(model)), Path(path))
    warnings.warn(
        f"'{path}' was built with {name} but has not been run. To prove it, run "
        "`precbisect verify MODEL PLAN --engine FILE` on the GPU that will use it.",
        NotRunWarning,
        stacklevel=3,
    )


def apply_plan(
    model: Any, plan: PlanLike, network: Any, config: Any, *, accept_retrained: bool = False
) -> None:
    """Pin the plan's layers in a weakly typed `INetworkDefinition` that was parsed from `model`.

    Rewrites cannot be applied there, so their pins are. It also sets the FP16, OBEY and TF32 flags of the
    `IBuilderConfig` as the plan has them.
    """
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    if plan.int8 and plan.int8.nodes:
        raise PlanError(
            "The plan has INT8 layers, and Q/DQ nodes cannot be added to a parsed network. Build from the "
            "model and the script that `precbisect export` writes."
        )
    planned = load_planned(model, plan, accept_retrained, None, None, rewrites=False)
    assert planned.plan is not None
    if was_widened(planned.model):
        raise PlanError(
            f"'{planned.model.identity.name}' computes in 16 bits, and a pin cannot undo its own types. "
            "Build from the model and the script that `precbisect export` writes."
        )
    if planned.model.quantized_inputs:
        raise PlanError(
            f"'{planned.model.identity.name}' has Q/DQ nodes, and the plan is for the model without them. "
            "Build from the model and the script that `precbisect export` writes."
        )
    typing = planned.candidate.assignment.typing(planned.model)
    apply_constraints(planned.model, typing, planned.candidate.options, network, config)
    proofs = planned.plan.own_proofs(pin_form=True)
    weights = planned.model.identity.sha256
    covering = (p for p in proofs if p.target_met and p.route == "constraints" and p.model_sha256 == weights)
    if planned.plan.rewrites and not any(covering):
        warnings.warn(PIN_FORM_UNPROVED, NotRunWarning, stacklevel=2)
