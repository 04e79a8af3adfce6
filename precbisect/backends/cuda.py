"""The little that is asked of the CUDA driver: which GPU this is, and how long its work takes."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from precbisect.errors import BackendError, BuildError

_WARM_UP_SECONDS = 0.3
_TIMING_SECONDS = 0.7
_FEWEST_RUNS = 10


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


def gpu_name() -> str:
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    _call("cuDeviceGetName", name, len(name), device)
    return name.value.decode()


def driver_version() -> str:
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def median_milliseconds(enqueue: Callable[[], object], stream: int) -> float:
    """Time `enqueue` between two CUDA events on its stream, after a warm-up."""
    start, end, elapsed = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float()

    def repeat(seconds: float) -> list[float]:
        times: list[float] = []
        deadline = time.monotonic() + seconds
        while len(times) < _FEWEST_RUNS or time.monotonic() < deadline:
            _call("cuEventRecord", start, ctypes.c_void_p(stream))
            enqueue()
            _call("cuEventRecord", end, ctypes.c_void_p(stream))
            _call("cuEventSynchronize", end)
            _call("cuEventElapsedTime", ctypes.byref(elapsed), start, end)
            times.append(elapsed.value)
        return times

    for event in (start, end):
        _call("cuEventCreate", ctypes.byref(event), 0)
    try:
        repeat(_WARM_UP_SECONDS)
        return statistics.median(repeat(_TIMING_SECONDS))
    finally:
        for event in (start, end):
            _call("cuEventDestroy_v2", event)
