import math
import pickle

import numpy as np
import pytest

from precbisect.errors import TargetError
from precbisect.targets import Metric, parse_target, relative_l2
from precbisect.targets.check import beside
from tests.helpers.samples import spec
from tests.helpers.targets import f32, judge

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("reference", "actual", "expected"),
    [
        (f32(3, 4), f32(3, 4.5), 0.1),
        (f32(3e38, -3e38), f32(-3e38, 3e38), 2),
        (f32(3e25, 4e25), f32(3e25, 4.5e25), 0.1),
        (f32(3e-30, 4e-30), f32(3e-30, 4.5e-30), 0.1),
        (np.array([3e300, 4e300]), np.array([3e300, 4.5e300]), 0.1),
        (np.array([3e-300, 4e-300]), np.array([3e-300, 4.5e-300]), 0.1),
        (np.float16([30000, 40000]), np.float16([30000, -40000]), 1.6),
        (np.uint8([3, 4]), np.uint8([3, 3]), 0.2),
        (f32(-3e38, 3, 4), f32(-3e38, 3, 4.5), 0.1),
        (f32(-3e38, 3, 4), f32(-65504, 3, 4), 1),
        (f32(-INF, NAN, 3, 4), f32(-INF, NAN, 3, 4.5), 0.1),
        (f32(0, 0), f32(0, 0), 0),
        (f32(0, 0), f32(3e-3, 4e-3), 5e-3),
        (f32(), f32(), 0),
        (np.array(2, np.float32), np.array(3, np.float32), 0.5),
        (f32(1, 2), f32(1, INF), INF),
        (f32(1, INF), f32(1, -INF), INF),
        (f32(1, 2), f32(INF, NAN), NAN),
        (f32(1, 2), f32(1, 2, 3), INF),
    ],
)
def test_relative_l2(reference, actual, expected):
    expected = pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert relative_l2(reference, actual) == expected
    if reference.dtype.kind == "f":
        assert judge(None, (reference, actual)).error == expected


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-4, 0.1, 10])
def test_measures_of_a_large_array_equal_float64_arithmetic(noise):
    random = np.random.default_rng(0)
    reference = random.standard_normal(1_000_003, dtype=np.float32)
    actual = reference + np.float32(noise) * random.standard_normal(reference.size, dtype=np.float32)
    measured = parse_target(None, [spec("y")]).measure({"y": reference}, {"y": actual}, 0)
    r, a = reference.astype(float), actual.astype(float)
    assert measured["rel_l2:y"] == pytest.approx(np.linalg.norm(a - r) / np.linalg.norm(r), rel=1e-4)
    assert measured["max_abs:y"] == pytest.approx(np.abs(a - r).max(), rel=1e-6)
    cosine = a @ r / np.linalg.norm(a) / np.linalg.norm(r)
    assert 1 - measured["cosine:y"] == pytest.approx(1 - cosine, rel=1e-3)


@pytest.mark.parametrize(
    ("target", "ratio"),
    [
        ("rel_l2=0.2", 0.5),
        ("rel_l2=0.05", 2),
        ("rel_l2=0", 1.1),
        ("max_abs=0.5", 1),
        ("snr=40", 10),
        ("cosine=0.999", (1 - 27 / 5 / math.hypot(3, 4.5)) / 0.001),
        ("rtol=0.25,atol=0.1", 0.5),
        # Polygraphy takes either tolerance, where numpy.allclose would add them and pass.
        ("rtol=0.1,atol=0.4", 1.25),
        (["rtol=0.1", "atol=1"], 0.5),
        ("rel_l2=0.2,max_abs=0.125", 4),
        (["rel_l2=0.01", "y:rel_l2=0.2"], 0.5),
    ],
)
def test_ratio_is_the_worst_share_of_an_allowance(target, ratio):
    exact, off = (f32(3, 4), f32(3, 4)), (f32(3, 4), f32(3, 4.5))
    assert judge(target, exact, off).ratio == pytest.approx(ratio, rel=1e-5)
    assert judge(target, exact).ratio == 0


def test_the_default_covers_float_outputs_or_else_demands_agreement():
    reference = {"logits": f32(3, 4), "label": np.array([1])}
    verdict = judge([], (reference, {"logits": f32(3, 4.009), "label": np.array([1])}))
    assert verdict.met
    assert verdict.checks == (
        "logits: rel_l2 1.8e-3, at most 0.01",
        "label: 0 of 1 values changed, at most 0",
    )
    verdict = judge(None, (np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5])))
    assert (verdict.met, verdict.error, verdict.reachable) == (False, 0.25, ("agree=0.75", "ties=0.01"))
    assert not judge(None, (np.array(["a", "b"], object), np.array(["a", "c"], object))).met
    assert judge(None, (np.array([True]), np.array([True]))).met


