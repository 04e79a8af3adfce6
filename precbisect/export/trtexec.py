"""A plan as trtexec commands."""

from collections.abc import Iterable, Iterator

from precbisect.errors import OutputError
from precbisect.export.layers import LIST_BYTES, Layers, as_list
from precbisect.export.recipe import FP32_ONNX, MIXED_ONNX, Recipe
from precbisect.export.shell import Verbatim, beside, script

# From TensorRT 10 on, the library sources are off unless they are asked for.
_CORE_SOURCES = ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_LIBRARY_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN")
_SAVE = Verbatim('--saveEngine="${ENGINE:-trtexec.engine}"')
_OTHER_FORMATS = "export with `--format onnx --format polygraphy`"


def trtexec_files(recipe: Recipe, layers: Layers) -> dict[str, str]:
    return {
        "trtexec.sh": script(
            "Builds with per-layer constraints, on TensorRT 8.5 to 10.x.",
            "trtexec",
            [
                *(beside(FP32_ONNX, "--onnx="), _SAVE),
                *(_constraints(layers) if recipe.allows_fp16 else ()),
                *_settings(recipe, (*_LIBRARY_SOURCES, *_CORE_SOURCES)),
            ],
        ),
        "trtexec-typed.sh": script(
            "Builds the mixed ONNX with strong typing, on TensorRT 10 and later.",
            "trtexec",
            [beside(MIXED_ONNX, "--onnx="), _SAVE, "--stronglyTyped", *_settings(recipe, _CORE_SOURCES)],
        ),
    }


def _constraints(layers: Layers) -> Iterator[str]:
    yield from ("--fp16", "--precisionConstraints=obey")
    for flag, types in (
        ("--layerPrecisions", layers.precisions),
        ("--layerOutputTypes", layers.output_types),
    ):
        listed = as_list(types)
        if len(listed.encode()) > LIST_BYTES:
            raise OutputError(
                f"{flag} would list {len(types):,} layers, which is more than one argument of 128 KiB holds. "
                f"Instead, {_OTHER_FORMATS}."
            )
        if listed:
            yield f"{flag}={listed}"


def _settings(recipe: Recipe, default_sources: Iterable[str]) -> Iterator[str]:
    options = recipe.options
    if not options.tf32:
        yield "--noTF32"
    if unwritable := [name for name in recipe.shapes if set(name) & set(",'\0")]:
        # Renaming it would change the engine's interface.
        raise OutputError(
            f"trtexec cannot give shapes to the input {unwritable[0]!r}: it cannot hold a comma or a single "
            f"quote in a name. Rename that input, or {_OTHER_FORMATS}."
        )
    for end in ("min", "opt", "max") if recipe.shapes else ():
        shapes = {name: "x".join(map(str, shape)) for name, shape in recipe.shapes_at(end).items()}
        yield f"--{end}Shapes={as_list(shapes)}"
    if options.workspace_mib is not None:
        # A bare number is MiB in every version, whereas the suffixes differ.
        yield f"--memPoolSize=workspace:{options.workspace_mib}"
    if options.optimization_level is not None:
        yield f"--builderOptimizationLevel={options.optimization_level}"
    if (kept := options.tactic_sources) is not None:
        # The flag lists changes to the default, not the whole set.
        changes = [
            *(f"+{name}" for name in kept),
            *(f"-{name}" for name in default_sources if name not in kept),
        ]
        yield f"--tacticSources={','.join(changes)}"
