"""Reading and checking what the user gave, before any slow work begins."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from precbisect.backends.base import Setup
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.reference import Reference
from precbisect.common.files import StrPath
from precbisect.common.options import Plugins
from precbisect.common.signature import Profile
from precbisect.common.spelling import file_name
from precbisect.cures.candidate import Candidate
from precbisect.cures.int8_records import quantization_in, quantization_of
from precbisect.cures.lift import Lift
from precbisect.cures.pin import Pin
from precbisect.cures.records import rewrites_of
from precbisect.cures.transfer import for_new_export, without_derived
from precbisect.diagnose.findings import Fault, Finding
from precbisect.edges.room import room_of
from precbisect.errors import OptionError, PlanError
from precbisect.explain.notes import sentence
from precbisect.graph.choices import reordered_outputs
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.load import load_model
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset
from precbisect.graph.selection import pins_of, select
from precbisect.plan.schema import BuildOptions, Int8, Plan
from precbisect.precision.quantization import QDQ_OPSET, Quantization
from precbisect.samples import Samples, load_samples, parse_shapes
from precbisect.samples.room import Room
from precbisect.targets import Target, TargetLike, parse_target
from precbisect.targets.int8_default import default_for_int8
from precbisect.trials.cache import digest
from precbisect.trials.proofs import for_graph
from precbisect.trials.run import Run, RunOptions, open_run
from precbisect.trials.tasks import shape_values

ShapesLike = str | Sequence[str] | Mapping[str, Sequence[int]] | None
Shapes = tuple[ShapesLike, ShapesLike, ShapesLike]
PlanLike = Plan | StrPath


@dataclass(frozen=True)
class Planned:
    """A model, and what a plan for it says."""

    model: Model
    plan: Plan | None
    candidate: Candidate
    plugins: Plugins | None
    # Of what the plan names and this export lacks.
    warnings: tuple[str, ...] = field(default=(), kw_only=True)

    def rewritten(self) -> "Planned":
        """The rewritten graph as a model of its own, with the pins that are left."""
        assignment = self.candidate.assignment
        source, typing = assignment.model(self.model), assignment.typing(self.model)
        if source is self.model:
            return self
        # Its trials must not pass for those of the model as authored.
        key = digest(source.identity.sha256, [(each.kind, each.parameters) for each in assignment.rewrites])
        model = Model(
            source.identity.model_copy(update={"sha256": key}), source.proto, source.weights, source.files
        )
        pins = tuple(Pin(Finding(name, Fault.GIVEN)) for name in sorted(typing.pinned))
        return replace(
            self,
            model=model,
            candidate=replace(
                self.candidate, cures=pins, forced_low=typing.forced_low, quantization=typing.quantization
            ),
        )

    def wants_int8(self, precision: str | None) -> bool:
        """With none named, it is INT8 if the plan or the model has any."""
        if precision is None:
            return self.candidate.quantization is not None
        if precision.lower() not in ("fp16", "int8"):
            raise OptionError(f"The precision is '{precision}'. Give fp16 or int8.")
        return precision.lower() == "int8"

    def forcing(self, force_fp32: Sequence[str], force_fp16: Sequence[str]) -> Candidate:
        """What is forced now overrides the plan."""
        high, low = select(self.model, force_fp32, low=False), select(self.model, force_fp16, low=True)
        if both := high & low:
            raise OptionError(f"'{min(both)}' is forced to both FP32 and FP16. Narrow one of the patterns.")
        earlier = self.candidate
        forced = (Pin(Finding(name, Fault.GIVEN)) for name in sorted(high - earlier.assignment.pins))
        return replace(earlier.adding(forced), forced_low=(earlier.forced_low | low) - high)


def load_planned(
    source: Any,
    plan: PlanLike | None,
    accept_retrained: bool,
    build: BuildOptions | None,
    plugins: Plugins | None,
    rewrites: bool = True,
    *,
    to_search: bool = False,
) -> Planned:
    """Builder options that were set in `build` replace the plan's.

    `to_search` is for a search that starts from the plan, and works out again what other weights may change.
    """
    functions = plugins.functions if plugins else ()
    if plan is None:
        model = load_model(source, functions)
        start = Candidate(options=build or BuildOptions(), quantization=quantization_in(model))
        return Planned(model, None, start, plugins)
    plan = plan.reviewed() if isinstance(plan, Plan) else Plan.load(plan)
    model = load_model(source, (*functions, *plan.model.plugin_ops), plan.typing_rules)
    lost: list[str] = []
    if plan.structure and plan.model.graph_sha256 != model.identity.graph_sha256:
        plan, lost = for_new_export(plan, model)
        accept_retrained |= to_search
    is_retrained = plan.model.sha256 != model.identity.sha256
    uncalibrated = None
    if is_retrained and to_search:
        plan, uncalibrated = without_derived(plan), plan.int8
    elif is_retrained and accept_retrained and plan.int8 and not plan.int8.scales:
        raise PlanError(
            f"'{model.identity.name}' is a new export, which the plan's INT8 scales do not fit. To calibrate "
            "them again, run `precbisect find --from-plan`."
        )
    planned = with_plan(model, plan, accept_retrained, build, plugins, rewrites)
    candidate = replace(planned.candidate, is_retrained=is_retrained)
    if uncalibrated:
        candidate = replace(
            candidate.adding(_lifts(uncalibrated)), quantization=Quantization(uncalibrated.nodes, {})
        )
    return replace(planned, candidate=candidate, warnings=tuple(lost))


def with_plan(
    model: Model,
    plan: Plan,
    accept_retrained: bool,
    build: BuildOptions | None,
    plugins: Plugins | None,
    rewrites: bool,
) -> Planned:
    # A timing cache is written to, so a plan from elsewhere must not choose its path.
    changes = {"timing_cache": None} | (build.model_dump(exclude_unset=True) if build else {})
    high, low = pins_of(model, plan, accept_retrained)
    pins = tuple(Pin(Finding(c.name, Fault.GIVEN, given=c)) for c in plan.fp32_nodes if c.name in high)
    if unknown := plan.shapes.keys() - set(model.graph.inputs):
        raise PlanError(
            f"The plan has shapes for the input '{min(unknown)}', which '{model.identity.name}' lacks. "
            "Mend that entry."
        )
    candidate = Candidate(
        (*pins, *rewrites_of(plan, model, rewrites)),
        low,
        plan.build.model_copy(update=changes),
        plan.typing_rules,
    )
    if plan.int8 and plan.int8.nodes:
        candidate = _with_int8(candidate, plan.int8, model, rewrites)
    if rewrites and candidate.rewrites:
        plan = for_graph(plan, candidate.assignment.model(model))
    return Planned(
        model, plan, candidate if rewrites else candidate.with_pins_for(candidate.rewrites), plugins
    )


def _with_int8(candidate: Candidate, record: Int8, model: Model, rewrites: bool) -> Candidate:
    if candidate.rewrites and not rewrites:
        raise PlanError(
            "The plan's INT8 scales are for its rewritten graph, so they do not hold without the rewrites. "
            "For a plan that has none, run `precbisect find --precision int8 --no-rewrites` afresh."
        )
    built = candidate.assignment.model(model).cached(at_opset, QDQ_OPSET)
    return replace(candidate.adding(_lifts(record)), quantization=quantization_of(record, built))


def _lifts(record: Int8) -> list[Lift]:
    return [Lift(Finding(c.name, Fault.GIVEN, given=c)) for c in record.lifted if c.name not in record.nodes]


@dataclass(frozen=True)
class Arguments(Planned):
    samples: Samples
    target: Target
    # The session that tried the shapes also gives the reference.
    reference: Reference

    def on_host(self, host: str, plan: Plan | None) -> "Arguments":
        """Going on from what other hosts have found. A timing cache serves one GPU, so each has its own."""
        options = self.candidate.options
        cache = options.timing_cache and f"{options.timing_cache}.{file_name(host)}"
        candidate = with_plan(self.model, plan, False, None, None, True).candidate if plan else self.candidate
        options = options.model_copy(update={"timing_cache": cache})
        return replace(self, plan=plan or self.plan, candidate=replace(candidate, options=options))

    def open(self, options: RunOptions, *, hold_out: bool = False) -> AbstractContextManager[Run]:
        samples = self.samples if hold_out else replace(self.samples, held_out=())
        return open_run(
            self.reference, samples, self.target, self.candidate.options, replace(options, wording=sentence)
        )


def load_arguments(
    planned: Planned,
    inputs: Any,
    target: TargetLike,
    shapes: Shapes = (None,) * 3,
    *,
    with_room: bool = False,
    for_int8: bool = False,
) -> Arguments:
    """The target and the shapes default to the plan's. A plan never names code to run."""
    plan, outputs = planned.plan, output_specs(planned.model)
    parsed = parse_target(
        plan.target if plan and target is None else target, outputs, run_scripts=target is not None
    )
    reference = Reference(planned.model, Setup(planned.plugins or Plugins()))
    with ExitStack() as stack:
        stack.callback(reference.close)
        libraries = planned.plugins.onnxruntime if planned.plugins else ()
        room = room_of(Interpreter(planned.model, libraries)) if with_room else None
        samples = _samples(planned, inputs, shapes, reference, room)
        is_default = not (target or (target is None and plan and plan.target))
        if for_int8 and is_default and (first := reference.outputs(samples.items[0])):
            parsed = parse_target(default_for_int8(outputs, first, reordered_outputs(planned.model)), outputs)
        stack.pop_all()
    samples = replace(samples, warnings=(*planned.warnings, *samples.warnings))
    return Arguments(planned.model, plan, planned.candidate, planned.plugins, samples, parsed, reference)


def shapes_for(planned: Planned, inputs: Any, shapes: Shapes) -> tuple[Profile, Profile, tuple[str, ...]]:
    """The profile to build with, the range of each input whose values are a shape, and warnings of them."""
    if planned.plan and inputs is None and not any(shapes):
        return planned.plan.shapes, {}, ()
    with closing(Reference(planned.model, Setup(planned.plugins or Plugins()))) as reference:
        samples = _samples(planned, inputs, shapes, reference)
    return samples.profile, {} if inputs is None else shape_values(samples.items), samples.misfits


def _samples(
    planned: Planned, inputs: Any, shapes: Shapes, reference: Reference, room: Room | None = None
) -> Samples:
    model, specs = planned.model, input_specs(planned.model)
    low, usual, high = (parse_shapes(given, specs) for given in shapes)
    return load_samples(
        inputs,
        specs,
        min_shapes=low,
        opt_shapes=usual,
        max_shapes=high,
        optional=set(model.graph.inputs) & model.constants.keys(),
        outputs=model.graph.outputs,
        planned=planned.plan.shapes if planned.plan else None,
        probe=reference.probe,
        room=room,
    )
