"""What the search does when the engine disagrees with the emulator. The faults are injected."""

import numpy as np
import pytest

from precbisect import BuildOptions, Limits, find_culprit_layers, trace_layers
from precbisect.diagnose.diagnosis import as_untried
from precbisect.diagnose.findings import Fault, Finding
from precbisect.errors import BuildError
from precbisect.trials.budget import Budget
from tests.helpers import faulty
from tests.helpers.graphs import (
    INT64,
    Builder,
    broken_norm,
    fine_phases,
    names,
    normal,
    rms_norm,
    with_outlier,
)


def layers(count=8):
    g = Builder()
    value = g.input("x", [4, 64])
    for at in range(count):
        value = g.op(
            "Tanh", f"act{at}", g.op("MatMul", f"dense{at}", value, normal(64, 64, seed=at, scale=0.125))
        )
    return g.model(value), {"x": normal(4, 64)}


def test_one_build_proves_a_plan_that_the_emulator_got_right(find_on_engine):
    result = find_on_engine(broken_norm(), {}, measure_latency=False)
    assert (result.target_met, result.plan.engine_builds) == (True, 1)
    assert [(proof.backend, proof.target_met) for proof in result.plan.proofs] == [
        ("tensorrt", True),
        ("emulator", True),
    ]
    assert result.figures["fp16"].emulated
    assert not result.figures["mixed"].emulated
    assert result.figures["mixed"].latency_ms is None


def test_a_fault_that_only_the_engine_has_is_found_on_the_engine(find_on_engine):
    result = find_on_engine(layers(), {"noisy": {"dense5": 0.03}}, measure_latency=False)
    assert result.target_met
    assert [(c.name, c.cause) for c in result.culprits] == [("dense5", "accumulation")]
    assert result.culprits[0].evidence["engine_error"] == pytest.approx(0.03, rel=0.01)
    assert not result.figures["fp16"].emulated
    assert result.plan.error_before > 1e-2 > result.plan.error_after
    assert result.plan.engine_builds <= 4


def test_a_table_of_indices_that_the_builder_lowers_can_be_pinned(find_on_engine):
    g = Builder()
    steps = g.op("Sqrt", "steps", np.float32([4, 9, 16, 25]))
    bias = g.op("Gather", "bias", normal(8, 64), g.op("Cast", "bucket", steps, to=INT64))
    case = g.model(g.op("Tanh", "act", g.op("Add", "add", g.input("x", [4, 64]), bias))), {"x": normal(4, 64)}
    faults = {"noisy": {"steps": 0.01}, "until_pinned": True}
    result = find_on_engine(case, faults, measure_latency=False, rewrites=False)
    assert (result.target_met, names(result)) == (True, ["steps"])
    assert result.fp32_arithmetic_nodes == 1


@pytest.mark.parametrize(("error", "fault"), [(8e-4, Fault.UNTRIED), (8e-3, Fault.ACCUMULATION)])
def test_a_pin_that_was_never_tried_is_blamed_only_for_a_notable_error(error, fault):
    finding = Finding("dense", Fault.ACCUMULATION, numbers={"depth": 512, "engine_error": error})
    assert as_untried({"dense": finding})["dense"].fault is fault


def test_a_limit_that_ends_the_narrowing_of_marks_is_noted(find_on_engine):
    faults = {"noisy": {"dense0": 0.1}, "mended_by_marking": {"dense0": "dense0_out"}}
    result = find_on_engine(layers(1), faults, limits=Limits(max_builds=3))
    assert any("before it found which of them matter" in note for note in result.notes)


def test_no_target_that_garbage_would_meet_is_offered(find_on_engine):
    result = find_on_engine(broken_norm(), {}, force_fp16=["square"])
    assert (result.target_met, "tightest target" in result.verdict) == (False, False)


@pytest.mark.slow
def test_engine_pins_join_the_emulators(find_on_engine):
    assert names(find_on_engine(broken_norm(), {"noisy": {"head": 0.1}})) == ["square", "mean", "head"]


@pytest.mark.slow
def test_a_wrong_fp32_engine_is_named_with_its_layer_and_its_remedy(find_on_engine):
    faults = {"noisy": {"dense3": 0.1}, "in_fp32_too": True, "mended_by_options": {"optimization_level": 2}}
    result = find_on_engine(layers(), faults, build=BuildOptions(tf32=True))
    assert not result.target_met
    assert names(result) == []
    assert "FP32 nodes cannot help" in result.verdict
    assert "With optimization level 2 it meets the target" in result.verdict
    assert "first diverges at 'dense3' (MatMul), which adds an error of 0.1" in result.notes[0]
    assert "These did not mend the FP32 engine: TF32 off." in result.notes


