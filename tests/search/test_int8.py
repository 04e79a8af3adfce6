"""The search with INT8 as its lowest format."""

import numpy as np
import pytest

from precbisect import Limits
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.diagnose.calibration import Histogram
from precbisect.graph.load import load_model
from precbisect.plan.schema import Int8
from precbisect.precision.quantization import scale_for
from tests.helpers.graphs import normal
from tests.helpers.graphs_int8 import images, residual_net, rows, three_products, uneven_channels
from tests.helpers.graphs_rewritten import WIDTH, Net, torch_norm
from tests.helpers.searching import find, holds, kinds, search

pytestmark = pytest.mark.slow
INT8 = {"precision": "int8", "target": "rel_l2=0.04"}
FASTER = {"slow_pins": {"INT8": -0.4}}


def quantized(result):
    return set(result.plan.int8.nodes) if result.plan.int8 else set()


def test_a_healthy_model_goes_wholly_to_int8_and_holds_on_other_samples():
    result = search(residual_net(), images(), precision="int8")
    assert quantized(result) >= {"stem", "first", "second", "depthwise", "project"}
    assert (result.lifted, result.warnings, result.held_out.joined) == ((), (), False)
    assert result.plan.target[0] == "logits_out:classes=0.99"
    assert result.int8_share > 0.9
    assert "of the work in INT8" in result.verdict
    assert holds(residual_net(), result.plan, images(first=100))


def test_fp16_stays_the_default():
    assert search(residual_net(), images()).plan.int8 is None


def test_uneven_channels_are_smoothed_exactly_and_nothing_is_lifted():
    model, samples = uneven_channels()
    result = search(model, samples, precision="int8", target="rel_l2=0.08")
    assert (kinds(result), quantized(result)) == (["smooth_channels"], {"first", "second", "third"})
    runs = (
        Interpreter(each).run(rows(first=50)[0], None)
        for each in (load_model(model), result._deliverables.model)
    )
    np.testing.assert_array_equal(*(run["y_out"] for run in runs))


def test_progress_counts_the_nodes_in_int8():
    lines = []
    search(*three_products(), precision="int8", target="rel_l2=0.2", progress=lines.append)
    assert any("(emulator, INT8): 0 pinned, 3 in INT8, met" in line for line in lines)


def test_channels_that_peak_in_one_sample_are_not_smoothed():
    g = Net()
    model = load_model(g.done(g.dense(g.input("x", [64, WIDTH]), name="product")))
    histogram = Histogram()
    for number, sample in enumerate(rows()):
        sample["x"][:, [0, 1 + number]] *= 64
        histogram.add(sample["x"], -1)
    histogram.add(np.zeros((64, WIDTH), np.float32), -1)
    [(_, exponents)] = SmoothChannels.of(model, [["product"]], {"x": histogram}).exponents
    assert exponents[0] == 3
    assert max(exponents[1:]) <= 1


def spiky(g, x):
    """One value in 2,048 is huge, in any channel, and the output depends on it."""
    return g.Add(x, g.Mul(g.Relu(g.Sub("x", 3.3)), 1000.0))


@pytest.mark.parametrize(
    ("case", "cause", "number"),
    [
        (uneven_channels, "uneven_channels", "small_channel"),
        (lambda: three_products(spiky), "clipping", "range"),
    ],
)
def test_the_layer_at_fault_is_lifted_with_its_cause(case, cause, number):
    model, samples = case()
    result = search(model, samples, rewrites=False, **INT8)
    assert [(each.name, each.cause) for each in result.lifted] == [("second", cause)]
    assert result.lifted[0].evidence["max_input"] > 50 * result.lifted[0].evidence[number]
    assert quantized(result) == {"first", "third"}
    assert f"({cause.replace('_', ' ')} in INT8)" in str(result)
    assert "2 nodes in INT8, and keeps 1 node out of it" in str(result)
    assert f" at {result.int8_share:.0%}" in " ".join(str(result).split())
    assert [point.met for point in result.curve] == [False, *[True] * (len(result.curve) - 1)]