@pytest.mark.parametrize("target", ["rel_l2=9", "cosine=-1", "atol=9", "top1=0.1", "snr=-9", "y:agree=0.1"])
@pytest.mark.parametrize("actual", [f32(1, NAN), f32(1, INF), f32(1, 2, 0)])
def test_no_target_tolerates_nan_infinity_or_another_shape(target, actual):
    verdict = judge(target, (f32(1, 2), actual))
    assert (verdict.ratio, verdict.reachable) == (INF, ())


def test_an_output_that_no_spec_covers_may_drift_but_not_break():
    reference = {"a": f32(1), "b": f32(1)}
    assert judge("a:rel_l2=0", (reference, {"a": f32(1), "b": f32(5, 6)})).met
    verdict = judge("a:rel_l2=0", (reference, {"a": f32(1), "b": f32(5, NAN)}))
    assert not verdict.met
    assert verdict.checks[0] == "b: new NaN"


def test_matching_infinities_and_empty_outputs_pass_every_check():
    for array in (f32(-INF, 0, 2), np.zeros((0, 3), np.float32), f32(0, 0, 0)):
        assert judge("rel_l2=0,cosine=1,snr=99,rtol=0,atol=0,top2=1", (array, array)).ratio == 0


def test_rounding_never_puts_a_value_on_the_wrong_side_of_its_limit():
    assert judge("max_abs=0.01", (f32(0), f32(0.010004))).checks == ("y: max_abs 0.010004, at most 0.01",)
    labels = np.arange(100_000)
    assert judge("agree=0.9", (labels, np.maximum(labels, 1))).tightest == "y: agree 0.99999"


def test_top_k():
    reference = f32([5, 4, 3, 0], [1, 1, 0, 0])
    swapped = f32([4, 5, 3, 0], [0, 1, 0, 0])
    assert judge("top1=1", (reference, swapped)).checks == ("y: top1 0.5 (1 of 2), at least 1",)
    assert judge("top2=1", (reference[:1], swapped[:1])).met
    assert judge("top2=0.5", (reference[:1], f32([5, 0, 3, 0]))).ratio == 1
    assert judge("top1=0.75", (reference[..., None, None], swapped[..., None, None])).ratio == 2
    assert judge("top1=0.75,axis=0", (reference.T, swapped.T)).ratio == 2


def test_a_share_is_counted_over_all_samples():
    right, wrong = (f32([1, 0]), f32([1, 0])), (f32([1, 0]), f32([0, 1]))
    assert judge("top1=0.99", wrong, *[right] * 99).met
    assert not judge("top1=0.99", wrong, *[right] * 98).met
    assert not parse_target("top1=0.99", [spec("y")]).stops_early
    assert parse_target("top1=1", [spec("y")]).stops_early


@pytest.mark.parametrize("seed", range(10))
def test_reachable_specs_are_met_and_tight(seed):
    random = np.random.default_rng(seed)
    reference = random.standard_normal((50, 10), dtype=np.float32)
    pair = reference, reference + np.float32(0.3**seed) * random.standard_normal((50, 10), dtype=np.float32)
    for target in ("rel_l2=0", "max_abs=0", "cosine=1", "snr=200", "rtol=1e-9", "rtol=0,atol=0", "top3=1"):
        verdict = judge(judge(target, pair).reachable, pair)
        assert verdict.met
        assert verdict.ratio > 0.9 or (target, verdict.ratio) == ("top3=1", 0)


def test_a_measurement_serves_other_targets_that_need_no_more():
    measurement = parse_target(None, [spec("y")]).measure({"y": f32(3, 4)}, {"y": f32(3, 4.5)}, 0)
    assert parse_target("max_abs=1,cosine=0.9,snr=10", [spec("y")]).judge([measurement]).met
    assert not parse_target("top1=1", [spec("y")]).can_judge(measurement)
    assert not parse_target("rtol=1e-3", [spec("y")]).can_judge(measurement)


NAMES = ["logits", "out:0", "a,b", "a", "b", "x=1", "metric", " größe "]
OUTPUTS = [*(spec(name) for name in NAMES), spec("text", dtype=object), spec("pair", shape=("batch", 2))]


