"""Reading and checking what the user gave, before any slow work begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precbisect.errors import PlanError
from precbisect.files import StrPath
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.load import load_model
from precbisect.graph.model import Model
from precbisect.graph.selection import pins_of
from precbisect.options import Plugins
from precbisect.plan import BuildOptions, Plan
from precbisect.samples import Samples, load_samples, parse_shapes
from precbisect.signature import ShapeRange
from precbisect.targets import Target, TargetLike, parse_target
from precbisect.trials.tasks import Candidate

ShapesLike = str | Sequence[str] | Mapping[str, Sequence[int]] | None
PlanLike = Plan | StrPath


@dataclass(frozen=True)
class Planned:
    """A model, and what a plan for it says."""

    model: Model
    plan: Plan | None
    candidate: Candidate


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
        return Planned(
            load_model(source, functions), None, Candidate(frozenset(), options=build or BuildOptions())
        )
    plan = plan.reviewed() if isinstance(plan, Plan) else Plan.load(plan)
    model = load_model(source, (*functions, *plan.model.plugin_ops))
    # A timing cache is written to, so a plan from elsewhere must not choose its path.
    changes = {"timing_cache": None} | (build.model_dump(exclude_unset=True) if build else {})
    options = plan.build.model_copy(update=changes)
    candidate = Candidate(*pins_of(model, plan, accept_retrained), options)
    if unknown := plan.shapes.keys() - set(model.graph.inputs):
        raise PlanError(
            f"The plan has shapes for the input '{min(unknown)}', which '{model.identity.name}' lacks. "
            "Mend that entry."
        )
    return Planned(model, plan, candidate)


@dataclass(frozen=True)
class Subject:
    model: Model
    plan: Plan | None
    candidate: Candidate
    samples: Samples
    target: Target


def load_subject(
    planned: Planned, inputs: Any, target: TargetLike, shapes: tuple[ShapesLike, ShapesLike, ShapesLike]
) -> Subject:
    """The target and the shapes default to the plan's."""
    model, plan = planned.model, planned.plan
    parsed = parse_target(plan.target if plan and target is None else target, output_specs(model))
    specs = input_specs(model)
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
    return Subject(model, plan, planned.candidate, replace(samples, profile=profile), parsed)


def _widen(planned: ShapeRange | None, needed: ShapeRange) -> ShapeRange:
    """The plan's range, stretched where new samples fall outside it."""
    if planned is None or len(planned.opt) != len(needed.opt):
        return needed
    return ShapeRange(
        tuple(map(min, planned.min, needed.min)), planned.opt, tuple(map(max, planned.max, needed.max))
    )
