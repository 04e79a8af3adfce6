"""The layer names by which trtexec can reach a plan's nodes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from precbisect.export.recipe import FP32_ONNX, Recipe
from precbisect.graph import protos
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.protos import NameSource
from precbisect.graph.schemas import Kind

# trtexec splits at commas, strips single quotes and takes * for a wildcard. No argument can hold a NUL.
_UNWRITABLE = re.compile(r"[,'*\0]")
# Linux allows one argument 128 KiB, the flag included.
LIST_BYTES = (128 << 10) - 32


@dataclass(frozen=True)
class Layers:
    precisions: Mapping[str, str]
    output_types: Mapping[str, str]
    # The nodes that have another name in the FP32 copy.
    renamed: Mapping[str, str]
    warnings: tuple[str, ...]


def as_list(types: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{dtype}" for name, dtype in types.items())


def name_layers(recipe: Recipe) -> Layers:
    """Names are kept where trtexec can hold them. If the lists grow too long, every name is shortened."""
    nodes = recipe.model.in_order(recipe.fp32 | (recipe.fp16 - _shape_arithmetic(recipe.model)))
    unwritable = {node.id: _UNWRITABLE.sub("_", node.id) for node in nodes if _UNWRITABLE.search(node.id)}
    layers = _layers(
        recipe, nodes, unwritable, "trtexec cannot hold a comma, a single quote or a * in a name"
    )
    if max(len(as_list(types).encode()) for types in (layers.precisions, layers.output_types)) <= LIST_BYTES:
        return layers
    short = {node.id: f"n{node.order}" for node in nodes}
    return _layers(recipe, nodes, short, "The layer names do not fit in one argument of 128 KiB")


def _layers(recipe: Recipe, nodes: list[Node], wanted: Mapping[str, str], why: str) -> Layers:
    model = recipe.model
    node_names = {node.name for node in protos.all_nodes(model.proto.graph.node)}
    fresh = NameSource({*node_names, *model.constants})
    renamed = {old: fresh.claim(new) for old, new in wanted.items()}
    precisions: dict[str, str] = {}
    output_types: dict[str, str] = {}
    constants: dict[str, None] = {}
    partial: list[str] = []
    for node in nodes:
        name, high = renamed.get(node.id, node.id), node.id in recipe.fp32
        dtype = "fp32" if high else "fp16"
        if high and (node.subgraphs or node.has(Trait.COMPOSITE)):
            partial.append(node.id)
        # TensorRT refuses a constraint that contradicts a Cast's own type.
        if node.subgraphs or (node.op_type == "Cast" and not high):
            continue
        # trtexec applies an exact name without looking at the layer, so integers must be left out here.
        if not model.floats.isdisjoint(node.inputs):
            precisions[name] = dtype
        outputs = set(filter(None, node.outputs))
        # One type serves all of a layer's outputs. A network output keeps the type that the model declares.
        if outputs <= model.floats and (high or outputs.isdisjoint(model.graph.outputs)):
            output_types[name] = dtype
        if high:
            constants |= dict.fromkeys(v for v in node.inputs if v in model.constants and v in model.floats)

    # The parser names a constant's layer after its tensor.
    lost = [name for name in constants if _UNWRITABLE.search(name) or name in node_names]
    for name in (name for name in constants if name not in lost):
        precisions[name] = output_types[name] = "fp32"

    warnings = []
    if renamed:
        pairs = _some(f"{old!r} is {new!r}" for old, new in renamed.items())
        warnings.append(f"{why}, so {len(renamed)} node(s) have another name in {FP32_ONNX}: {pairs}.")
    remedy = "Verify the engine, or build with the Polygraphy script, which reaches every layer."
    if lost:
        warnings.append(
            f"trtexec cannot name, and so cannot pin, the constant(s) {_some(map(repr, lost))}. {remedy}"
        )
    if partial:
        warnings.append(
            f"TensorRT may make several layers of {_some(map(repr, partial))}, and trtexec pins only the one "
            f"that has the node's name. {remedy}"
        )
    return Layers(precisions, output_types, renamed, tuple(warnings))


def _shape_arithmetic(model: Model) -> set[str]:
    """The nodes that read only shapes and constants. They may make shape tensors, which have no FP16 form."""
    nodes: set[str] = set()
    values = {"", *model.constants}
    for node in model.nodes.values():
        if node.kind is Kind.MEASURE or (not node.subgraphs and values.issuperset(node.inputs)):
            nodes.add(node.id)
            values.update(node.outputs)
    return nodes


def _some(items: Iterable[str], count: int = 8) -> str:
    every = list(items)
    return ", ".join(every[:count]) + (f" and {len(every) - count} more" if len(every) > count else "")
