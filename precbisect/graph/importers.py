"""What TensorRT's ONNX parser builds from a node, where that is not one layer of the node's own type.

Releases differ, and a row gives the worst of them, since one plan serves them all. Saved plans depend on the
column `lacks_fp16`, so a change to it needs a new `TYPING_RULES`.
"""

from collections.abc import Callable
from typing import NamedTuple

from precbisect.graph import splitting
from precbisect.graph.model import Node

RECURRENT = ("GRU", "LSTM", "RNN")
_SEQUENCE_LENGTHS = 4
_INITIAL_STATES = {"RNN": {5}, "LSTM": {5, 6}}


def _always(node: Node) -> bool:
    return True


def _never(node: Node) -> bool:
    return False


def _has_factors(gemm: Node) -> bool:
    has_bias = any(gemm.inputs[2:])
    return bool(gemm.attribute("alpha", 1) != 1 or (gemm.attribute("beta", 1) != 1 and has_bias))


def _fills_in_zeros(node: Node) -> bool:
    """Those of a missing state, or of the steps past a sequence's end."""
    given = {slot for slot, value in enumerate(node.inputs) if value}
    return _SEQUENCE_LENGTHS in given or not _INITIAL_STATES[node.op_type] <= given


def _is_one_sided(is_inf: Node) -> bool:
    return not (is_inf.attribute("detect_negative", 1) and is_inf.attribute("detect_positive", 1))


class Importer(NamedTuple):
    # It makes several computing layers, and at most one of them has the node's name.
    is_split: bool = True
    # Those layers, if the values between them can lose in FP16 what the node's inputs and result do not.
    layers: splitting.Layers | None = None
    # Some runtime cannot load or build the node in FP16, although its schema allows that. It stays FP32.
    lacks_fp16: Callable[[Node], bool] = _never
    # The parser's own constant is wrong for FP16 tensors, so a typed graph widens them around the node.
    needs_casts: Callable[[Node], bool] = _never


_TABLE = (
    ("LogSoftmax ReduceLogSum", Importer(layers=splitting.log_of_inner)),
    ("ReduceLogSumExp", Importer(layers=splitting.log_sum_exp)),
    ("GlobalLpPool LpPool ReduceL2", Importer(layers=splitting.root_of_powers)),
    ("ReduceSumSquare", Importer(layers=splitting.sum_of_squares)),
    ("LpNormalization", Importer(layers=splitting.division_by_norm)),
    ("Mod", Importer(layers=splitting.remainder)),
    ("Sum", Importer(layers=splitting.sum_in_turn)),
    # Before 10.8 it is a loop. As with any long sum, only an engine shows what its steps lose.
    ("CumSum", Importer()),
    # The bytes of an FP32 1/n are read as FP16, which gives 0 for the mean of two.
    ("Mean", Importer(layers=splitting.mean_in_turn, needs_casts=_always)),
    # The sign is found by comparing with an FP32 zero.
    ("IsInf", Importer(needs_casts=_is_one_sided)),
    # The parser adds FP32 constants of its own, which clash with FP16 inputs in a typed network.
    ("Celu GRU", Importer(lacks_fp16=_always)),
    ("Gemm", Importer(lacks_fp16=_has_factors)),
    ("LSTM RNN", Importer(lacks_fp16=_fills_in_zeros)),
    # TensorRT wants its cache to be a network input, with no Cast in between.
    ("TensorScatter", Importer(is_split=False, lacks_fp16=_always)),
    # Here it is ONNX Runtime that has no FP16 kernel.
    ("AffineGrid", Importer(is_split=False, lacks_fp16=_always)),
    # It is never FP16, by its row in `ops.py`.
    ("MeanVarianceNormalization", Importer()),
    # Their statistics are FP32 in any case.
    ("GroupNormalization InstanceNormalization RMSNormalization", Importer()),
    # The values between their layers are of the size of the input or the result.
    ("HardSwish Mish ReduceL1 Shrink Split STFT Swish", Importer()),
)
_IMPORTERS = {op_type: importer for op_types, importer in _TABLE for op_type in op_types.split()}
_ONE_LAYER = Importer(is_split=False)


def importer_of(node: Node) -> Importer:
    return _ONE_LAYER if node.proto.domain else _IMPORTERS.get(node.op_type, _ONE_LAYER)
