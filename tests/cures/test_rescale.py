"""Large values are carried at a power of two of their size, in place of FP32 products and streams."""

import numpy as np
import pytest

from precbisect.graph.editing import RewriteNotApplicable
from precbisect.graph.load import load_model
from precbisect.graph.scaling import rescaled
from tests.helpers.graphs import BOOL, INT64
from tests.helpers.graphs_rewritten import (
    WIDTH,
    Net,
    assert_same_in_fp32,
    assert_sound,
    feed,
    rms,
    torch_norm,
)
from tests.helpers.plans import without_rewrites
from tests.helpers.searching import holds, in_fp32, kinds, search

LARGE = 4e4
ONES = np.ones(WIDTH)
ENDS = {
    "rms": rms,
    "split layer": lambda g, x: torch_norm(g, x, ONES, ONES),
    "layer": lambda g, x: g.LayerNormalization(x, ONES, ONES),
    "l2": lambda g, x: g.Div(x, g.Max(g.ReduceL2(x, axes=[-1]), 1e-6)),
}
BRANCHES = {
    "matmul": lambda g, x: g.dense(x, LARGE),
    "biased": lambda g, x: g.Add(g.dense(x, LARGE), g.weight(WIDTH, scale=LARGE)),
    "gemm": lambda g, x: g.Gemm(
        x, g.weight(WIDTH, WIDTH, scale=LARGE / 8), g.weight(WIDTH, scale=LARGE), transB=1
    ),
    "gated": lambda g, x: g.dense(g.Mul(g.Relu(g.dense(x, 200)), g.dense(x, 200)), 2),
}


def stream(g, x, branch=BRANCHES["matmul"], end=rms, blocks=2):
    for block in range(blocks):
        x = g.Add(x, branch(g, end(g, x)), name=f"stream{block}")
    return x


def assert_rescaled(model, sample, unseen, folder, builds=False):
    result = search(model, sample)
    assert "rescale" in kinds(result)
    left = in_fp32(result)
    assert not [n for n, op in left.items() if op in ("MatMul", "Gemm", "Conv") or n.startswith("stream")]
    assert_sound(model, result, unseen, folder, builds)
    assert holds(model, without_rewrites(result.plan), sample)
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("branch", "end"), [(b, "rms") for b in BRANCHES] + [("biased", e) for e in ENDS][1:]
)
def test_a_stream_leaves_fp32(branch, end, tmp_path):
    g = Net()
    model = g.done(ENDS[end](g, stream(g, g.input("x", [8, WIDTH]), BRANCHES[branch], ENDS[end])))
    assert_rescaled(model, feed(model), feed(model, 1), tmp_path, builds=branch == "biased")


@pytest.mark.slow
@pytest.mark.parametrize("end", ENDS)
def test_a_zero_row_that_no_sample_had_is_not_nan(end, tmp_path):
    g = Net()
    x = g.input("x", [8, WIDTH])
    model = g.done(ENDS[end](g, g.Add(x, g.dense(x, LARGE), name="stream")))
    unseen = feed(model, 1)
    unseen["x"][3] = 0
    assert_rescaled(model, feed(model), unseen, tmp_path)


@pytest.mark.slow
def test_an_embedding_that_is_tied_to_the_head_keeps_its_size_there(tmp_path):
    g = Net()
    table = g.constant(g.weight(50, WIDTH, scale=100))
    x = stream(g, g.Gather(table, g.input("ids", [8], INT64)))
    model = g.done(g.Gemm(rms(g, x), table, transB=1))
    assert_rescaled(model, {"ids": np.arange(8)}, {"ids": np.arange(8) + 20}, tmp_path)


@pytest.mark.slow
def test_large_inputs_and_outputs_keep_their_size(tmp_path):
    g = Net()
    model = g.done(stream(g, g.Reshape(g.input("x", [8 * WIDTH]), [8, WIDTH])))
    assert_rescaled(model, feed(model, scale=1e5), feed(model, 1, scale=1e5), tmp_path, builds=True)


@pytest.mark.slow
def test_readers_that_need_the_true_value_get_it(tmp_path):
    g, then, otherwise = Net(), Net(name="then"), Net(name="else")
    x = stream(g, g.input("x", [8, WIDTH]))
    branches = {"then_branch": then.graph(then.Neg(x)), "else_branch": otherwise.graph(otherwise.Abs(x))}
    captured = g.If(g.input("flag", [], BOOL), **branches)
    model = g.done(rms(g, x), g.Tanh(g.Mul(x, 1e-4)), g.Softsign(x), captured)
    sample, unseen = (feed(model, seed, flag=np.array(True)) for seed in (0, 1))
    assert_rescaled(model, sample, unseen, tmp_path)


