"""Opening ONNX Runtime sessions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as status

from precbisect.backends import cuda
from precbisect.common.files import StrPath
from precbisect.common.signature import Tensors
from precbisect.errors import BackendError, OptionError

CPU, CUDA = ["CPUExecutionProvider"], "CUDAExecutionProvider"
# For one node. More gain little.
THREADS = min(os.cpu_count() or 1, 16)
VERSION: str = ort.__version__
# ONNX Runtime's errors share no base class.
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(status).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
# The onnx package stamps new models with IR versions that ONNX Runtime refuses for months, although
# those add only data types.
NEWEST_IR_VERSION = 10
_NO_MEMORY = re.compile(r"Failed to allocate memory|bad[_ ]alloc")
_EXTEND_AS_REQUESTED = 1


class OutOfMemory(BackendError):
    """An allocation failed. That says nothing about accuracy, the model or the samples."""

    def __str__(self) -> str:
        return "This machine ran out of memory. Lower --memory-mib or --jobs, or give smaller samples."


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory from error
    except ORT_ERRORS as error:
        if _NO_MEMORY.search(str(error)):
            raise OutOfMemory from error
        raise


def session_options(libraries: Iterable[StrPath], *, optimize: bool = False) -> Any:
    options = ort.SessionOptions()
    # Errors arrive as exceptions; the log would print each a second time.
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        try:
            options.register_custom_ops_library(str(Path(library).absolute()))
        except ORT_ERRORS as error:
            raise OptionError(
                f"ONNX Runtime cannot load the custom-op library '{library}': {error}. Check its path "
                "and version."
            ) from error
    return options


def use_shared_arena(options: Any) -> None:
    """Reuse the memory of tensors that are gone. Touching fresh pages costs more than most ops."""
    _register_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")


@cache
def _register_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(
        memory, ort.OrtArenaCfg({"arena_extend_strategy": _EXTEND_AS_REQUESTED})
    )


def shrinking(device: str = "cpu:0") -> Any:
    """Options for a run after which the session's arena gives back the memory that no tensor uses."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", device)
    return options


def cpu_session(model: bytes | str, options: Any) -> Any:
    with explaining_lack_of_memory():
        return ort.InferenceSession(model, options, providers=CPU, enable_fallback=0)


def require_cuda() -> None:
    if CUDA not in ort.get_available_providers():
        raise BackendError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
    cuda.require_gpu()


def cuda_session(model: bytes | str, options: Any, settings: Mapping[str, object]) -> Any:
    session = ort.InferenceSession(model, options, providers=[(CUDA, settings)], enable_fallback=0)
    # With a CUDA library missing, the session moves to the CPU and only logs it.
    if CUDA not in session.get_providers():
        raise BackendError(
            "ONNX Runtime cannot start its CUDA provider; run `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    return session


def run(session: Any, outputs: Sequence[str] | None, feed: Tensors, options: Any = None) -> list[Any]:
    with explaining_lack_of_memory():
        return list(session.run(outputs, feed, options))
