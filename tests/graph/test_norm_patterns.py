"""Finding split-up norms."""

import pytest

from precbisect.graph.load import load_model
from precbisect.graph.patterns.norm import split_norms
from tests.helpers.faults import PARTS, layer_norm
from tests.helpers.graphs import FLOAT, Builder, normal, rms_norm


def mean_square(g, x):
    return g.op("Add", "shift", g.op("ReduceMean", "mean", g.op("Pow", "square", x, 2.0), axes=[-1]), 1e-6)


def by_reciprocal(g, x):
    root = g.op("Sqrt", "root", mean_square(g, g.op("Cast", "up", x, to=FLOAT)))
    return g.op("Mul", "scale", x, g.op("Div", "invert", 1.0, root))


def by_power(g, x):
    return g.op("Mul", "scale", g.op("Pow", "root", mean_square(g, x), -0.5), x)


def centred_twice(g, x):
    average = g.op("ReduceMean", "average", x, axes=[-1])
    root = g.op("Sqrt", "root", mean_square(g, g.op("Sub", "centre", x, average)))
    return g.op("Div", "scale", g.op("Sub", "again", x, average), root)


def with_gain_folded_in(g, x):
    root = g.op("Sqrt", "root", mean_square(g, x))
    return g.op("Mul", "scale", x, g.op("Mul", "gain", g.op("Reciprocal", "invert", root), normal(64)))


def l2_norm(g, x):
    root = g.op("Sqrt", "root", g.op("ReduceSum", "total", g.op("Mul", "square", x, x), [-1]))
    wide = g.op("Expand", "spread", g.op("Max", "floor", root, 1e-12), g.op("Shape", "shape", x))
    return g.op("Div", "scale", x, wide)


def distance(g, x):
    return g.op("Sqrt", "root", mean_square(g, x))


def scaling_something_else(g, x):
    return g.op("Div", "scale", g.op("Tanh", "other", x), distance(g, x))


def scaling_by_the_variance(g, x):
    return g.op("Mul", "scale", x, mean_square(g, x))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (layer_norm, " ".join(PARTS)),
        (rms_norm, "square mean shift root scale"),
        (by_reciprocal, "square mean shift root invert scale"),
        (by_power, "square mean shift root scale"),
        (centred_twice, "average centre square mean shift root again scale"),
        (with_gain_folded_in, "square mean shift root invert gain scale"),
        (l2_norm, "square total root floor scale"),
        (distance, None),
        (scaling_something_else, None),
        (scaling_by_the_variance, None),
    ],
)
def test_a_norm_reaches_from_its_mean_to_its_scaling(make, expected):
    g = Builder()
    normed = make(g, g.op("Neg", "before", g.input("x", [4, 64])))
    norms = split_norms(load_model(g.model(g.op("Mul", "after", normed, 2.0))))
    assert [norm.nodes for norm in norms] == ([set(expected.split())] if expected else [])
