"""Each kind of fault gets exactly its nodes, its cause, and a true sentence."""

import numpy as np
import pytest

from precbisect import find_culprit_layers, trace_layers
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.spelling import number
from precbisect.diagnose.diagnosis import Evidence, diagnose_needed
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.explain.culprits import instances_of
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers import faults
from tests.helpers.graphs import INT64, Builder, names, normal, rms_norm, with_outlier
from tests.helpers.searching import find

ENDS = "FP16 ends at 65,504."
SMALL = "FP16 loses digits below 6.1e-5 and has nothing below 6e-8"
CONSTANT = "constant_out_of_range"
COARSE = "lost_resolution"

# The graph, its cause, its source followed by the carriers, its group, and how the source's sentence starts.
ROWS = [
    (
        faults.square_in_rms_norm,
        "overflow",
        "square mean",
        "RMSNorm",
        f"Pow squares values up to 800, giving 640,000; {ENDS}",
    ),
    (
        faults.square_in_layer_norm,
        "overflow",
        "square mean",
        "split-up LayerNorm",
        "Pow squares values up to 788, giving 620,",
    ),
    (
        faults.square_in_channel_first_norm,
        "overflow",
        "square mean",
        "split-up LayerNorm",
        "Pow squares values up to 788, giving 620,",
    ),
    (
        faults.square_in_l2_norm,
        "overflow",
        "square total root",
        "L2 norm",
        f"Mul squares values up to 800, giving 640,000; {ENDS}",
    ),
    (
        faults.epsilon_underflow,
        "underflow",
        "floor scale",
        "vanishing epsilon",
        f"Max uses the constant 1e-12; {SMALL}, so the result of 'scale' becomes NaN.",
    ),
    (
        faults.epsilon_underflow_in_rms_norm,
        "underflow",
        "shift root",
        "vanishing epsilon",
        f"Add uses the constant 1e-12; {SMALL}, so the result of 'scale' becomes NaN.",
    ),
    (
        faults.tiny_squares,
        "underflow",
        "square total",
        "L2 norm",
        f"Mul handles values down to 2.3e-13; {SMALL}, so its result is off by 42.9%.",
    ),
    (
        faults.mask_constant,
        CONSTANT,
        "bias",
        "out-of-range constant",
        f"Mul uses a constant of magnitude 1e12, which becomes infinite; {ENDS}",
    ),
    (
        faults.mask_constant_with_masked_row,
        CONSTANT,
        "bias add softmax",
        "out-of-range constant",
        "Mul uses a constant of magnitude 1e12",
    ),
    (
        faults.saturating_mask_with_masked_row,
        CONSTANT,
        "add bias softmax",
        "out-of-range constant",
        "Add uses a constant of magnitude 3.4e38",
    ),
    (
        faults.huge_weight,
        CONSTANT,
        "project",
        "out-of-range constant",
        "MatMul uses a constant of magnitude 100,000",
    ),
    (
        faults.large_divisor,
        CONSTANT,
        "scale",
        "out-of-range constant",
        "Div uses a constant of magnitude 100,000",
    ),
    (faults.large_input, "overflow", "scale", "Mul node", f"Mul reads values up to 200,000; {ENDS}"),
    (
        faults.residual_stream,
        "overflow",
        "first second norm",
        "residual Add",
        f"Add reaches 80,000 from inputs up to 40,000; {ENDS}",
    ),
    (
        faults.attention_scores,
        "overflow",
        "scores turn scale",
        "attention score MatMul",
        "MatMul sums 64 products of values up to 43.1 and reaches 103,09",
    ),
    (
        faults.exp_overflow,
        "overflow",
        "exp total share",
        "Exp node",
        f"Exp reaches 3.5e6 from inputs up to 15.1; {ENDS}",
    ),
    (
        faults.long_reduction,
        "overflow",
        "total average",
        "ReduceSum node",
        f"ReduceSum sums 65,536 values of up to 1 and reaches 65,536; {ENDS}",
    ),
    (
        faults.integers_in_floats,
        COARSE,
        "floor cast divide",
        "index calculation",
        "Floor feeds 'row', which makes integers of values that stem from indices up to 32,712 at 'cast'",
    ),
    (
        faults.sampling_coordinates,
        COARSE,
        "warp grid",
        "sampling grid",
        "GridSample depends on fine differences in values up to 1; FP16 steps by 9.8e-4 there",
    ),
    (
        faults.phase,
        COARSE,
        "sin cast angle",
        "angle made from a position",
        "Sin depends on fine differences in values up to 4,095; FP16 steps by 2 there, so the result is off",
    ),
    (
        faults.accumulated_phase,
        COARSE,
        "sin turns angle",
        "angle made from a position",
        "Sin depends on fine differences in values up to 1,283; FP16 steps by 1 there",
    ),
    (
        faults.inverse_sigmoid,
        COARSE,
        "rest sigmoid",
        "Sub node",
        "Sub cancels values up to 1 down to 9.1e-4; FP16 steps by 4.9e-4 there",
    ),
    (
        faults.cancellation,
        COARSE,
        "centre average",
        "Sub node",
        "Sub cancels values up to 1,003 down to 3.1; FP16 steps by 0.5 there",
    ),
    (
        faults.threshold,
        COARSE,
        "test scale",
        "Greater node",
        "Greater depends on fine differences in values up to 3.01; FP16 steps by 2e-3 there, so 10.2% of",
    ),
    (
        faults.tiny_weights,
        "underflow",
        "shrink grow",
        "MatMul node",
        f"MatMul uses weights no larger than 3.9e-8; {SMALL}, so its result is off by 100%.",
    ),
]


