"""The main job through the Python API, on the emulator."""

import json

import numpy as np
import onnx
import pytest

import precbisect
from precbisect import Limits, Metric, Plan, find_culprit_layers
from precbisect.backends import cuda
from precbisect.backends.tensorrt import backend as tensorrt_backend
from precbisect.errors import BackendError, OptionError, OutputError, TargetError
from tests.helpers.graphs import INT64, Builder, blamed, broken_norm, fine_phases, names, normal, with_outlier
from tests.helpers.searching import find


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise BackendError("this machine has no NVIDIA driver")

    monkeypatch.setattr(cuda, "require_gpu", refuse)


def phases(count=3):
    """No overflow, so it takes a real bisection: `phase` and `wave` lose resolution among healthy nodes."""
    g = Builder()
    value = g.op("Sin", "wave", g.op("Mul", "phase", g.input("x", [4, 64]), 900.0))
    for at in range(count):
        value = g.op(
            "Tanh", f"act{at}", g.op("MatMul", f"dense{at}", value, normal(64, 64, seed=at, scale=0.125))
        )
    return g.model(value), {"x": normal(4, 64)}


def test_the_plan_records_the_search_and_opens_again(tmp_path):
    result = find(*broken_norm())
    result.plan.save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert (saved["format_version"], saved["target_met"], saved["engine_builds"]) == (3, True, 0)
    assert saved["trials"] == len(result.trials) <= 2
    assert [(n["name"], n["op_type"], n["cause"]) for n in saved["fp32_nodes"]] == [
        ("square", "Pow", "overflow"),
        ("mean", "ReduceMean", "overflow"),
    ]
    assert saved["error_before"] == 1.0
    assert saved["shapes"]["x"]["max"] == [4, 64]
    assert Plan.load(tmp_path / "plan.json") == result.plan
    assert "(emulated)" in result.verdict


def test_the_mixed_onnx_keeps_the_culprits_in_fp32_and_carries_its_verdict(tmp_path):
    find(*broken_norm()).save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "mixed.onnx"), strict_mode=True)
    types = {
        info.name: info.type.tensor_type.elem_type for info in (*mixed.graph.value_info, *mixed.graph.output)
    }
    high = [
        n.name
        for n in mixed.graph.node
        if n.op_type != "Cast" and types[n.output[0]] == onnx.TensorProto.FLOAT
    ]
    assert high == ["square", "mean"]
    assert "emulated" in {entry.key: entry.value for entry in mixed.metadata_props}["precbisect.verdict"]


def test_a_healthy_model_gets_an_empty_plan_and_an_answer():
    result = find(broken_norm()[0], {"x": normal(4, 64)})
    assert (result.target_met, result.culprits, result.plan.trials, result.fp16_share) == (True, (), 1, 1)
    assert result.verdict.startswith("Plain FP16 meets the target")


def test_with_nothing_but_a_path_it_warns_of_synthetic_data(tmp_path, no_gpu):
    onnx.save(broken_norm()[0], tmp_path / "model.onnx")
    result = find_culprit_layers(str(tmp_path / "model.onnx"))
    assert result.environment.backend == "emulator"
    assert "synthetic" in result.warnings[0]
    assert result.notes[0].startswith("Backends that could not be used: tensorrt")
    assert "no NVIDIA driver" in result.notes[0]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_a_named_backend_never_falls_back(backend, no_gpu):
    with pytest.raises(BackendError, match=f"The backend '{backend}' does not work here"):
        find_culprit_layers(*broken_norm(), backend=backend)


def test_an_unknown_backend_lists_the_known():
    with pytest.raises(OptionError, match="auto, tensorrt, onnxruntime, emulator"):
        find_culprit_layers(*broken_norm(), backend="tvm")


@pytest.mark.slow
def test_save_engine_with_no_gpu_builds_a_real_engine_and_says_that_it_has_not_run(tmp_path, no_gpu):
    pytest.importorskip("tensorrt_rtx")
    with pytest.warns(precbisect.NotRunWarning, match="has not been run"):
        find(*broken_norm()).save_engine(tmp_path / "model.engine")
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


