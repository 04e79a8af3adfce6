"""Targets on decisions, the default for INT8, and metrics that are set against FP32's own."""

import numpy as np
import pytest

from precbisect import Metric
from precbisect.common.signature import TensorSpec
from precbisect.errors import TargetError
from precbisect.targets import parse_target
from precbisect.targets.int8_default import default_for_int8
from tests.helpers.graphs import normal


def spec_of(name, values):
    return TensorSpec(name, values.dtype, values.shape)


def judged(target, reference, actual, inputs=None):
    parsed = parse_target(target, [spec_of("y", reference)]).knowing([inputs], [{"y": reference}])
    return parsed.judge([parsed.measure({"y": reference}, {"y": actual}, 0)])


def test_a_class_may_change_only_at_a_near_tie():
    reference = np.float32([[5, 4.9, 0], [5, 1, 0]])
    assert judged("classes=1", reference, np.float32([[4.9, 5, 0], [5, 1, 0]])).met
    assert not judged("classes=1", reference, np.float32([[5, 4.9, 0], [1, 5, 0]])).met


def test_the_share_that_is_expected_counts_where_the_samples_were_lucky():
    # The large moves happen to fall on the rows with large leads.
    reference = np.float32([[0.5, 0]] * 50 + [[9, 0]] * 50)
    verdict = judged("classes=0.99", reference, np.float32([[0.5, 0]] * 50 + [[7, 0]] * 50))
    assert (verdict.met, verdict.checks) == (
        False,
        ("y: classes 0.75 expected (100 of 100 here), at least 0.99",),
    )


def test_probabilities_and_a_mask_of_one_channel_are_judged_as_their_logits():
    logits = normal(2, 1, 20, 20, scale=4)
    for shift, holds in ((0.1, True), (2, False)):
        pair = logits, logits + np.float32(shift)
        assert judged("classes=0.99,axis=1", *pair).met is holds
        assert judged("classes=0.99,axis=1", *(1 / (1 + np.exp(-each)) for each in pair)).met is holds


def test_neighbours_hold_under_a_little_noise_and_not_under_much():
    reference = normal(200, 64)
    assert judged("neighbours=0.99", reference, reference + normal(200, 64, seed=1, scale=0.02)).met
    assert not judged("neighbours=0.99", reference, reference + normal(200, 64, seed=1, scale=0.5)).met


@pytest.mark.parametrize(
    ("name", "values", "check"),
    [
        ("logits", normal(4, 100), "classes=0.99"),
        ("embedding", normal(4, 128), "neighbours=0.99"),
        ("seg_mask", normal(1, 3, 16, 16), "classes=0.99,rel_l2=0.2,guards=0.3,axis=1"),
        ("image", normal(1, 3, 16, 16), "rel_l2=0.05"),
        ("labels", np.arange(8), "agree=0.99"),
    ],
)
def test_the_default_follows_what_an_output_is(name, values, check):
    specs = default_for_int8([spec_of(name, values)], {name: values}, ())
    assert specs[0].startswith(f"{name}:{check}")
    assert parse_target(specs, [spec_of(name, values)]).checks


def test_what_follows_nms_is_one_table():
    outputs = {"boxes": normal(5, 4), "labels": np.arange(5)}
    specs = default_for_int8([spec_of(*each) for each in outputs.items()], outputs, outputs)
    assert specs[0] == "boxes,labels:rows=0.9,tol=0.05"


@pytest.mark.parametrize(("wrong", "holds"), [(1, True), (2, False)])
def test_a_metric_may_drop_by_a_share_of_fp32s_and_sees_the_inputs(wrong, holds):
    def accuracy(outputs, reference, index, inputs):
        return np.mean((outputs["y"] > 0) == inputs["labels"])

    labels, reference = np.arange(200) < 100, np.ones(200, np.float32)
    actual = np.where(np.arange(200) < wrong, -reference, reference)
    verdict = judged(Metric(accuracy, max_drop=0.01), reference, actual, {"labels": labels})
    assert verdict.met is holds
    assert "against FP32's 0.5" in verdict.checks[0]


def test_a_drop_takes_no_other_bound():
    with pytest.raises(TargetError, match="no other bound"):
        Metric(len, max_drop=0.01, at_least=0.5)


def test_a_drop_is_a_number():
    with pytest.raises(TargetError, match="Give a share"):
        Metric(len, max_drop="1%")


def test_a_metric_gets_the_inputs_only_by_a_fourth_parameter():
    class Compiled:
        """As a function of an extension module, it has no signature."""

        __signature__ = "none"

        def __call__(self, *_):
            return 0

    values = normal(2, 4)
    for function in (Compiled(), lambda inputs, targets, index: 0):
        assert judged(Metric(function, at_most=1), values, values).met


def test_too_few_embeddings_for_neighbours_are_warned_of():
    reference = normal(4, 64)
    assert any("compared nothing" in each for each in judged("neighbours=1", reference, -reference).unchecked)
    assert judged("neighbours=1", normal(16, 64), normal(16, 64)).unchecked == ()


def test_a_class_axis_that_the_output_lacks_is_refused():
    with pytest.raises(TargetError, match="no axis 2"):
        judged("classes=1,axis=2", normal(4, 8), normal(4, 8))


@pytest.mark.parametrize(("wrong", "has_margin"), [([7, 7, 7, 7], True), ([0, 0, 0, 28], False)])
def test_a_share_that_differs_much_between_samples_has_no_margin(wrong, has_margin):
    reference = {"y": np.zeros(100, np.int64)}
    target = parse_target("agree=0.9", [spec_of("y", reference["y"])])
    verdict = target.judge(
        [target.measure(reference, {"y": (np.arange(100) < count).astype(np.int64)}, 0) for count in wrong]
    )
    assert verdict.ratio == pytest.approx(0.7)
    assert (verdict.has_margin(0.8), verdict.has_margin(1)) == (has_margin, True)
