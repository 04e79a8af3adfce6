"""Cutting a small failing model out of a large one."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.lib.format import write_array

from precbisect.api.arguments import PlanLike, load_arguments, load_planned
from precbisect.api.pytorch import as_onnx
from precbisect.api.verify import Verification, verify_plan
from precbisect.common.files import StrPath, protect, require_writable, staged
from precbisect.common.options import Limits, Plugins, Progress, Trtexec
from precbisect.common.signature import Tensors
from precbisect.common.spelling import counted
from precbisect.errors import BuildError, OptionError
from precbisect.explain import notes, reduction
from precbisect.export.keeping import keep_users_files, record_written
from precbisect.graph.load import load_model
from precbisect.graph.writing import write_model
from precbisect.plan.schema import FORMAT_VERSION, BuildOptions, Culprit, Plan
from precbisect.precision.typed_graph import source_graph
from precbisect.reduce.search import Piece, Reducer
from precbisect.samples.sources import sample_files
from precbisect.targets import TargetLike
from precbisect.trials.run import RunOptions

_MODEL, _INPUTS, _PLAN = "reduced.onnx", "reduced.npz", "reduced.plan.json"


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """What `reduce_model` found."""

    # Whether a model was saved that fails when it is loaded again.
    fails: bool
    verdict: str
    # Relative L2 of the saved model's worst output or, if none was saved, of the whole model's.
    error: float
    # The saved model's nodes, in order.
    nodes: tuple[str, ...] = ()
    # The model, its inputs and its plan.
    files: tuple[Path, ...] = ()
    # The whole model, and each cut that was tried.
    trials: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


class _Passes(Exception):
    """The saved files meet their target, so they must not be left under their final names."""


def reduce_model(
    model: Any,
    folder: StrPath,
    inputs: Any = None,
    *,
    plan: PlanLike | None = None,
    fp32: bool = False,
    target: TargetLike = None,
    backend: str = "auto",
    accept_retrained: bool = False,
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    trtexec: Trtexec | None = None,
    progress: Progress | None = None,
) -> Reduction:
    """Save to `folder` a small part of `model` that fails, with its real inputs, and confirm that it does.

    What fails is plain FP16, or the assignment in `plan`, or with `fp32` the all-FP32 build.
    """
    if fp32 and plan is not None:
        raise OptionError("Both a plan and FP32 were asked for. Give one of them.")
    model, inputs = as_onnx(model, inputs)
    planned, out = load_planned(model, plan, accept_retrained, build, plugins), Path(folder)
    if planned.plan and planned.candidate.quantization:
        raise OptionError(
            "The plan has INT8 layers, which `reduce` cannot cut out. Run `precbisect find --from-plan`: it "
            "names the INT8 layers that miss."
        )
    planned = replace(planned, candidate=planned.candidate.without_int8)
    given = load_arguments(planned.rewritten(), inputs, target)
    assignment = (
        replace(given.candidate.assignment, pins=given.model.pinnable) if fp32 else given.candidate.assignment
    )
    files = (out / _MODEL, out / _INPUTS, out / _PLAN)
    require_writable(out)
    protect([plan, *given.model.files, *sample_files(inputs)], files)

    with given.open(RunOptions(backend, limits, plugins, progress=progress, trtexec=trtexec)) as run:
        oracle, pieces = run.engine, []
        trial = oracle.trial(assignment, "whole model", whole=True, always=True)
        if trial.verdict is None:
            raise BuildError(
                f"'{given.model.identity.name}' cannot be built, so it has no error to reduce. Mend the "
                f"build first: {trial.failure}"
            )
        if not trial.met:
            pieces = Reducer(oracle, assignment, run.interpreter).run()

    error, environment = trial.verdict.error, oracle.environment
    nothing = Reduction(
        fails=False,
        verdict=reduction.nothing_fails(error, environment),
        error=error,
        trials=len(run.budget.records),
        notes=(*notes.remarks(run.notes), *reduction.obstacles(run.budget)),
        warnings=given.samples.warnings,
    )
    for piece in pieces:
        run.budget.progress(f"Confirming the saved model of {counted(len(piece.model.graph.nodes), 'node')}")
        # A plan cannot hold a callback, so the whole model gets the target as it was given.
        again = partial(
            verify_plan,
            target=target if piece is pieces[-1] else None,
            backend=backend,
            limits=limits,
            plugins=plugins,
            trtexec=trtexec,
        )
        try:
            found, kept = _save_if_failing(piece, out / _MODEL, again)
        except _Passes:
            continue
        except BuildError:
            if piece is pieces[-1]:
                raise
            continue
        nodes = tuple(node.id for node in piece.model.graph.nodes)
        total = len(given.model.graph.nodes)
        verdict = reduction.reduced(len(nodes), total, piece.target.specs, found.error, environment)
        saved = replace(nothing, fails=True, nodes=nodes, files=files, warnings=(*nothing.warnings, *kept))
        return replace(saved, verdict=verdict, error=found.error)
    return replace(nothing, verdict=reduction.fails_only_once(error, environment)) if pieces else nothing


def _save_if_failing(
    piece: Piece, path: Path, verify: Callable[..., Verification]
) -> tuple[Verification, list[str]]:
    """The verdict comes from the files alone: a new reference, and a new build with no extra outputs.

    With it come any warnings about the files that were replaced.
    """
    model, assignment = piece.model, piece.assignment
    with staged(path) as draft:
        inputs, plan = draft.with_name(_INPUTS), draft.with_name(_PLAN)
        write_model(*source_graph(model), draft)
        _write_npz(piece.sample, inputs)
        Plan(
            format_version=FORMAT_VERSION,
            model=load_model(draft, model.identity.plugin_ops).identity,
            typing_rules=assignment.typing_rules,
            target=piece.target.specs,
            shapes=dict(piece.profile),
            build=assignment.options.model_copy(update={"timing_cache": None}),
            fp32_nodes=tuple(Culprit(name=n.id, op_type=n.op_type) for n in model.in_order(assignment.pins)),
            fp16_nodes=tuple(sorted(assignment.forced_low)),
        ).save(plan)
        found = verify(draft, plan, inputs if piece.sample else None)
        if found.target_met:
            raise _Passes
        found.plan.save(plan)
        kept = keep_users_files(path.parent, [_MODEL, _INPUTS, _PLAN])
    record_written(path.parent, [_MODEL, _INPUTS, _PLAN])
    return found, kept


def _write_npz(arrays: Tensors, path: Path) -> None:
    """`numpy.savez` takes the names as keywords, and so cannot write an array called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(
                    member, array.astype(str) if array.dtype.kind == "O" else array, allow_pickle=False
                )