@pytest.mark.parametrize(
    ("text", "specs", "names"),
    [
        *((f"{name}:rel_l2=1e-3", (f"{name}:rel_l2=0.001",), (name,)) for name in NAMES),
        (" logits : Top5 = 1.0, axis=1 ", ("logits:top5=1,axis=1",), ("logits",)),
        ("out:0,a,b:atol=1e-3", ("out:0,a,b:rtol=1e-05,atol=0.001",), ("out:0", "a,b")),
        ("b, a:rows=0.9", ("b, a:rows=0.9,tol=0.01",), ("b", "a")),
        ("a:snr=40,cosine=0.999", ("a:snr=40", "a:cosine=0.999"), ("a",)),
        ("agree=1", ("agree=1",), ("text",)),
    ],
)
def test_specs_are_canonical(text, specs, names):
    target = parse_target(text, OUTPUTS)
    assert target.specs == specs
    assert target.checks[0].scope.names == names
    assert parse_target(specs, OUTPUTS) == target == pickle.loads(pickle.dumps(target))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("", "KEY=NUMBER"),
        ("1e-2", "KEY=NUMBER"),
        (0.01, "Write it like 'rel_l2=1e-2'"),
        ("rel_12=1", "Did you mean 'rel_l2='"),
        ("rel_l2=nan", "from 0 up"),
        ("rel_l2=-1", "from 0 up"),
        ("rel_l2=1%", "'1%'"),
        ("top1=99", "a share"),
        ("top0=1", "unknown key"),
        ("cosine=2", "from -1 to 1"),
        ("logit:top1=1", "outputs are 'logits'"),
        ("a:snr=1,b:snr=1", "a target of its own"),
        ("rel_l2=1,rel_l2=2", "again"),
        ("tol=1", "belongs to rows"),
        ("axis=1", "belongs to topK, classes or rows"),
        ("text:cosine=1", "Use agree=1"),
        ("pair:top5=1", "2 classes"),
        ("pair:top1=1,axis=2", "no such axis"),
        ("rows=1,rel_l2=1", "covers nothing"),
    ],
)
def test_malformed_targets(target, message):
    with pytest.raises(TargetError, match=message):
        parse_target(target, OUTPUTS)


def accuracy(outputs, reference, index):
    return outputs["y"].argmax() == [0, 1, 1, 1][index]


def test_a_task_metric_over_the_mean_and_the_worst_sample():
    pairs = [(f32(0, 1), f32(0, 1))] * 4
    verdict = judge(Metric(accuracy, at_least=0.9, over="mean"), *pairs)
    assert verdict.ratio == pytest.approx(1.2)
    assert verdict.reachable == ("metric:mean(accuracy)>=0.75",)
    assert judge(Metric(accuracy, at_least=0.75, over="mean"), *pairs).met
    assert not judge(Metric(accuracy, at_least=0.75), *pairs).met
    target = parse_target(Metric(accuracy, at_least=0.5, at_most=1, over="mean"), [spec("y")])
    assert (target.has_callbacks, target.stops_early) == (True, False)
    assert pickle.loads(pickle.dumps(target)) == target


@pytest.mark.parametrize("value", [-2, -1, 0, 1, 2, INF, -INF, NAN])
@pytest.mark.parametrize("bound", [-1, 0, 1])
def test_metric_bounds_of_any_sign(value, bound):
    pair = f32(1), f32(1)
    assert judge(Metric(lambda *_: value, at_most=bound), pair).met == (value <= bound)
    assert judge(Metric(lambda *_: value, at_least=bound), pair).met == (value >= bound)


def test_bare_functions_are_told_apart_and_cannot_spoil_the_reference():
    def spoil(outputs, reference):
        reference["y"][:] = 0
        return np.True_

    pair = f32(1), f32(2)
    assert judge(spoil, pair).ratio == 0
    assert pair[0] == 1
    assert not judge([lambda o, r: False, lambda o, r: True], pair).met


def test_a_callback_is_spared_broken_outputs():
    assert judge(lambda outputs, _: int(outputs["y"][0]) == 1, (f32(1), f32(NAN))).ratio == INF


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda outputs, reference: 0.5, "pass Metric"),
        (lambda: lambda outputs, reference: outputs["z"], "raised KeyError on sample 0"),
        (lambda: Metric(lambda *_: None, at_most=1), "Return one number"),
        (lambda: Metric(accuracy), "no bound"),
        (lambda: Metric(accuracy, at_most=0, at_least=1), "Swap"),
        (lambda: Metric(accuracy, at_most=1, over="median"), "'worst' or 'mean'"),
        (lambda: parse_target(Metric(accuracy, at_most=1e-9), [spec("y")]).specs, "Give it again"),
        (lambda: parse_target(lambda o, r: True, [spec("y")]).specs, "Give it again"),
    ],
)
def test_faulty_callbacks(make, message):
    with pytest.raises(TargetError, match=message):
        judge(make(), (f32(1), f32(1)))


@pytest.mark.parametrize(
    ("value", "limit", "expected"),
    [
        (0.999972, 0.9999, "0.999972"),
        (0.9962, 0.99, "0.9962"),
        (0.99989999, 0.9999, "0.99989999"),
        (1.0, 0.9999, "1"),
        (0.999955, 0.05, "1"),
    ],
)
def test_a_value_near_one_keeps_the_digits_that_tell(value, limit, expected):
    assert beside(value, limit) == expected
