"""Models whose samples pass in plain FP16, and whose later inputs do not. Each kind has several spellings."""

from typing import NamedTuple

import numpy as np

from tests.helpers.graphs import BOOL, FLOAT, INT64, normal, rms_norm
from tests.helpers.graphs_rewritten import WIDTH, Net, rms

LATER_FAULTS = {}


class LaterFault(NamedTuple):
    model: object
    samples: list
    later: list
    # The kind of edge sample that stands for the later inputs.
    kind: str


def later_fault(make):
    LATER_FAULTS[make.__name__] = make
    return make


def feeds(*shape, count=4, first=0, **fixed):
    return [{"x": normal(*shape, seed=first + at), **fixed} for at in range(count)]


def mlp(g, x):
    return g.dense(g.Relu(g.dense(x)), 1.4)


def with_zero_rows(guarded):
    g = Net()
    model, later = g.done(guarded(g, mlp(g, g.input("x", [8, WIDTH])))), feeds(8, WIDTH, first=10)
    for sample in later:
        sample["x"][2] = 0
    return LaterFault(model, feeds(8, WIDTH), later, "zeros")


def energy(g, x):
    return g.ReduceSum(g.Mul(x, x), axes=[-1])


@later_fault
def inverse_root():
    return with_zero_rows(lambda g, h: g.Mul(h, g.Pow(g.Add(energy(g, h), 1e-12), -0.5)))


@later_fault
def inverse_of_an_epsilon_that_fp16_holds():
    return with_zero_rows(lambda g, h: g.Mul(h, g.Reciprocal(g.Add(g.ReduceL1(h, axes=[-1]), 1e-6))))


@later_fault
def guard_by_where():
    def guarded(g, h):
        size = g.Sqrt(energy(g, h))
        return g.Div(h, g.Where(g.Greater(size, 1e-9), size, 1e-9))

    return with_zero_rows(guarded)


@later_fault
def entropy():
    def guarded(g, h):
        power = g.Mul(h, h)
        return g.Mul(power, g.Log(g.Max(power, 1e-20)))

    return with_zero_rows(guarded)


@later_fault
def epsilon_far_from_its_division():
    def guarded(g, h):
        size = g.Add(energy(g, h), 1e-10)
        for _ in range(3):
            size = g.Relu(g.Mul(size, 1.5))
        return g.Div(h, g.Sqrt(size))

    return with_zero_rows(guarded)


@later_fault
def empty_by_length():
    g = Net()
    x, length = g.input("x", [3, 10, WIDTH]), g.Reshape(g.input("n", [3], INT64), [3, 1, 1])
    shown = g.Cast(g.Less(np.arange(10)[:, None], length), to=FLOAT)
    total, count = (g.ReduceSum(v, axes=[1], keepdims=0) for v in (g.Mul(mlp(g, x), shown), shown))
    model = g.done(g.Div(total, g.Relu(g.Add(count, 1e-13))))
    samples, later = (feeds(3, 10, WIDTH, n=np.array(n)) for n in ([10, 6, 2], [4, 0, 9]))
    return LaterFault(model, samples, later, "masks")


@later_fault
def empty_by_padding_id():
    g = Net()
    ids = g.input("ids", [3, 6], INT64)
    shown = g.Unsqueeze(g.Cast(g.Not(g.Equal(ids, np.array(0))), to=FLOAT), axes=[2])
    rows = g.Mul(g.Gather(g.weight(100, WIDTH), ids), shown)
    total, count = (g.ReduceSum(v, axes=[1], keepdims=0) for v in (rows, shown))
    model = g.done(g.Div(total, g.Relu(g.Add(count, 1e-9))))
    samples = [{"ids": g.rng.integers(1, 100, (3, 6)) * (np.arange(6) < [[6], [3], [1]])} for _ in range(4)]
    return LaterFault(model, samples, [{"ids": samples[0]["ids"] * [[1], [0], [1]]}], "masks")


@later_fault
def padding_marked_true():
    g = Net()
    x, padding = g.input("x", [3, 10, WIDTH]), g.input("padding", [3, 10], BOOL)
    weights = g.Where(g.Unsqueeze(padding, axes=[2]), 0.0, g.Sigmoid(x))
    total, count = (g.ReduceSum(v, axes=[1], keepdims=0) for v in (g.Mul(mlp(g, x), weights), weights))
    model = g.done(g.Div(total, g.Relu(g.Add(count, 1e-9))))
    samples, later = (
        feeds(3, 10, WIDTH, padding=np.arange(10) >= n) for n in ([[10], [4], [2]], [[0], [4], [2]])
    )
    return LaterFault(model, samples, later, "masks")


def with_rare_row(change):
    g = Net()
    table = g.weight(5000, WIDTH)
    table[4321] = change(table[4321])
    model = g.done(g.dense(rms(g, g.Gather(table, g.input("ids", [2, 8], INT64)), 1e-12)))
    samples = [{"ids": g.rng.integers(500, size=(2, 8))} for _ in range(4)]
    return LaterFault(
        model, samples, [{"ids": np.where(np.arange(8) == 5, 4321, samples[0]["ids"])}], "tables"
    )


