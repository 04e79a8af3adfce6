"""Split-up norms are pinned whole where they cannot be fused. The faults are injected."""

import pytest

from precbisect import Limits, Plan
from tests.helpers.faults import PARTS, layer_norm
from tests.helpers.graphs import INT64, Builder, names, normal, with_outlier


def blocks(overflowing="ab", healthy="cd"):
    """Each letter is a LayerNorm with a MatMul after it."""
    g = Builder()
    spiky, unperturbed = g.input("spiky", [4, 64]), g.input("calm", [4, 64])
    sources = dict.fromkeys(overflowing, spiky) | dict.fromkeys(healthy, unperturbed)
    weights = normal(64, 64, scale=0.125)
    outputs = [g.op("MatMul", f"{at}.head", layer_norm(g, x, f"{at}."), weights) for at, x in sources.items()]
    return g.model(*outputs), {"spiky": with_outlier(4, 64), "calm": normal(4, 64)}


def whole(letters):
    return {f"{at}.{part}" for at in letters for part in PARTS}


@pytest.fixture
def find_pins(find_on_engine):
    def run(case, noisy, faults=(), **options):
        faults = {"noisy": dict.fromkeys(noisy, 0.1), **dict(faults)}
        return find_on_engine(case, faults, **{"measure_latency": False, "rewrites": False} | options)

    return run


@pytest.mark.slow
def test_without_the_latency_comparison_the_first_engine_that_passes_is_delivered(find_pins):
    result = find_pins(blocks(), ["a.scale", "b.root"])
    assert (result.target_met, set(names(result))) == (True, whole("abcd"))
    assert result.plan.engine_builds <= 2


@pytest.mark.slow
def test_a_resumed_search_with_the_latency_comparison_frees_the_other_norms(find_pins, tmp_path):
    find_pins(blocks(), ["a.scale"], work_dir=tmp_path)
    result = find_pins(blocks(), ["a.scale"], work_dir=tmp_path, measure_latency=True)
    assert set(names(result)) == whole("ab")
    assert result.plan.engine_builds <= 3


@pytest.mark.slow
def test_norms_that_the_emulator_pinned_in_part_are_made_whole_in_three_builds(find_pins):
    result = find_pins(blocks(), ["a.scale", "b.root"], measure_latency=True)
    assert (result.target_met, set(names(result))) == (True, whole("ab"))
    assert result.plan.engine_builds <= 5
    (group,) = result.groups
    assert group.title == "2 split-up LayerNorms"
    assert [instance[0].name for instance in group.instances] == ["a.square", "b.square"]
    added = {c.name for c in result.culprits if "kept whole in FP32" in c.reason and c.role == "carrier"}
    assert added == whole("ab") - {"a.square", "a.mean", "b.square", "b.mean"}


@pytest.mark.slow
def test_a_fault_in_a_norm_without_pins_keeps_all_norms_whole(find_pins):
    result = find_pins(blocks(), ["d.scale"], measure_latency=True)
    assert (result.target_met, set(names(result))) == (True, whole("abcd"))
    assert result.plan.engine_builds <= 5
    assert [(group.title, group.cause) for group in result.groups] == [
        ("2 split-up LayerNorms", "overflow"),
        ("2 split-up norms kept whole in FP32", "unexplained"),
    ]


@pytest.mark.slow
def test_whole_norms_are_not_taken_for_a_model_that_magnifies_rounding(find_pins, tmp_path):
    case = blocks(overflowing="", healthy="abcd")
    result = find_pins(case, ["d.scale"])
    assert (set(names(result)), result.warnings) == (whole("abcd"), ())
    assert result.plan.engine_builds <= 2
    result.plan.save(tmp_path / "plan.json")
    again = find_pins(case, ["d.scale"], from_plan=Plan.load(tmp_path / "plan.json"))
    assert (again.groups, again.plan.engine_builds, again.warnings) == (result.groups, 1, ())


@pytest.mark.slow
def test_a_fault_elsewhere_costs_one_build_and_leaves_no_pins_behind(find_pins):
    result = find_pins(blocks(), ["c.head"])
    assert set(names(result)) == {"a.square", "a.mean", "b.square", "b.mean", "c.head"}
    assert result.plan.engine_builds <= 11


@pytest.mark.slow
def test_a_single_norm_is_still_searched_for_the_very_node(find_pins):
    assert set(names(find_pins(blocks("a", ""), ["a.root"]))) == {"a.square", "a.mean", "a.root"}


@pytest.mark.slow
def test_an_engine_that_passes_by_going_all_fp32_does_not_blame_the_norms(find_pins):
    result = find_pins(blocks(), ["c.head"], {"fp32_if_pinned": ["a.average"]})
    assert result.notes[0].endswith(
        "the builder kept the whole engine in FP32. Such passes were not counted."
    )
    assert set(names(result)) == {"a.square", "a.mean", "b.square", "b.mean", "c.head"}
    assert result.plan.error_after > 1e-4


@pytest.mark.slow
def test_such_an_engine_is_delivered_if_the_builds_run_out_with_no_other_pass(find_pins):
    result = find_pins(blocks(), ["c.head"], {"fp32_if_pinned": ["a.average"]}, limits=Limits(max_builds=2))
    assert (result.target_met, set(names(result))) == (True, whole("abcd"))
    assert not any("kept whole in FP32" in culprit.reason for culprit in result.culprits)
    assert "may not be the ones at fault" in result.notes[0]


def test_an_exact_integer_output_is_not_taken_for_an_fp32_engine(find_pins):
    g = Builder()
    x, weights = g.input("x", [16, 64]), normal(64, 64, scale=0.125)
    scores = [g.op("MatMul", f"{at}.head", layer_norm(g, x, f"{at}."), weights) for at in "ab"]
    labels = [(g.op("ArgMax", f"{s}.label", s, axis=-1), None, INT64) for s in scores]
    result = find_pins((g.model(*labels), {"x": normal(16, 64)}), ["a.scale"], target="agree=1")
    assert (set(names(result)), result.plan.error_after) == (whole("ab"), 0)
    assert result.plan.engine_builds <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("timed", "norms"), [(True, "ab"), (False, "abcd")])
def test_a_node_forced_to_fp16_stays_so(find_pins, timed, norms):
    result = find_pins(blocks(), ["a.scale"], force_fp16=["b.root"], measure_latency=timed)
    assert (result.target_met, set(names(result))) == (True, whole(norms) - {"b.root"})


@pytest.mark.slow
def test_a_build_limit_keeps_the_whole_norms_that_passed(find_pins):
    result = find_pins(blocks(), ["a.scale"], limits=Limits(max_builds=2), measure_latency=True)
    assert (result.target_met, set(names(result))) == (True, whole("abcd"))
    assert result.groups[1].title == "2 split-up norms kept whole in FP32"


@pytest.mark.slow
def test_added_nodes_that_cost_time_are_dropped_where_the_engine_passes_without_them(find_pins):
    result = find_pins(blocks(), ["a.scale"], {"slow_pins": {"a.centre": 0.5}}, measure_latency=True)
    assert set(names(result)) == whole("ab") - {"a.centre", "b.centre"}
    assert result.figures["mixed"].latency_ms == 1
