"""What TensorRT's ONNX parser does with a node, known without TensorRT."""

from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto, defs

from precbisect.common.files import StrPath
from precbisect.graph.model import Model, Node
from precbisect.plan.schema import BuildOptions

# The standard ops that neither TensorRT's parser nor TensorRT-RTX's imports. Older releases lack more.
_NEVER_IMPORTED = """
    AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger CumProd DFT Det ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    QLinearConv QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit TfIdfVectorizer Unique
"""
# Ops that left the standard, and the plugins that ship with TensorRT and have no TRT in their name.
_BUILT_IN = """
    ImageScaler ParametricSoftplus ScaledTanh
    CropAndResizeDynamic CustomEmbLayerNormPluginDynamic CustomFCPluginDynamic CustomQKVToContextPluginDynamic
    CustomSkipLayerNormPluginDynamic DecodeBbox3DPlugin ModulatedDeformConv2d PillarScatterPlugin TopkLastDim
    VoxelGeneratorPlugin
"""
# The plugins that shipped up to 10.16, and no longer do in 11.
_REMOVED = """
    BatchedNMS_TRT BatchedNMSDynamic_TRT BatchTilePlugin_TRT Clip_TRT CoordConvAC CropAndResize
    CustomGeluPluginDynamic EfficientNMS_ONNX_TRT LReLU_TRT NMS_TRT NMSDynamic_TRT Normalize_TRT Proposal
    ProposalDynamic SpecialSlice_TRT
"""
# ONNX Runtime's own ops that TensorRT-RTX imports, and TensorRT does not.
_RTX_ONLY = """
    GroupQueryAttention MatMulNBits MultiHeadAttention QMoE SimplifiedLayerNormalization
    SkipSimplifiedLayerNormalization
"""


def unparsed_nodes(model: Model, plugins: Sequence[StrPath] = (), *, rtx: bool = False) -> list[Node]:
    """The nodes, in subgraphs too, for which the newest parser has neither an importer nor a plugin.

    The parser goes by the op's name and ignores its domain. A library counts as having the ops whose names
    it holds, and one that is not on this machine as having them all.
    """
    known = {
        *_BUILT_IN.split(),
        *(_RTX_ONLY.split() if rtx else ()),
        *(f.name for f in model.proto.functions),
    }
    never, removed = set(_NEVER_IMPORTED.split()), set(_REMOVED.split())
    nodes = [
        node
        for node in model.nodes.values()
        if node.op_type not in known and not node.op_type.startswith("TRT_")
        if node.op_type in removed or not node.op_type.endswith("_TRT")
        if node.op_type in never or not _is_standard(model, node)
    ]
    for path in map(Path, plugins if nodes else ()):
        if not path.is_file():
            return []
        content = path.read_bytes()
        held = {op_type for op_type in {node.op_type for node in nodes} if op_type.encode() in content}
        nodes = [node for node in nodes if node.op_type not in held]
    return nodes


def _is_standard(model: Model, node: Node) -> bool:
    """A namesake from another domain passes for the standard op if its attributes and input types fit."""
    if not defs.has(node.op_type):
        return False
    if not node.proto.domain:
        return True
    schema = defs.get_schema(node.op_type)
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    for name, formal in zip(node.inputs, schema.inputs, strict=False):
        if name in model.types:
            dtype = TensorProto.DataType.Name(model.types[name].tensor_type.elem_type).lower()
            if f"tensor({dtype})" not in allowed.get(formal.type_str, [formal.type_str]):
                return False
    fits = schema.min_input <= len(node.inputs) <= schema.max_input
    return fits and all(attribute.name in schema.attributes for attribute in node.proto.attribute)


def options_for(model: Model, options: BuildOptions) -> BuildOptions:
    """TensorRT 10.14 to 10.16 import Attention only into a strongly typed network."""
    has_attention = any(
        node.op_type == "Attention" and not node.proto.domain for node in model.nodes.values()
    )
    return options.model_copy(update={"strongly_typed": True}) if has_attention else options
