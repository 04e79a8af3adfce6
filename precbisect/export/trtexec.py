"""A plan as trtexec commands."""

from precbisect.backends.trtexec.flags import Unwritable, precision_flags, setting_flags
from precbisect.errors import OutputError
from precbisect.export.layers import NamedLayers
from precbisect.export.powershell import trtexec_script
from precbisect.export.recipe import FP32_ONNX, MIXED_ONNX, Recipe
from precbisect.export.shell import Verbatim, beside, script

# From TensorRT 10 on, the library sources are off unless they are asked for.
_CORE_SOURCES = ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_LIBRARY_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN")
_SAVE = Verbatim('--saveEngine="${ENGINE:-trtexec.engine}"')
_HOLDING_NAMES = ("--layerPrecisions=", "--layerOutputTypes=", "--minShapes=", "--optShapes=", "--maxShapes=")


def trtexec_files(recipe: Recipe, named: NamedLayers) -> dict[str, str]:
    try:
        pinned = [
            *(precision_flags(named.layers, recipe.has_int8) if recipe.allows_fp16 else ()),
            *setting_flags(recipe.options, recipe.shapes, (*_LIBRARY_SOURCES, *_CORE_SOURCES)),
        ]
        typed = ["--stronglyTyped", *setting_flags(recipe.options, recipe.shapes, _CORE_SOURCES)]
    except Unwritable as error:
        raise OutputError(f"{error} Instead, export with `--format onnx --format polygraphy`.") from error
    comment = "Builds with per-layer constraints, on TensorRT 8.4 to 10.x."
    files = _scripts("trtexec", comment, FP32_ONNX, pinned)
    if not named.layers.fits_windows:
        del files["trtexec.ps1"]
    comment = "Builds the mixed ONNX with strong typing, on TensorRT 10 and later."
    return files | _scripts("trtexec-typed", comment, MIXED_ONNX, typed)


def _scripts(stem: str, comment: str, model: str, flags: list[str]) -> dict[str, str]:
    shell = script(comment, "trtexec", [beside(model, "--onnx="), _SAVE, *flags], _HOLDING_NAMES)
    return {f"{stem}.sh": shell, f"{stem}.ps1": trtexec_script(comment, model, flags)}
