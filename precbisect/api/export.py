"""Writing a plan for other people's build tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_planned, shapes_for
from precbisect.api.mixed import save_mixed_onnx
from precbisect.backends.tensorrt.builder import Constraints
from precbisect.common.files import StrPath, protect, require_writable, staged
from precbisect.errors import OptionError
from precbisect.explain.verdict import mixed_verdict
from precbisect.explain.warnings import about_extra_outputs, about_idle_barriers
from precbisect.export.keeping import keep_users_files, record_written
from precbisect.export.layers import name_layers
from precbisect.export.polygraphy import polygraphy_files
from precbisect.export.recipe import FP32_ONNX, MIXED_ONNX, Recipe
from precbisect.export.trtexec import trtexec_files
from precbisect.graph import protos
from precbisect.graph.interface import dynamic_inputs
from precbisect.graph.model import Model
from precbisect.graph.writing import write_model
from precbisect.precision.typed_graph import source_graph
from precbisect.precision.typing_rules import Typing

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
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    rewrites: bool = True,
    accept_retrained: bool = False,
) -> Exported:
    """Write the plan to `folder` as mixed ONNX, trtexec commands and a Polygraphy script.

    The folder stands alone: its scripts build from the models beside them.
    """
    chosen = {formats} if isinstance(formats, str) else set(formats)
    if not chosen or not chosen <= set(FORMATS):
        raise OptionError(f"The formats are {sorted(chosen)}. Choose from {', '.join(FORMATS)}.")
    planned, out = load_planned(model, plan, accept_retrained, None, None, rewrites), Path(folder)
    assert planned.plan is not None
    loaded, candidate = planned.candidate.assignment.model(planned.model), planned.candidate
    typing = candidate.assignment.typing(planned.model)
    pins = Constraints.of(loaded, typing, candidate.options)
    dynamic = dynamic_inputs(loaded)
    profile, _, shape_warnings = shapes_for(planned, None, (min_shapes, opt_shapes, max_shapes))
    shapes = {name: profile[name] for name in dynamic if name in profile}
    verdict = mixed_verdict(loaded, planned.plan, pin_form=bool(planned.plan.rewrites) and not rewrites)
    version = next(filter(None, (p.versions.get("tensorrt") for p in reversed(planned.plan.proofs))), "")
    recipe = Recipe(
        loaded,
        pins.producers,
        pins.fp32,
        pins.fp16,
        typing.is_mixed,
        bool(typing.quantization),
        candidate.options,
        shapes,
        version,
    )

    scripts: dict[str, str] = {}
    renamed: Mapping[str, str] = {}
    warnings = [*planned.warnings, *shape_warnings, *about_extra_outputs(planned.model, loaded)]
    if "onnx" in chosen:
        warnings += about_idle_barriers(candidate)
    if "trtexec" in chosen:
        layers = name_layers(recipe)
        scripts |= trtexec_files(recipe, layers)
        renamed = layers.renamed
        warnings += layers.warnings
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
    protect([plan, *loaded.files], files)
    warnings += keep_users_files(out, [*models, *scripts])
    if MIXED_ONNX in models:
        save_mixed_onnx(loaded, typing, verdict, out / MIXED_ONNX)
    if FP32_ONNX in models:
        _save_fp32_onnx(loaded, typing, renamed, out / FP32_ONNX)
    for name, text in scripts.items():
        with staged(out / name) as draft:
            draft.write_bytes(text.encode())
            if draft.suffix == ".sh":
                draft.chmod(draft.stat().st_mode | 0o111)
    record_written(out, [*models, *scripts])
    return Exported(files, verdict, renamed, tuple(warnings))


def _save_fp32_onnx(model: Model, typing: Typing, renamed: Mapping[str, str], path: Path) -> None:
    """The source file may lack the plan's ids, as for unnamed nodes. In this copy they are the node names."""
    proto, weights = source_graph(model, (), typing.quantization)
    for node in protos.all_nodes(proto.graph.node):
        node.name = renamed.get(node.name, node.name)
    with staged(path) as draft:
        write_model(proto, weights, draft)
