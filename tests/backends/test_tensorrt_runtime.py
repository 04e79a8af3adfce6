"""What the worker does around an engine. The runner is a stand-in, so this is no evidence that one runs."""

import weakref
from types import SimpleNamespace

import numpy as np
import polygraphy.cuda
import pytest

from precbisect import BuildOptions
from precbisect.backends import cuda
from precbisect.backends.tensorrt.backend import RTX
from precbisect.backends.tensorrt.runtime import Runtime
from precbisect.errors import BackendError, BuildError


@pytest.fixture
def runtime():
    pytest.importorskip(RTX)
    return Runtime(RTX, ())


class Runner:
    """Like a context, it holds only the address of an input that is a shape, and reads it on every run."""

    def __init__(self, succeeds):
        self.context, self.stream, self._succeeds = self, SimpleNamespace(ptr=0), succeeds

    def get_input_metadata(self, use_numpy_dtypes):
        return {"size": SimpleNamespace(dtype=SimpleNamespace(numpy=lambda: np.int32))}

    def infer(self, feed):
        self._size = weakref.ref(feed["size"])
        return {}

    def execute_async_v3(self, stream):
        assert self._size() is not None, "the input was freed"
        return self._succeeds


def latency_of(runtime, monkeypatch, succeeds):
    monkeypatch.setattr(cuda, "median_milliseconds", lambda enqueue, stream: (enqueue(), 1.5)[1])
    runtime._runner = Runner(succeeds)
    return runtime.latency({"size": np.array([2, 3], np.int64)})


def test_a_converted_input_lives_while_the_engine_is_timed(runtime, monkeypatch):
    assert latency_of(runtime, monkeypatch, succeeds=True) == 1.5


def test_a_run_that_fails_gives_no_latency(runtime, monkeypatch):
    with pytest.raises(BuildError, match="cannot run the engine"):
        latency_of(runtime, monkeypatch, succeeds=False)


@pytest.mark.parametrize(("driver", "package"), [("12.8", "-cu12"), ("13.1", "==13.")])
def test_with_no_cuda_runtime_the_backend_is_not_chosen(driver, package, runtime, monkeypatch):
    def absent():
        raise OSError("libcudart.so: cannot open shared object file")

    monkeypatch.setattr(polygraphy.cuda, "wrapper", absent)
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    monkeypatch.setattr(cuda, "expose_runtime_wheel", lambda: None)
    with pytest.raises(BackendError, match=f'pip install "nvidia-cuda-runtime{package}'):
        runtime.describe(BuildOptions())
