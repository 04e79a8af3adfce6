import itertools

import numpy as np
import pytest

from precbisect.common.signature import ShapeRange
from precbisect.errors import SampleError
from precbisect.samples import limits, load_samples, parse_shapes
from tests.helpers.samples import IMAGE, STACK, TEXT, spec


def text(*shape):
    return {"ids": np.full(shape, 7), "mask": np.ones(shape, np.int64)}


class Tensor:
    """What a framework's tensor offers. Like one, it is also iterable."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __iter__(self):
        return map(Tensor, self.array)


def reusing_one_buffer():
    buffer = np.empty_like(STACK[0])
    for sample in STACK:
        buffer[:] = sample
        yield {"x": buffer}


@pytest.mark.parametrize(
    "make",
    [
        lambda: [{"x": sample} for sample in STACK],
        lambda: {"x": STACK},
        lambda: STACK[:, 0],
        lambda: tuple(STACK),
        lambda: STACK.tolist(),
        lambda: Tensor(STACK[:, 0]),
        lambda: ([Tensor(sample)] for sample in STACK),
        lambda: STACK.astype(np.float64),
        lambda: STACK.astype(np.uint8),
        lambda: STACK.astype(">f4"),
        lambda: np.asfortranarray(STACK),
        reusing_one_buffer,
    ],
)
def test_every_form_gives_the_same_samples(make):
    samples = load_samples(make(), IMAGE)
    np.testing.assert_array_equal([item["x"] for item in samples.items], STACK, strict=True)
    assert all(item["x"].flags.c_contiguous and item["x"].flags.owndata for item in samples.items)
    assert samples.digest == load_samples(STACK, IMAGE).digest != load_samples(STACK[::-1], IMAGE).digest
    assert (samples.synthetic, samples.warnings, samples.held_out) == (False, (), ())


def test_scalars_text_masks_and_empty_caches():
    inputs = [spec("t", ()), spec("words", (2,), object), spec("bias", (2,)), spec("past", (1, "n"))]
    sample = {"t": 0.5, "words": ["a", "é"], "bias": [0, -np.inf], "past": np.zeros((1, 0))}
    (item,) = load_samples(sample, inputs).items
    assert isinstance(item["t"], np.ndarray)
    assert (item["t"].shape, item["past"].shape, item["words"].dtype) == ((), (1, 0), object)
    assert (item["words"].tolist(), item["bias"][1]) == (["a", "é"], -np.inf)


def test_a_key_that_the_model_does_not_take_is_left_out_with_a_warning():
    samples = load_samples(text(1, 4) | {"labels": 3}, TEXT)
    assert list(samples.items[0]) == ["ids", "mask"]
    assert "'labels'" in samples.warnings[0]


def test_a_quarter_is_held_out_from_eight_samples_up():
    assert load_samples([STACK[0]] * 7, IMAGE).held_out == ()
    assert load_samples([STACK[0]] * 9, IMAGE).held_out == (3, 7)


def failing_loader():
    yield STACK[0]
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("source", "inputs", "message"),
    [
        ({"y": STACK[0]}, IMAGE, "lacks the input 'x'; it has 'y'"),
        ({"x": STACK[0], "w": 1}, IMAGE, "'w'.*treated as constants"),
        ("w:w.npy", IMAGE, "'w'.*treated as constants"),
        (np.zeros((1, 2, 4)), IMAGE, r"shape \(1, 2, 4\); the model takes \(1, 2, 3\)"),
        (np.zeros((2, 3)), IMAGE, "Add the batch axis"),
        (np.zeros(6), [spec("v", (3,))], r"shape \(6,\)"),
        (np.zeros((1, 8, 8, 3)), [spec("x", (1, 3, 8, 8))], "Transpose"),
        (np.where(STACK == 7, np.nan, STACK), IMAGE, r"entry 1: input 'x' has NaN at \[0, 0, 1\]"),
        (STACK + np.inf, IMAGE, "has inf"),
        (np.full((1, 2, 3), 1e39), IMAGE, "float32 cannot hold"),
        (np.full((1, 2, 3), 2**24 + 1), IMAGE, "float32 cannot hold"),
        (np.array([1.5]), [spec("i", (1,), np.int64)], "1.5.*int64 cannot hold"),
        (np.array([2**31]), [spec("i", (1,), np.int32)], "int32 cannot hold"),
        (np.array([-1]), [spec("i", (1,), np.uint64)], "uint64 cannot hold"),
        (np.array([2]), [spec("i", (1,), bool)], "bool cannot hold"),
        (STACK.astype(complex), IMAGE, "complex128"),
        (STACK.astype(object), IMAGE, "object"),
        ({"x": [[1], [2, 3]]}, IMAGE, "cannot be made an array"),
        (text(1, 2) | {"ids": [[5, 100]]}, TEXT, r"100 at \[0, 1\].*100 rows"),
        (text(1, 2) | {"mask": [[1, 1, 1]]}, TEXT, "'seq' is 2 in input 'ids' and 3 in 'mask'"),
        (text(3, 1, 2) | {"mask": [[1, 1]]}, TEXT, "3 for 'ids', 1 for 'mask'"),
        (np.zeros((1, 2)), TEXT, "without a name"),
        ([(STACK[0], np.zeros(1))], IMAGE, "leave labels out"),
        ([np.zeros(2), np.zeros((2, 2))], [spec("x", None)], r"ranks \[1, 2\]"),
        ([], IMAGE, "no samples"),
        (object(), IMAGE, "Cannot take samples"),
        (failing_loader(), IMAGE, "raised KeyError"),
        (itertools.repeat(STACK[0]), IMAGE, "limit of 10,000 samples"),
        (np.broadcast_to(STACK[0], (10**9, 1, 2, 3)), IMAGE, "limit of 10,000 samples"),
        (np.broadcast_to(np.float32(0), (10**11,)), [spec("x", ("n",))], "for one sample; the limit"),
        (None, [spec("x", (10**6, 10**6))], "for one sample; the limit"),
        (None, [spec("x", None)], "no shape"),
        (None, [spec("x", (1,), object)], "cannot be made up"),
    ],
)
def test_bad_samples(source, inputs, message):
    with pytest.raises(SampleError, match=message):
        load_samples(source, inputs, optional=["w"])


def test_the_total_size_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_BYTES", 100)
    with pytest.raises(SampleError, match="Sample 4 would take the samples to 120 bytes"):
        load_samples(itertools.repeat(STACK[0]), IMAGE)


ODD = [spec("a", ("n", 3, None)), spec("b:0", (-1, 4)), spec("c, d", ())]


@pytest.mark.parametrize(
    "shapes",
    [
        "a:1x3x224,'b:0':1x4,'c, d':scalar",
        "a:1x3x224,b:0:1x4,c, d:scalar",
        "a:[1,3,224] b:0:[1, 4] c, d:[]",
        ["a:[1,3,224]", '"b:0":1x4', "c*:[]"],
        {"a": [1, 3, 224], "b:0": np.array([1, 4]), "c, d": ()},
    ],
)
def test_shape_spellings(shapes):
    assert parse_shapes(shapes, ODD) == {"a": (1, 3, 224), "b:0": (1, 4), "c, d": ()}


def test_the_name_of_an_only_input_may_be_left_out():
    assert parse_shapes("1x2x3", IMAGE) == {"x": (1, 2, 3)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("", "Cannot read"),
        ("a:1x3x", "Cannot read"),
        ("a:-1x3x2", "Cannot read"),
        ("a:[1,3,n]", "Cannot read"),
        ("1x3x2", "Cannot read"),
        ("z:1", "inputs are 'a', 'b:0'"),
        ("a:1x4x2", r"the model takes \(n, 3, \?\)"),
        ("a:1x3x2,a:2x3x2", "Keep one"),
        ({"a": (1.5, 3, 2)}, "whole numbers"),
        ({"a": (-1, 3, 2)}, "whole numbers"),
        ((1, 3, 2), "name no input"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(SampleError, match=message):
        parse_shapes(shapes, ODD)


def test_the_profile_follows_the_samples():
    samples = load_samples([text(2, 4), text(1, 9), text(2, 4), text(2, 9)], TEXT)
    assert samples.profile == dict.fromkeys(["ids", "mask"], ShapeRange((1, 4), (2, 4), (2, 9)))
    assert samples.warnings == ()


def test_a_partial_profile_spreads_by_symbol_and_is_filled_in():
    samples = load_samples([text(1, 4), text(2, 8)], TEXT, max_shapes={"ids": (4, 16)})
    assert samples.profile["mask"] == ShapeRange((1, 4), (2, 8), (4, 16))
    samples = load_samples(text(1, 4), TEXT, opt_shapes={"ids": (2, 2)})
    assert samples.profile["mask"] == ShapeRange((1, 2), (2, 2), (2, 4))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"max_shapes": {"mask": (1, 3)}}, "outside the profile.*Widen --max-shapes"),
        ({"min_shapes": {"ids": (2, 1)}}, "outside the profile.*Widen --min-shapes"),
        ({"min_shapes": {"ids": (1, 9)}, "max_shapes": {"mask": (1, 8)}}, "min <= opt <= max"),
        ({"max_shapes": {"ids": (1, 9), "mask": (1, 8)}}, "Make them equal"),
    ],
)
def test_bad_profiles(bounds, message):
    with pytest.raises(SampleError, match=message):
        load_samples(text(1, 4), TEXT, **bounds)


def test_synthetic_text_is_valid_and_seeded():
    inputs = [*TEXT, spec("token_type_ids", ("batch", "seq"), np.int32, 2)]
    samples = load_samples(None, inputs)
    assert samples.synthetic
    assert len(samples.warnings) == 1
    assert samples.digest == load_samples(None, inputs).digest
    for item, kept in zip(samples.items, (32, 28, 24, 20), strict=True):
        assert 0 <= item["ids"].min() < 50 < item["ids"].max() < 100
        assert item["mask"].tolist() == [[1] * kept + [0] * (32 - kept)]
        np.testing.assert_array_equal(item["token_type_ids"], np.zeros((1, 32), np.int32), strict=True)


def test_synthetic_data_covers_the_profile():
    shapes = ShapeRange((1, 1), (2, 8), (4, 16))
    samples = load_samples(
        None,
        TEXT,
        min_shapes={"ids": shapes.min},
        opt_shapes={"ids": shapes.opt},
        max_shapes={"ids": shapes.max},
    )
    assert samples.profile["mask"] == shapes
    assert {item["mask"].shape for item in samples.items} == {shapes.min, shapes.opt, shapes.max}
    assert all(item["mask"][:, 0].all() for item in samples.items)
    assert load_samples(None, TEXT, max_shapes={"ids": (2, 8)}).profile["ids"].max == (2, 8)
    assert load_samples(None, TEXT, min_shapes={"ids": (2, 64)}).profile["ids"].min == (2, 64)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        (("batch_size", "num_channels", "height", "width"), (1, 3, 224, 224)),
        ((None, None, None, None), (1, 3, 224, 224)),
        (("s0", "s1", "s2", 3), (1, 224, 224, 3)),
        ((3, "s0", "s1"), (3, 224, 224)),
        (("batch", 8, "past_sequence_length", 4), (1, 8, 32, 4)),
        (("past_sequence_length", "sequence_length", "past_sequence_length + 1"), (32, 32, 64)),
        (("batch", "num_samples"), (1, 16000)),
        ((), ()),
    ],
)
def test_synthetic_sizes(declared, shape):
    array = load_samples(None, [spec("x", declared)]).items[0]["x"]
    assert (array.shape, array.dtype) == (shape, np.float32)


def test_a_model_without_inputs_has_one_empty_sample():
    samples = load_samples(None, [])
    assert (samples.items, samples.warnings) == (({},), ())