def find_on_sample(model, sample, **options):
    """The causes here are those that the sample itself shows."""
    return find(model, sample, edges="none", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "cause", "nodes", "title", "sentence"), ROWS, ids=[row[0].__name__ for row in ROWS]
)
def test_each_fault_is_named(make, cause, nodes, title, sentence, no_pin_is_free):
    result = find_on_sample(*make())
    assert not result.plan.error_before <= 0.1
    assert result.target_met
    assert names(result) == nodes.split()
    source, *carriers = result.culprits
    assert (source.role, source.cause) == ("source", cause)
    assert source.reason.startswith(sentence)
    for carrier in carriers:
        assert (carrier.role, carrier.cause) == ("carrier", cause)
        assert f"'{source.name}'" in carrier.reason
    assert [group.title for group in result.groups] == [f"1 {title}"]


def test_the_numbers_are_kept_beside_the_sentence():
    source, carrier = find_on_sample(*faults.square_in_rms_norm()).culprits
    assert source.evidence == {"max_input": 800, "max_output": 640_000, "limit": 65_504}
    assert carrier.reason == "Reads values up to 640,000 that stem from 'square'."


def test_a_mask_that_merely_saturates_needs_no_pin():
    result = find_on_sample(*faults.saturating_mask())
    assert result.target_met
    assert (names(result), result.warnings, result.trace.first_blow_up) == ([], (), None)
    assert "The output of 'add' overflows FP16 harmlessly" in result.trace.warnings[0]


def test_a_healthy_model_is_left_alone():
    result = find_on_sample(*faults.square_in_rms_norm(peak=5))
    assert (names(result), result.warnings, result.trace.first_blow_up) == ([], (), None)
    assert result.verdict.startswith("Plain FP16 meets the target")


def two_norms(first_peak, second_peak):
    g = Builder()
    y = g.op("Add", "sum", *(rms_norm(g, g.input(name, [4, 64]), f"{name}_") for name in "ab"))
    return g.model(y), {
        "a": with_outlier(4, 64, peak=800).clip(max=first_peak),
        "b": with_outlier(4, 64, peak=800).clip(max=second_peak),
    }


def test_a_near_miss_is_pinned_as_headroom_and_listed_last():
    result = find_on_sample(*two_norms(200, 800))
    assert [(c.name, c.role) for c in result.culprits] == [
        *(("b_square", "source"), ("b_mean", "carrier"), ("a_square", "headroom"), ("a_mean", "carrier"))
    ]
    assert "200, giving 40,000; FP16 ends at 65,504, less than 4x away" in result.culprits[2].reason
    assert result.trace.first_blow_up == "b_square"


