"""A rewrite that was made on tame samples equals its source on other shapes, masks and values."""

from collections import Counter

import numpy as np
import pytest
from onnx import helper

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.cures import Barrier, CentreKeys, ClampMasks, FuseNorms, Rescale
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.editing import RewriteNotApplicable
from tests.helpers.graphs import BOOL, FLOAT, INT64
from tests.helpers.graphs_rewritten import LOWEST, SPELLINGS, WIDTH, Net, rms
from tests.helpers.searching import surveyed

pytestmark = pytest.mark.slow

SEEDS = 60
KINDS = (FuseNorms, CentreKeys, ClampMasks, Rescale, Barrier)
SAMPLED = {"batch": 2, "queries": 4, "keys": 8, "width": WIDTH}


class RandomModel:
    """A norm, an attention block and a large stream side by side, annotated with the sample's sizes."""

    def __init__(self, seed):
        self.g = g = Net([11, 13, 14, 17, 18][seed % 5], seed)
        self.shapes, self.is_cache = {}, self.pick([False, True])
        self.mask_type = self.pick([None, BOOL, INT64, FLOAT])
        self.model = g.done(self.norm(), self.attention(), self.stream())
        for node in (node for node in g.nodes if node.name == "scaled"):
            sizes = [SAMPLED.get(axis, axis) for axis in self.shapes["x"]]
            self.model.graph.value_info.append(helper.make_tensor_value_info(node.output[0], FLOAT, sizes))

    def pick(self, choices):
        return choices[self.g.rng.integers(len(choices))]

    def input(self, name, shape, dtype=FLOAT):
        self.shapes[name] = shape
        return self.g.input(name, shape, dtype)

    def norm(self):
        g, width = self.g, self.pick([WIDTH, WIDTH, "width"])
        gains = [None, g.weight(), *[g.weight(WIDTH)] * (width == WIDTH)]
        x = g.Mul(self.input("x", ["batch", "queries", width]), 3.0, name="scaled")
        return self.pick(SPELLINGS)(g, x, self.pick(gains), self.pick(gains))

    def attention(self):
        g, self.common = self.g, self.g.weight(WIDTH, scale=5)
        q = g.Add(g.dense(self.input("q", ["batch", "queries", WIDTH]), 0.1), g.weight(WIDTH, scale=0.3))
        k = self.input("k", ["batch", "keys", WIDTH])
        k = self.pick([str, lambda k: g.Mul(k, 0.5)])(k) if self.is_cache else g.Add(g.dense(k), self.common)
        scores = g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))
        if self.mask_type:
            keep = self.input("keep", ["batch", 1, "keys"], self.mask_type)
            if self.pick([False, False, True]):
                scores = g.Where(g.Cast(keep, to=BOOL), scores, LOWEST)
            else:
                scores = g.Add(scores, g.Mul(g.Sub(1.0, g.Cast(keep, to=FLOAT)), LOWEST))
        return g.MatMul(g.Softmax(scores, axis=2), self.input("v", ["batch", "keys", WIDTH]))

    def stream(self):
        g, x = self.g, self.input("z", ["batch", "queries", WIDTH])
        return rms(g, g.Add(x, g.dense(x, 4e4, name="branch")), self.pick([1e-6, 1e8]))

    def sample(self, sizes, is_tame):
        rng, sample = self.g.rng, {}
        for name, shape in self.shapes.items():
            scale = 1 if is_tame else self.pick([0.1, 1, 4])
            sample[name] = self.g.weight(*(sizes.get(axis, axis) for axis in shape), scale=scale)
        sample["k"] += self.common * self.is_cache
        if self.mask_type:
            shape = sample["keep"].shape
            keep = np.ones(shape) if is_tame else rng.random(shape) < self.pick([0, 0.5, 0.9])
            if not is_tame and self.mask_type == FLOAT:
                keep = keep * rng.uniform(0.1, 1, shape)
            sample["keep"] = keep.astype(helper.tensor_dtype_to_np_dtype(self.mask_type))
            if self.is_cache:
                sample["k"][keep[:, 0] == 0] = self.pick([0, 1e9])
        return sample

    def unseen(self):
        return self.sample({axis: self.pick([3, 5, 20]) for axis in SAMPLED}, is_tame=False)


def offers(kind, model, stats):
    """With every node to blame, each kind offers all that it can."""
    findings = {name: Finding(name, Fault.OVERFLOW) for name in stats.model.pinnable}
    if kind is Barrier:
        findings = {"branch": Finding("branch", Fault.BUILDER)}
    try:
        found = kind.offer(model, stats, findings)
        return [each for each in found if isinstance(each, kind)]
    except RewriteNotApplicable:
        return []


def test_each_rewrite_equals_its_source_on_inputs_unlike_the_samples():
    applied = Counter()
    for seed in range(SEEDS):
        made = RandomModel(seed)
        stats = surveyed(made.model, made.sample(SAMPLED, is_tame=True))
        model = stats.model
        for kind in KINDS:
            if found := offers(kind, model, stats):
                model = made.pick(found).apply(model)
                applied[kind] += 1
        rewritten = Interpreter(model)
        for unseen in (made.unseen() for _ in range(4)):
            got = rewritten.run(unseen, None)
            for name, values in stats.interpreter.run(unseen, None).items():
                assert np.isfinite(values).all()
                limit = 1e-3 * np.abs(values).max()
                np.testing.assert_allclose(got[name], values, atol=limit, rtol=0, err_msg=f"seed {seed}")
    assert min(applied[kind] for kind in KINDS) >= 10, applied
