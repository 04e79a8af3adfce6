"""Running large products on ONNX Runtime's CUDA provider, in FP32.

All other nodes stay on the CPU, whose kernels refuse a bad index where a GPU's go on. So each product's
tensors are copied there and back, which only much arithmetic for each value pays for.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto

from precbisect.backends import sessions
from precbisect.common.signature import Tensors
from precbisect.errors import BackendError
from precbisect.graph.model import Node

# In multiply-adds: those of the product, and those for each value that is copied and each of the CPU's cores.
# Beside 16 cores, an H200 gained nothing at 15 to 25.
_LEAST_WORK, _LEAST_INTENSITY = 1 << 29, 40
_FAILURES: tuple[type[Exception], ...] = (BackendError, *sessions.ORT_ERRORS)


@cache
def is_available() -> bool:
    try:
        sessions.require_cuda()
    except BackendError:
        return False
    return True


def gains_from_gpu(node: Node, inputs: Sequence[Any]) -> bool:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.proto.domain:
        return False
    first, second = inputs[:2]
    if first.dtype != np.float32 or first.size * second.size < _LEAST_WORK or second.ndim < 2:
        return False
    stride, group = math.prod(node.attribute("strides", ())), node.attribute("group", 1)
    if node.op_type == "Conv":
        depth, results = second[0].size, first.size // first.shape[1] // stride * len(second)
    elif node.op_type == "ConvTranspose":
        depth = second.size // second.shape[1] // group // stride
        results = first.size // first.shape[1] * stride * second.shape[1] * group
    else:
        depth = first.shape[0 if node.attribute("transA") else -1]
        results = first.size // depth * second.shape[0 if node.attribute("transB") else -1]
    copied = first.size + second.size + results
    return bool(depth * results >= max(_LEAST_WORK, _LEAST_INTENSITY * sessions.THREADS * copied))


class Gpu:
    """After its first failure, such as a lack of memory or of cuDNN, it leaves everything to the CPU."""

    def __init__(self, device: int) -> None:
        self.is_usable = True
        self._settings = {
            "device_id": device,
            "use_tf32": 0,
            # Timing the algorithms would make the last digits differ between runs.
            "cudnn_conv_algo_search": "HEURISTIC",
            "cudnn_conv_use_max_workspace": 0,
            "arena_extend_strategy": "kSameAsRequested",
        }
        # The builder needs the GPU's memory, so no session keeps any between runs.
        self._run_options = sessions.shrinking(f"gpu:{device}")
        self._has_libraries = False

    def open(self, kernel: ModelProto) -> Any:
        """A session, or None."""
        if not self._has_libraries:
            ort.preload_dlls()
            self._has_libraries = True
        options = sessions.session_options(())
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = 1
        try:
            return sessions.cuda_session(kernel.SerializeToString(), options, self._settings)
        except _FAILURES:
            self.is_usable = False
            return None

    def run(self, session: Any, outputs: Sequence[str], feed: Tensors) -> list[Any] | None:
        try:
            return list(session.run(outputs, feed, self._run_options))
        except _FAILURES:
            self.is_usable = False
            return None