def test_the_curve_shows_the_share_of_answers_where_that_is_what_misses(tmp_path):
    result = search(*uneven_channels(), rewrites=False, precision="int8", target="rows=0.9,tol=0.05")
    first = result.curve[0]
    assert (first.met, first.other_check.startswith("y_out: rows 0")) == (False, True)
    assert f"({first.other_check.removeprefix('y_out: ')}) at 100%" in " ".join(str(result).split())
    result.save_report(tmp_path / "report.html")
    assert f"missed ({first.other_check})" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_outliers_that_must_not_be_clipped_are_named():
    g = Net()
    x = spiky(g, g.Tanh(g.dense(g.input("x", [64, WIDTH]), name="first")))
    result = search(g.done(g.dense(x, name="second")), rows(), rewrites=False, **INT8)
    assert [(each.name, each.cause) for each in result.lifted] == [("second", "outliers")]


def test_a_range_is_chosen_by_its_effect_on_the_outputs():
    """The spikes hold most of the tensor's energy, but their weights are zero."""
    spikes, weight = np.zeros((64, WIDTH), np.float32), normal(WIDTH, WIDTH, seed=5, scale=0.2)
    spikes[0, 0], weight[0] = 500, 0
    result = search(
        *three_products(lambda g, x: g.Add(x, spikes, name="spiked"), weight), rewrites=False, **INT8
    )
    assert (result.lifted, 127 * result.plan.int8.scales["spiked_out"] < 2) == ((), True)


def test_fp16s_cures_stay_beside_int8():
    g = Net()
    x = g.Mul(g.dense(g.input("x", [64, WIDTH]), name="first"), 400.0)
    x = g.Div(x, g.Sqrt(g.ReduceMean(g.Pow(x, 2.0, name="square"), axes=[-1])))
    result = search(g.done(g.dense(x, name="second")), rows(), **INT8)
    assert (result.culprits[0].name, quantized(result)) == ("square", {"first", "second"})


def test_a_tight_target_or_a_model_without_products_ends_in_fp16_and_says_why():
    tight = search(*three_products(), precision="int8", target="rel_l2=3e-3")
    assert (tight.plan.int8, kinds(tight)) == (None, [])
    assert any("with any of it, the target is missed" in note for note in tight.notes)
    g = Net()
    empty = search(g.done(g.Tanh(g.input("x", [64, WIDTH]))), rows(), **INT8)
    assert sum("has no INT8" in note for note in empty.notes) == 1


def test_a_limit_leaves_the_fp16_plan():
    result = search(*uneven_channels(), limits=Limits(max_trials=4), **INT8)
    assert result.plan.int8 is None
    assert any("stopped early" in note for note in result.notes)


def test_too_few_samples_are_called_that():
    result = search(residual_net(), images(2), precision="int8")
    assert any("too few samples to calibrate INT8 on: 8 examples" in each for each in result.warnings)


def test_held_out_samples_set_no_scale_and_their_miss_is_mended():
    model, samples = three_products()
    samples[3]["x"] *= 6
    result = search(model, samples, **INT8)
    assert (result.held_out.joined, [each.name for each in result.lifted][:1]) == (True, ["first"])
    assert holds(model, result.plan, samples)


def test_a_faster_int8_engine_is_proved_in_two_builds(find_on_engine):
    result = find_on_engine(three_products(), FASTER, measure_latency=False, **INT8)
    assert (result.target_met, len(quantized(result)), result.plan.engine_builds) == (True, 3, 2)
    assert [point.latency_ms for point in result.engines] == pytest.approx([0.6, 1.0])
    assert "1.67x as fast" in result.verdict


def test_where_int8_is_no_faster_the_fp16_engine_is_delivered(find_on_engine):
    result = find_on_engine(three_products(), {"slow_pins": {"INT8": 0.2}}, **INT8)
    assert (result.target_met, result.plan.int8, result.plan.proofs[0].latency_ms) == (True, None, 1.0)
    assert any("takes 1.2 ms, and the FP16 one 1 ms" in note for note in result.notes)
    assert result.plan.error_after < 2e-3


