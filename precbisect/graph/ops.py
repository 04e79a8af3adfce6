"""What the standard ops do, where their schemas do not say.

Saved plans depend on MOVES and KEEPS_TYPES, so a change to those needs a new `TYPING_RULES`.
"""

from enum import Flag, auto


class Trait(Flag):
    # It copies values, so it takes whichever type loses nothing.
    MOVES = auto()
    # Its result holds only values of its first input.
    SELECTS = auto()
    # It depends on a shape alone.
    MEASURES = auto()
    # Its schema allows FP16, but bodies, sequences and counters gain nothing from that.
    KEEPS_TYPES = auto()
    # It does not count as arithmetic in the published figures.
    PLUMBING = auto()
    RANDOM = auto()
    # It sums products of its first two inputs, which a GPU does on its tensor cores.
    PRODUCT = auto()
    # It does much work for each byte, so threads pay off.
    HEAVY = auto()
    # It sums values of its first input.
    SUMS = auto()
    # Scaling all its float inputs by a positive number scales its result by the same. Movers do that too.
    HOMOGENEOUS = auto()
    # Each value of its result is zero, or has the magnitude of an input's value, so it never rounds.
    EXACT = auto()
    # The scale of its first input matters only beside its epsilon.
    NORMALIZES = auto()


_TABLE = (
    ("Cast Expand Flatten Identity Reshape Slice", Trait.MOVES | Trait.SELECTS | Trait.PLUMBING),
    ("Squeeze Transpose Unsqueeze", Trait.MOVES | Trait.SELECTS | Trait.PLUMBING),
    ("CastLike Compress Concat DepthToSpace Gather GatherElements GatherND", Trait.MOVES | Trait.PLUMBING),
    ("Pad ReverseSequence SpaceToDepth Split Tile Trilu Where", Trait.MOVES | Trait.PLUMBING),
    ("Shape", Trait.MEASURES | Trait.PLUMBING),
    ("Size", Trait.MEASURES),
    ("ConstantOfShape", Trait.PLUMBING),
    ("Constant If Loop Range Scan", Trait.KEEPS_TYPES | Trait.PLUMBING),
    ("BitCast SequenceMap", Trait.KEEPS_TYPES),
    # Up to onnx 1.23 its definition adds an FP32 constant, so the checker refuses it in FP16.
    ("MeanVarianceNormalization", Trait.KEEPS_TYPES),
    ("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Trait.RANDOM),
    ("Conv ConvTranspose Einsum Gemm MatMul", Trait.PRODUCT | Trait.HEAVY),
    ("Attention GRU LSTM", Trait.HEAVY),
    ("Add Clip CumSum LeakyRelu MaxPool ReduceMax ReduceMin Resize Sub Upsample", Trait.HOMOGENEOUS),
    ("Abs GlobalMaxPool Max Min Neg Relu", Trait.HOMOGENEOUS | Trait.EXACT),
    ("AveragePool GlobalAveragePool ReduceMean ReduceSum", Trait.HOMOGENEOUS | Trait.SUMS),
    ("ReduceL1 ReduceL2", Trait.HOMOGENEOUS | Trait.SUMS),
    ("ReduceLogSum ReduceLogSumExp ReduceSumSquare", Trait.SUMS),
    ("LpPool Mean Sum", Trait.HOMOGENEOUS),
    ("GroupNormalization InstanceNormalization LayerNormalization", Trait.NORMALIZES),
    ("LpNormalization RMSNormalization", Trait.NORMALIZES),
)
_TRAITS = {op_type: traits for op_types, traits in _TABLE for op_type in op_types.split()}

# Inputs that hold parameters rather than data, by the type variable that they have to themselves.
PARAMETER_TYPES = {"Resize": {"T2"}, "Dropout": {"T1"}, "OneHot": {"T1", "T2"}}


def has(op_type: str, trait: Trait) -> bool:
    return op_type in _TRAITS and bool(_TRAITS[op_type] & trait)
