"""Reading and checking what the user gave, before any slow work begins."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.errors import OptionError, PlanError
from precbisect.files import StrPath
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.load import load_model
from precbisect.graph.model import Model
from precbisect.graph.selection import pins_of, select
from precbisect.options import Plugins
from precbisect.plan import BuildOptions, Plan
from precbisect.samples import Samples, load_samples, parse_shapes
from precbisect.signature import ShapeRange
from precbisect.targets import Target, TargetLike, parse_target
from precbisect.trace.findings import Fault, Finding
from precbisect.trials.run import Run, RunOptions, open_run

ShapesLike = str | Sequence[str] | Mapping[str, Sequence[int]] | None
Shapes = tuple[ShapesLike, ShapesLike, ShapesLike]
PlanLike = Plan | StrPath


@dataclass(frozen=True)
class Planned:
    """A model, and what a plan for it says."""

    model: Model
    plan: Plan | None
    candidate: Candidate

    def forcing(self, force_fp32: Sequence[str], force_fp16: Sequence[str]) -> Candidate:
        """What is forced now overrides the plan."""
        high, low = select(self.model, force_fp32, low=False), select(self.model, force_fp16, low=True)
        if both := high & low:
            raise OptionError(f"'{min(both)}' is forced to both FP32 and FP16. Narrow one of the patterns.")
        earlier = self.candidate
        forced = (Pin(Finding(name, Fault.GIVEN)) for name in sorted(high - earlier.findings.keys()))
        return replace(earlier.adding(forced), forced_low=(earlier.forced_low | low) - high)


def load_planned(
    source: Any,
    plan: PlanLike | None,
    accept_retrained: bool,
    build: BuildOptions | None,
    plugins: Plugins | None,
) -> Planned:
    """Builder options that were set in `build` replace the plan's."""
    functions = plugins.functions if plugins else ()
    if plan is None:
        return Planned(load_model(source, functions), None, Candidate(options=build or BuildOptions()))
    plan = plan.reviewed() if isinstance(plan, Plan) else Plan.load(plan)
    model = load_model(source, (*functions, *plan.model.plugin_ops))
    # A timing cache is written to, so a plan from elsewhere must not choose its path.
    changes = {"timing_cache": None} | (build.model_dump(exclude_unset=True) if build else {})
    high, low = pins_of(model, plan, accept_retrained)
    pins = tuple(Pin(Finding(c.name, Fault.GIVEN, given=c)) for c in plan.fp32_nodes if c.name in high)
    if unknown := plan.shapes.keys() - set(model.graph.inputs):
        raise PlanError(
            f"The plan has shapes for the input '{min(unknown)}', which '{model.identity.name}' lacks. "
            "Mend that entry."
        )
    return Planned(model, plan, Candidate(pins, low, plan.build.model_copy(update=changes)))


@dataclass(frozen=True)
class Arguments(Planned):
    samples: Samples
    target: Target

    def open(self, options: RunOptions, *, hold_out: bool = False) -> AbstractContextManager[Run]:
        samples = self.samples if hold_out else replace(self.samples, held_out=())
        return open_run(self.model, samples, self.target, self.candidate.options, options)


def load_arguments(
    planned: Planned, inputs: Any, target: TargetLike, shapes: Shapes = (None,) * 3
) -> Arguments:
    """The target and the shapes default to the plan's."""
    plan = planned.plan
    parsed = parse_target(plan.target if plan and target is None else target, output_specs(planned.model))
    return Arguments(planned.model, plan, planned.candidate, samples_for(planned, inputs, shapes), parsed)


def samples_for(planned: Planned, inputs: Any, shapes: Shapes) -> Samples:
    model, plan, specs = planned.model, planned.plan, input_specs(planned.model)
    low, usual, high = (parse_shapes(given, specs) for given in shapes)
    inherited = plan.shapes if plan and not (low or usual or high) else {}
    if inherited and inputs is None:
        low, usual, high = (
            {name: getattr(r, end) for name, r in inherited.items()} for end in ("min", "opt", "max")
        )
    optional = set(model.graph.inputs) & model.constants.keys()
    samples = load_samples(
        inputs, specs, min_shapes=low, opt_shapes=usual, max_shapes=high, optional=optional
    )
    profile = {name: _widen(inherited.get(name), needed) for name, needed in samples.profile.items()}
    return replace(samples, profile=profile)


def _widen(planned: ShapeRange | None, needed: ShapeRange) -> ShapeRange:
    """The plan's range, stretched where new samples fall outside it."""
    if planned is None or len(planned.opt) != len(needed.opt):
        return needed
    return ShapeRange(
        tuple(map(min, planned.min, needed.min)), planned.opt, tuple(map(max, planned.max, needed.max))
    )
