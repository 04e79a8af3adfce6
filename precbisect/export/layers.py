"""A plan's layer names for trtexec, and what the user must know of them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from precbisect.backends.trtexec.layers import Layers, list_layers
from precbisect.common.spelling import counted, listed
from precbisect.export.recipe import FP32_ONNX, Recipe

_REMEDY = "Verify the engine, or build with the Polygraphy script, which reaches every layer."


class NamedLayers(NamedTuple):
    layers: Layers
    # The nodes that have another name in the FP32 copy.
    renamed: Mapping[str, str]
    warnings: tuple[str, ...]


def name_layers(recipe: Recipe) -> NamedLayers:
    layers = list_layers(recipe.model, recipe.fp32, recipe.fp16, recipe.tensorrt_version)
    return NamedLayers(layers, layers.renamed, tuple(_warnings(layers)))


def _warnings(layers: Layers) -> Iterator[str]:
    if layers.renamed:
        why = "trtexec cannot hold a comma, a single quote or a * in a name"
        if layers.is_shortened:
            why = (
                "The layer names are too long for a command (32,767 characters on Windows, 128 KiB on Linux)"
            )
        pairs = listed(f"{old!r} is {new!r}" for old, new in layers.renamed.items())
        yield f"{why}, so {FP32_ONNX} renames {counted(len(layers.renamed), 'node')}: {pairs}."
    if lost := listed(map(repr, layers.lost)):
        yield f"trtexec cannot name, and so cannot pin, these constants: {lost}. {_REMEDY}"
    if partial := listed(map(repr, layers.partial)):
        yield (
            f"TensorRT may make several layers of {partial}, and trtexec pins only the one that has the "
            f"node's name. {_REMEDY}"
        )
    if not layers.fits_windows:
        yield "No command on Windows can list so many layers. There, use trtexec-typed.ps1 or Polygraphy."
    elif foreign := listed(repr(name) for name in layers.precisions if not name.isascii()):
        yield f"On Windows, trtexec may not match the names {foreign}, which are not ASCII. {_REMEDY}"
