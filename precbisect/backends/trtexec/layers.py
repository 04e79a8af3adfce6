"""The layer names by which trtexec can reach a plan's nodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from precbisect.backends.tensorrt.constraints import refuses_fp32_shuffles
from precbisect.graph import protos
from precbisect.graph.importers import importer_of
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import NameSource
from precbisect.graph.schemas import Kind

# trtexec splits at commas, strips single quotes and takes * for a wildcard. No argument can hold a NUL.
_UNWRITABLE = re.compile(r"[,'*\0]")
# The parser makes one Shuffle layer of each of these.
_SHUFFLES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# Linux allows one argument 128 KiB, the flag included.
LIST_BYTES = (128 << 10) - 32
# Windows allows a whole command 32,767 characters. The rest is for paths, shapes and other flags.
WINDOWS_CHARACTERS = 30_000


@dataclass(frozen=True)
class Layers:
    precisions: Mapping[str, str]
    output_types: Mapping[str, str]
    # The nodes that need another name in the model that trtexec reads, and whether length is the reason.
    renamed: Mapping[str, str]
    is_shortened: bool
    # Out of reach: constants that cannot be named, and pinned nodes that become several layers.
    lost: tuple[str, ...]
    partial: tuple[str, ...]

    @property
    def fits_windows(self) -> bool:
        return len(as_list(self.precisions)) + len(as_list(self.output_types)) <= WINDOWS_CHARACTERS


def as_list(values: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{value}" for name, value in values.items())


def list_layers(model: Model, fp32: frozenset[str], fp16: frozenset[str], version: str = "") -> Layers:
    """Names are kept where trtexec can hold them. If the lists grow too long, every name is shortened.

    `version` is TensorRT's, where that is known.
    """
    if refuses_fp32_shuffles(version):
        fp32 = frozenset(name for name in fp32 if model.nodes[name].op_type not in _SHUFFLES)
    nodes = model.in_order(fp32 | (fp16 - _shape_arithmetic(model)))
    unwritable = {node.id: _UNWRITABLE.sub("_", node.id) for node in nodes if _UNWRITABLE.search(node.id)}
    layers = _layers(model, nodes, fp32, unwritable, is_shortened=False)
    if layers.fits_windows:
        return layers
    return _layers(model, nodes, fp32, {node.id: f"n{node.order}" for node in nodes}, is_shortened=True)


def _layers(
    model: Model, nodes: list[Node], fp32: frozenset[str], wanted: Mapping[str, str], is_shortened: bool
) -> Layers:
    node_names = {node.name for node in protos.all_nodes(model.proto.graph.node)}
    fresh = NameSource({*node_names, *model.constants})
    renamed = {old: fresh.claim(new) for old, new in wanted.items()}
    precisions: dict[str, str] = {}
    output_types: dict[str, str] = {}
    constants: dict[str, None] = {}
    partial: list[str] = []
    for node in nodes:
        name, high = renamed.get(node.id, node.id), node.id in fp32
        dtype = "fp32" if high else "fp16"
        if high and (node.subgraphs or importer_of(node).is_split):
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
    return Layers(precisions, output_types, renamed, is_shortened, tuple(lost), tuple(partial))


def _shape_arithmetic(model: Model) -> set[str]:
    """The nodes that read only shapes and constants. They may make shape tensors, which have no FP16 form."""
    nodes: set[str] = set()
    values = {"", *model.constants}
    for node in model.nodes.values():
        if node.kind is Kind.MEASURE or (not node.subgraphs and values.issuperset(node.inputs)):
            nodes.add(node.id)
            values.update(node.outputs)
    return nodes
