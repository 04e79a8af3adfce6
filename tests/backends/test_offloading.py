"""Which products go to a GPU, and what happens when it fails. tests/gpu has the real one."""

import numpy as np
import pytest

from precbisect import Workers
from precbisect.backends import sessions
from precbisect.backends.emulator import offloading
from precbisect.errors import BackendError, SampleError
from precbisect.graph.load import load_model
from tests.helpers.graphs import INT64, Builder, large_products, normal
from tests.helpers.plans import essence
from tests.helpers.searching import find


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(sessions, "THREADS", 2)


@pytest.mark.parametrize(
    ("op_type", "first", "second", "attributes", "gains"),
    [
        ("MatMul", (32, 128, 512), (512, 512), {}, True),
        ("MatMul", (1, 1, 4096), (4096, 151_000), {}, False),
        ("MatMul", (32, 8, 512, 64), (32, 8, 64, 512), {}, False),
        ("MatMul", (128, 512), (512, 512), {}, False),
        ("Gemm", (4096, 512), (2048, 512), {"transB": 1}, True),
        ("Gemm", (1 << 20, 512), (2, 512), {"transB": 1}, False),
        ("Conv", (1, 128, 64, 64), (128, 128, 3, 3), {}, True),
        ("Conv", (1, 128, 64, 64), (128, 128, 3, 3), {"strides": [2, 2]}, False),
        ("Conv", (16, 512, 128, 128), (512, 1, 3, 3), {"group": 512}, False),
        ("ConvTranspose", (1, 256, 64, 64), (256, 128, 4, 4), {"strides": [2, 2]}, True),
        ("Add", (4096, 4096), (4096, 4096), {}, False),
    ],
)
def test_only_much_arithmetic_for_each_copied_value_gains(
    op_type, first, second, attributes, gains, monkeypatch
):
    g = Builder()
    result = g.op(op_type, "node", g.input("a", first), g.input("b", second), **attributes)
    inputs = [np.broadcast_to(np.float32(0), shape) for shape in (first, second)]
    assert offloading.gains_from_gpu(load_model(g.model(result)).nodes["node"], inputs) is gains
    monkeypatch.setattr(sessions, "THREADS", 16)
    assert not offloading.gains_from_gpu(load_model(g.model(result)).nodes["node"], inputs)


class FailingGpu:
    def __init__(self, monkeypatch, when):
        self.when, self.settings, self.runs = when, [], 0
        monkeypatch.setattr(offloading, "is_available", lambda: True)
        monkeypatch.setattr(offloading.ort, "preload_dlls", lambda: None)
        monkeypatch.setattr(sessions, "cuda_session", self.open)

    def open(self, model, options, settings):
        self.settings.append(settings)
        if self.when == "opening":
            raise BackendError("no cuDNN")
        return self

    def run(self, *_):
        self.runs += 1
        raise RuntimeError("Failed to allocate memory")


@pytest.mark.slow
@pytest.mark.parametrize("when", ["opening", "running"])
def test_a_gpu_that_fails_is_asked_once_and_changes_nothing(monkeypatch, when):
    options = {"edges": "none", "workers": Workers(devices=[3])}
    on_cpu = find(*large_products(), **options)
    gpu = FailingGpu(monkeypatch, when)
    assert essence(find(*large_products(), **options).plan) == essence(on_cpu.plan)
    assert [(each["device_id"], each["use_tf32"]) for each in gpu.settings] == [(3, 0)]
    assert gpu.runs == (when == "running")


def test_with_a_gpu_a_bad_index_is_still_the_samples_fault(monkeypatch):
    g = Builder()
    model = g.model(g.op("Gather", "lookup", normal(8, 4), g.op("Abs", "size", g.input("ids", [2], INT64))))
    FailingGpu(monkeypatch, "running")
    with pytest.raises(SampleError, match="fails in FP32 on sample 1"):
        find(model, {"ids": np.array([1, 99])})
