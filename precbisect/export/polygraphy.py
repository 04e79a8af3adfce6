"""A plan as a Polygraphy network postprocess script, and the command that uses it."""

from collections.abc import Iterable, Iterator
from importlib.resources import files

from precbisect.errors import OutputError
from precbisect.export.recipe import FP32_ONNX, Recipe
from precbisect.export.shell import Verbatim, beside, script

_SCRIPT = "polygraphy_pins.py"
_ENTRY_POINT = '''

def postprocess(network):
    """Polygraphy calls this. The pins hold only with the flags in polygraphy.sh."""
    import tensorrt as trt

    missing = set(REQUIRED) & constrain_layers(trt, network, PRODUCERS, FP32, FP16)
    if missing:
        raise ValueError(
            f"The network has no layer for {len(missing)} pinned node(s), first {min(missing)!r}. "
            "Build from the model that was exported with this script."
        )
'''


def polygraphy_files(recipe: Recipe) -> dict[str, str]:
    comment = f"Builds with the pins of {_SCRIPT}, on TensorRT 8.5 to 10.x."
    command = script(comment, "polygraphy", _arguments(recipe), (f"{name}:[" for name in recipe.shapes))
    return {_SCRIPT: _postprocess(recipe), "polygraphy.sh": command}


def _postprocess(recipe: Recipe) -> str:
    """The very code that pins precbisect's own engines, so that the two cannot drift apart."""

    def literal(name: str, brackets: str, items: Iterable[str]) -> str:
        return f"{name} = {brackets[0]}\n" + "".join(f"    {item},\n" for item in items) + f"{brackets[1]}\n"

    def nodes(ids: Iterable[str]) -> list[str]:
        return [ascii(node.id) for node in recipe.model.in_order(ids)]

    source = files("precbisect") / "backends" / "tensorrt" / "constraints.py"
    return "".join(
        [
            source.read_text(encoding="utf-8"),
            "\n\n# The nodes whose layers are held to each precision.\n",
            literal("FP32", "[]", nodes(recipe.fp32)),
            literal("FP16", "[]", nodes(recipe.fp16)),
            "# The pinned nodes that compute. The parser may fold the others away.\n",
            literal("REQUIRED", "[]", nodes(recipe.fp32 & recipe.model.pinnable)),
            "# The node that makes each tensor.\n",
            literal("PRODUCERS", "{}", (f"{value!a}: {node!a}" for value, node in recipe.producers.items())),
            _ENTRY_POINT,
        ]
    )


def _arguments(recipe: Recipe) -> Iterator[str]:
    options = recipe.options
    yield from ("convert", beside(FP32_ONNX), "--convert-to=trt")
    yield Verbatim('--output="${ENGINE:-polygraphy.engine}"')
    if recipe.allows_fp16:
        yield from ("--fp16", *["--int8"] * recipe.has_int8)
        yield f"--precision-constraints={'prefer' if recipe.has_int8 else 'obey'}"
        yield beside(f"{_SCRIPT}:postprocess", "--trt-network-postprocess-script=")
    if options.tf32:
        yield "--tf32"
    if unwritable := [name for name in recipe.shapes if name.startswith("-") or "\0" in name]:
        raise OutputError(
            f"Polygraphy's command cannot give shapes to the input {unwritable[0]!r}, whose name starts "
            "with a dash or holds a NUL. Rename that input, or export with `--format onnx`."
        )
    for end in ("min", "opt", "max") if recipe.shapes else ():
        yield f"--trt-{end}-shapes"
        for name, limits in recipe.shapes.items():
            yield f"{name}:[{','.join(map(str, getattr(limits, end)))}]"
    if options.workspace_mib is not None:
        yield f"--pool-limit=workspace:{options.workspace_mib}M"
    if options.optimization_level is not None:
        yield f"--builder-optimization-level={options.optimization_level}"
    if options.tactic_sources is not None:
        yield from ("--tactic-sources", *options.tactic_sources)
