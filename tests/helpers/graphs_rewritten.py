"""The blocks that rewrites act on, in their usual spellings, and the checks that every rewrite must pass."""

import warnings
from collections import Counter

import numpy as np
import onnx

from precbisect import Plan
from precbisect.api.arguments import load_planned
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.backend import RTX, installed_modules
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from tests.helpers.graphs import FLOAT, INT64, Builder, normal
from tests.helpers.searching import holds

WIDTH = 32
LOWEST = float(np.finfo(np.float32).min)


class Net(Builder):
    """`g.Add(a, b)` adds a node, which is named after its op unless `name` is given."""

    def __init__(self, opset=17, seed=0, name="graph"):
        super().__init__(name)
        self.opset, self.rng, self._counts = opset, np.random.default_rng(seed), Counter()

    def __getattr__(self, op_type):
        def add(*inputs, name=None, **attributes):
            self._counts[op_type] += 1
            as_input = 13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18
            if "axes" in attributes and self.opset >= as_input:
                inputs = (*inputs, attributes.pop("axes"))
            name = name or f"{self.name}/{op_type}{self._counts[op_type]}"
            return self.op(op_type, name, *inputs, **attributes)

        return add

    def weight(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def dense(self, x, scale=1.0, **options):
        return self.MatMul(x, self.weight(WIDTH, WIDTH, scale=scale / WIDTH**0.5), **options)

    def done(self, *outputs, **options):
        """The outputs get their shapes by inference, since the checker insists on some."""
        model = self.model(*outputs, opset=self.opset, **options)
        model.graph.ClearField("output")
        inferred = onnx.shape_inference.infer_shapes(model).graph
        known = {info.name: info for info in (*inferred.input, *inferred.value_info)}
        model.graph.output.extend(
            known[each] if isinstance(each, str) else self.graph(each).output[0] for each in outputs
        )
        return model


def rms(g, x, epsilon=1e-6):
    return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), axes=[-1]), epsilon)))


def _affine(g, y, gain, bias):
    y = y if gain is None else g.Mul(y, gain)
    return y if bias is None else g.Add(y, bias)


def torch_norm(g, x, gain=None, bias=None, axes=(-1,), epsilon=1e-5):
    centred = g.Sub(x, g.ReduceMean(x, axes=axes))
    root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=axes), epsilon))
    return _affine(g, g.Div(centred, root), gain, bias)


def cast_norm(g, x, gain=None, bias=None):
    """As from a module that computes in FP32 whatever it is given."""
    return g.Cast(torch_norm(g, g.Cast(x, to=FLOAT), gain, bias), to=FLOAT)


def keras_norm(g, x, gain=None, bias=None, mean_of=None):
    mean_of = mean_of or (lambda values: g.ReduceMean(values, axes=[-1]))
    mean = mean_of(x)
    centred = g.Sub(x, g.Identity(mean))
    inverse = g.Reciprocal(g.Sqrt(g.Add(mean_of(g.Mul(centred, centred)), 1e-3)))
    factor = _affine(g, inverse, gain, None)
    offset = g.Mul(g.Neg(mean), factor) if bias is None else g.Sub(bias, g.Mul(mean, factor))
    return g.Add(g.Mul(x, factor), offset)


def pooled_norm(g, x, gain=None, bias=None):
    """tf2onnx's spelling for three axes."""
    return keras_norm(g, x, gain, bias, g.GlobalAveragePool)


def flax_norm(g, x, gain=None, bias=None):
    mean = g.ReduceMean(x, axes=[-1])
    variance = g.Max(0.0, g.Sub(g.ReduceMean(g.Mul(x, x), axes=[-1]), g.Mul(mean, mean)))
    factor = _affine(g, g.Div(1.0, g.Sqrt(g.Add(variance, 1e-6))), gain, None)
    return _affine(g, g.Mul(g.Sub(x, mean), factor), None, bias)


SPELLINGS = (torch_norm, cast_norm, keras_norm, pooled_norm, flax_norm)


def _keep(g, keep):
    return g.Cast(keep, to=FLOAT)


def _hidden(g, keep):
    return g.Not(g.Cast(keep, to=onnx.TensorProto.BOOL))


def _filled(g, keep, value=LOWEST):
    return g.ConstantOfShape(g.Shape(keep), value=onnx.numpy_helper.from_array(np.float32([value])))


def _causal(value, length=8):
    return np.triu(np.full((length, length), value, np.float32), 1)


def _inverted_fill(g, keep):
    inverted = g.Sub(1.0, _keep(g, keep))
    return g.Where(g.Cast(inverted, to=onnx.TensorProto.BOOL), LOWEST, inverted)


def _product(g, keep, value=LOWEST):
    return g.Mul(g.Sub(1.0, _keep(g, keep)), value)