def group_norm(g, x, spelling):
    if spelling == "instance":
        return g.InstanceNormalization(x, np.ones(8), np.zeros(8))
    if spelling == "group":
        return g.GroupNormalization(x, np.ones(8), np.zeros(8), num_groups=2)
    normed = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), np.ones(2), np.zeros(2))
    return g.Add(g.Mul(g.Reshape(normed, g.Shape(x)), g.weight(8, 1, 1)), g.weight(8, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["instance", "group", "torch"])
def test_a_decoder_of_convolutions(spelling, tmp_path):
    g = Net(21 if spelling == "group" else 17)

    def conv(x, scale):
        return g.Conv(x, g.weight(8, 8, 3, 3, scale=scale / 8), g.weight(8, scale=scale / 8), pads=[1] * 4)

    def activated(x):
        x = group_norm(g, x, spelling)
        return g.Mul(x, g.Sigmoid(x))

    x = conv(g.input("x", [1, 8, 4, 4]), 1)
    for block in range(2):
        x = g.Add(x, conv(activated(x), LARGE), name=f"stream{block}")
        x = conv(g.Resize(x, "", [1.0, 1, 2, 2]), 2)
    model = g.done((conv(activated(x), 1), [1, 8, 16, 16]))
    assert_rescaled(model, feed(model), feed(model, 1), tmp_path, builds=True)


def test_a_region_whose_small_values_would_vanish_stays_in_fp32():
    g = Net()
    x = g.input("x", [8, WIDTH])
    model = g.done(rms(g, g.Add(x, g.dense(x, 3e3), name="stream"), epsilon=1e-20))
    sample = feed(model)
    sample["x"] *= np.float32([[4e3], *[[1e-7]] * 7])
    result = search(model, sample)
    assert "stream" in in_fp32(result)
    assert not kinds(result)


@pytest.mark.slow
def test_such_a_region_does_not_take_the_others_with_it(tmp_path):
    g = Net()
    x, y = (g.input(name, [8, WIDTH]) for name in "xy")
    model = g.done(rms(g, g.Add(x, g.dense(x, 3e3), name="faint"), epsilon=1e-20), rms(g, stream(g, y)))
    sample = feed(model)
    sample["x"] *= np.float32([[4e3], *[[1e-7]] * 7])
    result = search(model, sample)
    assert {"faint", "stream0", "stream1"} & in_fp32(result).keys() == {"faint"}
    assert_sound(model, result, sample, tmp_path)


def test_a_node_that_the_user_forces_stays_in_fp32():
    g = Net()
    model = g.done(rms(g, stream(g, g.input("x", [8, WIDTH]))))
    result = search(model, feed(model), force_fp32=["stream1"])
    assert {"stream0", "stream1"} & in_fp32(result).keys() == {"stream1"}


@pytest.mark.slow
def test_a_long_chain_before_the_stream_is_not_followed_to_its_end():
    g = Net()
    x = far = g.input("x", [8, WIDTH])
    far = g.dense(far)
    for _ in range(600):
        far = g.Transpose(far)
    model = g.done(rms(g, g.Add(far, g.dense(x, LARGE))))
    assert kinds(search(model, feed(model))) == ["rescale"]


def test_a_gemm_keeps_its_factors():
    g = Net()
    x = g.input("x", [8, WIDTH])
    source = g.done(g.Gemm(x, g.weight(4, WIDTH), g.weight(4), name="gemm", alpha=1.5, beta=9.0, transB=1))
    model = load_model(source)
    assert_same_in_fp32(model, rescaled(model, {"gemm": 5}), feed(source), tolerance=0)


def test_a_cast_takes_no_scale_from_the_tensor_whose_type_it_copies():
    g = Net()
    x = g.Neg(g.input("x", [8]), name="neg")
    model = load_model(g.done(g.CastLike(np.arange(8), x, name="like")))
    assert_same_in_fp32(model, rescaled(model, {"neg": 3}), {"x": np.ones(8, np.float32)})
    with pytest.raises(RewriteNotApplicable, match="'like' cannot be carried"):
        rescaled(model, {"neg": 3, "like": 3})


@pytest.mark.parametrize("exponents", [{"tanh": 1}, {"neg": 5000}, {"gone": 1}, {"huge": -9}])
def test_exponents_that_cannot_work_are_refused(exponents):
    g = Net()
    model = load_model(
        g.done(
            g.Add(
                g.Tanh(g.Neg(g.input("x", [8]), name="neg"), name="tanh"),
                g.constant(1e37, "huge"),
                name="huge",
            )
        )
    )
    with pytest.raises(RewriteNotApplicable, match=f"'{min(exponents)}'"):
        rescaled(model, exponents)
