"""ONNX Runtime's CUDA provider on a real GPU."""

import numpy as np
import pytest

from precbisect import BuildOptions, find_culprit_layers, trace_layers, verify_plan
from precbisect.backends import sessions
from precbisect.backends.emulator import offloading
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.graph.load import load_model
from tests.helpers.graphs import broken_norm, large_products, names, normal

pytestmark = pytest.mark.gpu
UNFUSED = BuildOptions(optimization_level=0)


def test_main_job(cuda_provider):
    model, sample = broken_norm()
    result = find_culprit_layers(model, sample, backend="onnxruntime", build=UNFUSED)
    print(result)
    assert result.target_met
    assert names(result) == ["square", "mean"]
    assert result.environment == cuda_provider
    assert result.figures["fp16"].error > 0.5
    assert 1e-5 < result.figures["mixed"].error < 1e-2
    assert result.figures["fp32"].error < 1e-5
    assert all(not figures.emulated and figures.latency_ms > 0 for figures in result.figures.values())
    assert verify_plan(
        model, result.plan, sample, backend="onnxruntime", build=BuildOptions(optimization_level=3)
    ).target_met


def test_trace_names_the_blow_up(cuda_provider):
    model, sample = broken_norm()
    trace = trace_layers(model, sample, backend="onnxruntime")
    assert trace.environment == cuda_provider
    assert trace.first_blow_up == "square"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_emulator_gives_the_same_verdicts_with_its_products_on_the_gpu(
    cuda_provider, monkeypatch, precision
):
    monkeypatch.setattr(sessions, "THREADS", 2)
    ran, run = [], offloading.Gpu.run
    monkeypatch.setattr(offloading.Gpu, "run", lambda *given: ran.append(run(*given)) or ran[-1])
    on_gpu = find_culprit_layers(*large_products(), backend="emulator", precision=precision)
    assert ran
    assert all(ran)
    monkeypatch.setattr(offloading, "is_available", lambda: False)
    on_cpu = find_culprit_layers(*large_products(), backend="emulator", precision=precision)
    assert names(on_gpu) == names(on_cpu) != []
    assert [each.outcome for each in on_gpu.trials] == [each.outcome for each in on_cpu.trials]
    assert on_gpu.plan.error_after == pytest.approx(on_cpu.plan.error_after, rel=0.02)


def test_the_gpus_products_have_no_tf32_and_round_as_the_cpus_do(cuda_provider, monkeypatch):
    monkeypatch.setattr(sessions, "THREADS", 2)
    proto, samples = large_products()
    model, gpu = load_model(proto), offloading.Gpu(0)
    both = Interpreter(model, gpu=gpu), Interpreter(model)
    for name, values in (("conv", samples[0]["x"]), ("product", normal(1024, 512))):
        node = model.nodes[name]
        inputs = [values, model.constants[node.inputs[1]]]
        assert offloading.gains_from_gpu(node, inputs)
        for is_low, most in ((False, 1e-5), (True, 1e-4)):
            [got], [expected] = (each.evaluate(node, inputs, is_low) for each in both)
            assert np.linalg.norm(got - expected) < most * np.linalg.norm(expected)
        np.testing.assert_array_equal(got, got.astype(np.float16))
    assert gpu.is_usable