@pytest.mark.slow
def test_a_target_tighter_than_fp32_gives_the_reachable_one_and_never_pins_everything(find_on_engine):
    faults = {"noisy": {"head": 1e-6}, "in_fp32_too": True}
    result = find_on_engine(broken_norm(), faults, target="rel_l2=1e-8")
    assert not result.target_met
    assert names(result) == ["square", "mean"]
    reachable = result.verdict.rpartition("it reaches is ")[2].rstrip(".")
    assert 0.9e-6 < float(reachable.removeprefix("rel_l2=")) < 1.2e-6
    assert find_on_engine(broken_norm(), faults, target=reachable).target_met


@pytest.mark.slow
@pytest.mark.parametrize("in_fp32_too", [False, True])
def test_a_fault_that_vanishes_under_marking_is_narrowed_to_one_tensor(find_on_engine, in_fp32_too):
    faults = {"noisy": {"act4": 0.1}, "mended_by_marking": {"act4": "dense4_out"}, "in_fp32_too": in_fp32_too}
    result = find_on_engine(layers(), faults, rewrites=False)
    assert result.notes[0].startswith("Fusion fault: the error vanishes when 'dense4_out' (from 'dense4') is")
    assert (result.target_met, names(result)) == ((False, []) if in_fp32_too else (True, ["act4"]))


def test_a_builder_that_quietly_stays_in_fp32_does_not_empty_the_plan(find_on_engine):
    result = find_on_engine(broken_norm(), {"ignores_fp16": True})
    assert names(result) == ["square", "mean"]
    assert "quietly kept the plain FP16 engine in FP32" in result.warnings[0]
    assert "The pins stay" in result.warnings[1]


def test_an_honest_builder_draws_no_warning(find_on_engine):
    assert find_on_engine(broken_norm(), {}).warnings == ()


def with_headroom():
    """`lift` reaches 30,000, so it is pinned for headroom alone."""
    g = Builder()
    normed = rms_norm(g, g.input("x", [4, 64]))
    return g.model(g.op("Tanh", "out", g.op("Div", "drop", g.op("Mul", "lift", normed, 3750.0), 30000.0))), {
        "x": with_outlier(4, 64)
    }


