"""Measuring a plan, or an engine file, again on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_arguments, load_planned
from precbisect.api.beyond import EdgesLike, with_edges
from precbisect.api.pytorch import as_onnx
from precbisect.backends import choice
from precbisect.common.files import StrPath, reading
from precbisect.common.notes import Note
from precbisect.common.options import Limits, Plugins, Progress, Trtexec
from precbisect.diagnose.measures import severity
from precbisect.errors import BackendError, OptionError
from precbisect.explain import beyond
from precbisect.explain import notes as wording
from precbisect.explain.verdict import verified
from precbisect.explain.warnings import EMULATOR_REPEATS, about_engine_file, about_other_misses
from precbisect.graph.structure import structure_of
from precbisect.plan.schema import BuildOptions, Number, Plan, Proof, digest_of
from precbisect.samples import require_in_profile
from precbisect.samples.profile import outside
from precbisect.targets import TargetLike
from precbisect.trials import tasks
from precbisect.trials.proofs import as_listed, proof_of, with_proof
from precbisect.trials.run import RunOptions


@dataclass(frozen=True)
class Verification:
    """What `verify_plan` measured. With repeats, everything is that of the worst run."""

    target_met: bool
    verdict: str
    # Relative L2 of the worst output on the worst sample.
    error: Number
    # The share of its allowance that the tightest check has left. It is negative for a miss.
    margin: Number
    checks: tuple[str, ...]
    # The largest relative L2 between the outputs of two runs of one build, and of two builds.
    run_spread: Number | None
    build_spread: Number | None
    # Each build's error.
    build_errors: tuple[Number, ...]
    proof: Proof
    # The plan with this proof added.
    plan: Plan
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    # What was tried beyond the samples, such as "zeroed inputs".
    beyond: tuple[str, ...]


def verify_plan(
    model: Any,
    plan: PlanLike,
    inputs: Any = None,
    *,
    target: TargetLike = None,
    backend: str = "auto",
    engine: StrPath | None = None,
    runs: int = 1,
    builds: int = 1,
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    edges: EdgesLike = None,
    state: Mapping[str, str] | None = None,
    rewrites: bool = True,
    accept_retrained: bool = False,
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    trtexec: Trtexec | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Build the plan, or load `engine`, and judge it. The target and the edges default to the plan's."""
    if min(runs, builds) < 1:
        raise OptionError(f"runs is {runs} and builds is {builds}. Give numbers above zero.")
    options, file = RunOptions(backend, limits, plugins, progress=progress, trtexec=trtexec), None
    if engine is not None:
        options, file = _for_an_engine(options), _engine_file(engine, builds)
    model, inputs = as_onnx(model, inputs)
    planned = load_planned(model, plan, accept_retrained, build, plugins, rewrites)
    given = load_arguments(planned, inputs, target, (min_shapes, opt_shapes, max_shapes))
    assert given.plan is not None
    if file and not (min_shapes or max_shapes):
        # The engine may have been built with other shapes, which must then be given again.
        require_in_profile(given.samples.items, given.plan.shapes, f"'{file}'")
    with given.open(with_edges(options, given.model, given.plan, edges, state, default=())) as run:
        oracle, repeats = run.engine, []
        if options.backend_name == choice.AUTO and not oracle.environment.on_engine:
            _require_no_engine_proof(given.plan, run.notes)
        for count in range(builds):
            run.budget.progress(f"Measuring build {count + 1} of {builds}")
            # A builder that is kept would reuse its timings, and so its choices.
            oracle.runner.pool.renew()
            assignment = given.candidate.for_runtime(oracle.missing_ops).assignment
            task = tasks.repeat, run.problem, file, assignment, runs, oracle.edges, builds > 1
            repeats.append(oracle.runner.pool.call(*task))

    per_build = [max(map(given.target.judge, repeat.runs), key=lambda v: v.ratio) for repeat in repeats]
    verdict, old = max(per_build, key=lambda v: v.ratio), given.plan
    digest = digest_of(old)
    proof = proof_of(
        run.problem,
        oracle.environment,
        assignment.options,
        verdict,
        digest,
        file,
        assignment.model(given.model),
    )
    proof = proof.model_copy(update={"pin_form": bool(old.rewrites) and not rewrites})
    notes = wording.remarks(run.notes)
    warnings = [*given.samples.warnings, *wording.warnings(run.notes), *verdict.unchecked]
    measurements = dict(zip(oracle.runner.every_sample, repeats[0].runs[0], strict=True))
    notes += beyond.only_emulated(run.problem, oracle.environment)
    warnings += beyond.untried(run.problem, measurements)
    if not (min_shapes or max_shapes) and (
        name := next(filter(None, (outside(each, old.shapes) for each in run.problem.given)), None)
    ):
        warnings.append(
            f"A sample lies outside the plan's shapes for input '{name}', so it was measured with a wider "
            "profile. An engine that is built from the plan alone does not take it: give --min-shapes or "
            "--max-shapes to `build`."
        )
    if file:
        proof, listed = as_listed(proof, old)
        warnings += about_engine_file(proof, listed)
    if not oracle.runner.builds and max(runs, builds) > 1:
        notes.append(EMULATOR_REPEATS)
    updated = with_proof(old, given.model.identity, proof)
    updated = updated.model_copy(update={"structure": structure_of(given.model)})
    warnings += about_other_misses(updated, [proof])
    spreads = [tasks.spread(a.outputs, b.outputs) for a, b in combinations(repeats, 2)]
    return Verification(
        target_met=verdict.met,
        verdict=verified(verdict, oracle.environment)
        + f" It fails on {verdict.tightest}." * verdict.misses_on_edges_alone,
        error=verdict.error,
        margin=1 - verdict.ratio,
        checks=verdict.checks,
        run_spread=_largest([repeat.spread for repeat in repeats]) if runs > 1 else None,
        build_spread=_largest(spreads) if spreads else None,
        build_errors=tuple(each.error for each in per_build),
        proof=proof,
        plan=updated,
        notes=tuple(notes),
        warnings=tuple(warnings),
        beyond=beyond.tried(run.problem, measurements),
    )


def _require_no_engine_proof(plan: Plan, notes: Sequence[Note]) -> None:
    """A CI job whose GPU or TensorRT is broken must not pass on a lesser backend."""
    if any(proof.on_engine for proof in plan.proofs):
        raise BackendError(
            "The plan was proved on a TensorRT engine, and none can run here. "
            f"{' '.join(wording.remarks(notes))} "
            "To check it without one, ask for that: --backend emulator."
        )


def _largest(spreads: Sequence[float]) -> float:
    return max(spreads, key=severity)


def _for_an_engine(options: RunOptions) -> RunOptions:
    if (name := choice.for_engines(options.backend_name)) is None:
        raise OptionError(
            f"An engine file runs only on TensorRT, and the backend is '{options.backend}'. Choose the "
            "backend tensorrt or trtexec, or give no engine."
        )
    return replace(options, backend=name)


def _engine_file(path: StrPath, builds: int) -> Path:
    if builds > 1:
        raise OptionError(f"An engine file is not built again, and builds is {builds}. Repeat runs instead.")
    with reading("engine", path), Path(path).open("rb") as file:
        if not file.read(1):
            raise OptionError(f"The engine '{path}' is empty. Build it again.")
    return Path(path)
