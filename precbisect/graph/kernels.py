"""The nodes whose schemas allow FP16, but which some runtime cannot load or build in it.

Saved plans depend on this list, so a change to it needs a new `TYPING_RULES`.
"""

from precbisect.graph.model import Node

RECURRENT = ("GRU", "LSTM", "RNN")
_OP_TYPES = {
    # ONNX Runtime has no FP16 kernel.
    "AffineGrid",
    # TensorRT's parser adds FP32 constants of its own, which clash with FP16 inputs in a typed network.
    *("Celu", "GRU"),
    # TensorRT wants its cache to be a network input, with no Cast in between.
    "TensorScatter",
}
_SEQUENCE_LENGTHS = 4
_INITIAL_STATES = {"RNN": {5}, "LSTM": {5, 6}}


def lacks_fp16(node: Node) -> bool:
    if node.proto.domain:
        return False
    given = {slot for slot, value in enumerate(node.inputs) if value}
    if node.op_type == "Gemm":
        # The parser makes such a constant of each factor that is not 1.
        return bool(node.attribute("alpha", 1) != 1 or (node.attribute("beta", 1) != 1 and 2 in given))
    if node.op_type in _INITIAL_STATES:
        # Here they are the zeros of a missing state, and of the steps past a sequence's end.
        return _SEQUENCE_LENGTHS in given or not _INITIAL_STATES[node.op_type] <= given
    return node.op_type in _OP_TYPES