def test_values_with_room_to_spare_are_not_pinned():
    assert names(find_on_sample(*two_norms(120, 800))) == ["b_square", "b_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "title"), [(rms_norm, "13 RMSNorms"), (faults.layer_norm, "13 split-up LayerNorms")]
)
def test_repeats_are_grouped(norm, title):
    g = Builder()
    stream = g.input("x", [4, 64])
    for block in range(13):
        stream = g.op(
            "Add", f"{block}/add", stream, g.op("Mul", f"{block}/gain", norm(g, stream, f"{block}/"), 5.0)
        )
    result = find_on_sample(g.model(stream), {"x": with_outlier(4, 64, peak=800).clip(max=400)})
    (group,) = result.groups
    assert group.title == title
    assert [[c.name for c in instance] for instance in group.instances] == [
        [f"{block}/square", f"{block}/mean"] for block in range(13)
    ]
    assert group.reason == group.instances[-1][0].reason
    assert result.trace.first_blow_up == result.culprits[0].name == "0/square"


def test_each_repeat_is_explained_although_the_first_spoils_the_rest():
    g = Builder()
    y = g.input("x", [4, 64])
    for block in "abc":
        norm = g.op("ReduceSumSquare", f"{block}_total", y, axes=[-1])
        root = g.op("Sqrt", f"{block}_root", g.op("Add", f"{block}_shift", norm, 1e-12))
        y = g.op("Tanh", f"{block}_squash", g.op("Div", f"{block}_scale", y, root))
    result = find_on_sample(g.model(y), faults.epsilon_underflow()[1])
    assert [(group.title, group.cause) for group in result.groups] == [("3 vanishing epsilons", "underflow")]
    assert names(result) == [f"{block}_{name}" for block in "abc" for name in ("shift", "root")]


def test_faults_of_different_kinds_come_in_execution_order():
    g = Builder()
    wave = g.op("Sin", "sin", g.input("angle", [4, 64]))
    y = g.op("Add", "sum", wave, rms_norm(g, g.input("x", [4, 64])))
    result = find_on_sample(
        g.model(y), {"angle": normal(4, 64, scale=1000), "x": with_outlier(4, 64, peak=800)}
    )
    assert [(c.name, c.cause) for c in result.culprits] == [
        ("sin", COARSE),
        ("square", "overflow"),
        ("mean", "overflow"),
    ]
    assert result.trace.first_blow_up == "sin"


def test_the_trace_tells_error_that_is_created_from_error_that_is_inherited():
    trace = trace_layers(*faults.square_in_rms_norm(), backend="emulator")
    layers = {layer.name: layer for layer in trace.layers}
    assert trace.first_blow_up == "square"
    assert (layers["square"].max_abs, layers["square"].local_error) == (640_000, float("inf"))
    assert layers["scale"].error == 1
    assert layers["scale"].local_error < 1e-3


def test_pins_for_a_tight_target_are_honestly_unexplained():
    g = Builder()
    y = g.op("Tanh", "squash", g.op("MatMul", "project", g.input("x", [4, 64]), normal(64, 64, scale=0.1)))
    result = find_on_sample(g.model(y), {"x": normal(4, 64, seed=1)}, target="rel_l2=1e-5")
    assert [(c.name, c.cause) for c in result.culprits] == [
        ("project", "unexplained"),
        ("squash", "unexplained"),
    ]
    assert result.culprits[0].reason.startswith("No range or resolution fault shows at the MatMul 'project'")
    assert [group.title for group in result.groups] == ["2 unexplained nodes"]


def needed(stats, name, evidence):
    pins = frozenset({name})
    (instance,) = instances_of(stats.model, diagnose_needed(stats, pins, {}, evidence), pins, {})
    return instance.culprits[0]


def test_an_unexplained_pin_points_to_where_its_error_is_magnified():
    g = Builder()
    y = g.op("Sin", "sin", g.op("Abs", "abs", g.op("Mul", "gain", g.input("x", [64]), 1.1)))
    model = load_model(g.model(y))
    stats = collect_stats(
        TensorStats(Interpreter(model)), [{"x": normal(64)}], decide(model, ()), lambda _: None
    )
    culprit = needed(stats, "gain", Evidence(error_jumps={"sin": 0.05}))
    assert culprit.cause == "unexplained"
    assert culprit.reason.endswith(
        "the target needs it in FP32; rounding error is magnified later, at 'sin'."
    )