def test_save_engine_with_no_tensorrt_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_backend, "MODULES", ())
    with pytest.raises(BackendError, match="pip install tensorrt"):
        find(*broken_norm()).save_engine(tmp_path / "model.engine")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_held_out_samples_are_reported_apart_and_count_in_the_proof():
    model = broken_norm()[0]
    samples = [{"x": with_outlier(4, 64, seed=seed, peak=480 - 23 * seed)} for seed in range(8)]
    result = find(model, iter(samples))
    errors = [precbisect.verify_plan(model, result.plan, each, backend="emulator").error for each in samples]
    assert len(set(errors)) == 8
    assert (result.held_out.count, result.held_out.joined) == (2, False)
    assert result.held_out.error == max(errors[3], errors[7])
    worst = errors.index(max(errors))
    samples[3], samples[worst] = samples[worst], samples[3]
    plan = find(model, samples).plan
    assert (plan.error_after, plan.proofs[0].error, plan.proofs[0].samples.count) == (
        max(errors),
        max(errors),
        8,
    )


@pytest.mark.slow
def test_held_out_samples_that_fail_join_the_search():
    result = find(*fine_phases())
    assert (result.held_out.joined, result.held_out.error) == (True, result.plan.error_before)
    assert (result.target_met, names(result), result.plan.error_before > 0.01) == (True, ["wave"], True)


def test_held_out_samples_get_headroom_without_joining_the_search():
    samples = [{"x": with_outlier(4, 64, peak=250) if at == 7 else normal(4, 64, seed=at)} for at in range(8)]
    result = find(broken_norm()[0], samples, edges="none")
    assert (result.held_out.joined, names(result)) == (False, ["square", "mean"])
    assert result.precautions == result.culprits


def test_ordinary_differences_in_the_samples_give_the_same_plan(tmp_path):
    model, sample = phases()
    path = tmp_path / "échantillons réels.npy"
    np.save(path, np.asfortranarray(sample["x"].astype(np.float64)))
    assert find(model, path).plan == find(model, sample).plan


@pytest.mark.slow
def test_bisection_finds_a_fault_with_no_overflow_in_few_trials():
    result = find(*phases(100))
    assert (result.target_met, sorted(names(result))) == (True, ["phase", "wave"])
    assert result.plan.trials <= 9


@pytest.mark.slow
@pytest.mark.parametrize("trials", [1, 2, 3, 4, 5])
def test_a_trial_limit_ends_with_the_best_proved_plan_and_the_reason(trials):
    result = find(*phases(), limits=Limits(max_trials=trials))
    assert result.plan.trials <= trials
    assert result.plan.stop_reason == f"the limit of {trials} trial{'s' * (trials > 1)} was reached"
    assert result.target_met == any(trial.outcome == "met" for trial in result.trials)
    assert (
        result.target_met
        == precbisect.verify_plan(phases()[0], result.plan, phases()[1], backend="emulator").target_met
    )


def test_a_time_limit_still_proves_the_range_pins():
    result = find(*broken_norm(), limits=Limits(max_seconds=1e-9))
    assert (result.target_met, names(result)) == (True, ["square", "mean"])


def test_a_task_metric_drives_the_search():
    def largest_change(outputs, reference, index):
        return float(np.abs(outputs["act2_out"] - reference["act2_out"]).max())

    assert blamed(find(*phases(), target=Metric(largest_change, at_most=10))) == []
    assert sorted(blamed(find(*phases(), target=Metric(largest_change, at_most=0.01)))) == ["phase", "wave"]


def test_a_target_that_fp32_misses_is_reported_as_that():
    result = find(*phases(), target=Metric(lambda *_: 0.7, at_least=0.9, name="accuracy"))
    assert (result.target_met, names(result)) == (False, [])
    assert "Even FP32 misses the target" in result.verdict
    assert "accuracy>=0.7" in result.verdict