@later_fault
def loud_row():
    return with_rare_row(lambda row: 150 * row)


@later_fault
def faint_row():
    return with_rare_row(lambda row: 1e-4 * row)


@later_fault
def a_table_for_each_column():
    g = Net()
    ids, tables = g.input("ids", [4, 2], INT64), [g.weight(10, WIDTH), g.weight(3000, WIDTH)]
    tables[1][2500, 1] = 700
    rows = [g.Gather(table, g.Gather(ids, np.array(at), axis=1)) for at, table in enumerate(tables)]
    samples = [{"ids": g.rng.integers(10, size=(4, 2))} for _ in range(4)]
    return LaterFault(g.done(rms(g, g.Add(*rows))), samples, [{"ids": np.array([[3, 2500]] * 4)}], "tables")


@later_fault
def rotary_by_product():
    g = Net()
    position = g.Cast(g.Unsqueeze(g.input("position", [8], INT64), axes=[1]), to=FLOAT)
    angle = g.MatMul(position, 1e4 ** (-np.arange(WIDTH)[None] / WIDTH))
    model = g.done(g.Add(mlp(g, g.input("x", [8, WIDTH])), g.Sin(angle)))
    samples, later = (feeds(8, WIDTH, position=np.arange(8) + start) for start in (0, 3001))
    return LaterFault(model, samples, later, "positions")


@later_fault
def distances_from_an_offset():
    g = Net()
    places = g.Cast(g.Add(g.input("offset", [], INT64), np.arange(8)[:, None]), to=FLOAT)
    nearness = g.Softmax(g.Neg(g.Abs(g.Sub(places, g.Transpose(places)))))
    model = g.done(g.MatMul(nearness, mlp(g, g.input("x", [8, WIDTH]))))
    samples, later = (feeds(8, WIDTH, offset=np.array(start)) for start in (8, 9001))
    return LaterFault(model, samples, later, "positions")


@later_fault
def exponential_near_its_limit():
    g = Net()
    powers = g.Exp(g.dense(g.input("x", [4, WIDTH]), 1.5))
    model = g.done(g.dense(g.Div(powers, g.ReduceSum(powers, axes=[-1]))))
    return LaterFault(
        model, feeds(4, WIDTH), [{"x": 3 * each["x"]} for each in feeds(4, WIDTH, first=10)], "amplitudes"
    )


@later_fault
def sum_over_a_length():
    g = Net()
    x = g.input("x", ["batch", "length", WIDTH])
    model = g.done(g.Sqrt(g.ReduceSum(g.Pow(g.Mul(x, 5.0), 2.0), axes=[1, 2], keepdims=0)))
    return LaterFault(model, feeds(2, 12, WIDTH), feeds(3, 96, WIDTH, first=10), "shapes")


def with_loud_row(look_up, rare=4321):
    g = Net()
    table = g.weight(5000, WIDTH)
    table[4321] *= 150
    model = g.done(g.dense(rms(g, look_up(g, table, g.input("ids", [8, 2], INT64)))))
    samples = [{"ids": g.rng.integers(500, size=(8, 2))} for _ in range(4)]
    return LaterFault(model, samples, [{"ids": np.where([False, True], rare, samples[0]["ids"])}], "tables")


@later_fault
def hashed_ids():
    return with_loud_row(lambda g, table, ids: g.Gather(table, g.Mod(ids, np.array(5000))), 9321)


@later_fault
def a_part_of_the_table_for_each_field():
    return with_loud_row(lambda g, table, ids: g.Gather(table, g.Add(ids, [0, 3000])), 1321)


@later_fault
def computed_table():
    return with_loud_row(lambda g, table, ids: g.Gather(g.Mul(table, 1.1), ids))


@later_fault
def one_hot_ids():
    return with_loud_row(lambda g, table, ids: g.MatMul(g.OneHot(ids, np.array(5000), [0.0, 1.0]), table))


@later_fault
def seconds_as_floats():
    g = Net()
    angle = g.Mul(g.Unsqueeze(g.input("t", [8]), axes=[1]), 1e4 ** (-np.arange(WIDTH) / WIDTH))
    model = g.done(g.Mul(mlp(g, g.input("x", [8, WIDTH])), g.Cos(angle)))
    samples, later = (feeds(8, WIDTH, t=np.arange(8, dtype="f") / 2 + start) for start in (0, 4001))
    return LaterFault(model, samples, later, "positions")


def dense(g, name, x, to=WIDTH, gain=1.0):
    return g.op("MatMul", name, x, normal(WIDTH, to, seed=list(name.encode()), scale=gain / WIDTH**0.5))


def broken_head(g, x, to):
    return dense(g, "head", rms_norm(g, g.op("Mul", "loud", x, 500.0)), to, gain=2)


def draw(*shape, seeds=(1, 2), **fixed):
    return [{"x": normal(*shape, seed=seed), **fixed} for seed in seeds]