def test_a_slow_pin_is_dropped_only_if_the_engine_passes_without_it(find_on_engine):
    g = Builder()
    y = g.op("Sin", "wave", g.input("x", [4, 64]))
    case = g.model(y), {"x": normal(4, 64, scale=300)}
    assert names(find_on_engine(case, {"slow_pins": {"wave": 0.5}})) == ["wave"]
    result = find_on_engine(case, {"ignores_fp16": True, "slow_pins": {"wave": 0.5}})
    assert (names(result), result.figures["mixed"].latency_ms) == ([], 1)
    assert "from 1.5 to 1 ms" in result.warnings[0]
    assert [proof.target_met for proof in result.plan.proofs] == [True, False]
    assert any("the mixed ONNX misses it" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("rewrites", [True, False])
def test_headroom_is_not_traded_for_speed(find_on_engine, rewrites):
    result = find_on_engine(with_headroom(), {"slow_pins": {"lift": 0.5}}, rewrites=rewrites)
    assert names(result) == ["square", "mean", "lift", "drop"]
    assert result.plan.engine_builds <= 3
    assert result.warnings == ("The cures cost time: the mixed engine takes 1.50x as long as plain FP16.",)


def test_a_gain_within_the_noise_of_builds_costs_no_headroom(find_on_engine):
    result = find_on_engine(with_headroom(), {"slow_pins": {"lift": 0.015, "square": 0.2}}, rewrites=False)
    assert names(result) == ["square", "mean", "lift", "drop"]


def test_no_build_is_spent_on_unpinning_an_overflow_that_plain_fp16_confirms(find_on_engine):
    result = find_on_engine(broken_norm(), {"slow_pins": {"square": 0.5}}, rewrites=False)
    assert names(result) == ["square", "mean"]
    assert result.plan.engine_builds <= 3


def test_the_warning_about_an_unpinned_feeder_names_the_room_that_it_has(find_on_engine):
    g = Builder()
    x = g.input("x", [4, 64])
    stream = g.op("Add", "stream", g.op("Mul", "lift", x, 100.0), g.op("Mul", "feed", x, 12.5))
    case = g.model(g.op("Div", "down", stream, 30000.0)), {"x": with_outlier(4, 64, peak=800)}
    result = find_on_engine(case, {}, force_fp16=["feed"])
    assert any("within 8x of FP16's limit: up to 10,000 at 'feed'" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builds", "pins", "stop_reason"),
    [
        (1, 0, "the limit of 1 build was reached"),
        (2, 16, "the limit of 2 builds was reached"),
        (3, 16, "the limit of 3 builds was reached"),
        (4, 1, "target met"),
    ],
)
def test_a_build_limit_ends_with_a_measured_engine_and_the_reason(
    find_on_engine, builds, pins, stop_reason, tmp_path
):
    # This error is too small to be looked for on cuts.
    result = find_on_engine(layers(), {"noisy": {"dense5": 0.03}}, limits=Limits(max_builds=builds))
    assert (result.plan.engine_builds, len(names(result)), result.plan.stop_reason) == (
        builds,
        pins,
        stop_reason,
    )
    assert (result.target_met, result.plan.error_after <= 1e-2) == (pins > 0, pins > 0)
    assert any("Every arithmetic node" in warning for warning in result.warnings) == (pins == 16)
    result.save_engine(tmp_path / "model.engine")
    assert len((tmp_path / "model.engine").read_bytes()) == 16


def test_engines_that_were_built_before_the_time_ran_out_are_still_timed(find_on_engine, monkeypatch):
    def run_out(line):
        if "(tensorrt, FP16)" in line:
            monkeypatch.setattr(Budget, "seconds", 2000.0)

    result = find_on_engine(broken_norm(), {}, limits=Limits(max_seconds=1000), progress=run_out)
    assert {name: (f.emulated, f.latency_ms) for name, f in result.figures.items()} == {
        "fp16": (False, 1),
        "mixed": (False, 1),
    }
    assert result.plan.engine_builds == 2
    assert "The FP32 engine was not built for comparison: the limit of 1000 s was reached." in result.notes


@pytest.mark.slow
def test_a_model_that_never_builds_is_an_error_and_no_verdict(find_on_engine):
    with pytest.raises(BuildError, match=r"No engine could be built.*no tactic conforms"):
        find_on_engine(broken_norm(), {"accidents": dict.fromkeys(range(1, 9), "raise")})


def test_the_engine_trace_is_the_same_in_small_windows(monkeypatch):
    faulty.install(monkeypatch, noisy={"dense1": 0.05})
    g = Builder()
    value = g.input("x", [2048, 64])
    for at in range(4):
        value = g.op("MatMul", f"dense{at}", value, normal(64, 64, seed=at, scale=0.125))
    case, builds = (g.model(value), {"x": normal(2048, 64)}), []
    whole = trace_layers(*case, backend="faulty")
    windowed = trace_layers(*case, backend="faulty", limits=Limits(memory_mib=1), progress=builds.append)
    assert sum(line.startswith("Building with") for line in builds) == 3
    assert windowed.layers == whole.layers
    assert whole.first_blow_up == "dense1"
    assert [layer.local_error > 0.01 for layer in whole.layers] == [False, True, False, False]


@pytest.mark.slow
def test_an_error_too_large_for_its_depth_is_not_called_accumulation(find_on_engine):
    result = find_on_engine(layers(), {"noisy": {"dense5": 0.9}}, measure_latency=False)
    assert [(c.name, c.cause) for c in result.culprits] == [("dense5", "unexplained")]


def test_pins_that_were_never_tried_without_get_no_invented_reason(find_on_engine):
    result = find_on_engine(
        layers(), {"noisy": {"dense5": 0.03}}, limits=Limits(max_builds=3), measure_latency=False
    )
    assert [(c.name, c.cause) for c in result.culprits[:1]] == [("dense5", "accumulation")]
    assert {c.reason for c in result.culprits[1:]} == {
        "The search ended before it could try this node in FP16."
    }


@pytest.mark.slow
def test_a_node_forced_to_fp16_is_named_as_the_obstacle_on_the_engine(find_on_engine):
    result = find_on_engine(layers(), {"noisy": {"dense5": 0.05}}, force_fp16=["dense5"])
    assert "No plan can meet it with 1 node forced to FP16" in result.verdict


@pytest.mark.slow
def test_held_out_samples_add_to_what_the_engine_needed_without_them(find_on_engine):
    model, samples = fine_phases()
    result = find_on_engine((model, samples), {"noisy": {"head": 0.03}}, measure_latency=False)
    assert (names(result), result.target_met, result.held_out.joined) == (["wave", "head"], True, True)
    assert result.plan.engine_builds <= 4


@pytest.mark.slow
def test_a_miss_on_another_backend_is_not_forgotten(find_on_engine):
    missed = find_on_engine(broken_norm(), {"noisy": {"head": 0.1}, "in_fp32_too": True}).plan
    again = find_culprit_layers(*broken_norm(), backend="emulator", from_plan=missed)
    assert again.target_met
    assert (
        "missed the target elsewhere: the error was 0.1 (measured with tensorrt on Faulty GPU"
        in again.warnings[0]
    )
