"""The engine's search on a model of repeated blocks. The faults are injected."""

import pytest

from precbisect import Limits, Metric, Workers, find_culprit_layers
from tests.helpers import faulty
from tests.helpers.graphs import Builder, names, normal
from tests.helpers.graphs_repeated import DEPTH, each, hidden, noisy, transformer


@pytest.fixture
def find_in_blocks(find_on_engine):
    def run(faults, g=None, **options):
        return find_on_engine(transformer(g or Builder()), faults, measure_latency=False, **options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "builds"),
    [(["5.up"], 6), (["2.softmax", "9.up"], 8), (each("softmax"), 8)],
    ids=["one node", "two nodes", "every block"],
)
def test_faults_that_the_trace_sees_take_few_builds(find_in_blocks, nodes, builds):
    result = find_in_blocks(noisy(nodes))
    assert (result.target_met, set(names(result))) == (True, set(nodes))
    assert result.plan.engine_builds <= builds


@pytest.mark.slow
def test_a_fusion_fault_in_every_block_is_mended_within_half_the_default_builds(find_in_blocks):
    result = find_in_blocks(hidden(each("softmax")))
    assert (result.plan.stop_reason, set(names(result))) == ("target met", set(each("softmax")))
    assert result.plan.engine_builds <= Limits().max_builds // 2
    assert result.notes[0].startswith("Fusion fault: the error vanishes when '0.scale_out' (from")
    assert [group.title for group in result.groups] == ["12 nodes at a fusion fault"]


@pytest.mark.slow
def test_a_fusion_fault_that_no_cut_has_names_every_tensor_that_mends_it(find_in_blocks):
    result = find_in_blocks(hidden(["4.softmax", "7.softmax"]))
    assert (result.plan.stop_reason, names(result)) == ("target met", ["4.softmax", "7.softmax"])
    assert "2 tensors are marked as outputs" in result.notes[0]
    assert result.notes[0].endswith(": '4.scale_out', '7.scale_out'.")


@pytest.mark.slow
@pytest.mark.parametrize("faults", [noisy, hidden])
def test_the_builders_faults_are_not_blamed_on_a_model_that_magnifies_rounding(find_in_blocks, faults):
    assert find_in_blocks(faults(each("softmax"))).warnings == ()


@pytest.mark.slow
def test_a_pin_that_turns_the_whole_engine_to_fp32_is_not_taken_for_the_cure(find_in_blocks):
    result = find_in_blocks(hidden(each("softmax")) | {"fp32_if_pinned": each("scale")})
    assert (result.target_met, set(names(result))) == (True, set(each("softmax")))
    assert result.plan.error_after > 1e-4
    assert result.notes[1] == (
        "With '0.scale' and 1 more pinned, the builder kept the whole engine in FP32. "
        "Such passes were not counted."
    )


@pytest.mark.slow
def test_a_cure_that_turns_the_whole_engine_to_fp32_is_delivered_with_that_doubt(find_in_blocks):
    result = find_in_blocks(noisy(["5.up"]) | {"fp32_if_pinned": ["5.up"]})
    assert (result.target_met, names(result)) == (True, ["5.up"])
    assert result.notes[0].startswith("With '5.up' pinned, the builder kept the whole engine in FP32.")
    assert "may not be the ones at fault" in result.notes[0]
    assert any("quietly kept the mixed engine in FP32" in warning for warning in result.warnings)


@pytest.mark.slow
def test_marks_that_turn_the_whole_engine_to_fp32_show_no_fusion_fault(find_in_blocks):
    result = find_in_blocks(noisy(each("softmax")) | {"fp32_if_marked": each("act_out")})
    assert (result.target_met, set(names(result))) == (True, set(each("softmax")))
    assert result.notes == ()
    assert result.plan.engine_builds <= 15


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_is_called_so(no_pin_is_free):
    result = find_culprit_layers(*transformer(Builder()), backend="emulator", target="rel_l2=8e-4")
    assert result.target_met
    assert any("magnifies ordinary rounding" in warning for warning in result.warnings)


@pytest.mark.slow
def test_pins_that_no_engine_can_be_built_with_are_searched_past(find_in_blocks):
    result = find_in_blocks(hidden(each("softmax")) | {"unbuildable": each("scale")})
    assert (result.target_met, set(names(result))) == (True, set(each("softmax")))
    assert any(trial.outcome == "failed" for trial in result.trials)


