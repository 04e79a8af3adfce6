"""What a run's figures cover."""

import json

import pytest

from precbisect import find_culprit_layers, verify_plan
from tests.helpers import faulty
from tests.helpers.commands import save_case
from tests.helpers.graphs import Builder, broken_norm, normal, with_outlier


def spread_samples():
    return [{"x": with_outlier(4, 64, seed=seed, peak=480 - 23 * seed)} for seed in range(8)]


@pytest.fixture
def find_then_verify(cli, tmp_path):
    """The plan that `find` writes, and what `verify` prints for the same files on each backend."""

    def both(model, samples, backend):
        path, inputs = save_case(tmp_path, model, samples)
        assert cli("find", path, "--inputs", inputs, "--backend", backend, "--out", tmp_path)[0] == 0
        plan, checks = tmp_path / "plan.json", []
        for each in dict.fromkeys([backend, "emulator"]):
            status, printed, _ = cli("verify", path, plan, "--inputs", inputs, "--backend", each, "--json")
            assert status == 0
            checks.append(json.loads(printed)["proof"])
        return json.loads(plan.read_bytes()), checks

    return both


def assert_agree(plan, checks):
    def claims(proofs):
        return [[proof[key] for key in ("route", "target_met", "error", "samples")] for proof in proofs]

    assert claims(plan["proofs"]) == claims(checks)
    assert plan["error_after"] == checks[0]["error"]
    assert {proof["samples"]["count"] for proof in plan["proofs"]} == {8}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_the_figures_cover_a_worst_sample_that_was_held_out(backend, find_then_verify, monkeypatch):
    faulty.install(monkeypatch, noisy={"head": 1e-5})
    model, samples = broken_norm()[0], spread_samples()
    first = find_culprit_layers(model, samples, backend="emulator").plan

    def error(sample):
        return verify_plan(model, first, sample, backend="emulator").error

    samples.sort(key=error)
    assert error(samples[7]) > error(samples[6])
    plan, checks = find_then_verify(model, samples, backend)
    assert_agree(plan, checks)
    assert plan["proofs"][-1]["error"] == error(samples[7])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_the_figures_cover_held_out_samples_that_joined_the_search(backend, find_then_verify, monkeypatch):
    faulty.install(monkeypatch, noisy={"head": 1e-5})
    samples = [{"x": with_outlier(4, 64) if at == 3 else normal(4, 64, seed=at)} for at in range(8)]
    plan, checks = find_then_verify(broken_norm()[0], samples, backend)
    assert [node["name"] for node in plan["fp32_nodes"]] == ["square", "mean"]
    assert plan["error_before"] == 1
    assert_agree(plan, checks)


def test_pad_does_not_count_as_arithmetic():
    def search(is_padded):
        g = Builder()
        x = g.input("x", [4, 64])
        square = g.op("Pow", "square", x, 2.0)
        if is_padded:
            square = g.op("Pad", "inner", square, [0, 0, 0, 1])
        mean = g.op("ReduceMean", "mean", square, axes=[-1])
        y = g.op("Div", "scale", x, g.op("Sqrt", "root", g.op("Add", "shift", mean, 1e-6)))
        y = g.op("Pad", "outer", y, [0, 0, 0, 1]) if is_padded else y
        return find_culprit_layers(g.model(y), {"x": with_outlier(4, 64)}, backend="emulator")

    for result in map(search, (False, True)):
        assert (result.arithmetic_nodes, result.fp32_arithmetic_nodes) == (5, 2)
