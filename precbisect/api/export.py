"""Writing a plan for other people's build tools."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from precbisect.api import remarks
from precbisect.api.subject import PlanLike, load_planned
from precbisect.backends.tensorrt.builder import Constraints
from precbisect.errors import OptionError, OutputError
from precbisect.export.layers import name_layers
from precbisect.export.polygraphy import polygraphy_files
from precbisect.export.recipe import FP32_ONNX, MIXED_ONNX, Recipe
from precbisect.export.trtexec import trtexec_files
from precbisect.files import StrPath, require_writable, staged
from precbisect.graph import protos
from precbisect.graph.interface import input_specs
from precbisect.graph.model import Model
from precbisect.graph.precision import Typing, decide
from precbisect.graph.rewrite import source_graph, typed_graph
from precbisect.graph.writing import write_model
from precbisect.plan import Plan, pins_digest

FORMATS = ("onnx", "trtexec", "polygraphy")


@dataclass(frozen=True)
class Exported:
    """What `export_plan` wrote."""

    files: tuple[Path, ...]
    # What the plan's proofs show about the mixed ONNX.
    verdict: str
    # The nodes that have another name in model.fp32.onnx, for trtexec's sake.
    renamed: Mapping[str, str]
    warnings: tuple[str, ...]


def export_plan(
    model: Any,
    plan: PlanLike,
    folder: StrPath,
    *,
    formats: str | Sequence[str] = FORMATS,
    accept_retrained: bool = False,
) -> Exported:
    """Write the plan to `folder` as mixed ONNX, trtexec commands and a Polygraphy script.

    The folder stands alone: its scripts build from the models beside them.
    """
    chosen = {formats} if isinstance(formats, str) else set(formats)
    if not chosen or not chosen <= set(FORMATS):
        raise OptionError(f"The formats are {sorted(chosen)}. Choose from {', '.join(FORMATS)}.")
    planned, out = load_planned(model, plan, accept_retrained, None, None), Path(folder)
    assert planned.plan is not None
    loaded, candidate = planned.model, planned.candidate
    typing = decide(loaded, candidate.pins, candidate.forced_low)
    pins = Constraints.of(loaded, typing, candidate.options)
    dynamic = [
        s.name for s in input_specs(loaded) if s.shape is None or not all(isinstance(d, int) for d in s.shape)
    ]
    shapes = {name: planned.plan.shapes[name] for name in dynamic if name in planned.plan.shapes}
    recipe = Recipe(
        loaded, pins.producers, pins.fp32, pins.fp16, bool(typing.low_nodes), candidate.options, shapes
    )

    scripts: dict[str, str] = {}
    renamed: Mapping[str, str] = {}
    warnings: list[str] = []
    if "trtexec" in chosen:
        layers = name_layers(recipe)
        scripts |= trtexec_files(recipe, layers)
        renamed, warnings = layers.renamed, list(layers.warnings)
    if "polygraphy" in chosen:
        scripts |= polygraphy_files(recipe)
    if scripts and (unshaped := [name for name in dynamic if name not in shapes]):
        warnings.append(
            f"The plan has no shapes for the dynamic input '{unshaped[0]}', so the scripts build it "
            "with size 1. Add it to the plan's `shapes`."
        )
    if scripts and candidate.options.strongly_typed:
        warnings.append("The plan asks for strong typing, which only a build of the mixed ONNX gives.")

    models = [MIXED_ONNX] * bool(chosen & {"onnx", "trtexec"}) + [FP32_ONNX] * bool(scripts)
    files = tuple(out / name for name in (*models, *scripts))
    require_writable(out)
    protect_source(model, loaded, files)
    if MIXED_ONNX in models:
        save_mixed_onnx(loaded, typing, planned.plan, out / MIXED_ONNX)
    if FP32_ONNX in models:
        _save_fp32_onnx(loaded, renamed, out / FP32_ONNX)
    for name, text in scripts.items():
        with staged(out / name) as draft:
            draft.write_bytes(text.encode())
            if draft.suffix == ".sh":
                draft.chmod(draft.stat().st_mode | 0o111)
    return Exported(files, mixed_verdict(loaded, planned.plan), renamed, tuple(warnings))


def mixed_verdict(model: Model, plan: Plan) -> str:
    """What the plan's fresh proofs show. An engine built from layer constraints says nothing about Casts."""
    digest = pins_digest((culprit.name for culprit in plan.fp32_nodes), plan.fp16_nodes)
    findings = [
        f"{'meets' if proof.target_met else 'misses'} the target"
        f"{'' if proof.target == plan.target else ' ' + ', '.join(proof.target)} ({remarks.where(proof)})"
        for proof in plan.proofs
        if proof.route != "constraints" and not proof.stale and proof.pins_sha256 == digest
    ]
    if not findings or plan.model.sha256 != model.identity.sha256:
        return "This model has not been run."
    return f"This model {'; it '.join(dict.fromkeys(findings))}."


def save_mixed_onnx(model: Model, typing: Typing, plan: Plan, path: StrPath) -> None:
    """Write the model with the plan spelled out in Casts, and its verdict in the metadata."""
    proto, weights = typed_graph(model, typing)
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    helper.set_model_props(proto, entries | {"precbisect.verdict": mixed_verdict(model, plan)})
    with staged(path) as draft:
        write_model(proto, weights, draft)


def _save_fp32_onnx(model: Model, renamed: Mapping[str, str], path: Path) -> None:
    """The source file may lack the plan's ids, as for unnamed nodes. In this copy they are the node names."""
    proto, weights = source_graph(model)
    for node in protos.all_nodes(proto.graph.node):
        node.name = renamed.get(node.name, node.name)
    with staged(path) as draft:
        write_model(proto, weights, draft)


def protect_source(source: Any, model: Model, outputs: Iterable[Path]) -> None:
    """Refuse to replace the model's file, or one that holds its weights."""
    own = {Path(source)} if isinstance(source, str | os.PathLike) else set()
    for array in model.weights.values():
        base: Any = array
        while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
            base = base.base
        if isinstance(base, np.memmap) and base.filename:
            own.add(Path(base.filename))
    for path in (path for output in outputs for path in (output, output.with_name(f"{output.name}.data"))):
        if path.exists() and any(path.samefile(file) for file in own):
            raise OutputError(
                f"Cannot write '{path}': it is part of the source model. Choose another folder."
            )