@pytest.mark.parametrize("fault", [{"noisy_in_int8": {"second": 0.5}}, {"unbuildable_in_int8": ("second",)}])
def test_an_engine_that_differs_from_its_qdq_model_is_told_apart(find_on_engine, fault):
    result = find_on_engine(three_products(), FASTER | fault, **INT8)
    assert (result.target_met, quantized(result)) == (True, {"first", "third"})
    assert [(each.name, each.cause) for each in result.lifted] == [("second", "engine_differs")]


def test_another_target_reuses_the_engines(find_on_engine, tmp_path):
    options = {"precision": "int8", "work_dir": tmp_path, "measure_latency": False}
    find_on_engine(three_products(), FASTER, target="rel_l2=0.04", **options)
    assert find_on_engine(three_products(), FASTER, target="rel_l2=0.1", **options).plan.engine_builds == 0


def test_a_weight_behind_a_transpose_is_quantized_and_smoothed_like_any_other():
    gains = np.where(np.arange(WIDTH) < 3, 200, 1).astype(np.float32)
    g = Net()
    x = g.Mul(g.input("x", [64, WIDTH]), gains)
    model = g.done(g.MatMul(x, g.Transpose(g.weight(48, WIDTH) / gains), name="linear"))
    result = search(model, rows(), precision="int8", target="rel_l2=0.08")
    assert (kinds(result), quantized(result)) == (["smooth_channels"], {"linear"})
    assert holds(model, result.plan, rows(first=50))


def test_the_engines_batch_decides_what_gains_and_not_the_samples():
    g = Net()
    model = g.done(g.dense(g.input("x", ["batch", WIDTH]), name="first"))
    samples = [{"x": normal(1, WIDTH, seed=seed)} for seed in range(4)]
    options = {"precision": "int8", "target": "rel_l2=0.2", "edges": "none"}
    assert quantized(search(model, samples, **options)) == set()
    shapes = {"x": (64, WIDTH)}
    assert quantized(search(model, samples, opt_shapes=shapes, max_shapes=shapes, **options)) == {"first"}


def test_an_input_that_the_samples_leave_at_zero_is_not_quantized():
    g = Net()
    x, state = (g.dense(g.input(name, [64, WIDTH]), name=f"of_{name}") for name in "xh")
    samples = [{**each, "h": np.zeros((64, WIDTH), np.float32)} for each in rows()]
    result = search(model := g.done(g.Add(x, state)), samples, **INT8)
    assert quantized(result) == {"of_x"}
    assert any("leave 'h' at zero" in note for note in result.notes)
    assert holds(model, result.plan, [{**each, "h": each["x"][::-1].copy()} for each in rows()])


def test_a_target_that_fp16_cannot_meet_says_that_int8_was_not_tried():
    result = find(*three_products(), precision="int8", target="rel_l2=0", force_fp16=["first"])
    assert any("INT8 was not tried" in note for note in result.notes)


def test_a_mask_at_the_end_of_fp32s_range_gets_a_scale_that_a_plan_can_hold():
    assert Int8(nodes={}, scales={"mask": float(scale_for(3.4e38))}).scales["mask"] > 1e35


def test_smoothing_follows_a_fused_norm():
    gains = np.where(np.arange(WIDTH) < 3, 100, 1).astype(np.float32)
    g = Net(11)
    x = torch_norm(g, g.Mul(g.dense(g.input("x", [64, WIDTH])), 400.0), gains, g.weight(WIDTH))
    model = g.done(g.MatMul(x, g.weight(WIDTH, WIDTH) / gains[:, None]))
    result = search(model, rows(), precision="int8", target="rel_l2=0.08")
    assert (kinds(result), len(quantized(result))) == (["fuse_norms", "smooth_channels"], 2)


@pytest.mark.parametrize(("spread", "is_warned"), [(1.0, False), (0.1, True)])
def test_many_samples_of_few_classes_are_called_too_much_alike(spread, is_warned):
    g = Net()
    model = g.done(g.MatMul(g.input("x", [64, WIDTH]), normal(WIDTH, 200, seed=3), name="logits"))
    samples = [{"x": normal(1, WIDTH, seed=99) + spread * each["x"]} for each in rows()]
    result = search(model, samples, precision="int8", target="classes=0.9")
    assert quantized(result) == {"logits"}
    assert any("of 200 classes" in each for each in result.warnings) is is_warned