def test_a_culprit_that_is_forced_to_fp16_is_named_as_the_obstacle():
    result = find(*broken_norm(), force_fp16=["Pow"])
    assert not result.target_met
    assert result.plan.fp16_nodes == ("square",)
    assert "forced to FP16" in result.verdict


def test_nothing_is_written_over_the_source_model_or_its_weights(tmp_path):
    (model, sample), path = broken_norm(), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    result = find(path, sample)
    result.plan.save(tmp_path / "plan.json")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in before:
        with pytest.raises(OutputError, match="part of the source"):
            precbisect.build_engine(path, tmp_path / "plan.json", file)
    for save in (result.save_onnx, result.save_engine, result.save_report):
        for file in (path, tmp_path / "weights.bin"):
            with pytest.raises(OutputError, match="part of the source"):
                save(file)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_file_that_is_no_timing_cache_is_left_alone(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "notes.txt").write_text("precious")
    result = find(*broken_norm(), build=precbisect.BuildOptions(timing_cache=str(tmp_path / "notes.txt")))
    with pytest.raises(OptionError, match="is no timing cache"):
        result.save_engine(tmp_path / "model.engine")
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_a_reference_with_no_values_is_not_passed_off_as_healthy():
    g = Builder()
    result = find(
        g.model(g.op("Log", "log", g.op("Sub", "sink", g.input("x", [8]), 100.0))), {"x": normal(8)}
    )
    assert "'log_out' is empty, NaN or infinite on every sample" in result.warnings[0]


def test_an_integer_output_that_differs_unchecked_is_pointed_out():
    g = Builder()
    x = g.input("x", [4, 64])
    best = g.op("ArgMax", "best", g.op("Add", "lift", x, 8000.0), axis=1, keepdims=0)
    case = g.model(g.op("Relu", "act", x), (best, [4], INT64)), {"x": normal(4, 64, scale=0.3)}
    unchecked = find(*case, target="rel_l2=1e-2", force_fp16=["lift"])
    assert blamed(unchecked) == []
    assert "'best_out' is not checked, and 4 of its 4 values differ" in unchecked.warnings[0]
    for target in (None, ["rel_l2=1e-2", "best_out:agree=1"]):
        checked = find(*case, target=target)
        assert (sorted(names(checked)), checked.warnings) == (["best", "lift"], ())


@pytest.mark.slow
def test_faults_that_show_on_different_samples_are_each_explained():
    g = Builder()
    waves = [
        g.op("Sin", f"wave{at}", g.op("Mul", f"phase{at}", g.input(f"x{at}", [64]), 3.1)) for at in range(3)
    ]
    samples = [
        {f"x{at}": normal(64, seed=at, scale=1000 if at == loud else 0.3) for at in range(3)}
        for loud in range(3)
    ]
    result = find(g.model(*waves), samples)
    assert {c.cause for c in result.culprits} == {"lost_resolution"}
    assert [c.name for c in result.culprits if c.role == "source"] == ["wave0", "wave1", "wave2"]


def test_an_earlier_plan_keeps_its_groups_and_forced_nodes_are_not_blamed():
    result = find(*broken_norm(), from_plan=find(*broken_norm()).plan, force_fp32=["head"])
    assert [group.title for group in result.groups] == ["1 RMSNorm", "1 forced node"]
    assert (str(result).count("Cause:"), "Cause: 1 RMSNorm" in str(result)) == (1, True)


def test_a_bare_number_is_no_target():
    with pytest.raises(TargetError):
        find(*broken_norm(), target=0)


def test_a_long_pinned_chain_is_not_all_put_down_to_the_one_fault_at_its_end():
    g = Builder()
    value = g.input("x", [64])
    for at in range(10):
        value = g.op("Mul", f"step{at}", value, 1.9)
    result = find(g.model(g.op("Sin", "wave", value)), {"x": normal(64)})
    causes = {c.name: c.cause for c in result.culprits}
    assert causes == {"wave": "lost_resolution"} | {
        f"step{at}": "lost_resolution" if at >= 4 else "unexplained" for at in range(10)
    }
