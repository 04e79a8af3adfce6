"""Building from a saved plan: a whole engine, or constraints on the user's own network."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from precbisect.api.arguments import PlanLike, load_planned, shapes_for
from precbisect.backends import cuda
from precbisect.backends.base import Setup, Variant
from precbisect.backends.tensorrt.backend import HOW_TO_INSTALL, RTX, TensorRT, installed_modules
from precbisect.backends.tensorrt.own_network import apply_constraints
from precbisect.errors import BackendError
from precbisect.files import StrPath, protect, require_writable
from precbisect.graph.model import Model
from precbisect.options import Plugins
from precbisect.plan import BuildOptions


class NotRunWarning(UserWarning):
    """An engine was built, but nothing has measured it."""


def build_engine(
    model: Any,
    plan: PlanLike,
    path: StrPath,
    *,
    inputs: Any = None,
    accept_retrained: bool = False,
    build: BuildOptions | None = None,
    plugins: Plugins | None = None,
) -> None:
    """Build an engine from a plan and write it to `path`. `verify_plan` can then prove it.

    `inputs` are needed only for a model with an input whose values are a shape.
    """
    require_writable(Path(path).parent)
    planned = load_planned(model, plan, accept_retrained, build, plugins)
    assert planned.plan is not None
    protect([plan, *planned.model.files], [path])
    mix = planned.candidate.mix
    profile, values = shapes_for(planned, inputs, (None,) * 3)
    build_unproved(
        mix.model(planned.model),
        Variant(mix.typing(planned.model), mix.options, profile, (), values),
        plugins,
        path,
    )


def build_unproved(model: Model, variant: Variant, plugins: Plugins | None, path: StrPath) -> None:
    modules = installed_modules()
    if not modules:
        raise BackendError(f"An engine needs TensorRT, which is not installed: {HOW_TO_INSTALL}.")
    try:
        cuda.require_gpu()
    except BackendError as error:
        if RTX not in modules:
            raise BackendError(
                f"TensorRT builds only on a GPU, and {error}. Build on the target machine, or run "
                "`pip install tensorrt-rtx`, which needs none."
            ) from error
        modules = [RTX]
    with closing(TensorRT(modules[0], Setup(plugins or Plugins()))) as backend:
        backend.build(model, variant, Path(path))
    warnings.warn(
        f"'{path}' was built with {modules[0]} but has not been run. To prove it, run "
        "`precbisect verify MODEL PLAN --engine FILE` on the GPU that will use it.",
        NotRunWarning,
        stacklevel=3,
    )


def apply_plan(
    model: Any, plan: PlanLike, network: Any, config: Any, *, accept_retrained: bool = False
) -> None:
    """Pin the plan's layers in a weakly typed `INetworkDefinition` that was parsed from `model`.

    It also sets the FP16, OBEY and TF32 flags of the `IBuilderConfig` as the plan has them.
    """
    planned = load_planned(model, plan, accept_retrained, None, None)
    typing = planned.candidate.mix.typing(planned.model)
    apply_constraints(planned.model, typing, planned.candidate.options, network, config)
