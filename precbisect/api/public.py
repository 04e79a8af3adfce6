"""The names that `precbisect` offers."""

from precbisect.api.build import NotRunWarning, apply_plan, build_engine
from precbisect.api.export import export_plan
from precbisect.api.find import find_culprit_layers
from precbisect.api.reduce import reduce_model
from precbisect.api.result import Result
from precbisect.api.trace import trace_layers
from precbisect.api.verify import Verification, verify_plan
from precbisect.common.options import Limits, Plugins, Trtexec, Workers
from precbisect.errors import PrecbisectError
from precbisect.plan.schema import BuildOptions, Plan
from precbisect.targets import Metric
from precbisect.version import __version__

__all__ = [
    "BuildOptions",
    "Limits",
    "Metric",
    "NotRunWarning",
    "Plan",
    "Plugins",
    "PrecbisectError",
    "Result",
    "Trtexec",
    "Verification",
    "Workers",
    "__version__",
    "apply_plan",
    "build_engine",
    "export_plan",
    "find_culprit_layers",
    "reduce_model",
    "trace_layers",
    "verify_plan",
]