# Each takes eight scores to a row, and an integer tensor that is 0 where they are taken out.
MASKS = {
    "product": lambda g, s, keep: g.Add(s, _product(g, keep)),
    "billion": lambda g, s, keep: g.Add(s, _product(g, keep, -1e9)),
    "negative gate": lambda g, s, keep: g.Add(s, g.Mul(g.Sub(_keep(g, keep), 1.0), 1e30)),
    "subtracted": lambda g, s, keep: g.Sub(s, _product(g, keep, 1e30)),
    "where": lambda g, s, keep: g.Where(_hidden(g, keep), LOWEST, s),
    "added where": lambda g, s, keep: g.Add(s, g.Where(_hidden(g, keep), LOWEST, 0.0)),
    "inverted fill": lambda g, s, keep: g.Add(s, _inverted_fill(g, keep)),
    "filled": lambda g, s, keep: g.Add(s, g.Where(_hidden(g, keep), _filled(g, keep), 0.0)),
    "filled product": lambda g, s, keep: g.Add(s, g.Mul(_filled(g, keep), g.Sub(1.0, _keep(g, keep)))),
    "with a bias": lambda g, s, keep: g.Add(s, g.Add(g.weight(8, 8), _product(g, keep))),
    "scaled afterwards": lambda g, s, keep: g.Mul(g.Where(_hidden(g, keep), LOWEST, s), 0.125),
    "causal where": lambda g, s, keep: g.Add(s, g.Where(_hidden(g, keep), LOWEST, _causal(LOWEST))),
    "assigned": lambda g, s, keep: g.Add(
        s, g.ScatterND(np.zeros((2, 1, 1, 8)), [[0], [1]], _product(g, keep))
    ),
    "doubled and floored": lambda g, s, keep: g.Max(
        g.Add(g.Add(s, _causal(LOWEST)), _product(g, keep)), LOWEST
    ),
}
# In FP32 these give a fully masked row unequal weights.
UNEVEN_MASKS = {
    "doubled": lambda g, s, keep: g.Add(g.Add(s, _causal(LOWEST)), _product(g, keep)),
    "two sizes": lambda g, s, keep: g.Where(_causal(1) > 0, -1e20, g.Where(_hidden(g, keep), -1e10, s)),
    "beside infinity": lambda g, s, keep: g.Where(_causal(1) > 0, -np.inf, g.Add(s, _product(g, keep))),
    "too small": lambda g, s, keep: g.Add(s, _product(g, keep, -1e5)),
    "scaled away": lambda g, s, keep: g.Add(s, g.Mul(g.Where(_hidden(g, keep), -1e9, 0.0), 1e-4)),
    "bonus": lambda g, s, keep: g.Add(s, _product(g, keep, 1e12)),
    "negated": lambda g, s, keep: g.Sub(s, g.Where(_hidden(g, keep), -1e12, 0.0)),
}


def padding(masked_row=False):
    keep = np.ones((2, 1, 1, 8), np.int64)
    keep[0, ..., 6:] = 0
    keep[1] = not masked_row
    return keep


def attention(g, score=None, mask=None, offset=300.0, keys=8, kv_heads=2, **softmax):
    """Two heads on the inputs q, k and v. The keys share `offset`. Returns the result and the scores."""
    q = g.input("q", [2, 2, 8, 16])
    k, v = (g.input(name, [2, kv_heads, keys, 16]) for name in "kv")
    k = g.Add(k, g.weight(16, scale=offset))
    scores = (score or scaled_after)(g, g.Add(q, g.weight(16, scale=offset / 300)), k)
    masked = mask(g, scores, g.input("keep", [2, 1, 1, keys], INT64)) if mask else scores
    return g.MatMul(g.Softmax(masked, name="softmax", **{"axis": 3, **softmax}), v), scores


def product(g, q, k):
    return g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]), name="scores")


def scaled_after(g, q, k):
    return g.Div(product(g, q, k), 4.0)


def feed(model, seed=0, scale=1.0, length=8, **given):
    """Normal values for each float input. A symbolic axis gets `length`."""
    sample = {}
    for at, info in enumerate(model.graph.input):
        shape = [dim.dim_value or length for dim in info.type.tensor_type.shape.dim]
        sample[info.name] = normal(*shape, seed=100 * seed + at, scale=scale)
    return {name: given.get(name, values) for name, values in sample.items()}


def assert_same_in_fp32(authored, rewritten, sample, tolerance=1e-4):
    expected, got = (Interpreter(model).run(sample, None) for model in (authored, rewritten))
    for name, values in expected.items():
        assert np.isfinite(values).all()
        np.testing.assert_allclose(got[name], values, atol=tolerance * np.abs(values).max(), rtol=0)
    for end in ("input", "output"):
        assert getattr(rewritten.proto.graph, end) == getattr(authored.proto.graph, end)
    onnx.checker.check_model(with_weights(rewritten.proto, rewritten.weights), full_check=True)


def assert_sound(model, result, unseen, folder, builds=False):
    """The rewritten model is exact, and its plan replays and holds on another sample."""
    authored, made = load_model(model), result._deliverables
    assert_same_in_fp32(authored, made.model, unseen)
    result.save_onnx(folder / "mixed.onnx")
    onnx.checker.check_model(folder / "mixed.onnx", full_check=True)
    result.plan.save(folder / "plan.json")
    plan = Plan.load(folder / "plan.json")
    replayed = load_planned(model, plan, False, None, None, True).candidate.assignment
    assert replayed.model(authored).proto == made.model.proto
    assert replayed.typing(authored).low_nodes == made.variant.typing.low_nodes
    assert holds(model, plan, unseen)
    if builds and RTX in installed_modules():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result.save_engine(folder / "model.engine")
        assert (folder / "model.engine").stat().st_size


def shared_epsilon():
    """Two norms before an attention block share epsilons that are zero in FP16. One row is zero too."""
    g = Net()
    x, epsilon = g.input("x", [2, 16, WIDTH]), g.constant(np.linspace(1e-12, 2e-12, 16)[:, None])

    def normed(value):
        return g.Div(value, g.Sqrt(g.Add(g.ReduceMean(g.Mul(value, value), axes=[-1]), epsilon)))

    scores = g.MatMul(normed(g.dense(x)), g.Transpose(normed(g.dense(x)), perm=[0, 2, 1]))
    sample = {"x": normal(2, 16, WIDTH)}
    sample["x"][:, 3] = 0
    return g.done(g.MatMul(g.Softmax(g.Mul(scores, 0.1)), x)), sample
