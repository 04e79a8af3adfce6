"""No rewrite changes FP32 outputs. The search's own check is left out here, since it would hide a fault."""

from collections import Counter

import numpy as np
import pytest

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.cures import CentreKeys, ClampMasks, FuseNorms, Rescale, UnfuseNorms
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.editing import Editor, RewriteNotApplicable
from precbisect.graph.load import load_model
from precbisect.graph.patterns.mask import masks
from precbisect.graph.scaling import Rule, rescaled, rule_of, wanted_exponents
from tests.helpers.graphs import BOOL, FLOAT, INT64, normal
from tests.helpers.graphs_awkward import CASES
from tests.helpers.graphs_rewritten import (
    MASKS,
    SPELLINGS,
    UNEVEN_MASKS,
    WIDTH,
    Net,
    assert_same_in_fp32,
    feed,
    padding,
    rms,
    torch_norm,
)
from tests.helpers.searching import kinds, search, surveyed

SEEDS = 24
SHAPE = [2, 1, 8, WIDTH]
REWRITES = (FuseNorms, CentreKeys, ClampMasks, Rescale)
# Under these, FP32 keeps a few bits of a fully masked row's scores, and any other rounding changes them.
COARSENING_MASKS = {"too small", "scaled away", "billion"}


class RandomGraph:
    """Blocks on a stream. Any value on the way may also be an output, or have a further reader."""

    def __init__(self, seed):
        self.g = g = Net([11, 14, 17, 18][seed % 4], seed)
        self.keep, self.flag = g.input("keep", [2, 1, 1, 8], INT64), g.input("flag", [], BOOL)
        self.masks = set()
        self.shared = g.constant(g.weight(WIDTH, WIDTH, scale=0.2))
        x = g.input("x", SHAPE)
        for _ in range(3):
            x = g.Add(x, self.pick([self.attend, self.feed_forward])(self.norm(x)))
            x = self.pick(self.steps())(x)
        outputs = [self.norm(x)]
        # A mask itself may hold infinities.
        inner = [n.output[0] for n in g.nodes if n.op_type in ("MatMul", "ReduceMean", "Sub", "Sqrt", "Div")]
        outputs += [self.pick([str, g.Softsign, self.captured])(self.pick(inner)) for _ in range(seed % 3)]
        self.model = g.done(*dict.fromkeys(outputs))

    def pick(self, choices):
        return choices[self.g.rng.integers(len(choices))]

    def captured(self, x):
        bodies = [Net(name=f"body{len(self.g.nodes)}{side}") for side in "ab"]
        then, otherwise = (body.graph(body.Neg(x)) for body in bodies)
        return self.g.If(self.flag, then_branch=then, else_branch=otherwise)

    def steps(self):
        g = self.g
        return [
            str,
            lambda x: g.LeakyRelu(g.Identity(x)),
            lambda x: g.Clip(x, -3e4, 5e4),
            lambda x: g.Sub(x, g.ReduceMax(x, axes=[2])),
            lambda x: g.Mul(x, g.Sigmoid(g.Mul(x, 1e-5))),
            lambda x: g.Where(g.weight(WIDTH) > 1, 7e3, g.Div(x, 3.0)),
            lambda x: g.Slice(g.Pad(x, [0, 0, 1, 0, 0, 0, 0, 0], 2e3), [0], [8], [2]),
            lambda x: g.Sum(x, g.Sqrt(g.Mul(x, x)), g.weight(WIDTH, scale=1e3)),
            lambda x: g.Conv(x, g.weight(1, 1, 3, 3, scale=0.3), [5e3], pads=[1] * 4),
        ]

    def norm(self, x):
        g = self.g
        shapes = [(WIDTH,), (WIDTH,), (1, 1, WIDTH), (8, 1), (8, WIDTH), (), None]
        gain, bias = (None if (s := self.pick(shapes)) is None else 1 + g.weight(*s, scale=0.1) for _ in "ab")
        # So large that its place matters.
        epsilon = self.pick([1e-5, 0.3, 1e8])

        def near_miss():
            centred = g.Sub(x, g.ReduceMean(x, axes=[self.pick([-1, -1, 2])]))
            variance = g.ReduceMean(g.Mul(centred, centred), axes=[-1])
            roots = [
                lambda: g.Add(g.Sqrt(variance), epsilon),
                lambda: g.Sqrt(g.Add(g.Mul(variance, WIDTH / (WIDTH - 1)), epsilon)),
                lambda: g.Pow(g.Add(epsilon, variance), 0.5),
            ]
            return g.Div(centred, self.pick(roots)())

        norms = [
            near_miss,
            lambda: self.pick(SPELLINGS)(g, x, gain, bias),
            lambda: torch_norm(g, x, gain, bias, self.pick([[-1], [2], [2, 3], [0, 3]]), epsilon),
            lambda: rms(g, x, epsilon),
            lambda: g.InstanceNormalization(x, [1.5], [0.1], epsilon=epsilon),
        ]
        return self.pick(norms)()

    def feed_forward(self, x):
        g = self.g
        hidden = self.pick([g.Relu, g.Tanh, lambda h: g.Mul(h, g.dense(x))])(g.MatMul(x, self.shared))
        return g.Add(g.MatMul(g.dense(hidden, 3e4), self.shared), g.weight(WIDTH, scale=1e4))

    def attend(self, x):
        g = self.g
        q = g.Add(g.dense(x, 0.1), g.weight(WIDTH, scale=0.3))
        k = g.Add(g.dense(x, 0.3), g.weight(WIDTH, scale=5))
        scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        changes = [
            lambda s: g.Div(s, 2.0),
            lambda s: g.Mul(g.Cast(s, to=FLOAT), 1 + g.weight(8, 1, scale=0.1)),
            lambda s: g.Sub(g.weight(8, 8), s),
            lambda s: g.Mul(s, 1 + g.weight(8, scale=0.1)),
            lambda s: g.Mul(g.Tanh(g.Div(s, 9.0)), 9.0),
            lambda s: g.Transpose(s, perm=[0, 1, 3, 2]),
            lambda s: g.Max(s, -1.0),
        ]
        self.masks.add(name := self.pick([*MASKS, *UNEVEN_MASKS]))
        scores = (MASKS | UNEVEN_MASKS)[name](g, self.pick(changes[:3] + changes)(scores), self.keep)
        return g.dense(g.MatMul(g.Softmax(scores, axis=self.pick([3, 3, 3, 2])), x), 3e4)

    def sample(self, seed, is_padded=True):
        keep = padding(masked_row=seed > 0) | (not is_padded)
        return feed(self.model, seed, keep=keep, flag=np.array(True))

    def noise(self, model, sample):
        """How far FP32's own rounding moves the outputs. A norm of nearly equal values amplifies it."""
        run = Interpreter(model).run
        exact = run(sample, None)
        nudged = [
            run(sample | {"x": sample["x"] + normal(*SHAPE, seed=n, scale=1e-6)}, None) for n in range(3)
        ]
        sizes = {name: np.abs(values).max() or 1 for name, values in exact.items()}
        return max(np.abs(each[n] - exact[n]).max() / sizes[n] for each in nudged for n in exact)