def test_a_deep_sum_that_errs_only_on_the_engine_is_accumulation():
    g = Builder()
    model = load_model(g.model(g.op("MatMul", "deep", g.input("x", [4, 4096]), normal(4096, 8, scale=0.1))))
    stats = collect_stats(
        TensorStats(Interpreter(model)), [{"x": normal(4, 4096)}], decide(model, ()), lambda _: None
    )
    culprit = needed(stats, "deep", Evidence(on_engine={"deep": 4e-3}))
    assert culprit.cause == "accumulation"
    assert culprit.reason.startswith("MatMul sums 4,096 terms and errs by 4e-3 on the engine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scopes", "module"),
    [
        ("/encoder/block.1/layer_norm/Pow", None, "encoder.block.1.layer_norm"),
        ("/layer1/layer1.0/norm/Pow_1", None, "layer1.0.norm"),
        ("/Pow", None, None),
        ("Pow_17", None, None),
        ("node_pow_1", "['', 'layers.2', 'layers.2.norm', 'pow_1']", "layers.2.norm"),
        ("node_pow_1", "['', 'pow_1']", None),
        ("node_pow_1", "not a list", None),
    ],
)
def test_the_module_path_comes_from_either_exporter(name, scopes, module):
    model, sample = faults.square_in_rms_norm()
    model.graph.node[0].name = name
    if scopes:
        model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    source = find_on_sample(model, sample).culprits[0]
    assert (source.name, source.module) == (name, module)


@pytest.mark.parametrize(
    ("value", "text"),
    [(3120, "3,120"), (9.73e6, "9.7e6"), (1e-12, "1e-12"), (0.25, "0.25"), (0, "0"), (float("nan"), "NaN")],
)
def test_numbers_read_well(value, text):
    assert number(value) == text


def masked_scores(scale):
    g = Builder()
    mask = g.op("Where", "mask", g.constant(np.arange(8) < 6), 0.0, float(np.finfo(np.float32).min))
    scores = g.op("Mul", "scores", g.op("Add", "lift", g.input("x", [4, 8]), 1000.0), scale)
    model = g.model(g.op("Softmax", "weights", g.op("Add", "masked", scores, mask)))
    return find_culprit_layers(model, {"x": normal(4, 8, scale=1 / scale)}, backend="emulator")


def test_a_mask_is_not_blamed_for_the_scores_that_it_is_added_to():
    assert masked_scores(100.0).trace.first_blow_up == "scores"


def test_a_mask_does_not_hide_the_size_of_the_scores():
    softmax = next(culprit for culprit in masked_scores(3.0).culprits if culprit.name == "weights")
    assert softmax.evidence["max_input"] == pytest.approx(3000, abs=5)
    assert "FP16 steps by 2 there" in softmax.reason


def test_a_mild_leap_does_not_hide_the_blow_up_that_ruins_the_output():
    g = Builder()
    mild = g.op("Sin", "mild", g.input("phase", [4, 64]))
    model = g.model(rms_norm(g, g.op("Add", "join", mild, g.input("x", [4, 64]))))
    trace = trace_layers(
        model, {"phase": normal(4, 64, scale=100), "x": with_outlier(4, 64, peak=800)}, backend="emulator"
    )
    assert 0.01 < trace.layers[0].error < 0.05
    assert trace.first_blow_up == "square"


def test_whole_numbers_that_fp16_rounds_are_no_mere_precaution_against_overflow():
    g = Builder()
    place = g.op("Add", "place", g.op("Mul", "rows", g.input("row", [64]), 160.0), g.input("column", [64]))
    model = g.model(g.op("Gather", "pick", normal(26000, 4), g.op("Cast", "index", place, to=INT64)))
    sample = {"row": np.full(64, 150, np.float32), "column": np.arange(64, dtype=np.float32)}
    result = find(model, sample, edges="none")
    assert (result.culprits[0].name, result.culprits[0].cause) == ("place", "lost_resolution")
    assert not result.precautions


def test_a_constant_that_overflows_after_values_that_still_fit_is_the_cause():
    g = Builder()
    mapped = g.op("Conv", "conv", g.input("x", [1, 4, 8, 8]), normal(4, 4, 1, 1, scale=4000))
    ones, zeros = np.ones(4), np.zeros(4)
    model = g.model(g.op("BatchNormalization", "norm", mapped, ones, zeros, zeros, 6e7 * ones))
    result = find(model, {"x": normal(1, 4, 8, 8, seed=1)}, edges="none")
    culprits = {each.name: (each.role, each.cause) for each in result.culprits}
    assert culprits == {"conv": ("headroom", "overflow"), "norm": ("source", CONSTANT)}
    assert "Cause: 1 out-of-range constant" in str(result)
