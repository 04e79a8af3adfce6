import itertools

import numpy as np
import pytest

from precbisect.errors import TargetError
from precbisect.targets.rows import match_rows
from tests.helpers.targets import f32, judge


def random_detections(count, seed=0):
    random = np.random.default_rng(seed)
    return {
        "boxes": random.uniform(0, 640, (count, 4)).astype(np.float32),
        "scores": random.uniform(0.1, 1, count).astype(np.float32),
        "labels": random.integers(0, 1000, count),
    }


def take(outputs, rows):
    return {name: array[list(rows)] for name, array in outputs.items()}


def batch(*images):
    return {name: np.stack([image[name] for image in images]) for name in images[0]}


@pytest.mark.slow
def test_rows_may_move_and_round():
    reference = random_detections(2000)
    actual = take(reference, np.random.default_rng(1).permutation(2000))
    actual["boxes"] = actual["boxes"].astype(np.float16).astype(np.float32)
    verdict = judge("rows=1", (reference, actual))
    assert verdict.ratio == 0
    assert verdict.error == pytest.approx(2e-4, rel=0.3)
    assert not judge(None, (reference, actual)).met


@pytest.mark.parametrize("name", ["boxes", "scores", "labels"])
def test_outputs_share_one_row_order(name):
    reference = random_detections(10)
    actual = {**reference, name: reference[name][[1, 0, *range(2, 10)]]}
    assert judge("rows=1", (reference, actual)).checks == (
        "boxes, scores, labels: rows 0.8 (8 of 10), at least 1",
    )


def test_lost_and_extra_rows_both_count():
    ten, nine, none = (
        random_detections(10),
        take(random_detections(10), range(9, 0, -1)),
        random_detections(0),
    )
    for pair in ((ten, nine), (nine, ten)):
        assert judge("rows=0.9", pair).met
        assert judge("rows=1", pair).reachable == ("rows=0.9,tol=0.01",)
    assert judge("rows=1", (none, none)).met
    assert not judge("rows=0.1", (none, ten)).met
    assert not judge("rows=0.1", (ten, none)).met


def test_rows_move_only_within_their_image():
    first, second = random_detections(5, 1), random_detections(5, 2)
    count = {"num_detections": np.array([[5], [5]])}
    reference = batch(first, second) | count
    assert judge("rows=1", (reference, batch(take(first, [4, 3, 2, 1, 0]), second) | count)).met
    assert judge("rows=0.8", (reference, batch(take(first, range(4)), take(second, range(4))) | count)).met
    assert not judge("rows=0.1", (reference, batch(second, first) | count)).met
    assert judge("rows=0.5", (batch(take(first, [0])), batch(take(first, [1, 0])))).met


def test_masks_and_keypoints_are_not_taken_for_a_batch():
    random = np.random.default_rng(0)
    extra = {"masks": random.random((3, 1, 4, 4)), "keypoints": random.random((3, 17, 3))}
    reference = random_detections(3) | extra
    assert judge("rows=1", (reference, take(reference, [2, 0, 1]))).met


def test_a_packed_table_holds_its_score_to_the_scale_of_scores():
    reference = f32([[10, 20, 600, 400, 0.9, 3], [50, 60, 70, 80, 0.5, 7]])
    assert judge("rows=1", (reference, reference[:, ::-1] + f32(0, 0, 1, 1, 0, 0))).met
    assert not judge("rows=1", (reference, reference + f32(0, 0, 0, 0, 0.1, 0))).met
    columns = reference.transpose(0, 2, 1)
    assert judge("rows=1,axis=2", (columns, columns[..., ::-1])).met


def test_other_outputs_keep_their_own_checks():
    reference = random_detections(4) | {"features": f32(3, 4)}
    actual = take(random_detections(4), [3, 2, 1, 0]) | {"features": f32(3, 4.5)}
    verdict = judge(["boxes,scores,labels:rows=1", "rel_l2=0.2"], (reference, actual))
    assert (verdict.ratio, verdict.error) == pytest.approx((0.5, 0.1))
    with pytest.raises(TargetError, match="share no row axis"):
        judge("rows=1", (reference, actual))


def test_a_new_nan_fails_whatever_the_share():
    actual = random_detections(11)
    actual["scores"][0] = np.nan
    assert judge("rows=0.01", (random_detections(10), actual)).ratio == np.inf


def test_the_matching_is_maximum():
    random = np.random.default_rng(0)
    for _ in range(100):
        reference, actual = random.random((5, 2)), random.random((5, 2))
        near = (np.abs(reference[:, None] - actual) <= 0.3 * reference.max()).all(-1)
        best = near[np.arange(5), list(itertools.permutations(range(5)))].sum(axis=1).max()
        assert match_rows({"y": reference}, {"y": actual}, 0.3, None).hits == best


def raw_head(anchors, classes, objectness, size):
    """Ten of the anchors hold an object. The first score is at column 4."""
    random = np.random.default_rng(0)
    table = random.uniform(0, 1e-4, (1, anchors, 4 + objectness + classes))
    table[..., :4] = random.uniform(0, size, (anchors, 4))
    if objectness:
        table[..., 5:] = random.random((anchors, classes))
    table[0, :10, 4] = random.uniform(0.3, 0.9, 10)
    return table.astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("size", [640, 1])
@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize("layout", [(8400, 80, False), (2000, 80, True), (2100, 1, False), (50, 80, False)])
def test_a_raw_head_is_judged_on_its_detections(layout, channels_first, size):
    reference = raw_head(*layout, size)

    def line(actual):
        pair = [table.transpose(0, 2, 1) if channels_first else table for table in (reference, actual)]
        return judge("rows=0.95", pair).checks[0]

    assert "(10 of 10)" in line(reference[:, ::-1].astype(np.float16).astype(np.float32))
    for rows, column, value, expected in (
        (slice(None), 4, 0, "(0 of 10)"),
        (slice(3), 0, 2 * size, "(7 of 10)"),
        (slice(10, 15), 4, 0.5, "(10 of 15)"),
    ):
        changed = reference.copy()
        changed[0, rows, column] = value
        assert expected in line(changed)


def test_a_raw_head_with_logits_for_scores():
    reference = raw_head(300, 80, True, 640)
    reference[..., 4:] = 8 * reference[..., 4:] - 6
    broken = reference - (np.arange(85) > 4).astype(np.float32)
    for order in ((0, 1, 2), (0, 2, 1)):
        assert judge("rows=1", (reference.transpose(order), reference[:, ::-1].transpose(order))).met
        assert not judge("rows=0.1", (reference.transpose(order), broken.transpose(order))).met