@pytest.mark.slow
def test_what_is_offered_is_exact():
    applied = Counter()
    for seed in range(SEEDS):
        graph = RandomGraph(seed)
        stats = surveyed(graph.model, graph.sample(0))
        # With every node to blame, each kind offers all that it can.
        findings = {name: Finding(name, Fault.OVERFLOW) for name in stats.model.pinnable}
        model = stats.model
        for kind in REWRITES:
            rounds_anew = kind in (FuseNorms, CentreKeys)
            unseen = graph.sample(1, is_padded=not (rounds_anew and graph.masks & COARSENING_MASKS))
            for rewrite in (each for each in kind.offer(model, stats, findings) if isinstance(each, kind)):
                tolerance = 1e-4 + 10 * graph.noise(model, unseen) if rounds_anew else 1e-6
                assert_same_in_fp32(model, model := rewrite.apply(model), unseen, tolerance)
                applied[kind] += tolerance < 1e-3
    assert min(applied[kind] for kind in REWRITES) >= 6


@pytest.mark.slow
def test_any_fused_norm_can_be_unfused():
    applied = 0
    for seed in range(SEEDS):
        graph = RandomGraph(seed)
        stats = surveyed(graph.model, graph.sample(0))
        unseen = graph.sample(1, is_padded=not graph.masks & COARSENING_MASKS)
        for fusion in FuseNorms.offer(stats.model, stats, {}):
            unfused = UnfuseNorms(norms=fusion.norms, finding=fusion.finding).apply(fusion.apply(stats.model))
            tolerance = 1e-4 + 10 * graph.noise(stats.model, unseen)
            assert_same_in_fp32(stats.model, unfused, unseen, tolerance)
            applied += tolerance < 1e-3
    assert applied >= 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_exponents_are_exact(seed):
    graph = RandomGraph(seed)
    model = load_model(graph.model)
    assert_same_in_fp32(model, scaled_at_random(model, seed), graph.sample(1), tolerance=1e-5)


def scaled_at_random(model, seed):
    rng, exponents = np.random.default_rng(seed), {}
    # A mask has no room to grow in FP32.
    masking = {node.id for mask in masks(model) for n in mask.nodes for node in (n, *model.feeders(n))}
    for node in (node for node in model.graph.nodes if node.id not in masking):
        exponent = int(rng.integers(-6, 7))
        can_scale = wanted_exponents(model, node, exponent, [0] * len(node.inputs)) is not None
        if can_scale and rule_of(model, node) is not Rule.NONE:
            exponents[node.id] = exponent
    return rescaled(model, exponents)


@pytest.mark.parametrize("name", [name for name in CASES if name != "random_ops"])
def test_awkward_graphs_take_any_exponents(name):
    case = CASES[name]()
    model = load_model(case.model)
    expected, got = (Interpreter(each).run(case.sample, None) for each in (model, scaled_at_random(model, 0)))
    for output, values in expected.items():
        np.testing.assert_allclose(got[output], values, rtol=1e-5, atol=1e-6)


def test_a_rewritten_graph_that_cannot_run_is_dropped(monkeypatch):
    def break_shapes(self, model):
        editor = Editor(model)
        editor.replace(model.nodes[self.norms[0]], "Add", ["x", editor.constant("odd", np.ones(3))], ())
        return editor.finish()

    monkeypatch.setattr(FuseNorms, "apply", break_shapes)
    g = Net()
    model = g.done(torch_norm(g, g.input("x", SHAPE)))
    result = search(model, feed(model, scale=500))
    assert not kinds(result)
    assert "'fuse_norms' was dropped" in " ".join(str(result).split())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["offer", "apply"])
def test_a_rewrite_that_fails_costs_only_itself(method, monkeypatch):
    def fail(*_):
        raise RewriteNotApplicable("odd graph")

    monkeypatch.setattr(FuseNorms, method, fail)
    g = Net()
    x = g.input("x", SHAPE)
    model = g.done(torch_norm(g, g.Add(x, g.dense(x, 4e4))))
    result = search(model, feed(model))
    assert kinds(result) == ["rescale"]
    assert "'fuse_norms' was dropped: odd graph" in " ".join(str(result).split())