@pytest.mark.slow
@pytest.mark.parametrize("builds", [2, 3, 5])
def test_a_limit_before_any_pins_pass_delivers_the_fp32_engine(find_in_blocks, builds):
    result = find_in_blocks(hidden(each("softmax")), limits=Limits(max_builds=builds))
    assert (result.target_met, result.fp16_share, result.plan.engine_builds) == (True, 0, builds)
    assert result.plan.stop_reason == f"the limit of {builds} builds was reached"
    assert any("Every arithmetic node is in FP32" in warning for warning in result.warnings)
    assert "Cause:" not in str(result)
    assert [group.title for group in result.groups] == [f"{13 * DEPTH} nodes not tried in FP16"]


@pytest.mark.slow
def test_a_node_that_no_output_needs_does_not_hide_that_the_plan_is_all_fp32(find_in_blocks):
    g = Builder()
    g.op("Tanh", "dead", "x")
    result = find_in_blocks(noisy(each("softmax")), g, limits=Limits(max_builds=4))
    assert any("Every arithmetic node is in FP32" in warning for warning in result.warnings)


def test_a_limit_never_costs_a_pin_that_the_user_gave(find_in_blocks):
    g = Builder()
    g.op("Range", "steps", 0.0, 4.0, 1.0)
    result = find_in_blocks(hidden(each("softmax")), g, limits=Limits(max_builds=2), force_fp32=["steps"])
    assert "steps" in names(result)


@pytest.mark.slow
def test_a_pass_that_comes_with_the_last_trial_is_still_seen_to_be_fp32(find_in_blocks):
    faults = noisy(["5.up"]) | {"fp32_if_pinned": ["5.up"]}
    trials = [(trial.backend, trial.pinned, trial.outcome) for trial in find_in_blocks(faults).trials]
    first = trials.index(("tensorrt", 1, "met")) + 1
    result = find_in_blocks(faults, limits=Limits(max_trials=first))
    assert names(result) == ["5.up"]
    assert "may not be the ones at fault" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("builds", [[4], [5], [2, 4, 5]], ids=str)
def test_builds_that_fail_by_accident_do_not_change_the_answer(find_in_blocks, builds):
    result = find_in_blocks(noisy(each("softmax")) | {"accidents": dict.fromkeys(builds, "raise")})
    assert (result.target_met, set(names(result))) == (True, set(each("softmax")))


@pytest.mark.slow
def test_the_fp32_engine_is_delivered_when_no_later_build_works(monkeypatch):
    g = Builder()
    x = g.input("x", [4])
    y = g.op("Atan", "act", g.op("Add", "sum", x, g.op("Range", "steps", 0.0, g.op("Abs", "end", 4.0), 1.0)))
    faulty.install(monkeypatch, **noisy(["act"]), accidents=dict.fromkeys(range(3, 40), "raise"))
    result = find_culprit_layers(g.model(y), {"x": normal(4)}, backend="faulty", measure_latency=False)
    assert (result.target_met, result.fp16_share) == (True, 0)
    assert "Cause:" not in str(result)
    assert any("A cheaper plan may exist" in note for note in result.notes)


@pytest.mark.slow
def test_a_cure_is_found_in_a_part_that_cannot_be_built_whole(find_in_blocks):
    result = find_in_blocks(hidden(["2.softmax"]) | {"unbuildable": ["2.scale", "0.softmax"]})
    assert (result.target_met, names(result)) == (True, ["2.softmax"])


@pytest.mark.slow
def test_a_metric_is_not_given_the_tensors_that_a_trace_marks(find_in_blocks):
    def worst(outputs, reference, index):
        return max(abs(outputs[name] - reference[name]).max() for name in outputs)

    result = find_in_blocks(hidden(each("softmax")), target=Metric(worst, at_most=0.05))
    assert (result.target_met, set(names(result))) == (True, set(each("softmax")))
    assert result.notes[0].startswith("Fusion fault: the error vanishes when '0.scale_out'")


@pytest.mark.slow
def test_the_fp32_engine_is_no_answer_when_a_node_is_forced_to_fp16(find_in_blocks):
    result = find_in_blocks(hidden(each("softmax")), limits=Limits(max_builds=3), force_fp16=["0.up"])
    assert (result.target_met, names(result), result.plan.fp16_nodes) == (False, [], ("0.up",))


@pytest.mark.slow
def test_spare_jobs_do_not_change_the_answer(find_in_blocks):
    faults = hidden(each("softmax")) | {"fp32_if_pinned": each("scale")}
    result = find_in_blocks(faults, workers=Workers(jobs=3), limits=Limits(max_builds=200))
    assert (result.plan.stop_reason, set(names(result))) == ("target met", set(each("softmax")))
