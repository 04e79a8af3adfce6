"""The little that is asked of the CUDA driver: which GPU this is, and how long its work takes."""

import ctypes
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from precbisect.errors import BackendError, BuildError

_WARM_UP_SECONDS = 0.1
_TIMING_SECONDS = 0.15
_FEWEST_TIMINGS = 10
# An idle GPU waits about 0.05 ms for the host, give or take as much. Over this long, that no longer shows.
_BATCH_MS = 10.0
_MOST_BATCHED = 100
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_ATTRIBUTES = (75, 76)


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise BackendError("this machine has no NVIDIA driver") from error
    if status := driver.cuInit(0):
        raise BackendError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    return driver


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise BuildError(f"{function} failed with CUDA error {status}.")


def require_gpu() -> None:
    _driver()


def _device() -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), 0)
    return device


def gpu_name() -> str:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), _device())
    return name.value.decode()


def memory_bytes() -> int:
    size = ctypes.c_size_t()
    _call("cuDeviceTotalMem_v2", ctypes.byref(size), _device())
    return size.value


def compute_capability() -> tuple[int, ...] | None:
    """None where there is no GPU."""
    try:
        require_gpu()
    except BackendError:
        return None
    device, digits = _device(), (ctypes.c_int(), ctypes.c_int())
    for digit, attribute in zip(digits, _CAPABILITY_ATTRIBUTES, strict=True):
        _call("cuDeviceGetAttribute", ctypes.byref(digit), attribute, device)
    return tuple(digit.value for digit in digits)


def expose_runtime_wheel() -> None:
    """Put the CUDA runtime from pip where Polygraphy looks, which is not where CUDA 13's wheel puts it.

    Only the driver's own release counts: another package may have brought one that is too new for it.
    """
    wheel = f"nvidia/cu{driver_version().partition('.')[0]}"
    variable, pattern = "LD_LIBRARY_PATH", f"{wheel}/lib/libcudart.so*"
    if sys.platform == "win32":
        variable, pattern = "PATH", f"{wheel}/bin/*/cudart64_*.dll"
    known = [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]
    found = [str(library.parent) for entry in sys.path for library in Path(entry).glob(pattern)]
    os.environ[variable] = os.pathsep.join(dict.fromkeys([*known, *found]))


def require_runtime() -> None:
    """Engines run through the CUDA runtime, which TensorRT's wheels no longer bring from 10.15 on."""
    from polygraphy.cuda import wrapper
    from polygraphy.exception import PolygraphyException

    expose_runtime_wheel()
    try:
        wrapper()
    except (OSError, PolygraphyException) as error:
        major = int(driver_version().partition(".")[0])
        package = "nvidia-cuda-runtime" + (f"-cu{major}" if major < 13 else f"=={major}.*")
        raise BackendError(
            f'the CUDA runtime library cannot be loaded; run `pip install "{package}"`'
        ) from error


def driver_version() -> str:
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def median_milliseconds(enqueue: Callable[[], object], stream: int) -> float:
    """The time of one run, after a warm-up. Short runs are queued back to back between two CUDA events."""
    start, end, elapsed = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float()

    def median(seconds: float, runs: int) -> float:
        times: list[float] = []
        deadline = time.monotonic() + seconds
        while len(times) < _FEWEST_TIMINGS or time.monotonic() < deadline:
            _call("cuEventRecord", start, ctypes.c_void_p(stream))
            for _ in range(runs):
                enqueue()
            _call("cuEventRecord", end, ctypes.c_void_p(stream))
            _call("cuEventSynchronize", end)
            _call("cuEventElapsedTime", ctypes.byref(elapsed), start, end)
            times.append(elapsed.value / runs)
        return statistics.median(times)

    for event in (start, end):
        _call("cuEventCreate", ctypes.byref(event), 0)
    try:
        rough = max(median(_WARM_UP_SECONDS, runs=1), _BATCH_MS / _MOST_BATCHED)
        return median(_TIMING_SECONDS, runs=math.ceil(_BATCH_MS / rough))
    finally:
        for event in (start, end):
            _call("cuEventDestroy_v2", event)
