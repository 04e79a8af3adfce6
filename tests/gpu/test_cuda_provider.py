"""ONNX Runtime's CUDA provider on a real GPU."""

import pytest

from precbisect import BuildOptions, find_culprit_layers, trace_layers, verify_plan
from tests.helpers.graphs import broken_norm, names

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
