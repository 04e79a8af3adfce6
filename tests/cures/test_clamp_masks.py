"""A fully masked row gets FP32's answer, though no sample had one."""

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype

from precbisect.cures.clamp_masks import ClampMasks
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.graph.load import load_model
from tests.helpers.graphs import BOOL, FLOAT, INT64
from tests.helpers.graphs_rewritten import (
    LOWEST,
    MASKS,
    UNEVEN_MASKS,
    Net,
    assert_sound,
    attention,
    feed,
    padding,
)
from tests.helpers.plans import without_rewrites
from tests.helpers.searching import holds, in_fp32, kinds, search, surveyed


def masked(mask):
    g = Net()
    model = g.done(attention(g, mask=mask, offset=0)[0])
    return model, feed(model, keep=padding()), feed(model, 1, keep=padding(masked_row=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_a_clamped_mask_needs_no_fp32_softmax(name, tmp_path):
    model, sample, unseen = masked(MASKS[name])
    result = search(model, sample)
    assert kinds(result) == ["clamp_masks"]
    assert "softmax" not in in_fp32(result)
    assert_sound(model, result, unseen, tmp_path, builds=name in ("product", "filled"))
    assert holds(model, without_rewrites(result.plan), sample, edges="none")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["product", "negative gate", "where", "filled"])
def test_samples_without_padding_are_enough(name):
    model, sample, unseen = masked(MASKS[name])
    sample["keep"][:] = 1
    result = search(model, sample)
    assert kinds(result) == ["clamp_masks"]
    assert holds(model, result.plan, unseen)


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_pins_alone_survive_it_too(name):
    model, sample, unseen = masked(MASKS[name])
    result = search(model, sample, rewrites=False)
    assert not kinds(result)
    assert holds(model, result.plan, unseen)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNEVEN_MASKS)
def test_masks_that_no_floor_can_stand_for_are_pinned(name):
    model, sample, unseen = masked(UNEVEN_MASKS[name])
    result = search(model, sample)
    assert not kinds(result)
    assert holds(model, result.plan, unseen)


# The type of the input, what makes the gate of it, and whether that can only be 0 or 1.
GATES = {
    "weights": (FLOAT, lambda g, keep: g.Sub(1.0, keep), False),
    "compared weights": (FLOAT, lambda g, keep: g.Cast(g.Less(keep, 0.5), to=FLOAT), True),
    "booleans": (BOOL, lambda g, keep: g.Sub(1.0, g.Cast(keep, to=FLOAT)), True),
    "integers": (INT64, lambda g, keep: g.Cast(g.Sub(1, keep), to=FLOAT), True),
    "a product": (INT64, lambda g, keep: g.Sub(1.0, g.Mul(g.Cast(keep, to=FLOAT), np.tri(8))), True),
    "a sum": (INT64, lambda g, keep: g.Sub(2.0, g.Add(g.Cast(keep, to=FLOAT), np.tri(8))), False),
    "a count": (INT64, lambda g, keep: g.Cast(g.CumSum(g.Sub(1, keep), 3), to=FLOAT), False),
}


@pytest.mark.parametrize("name", GATES)
def test_a_mask_is_clamped_only_if_the_graph_makes_its_gate_a_switch(name):
    dtype, gate, is_switch = GATES[name]
    g = Net()
    mask = g.Mul(gate(g, g.input("keep", [2, 1, 1, 8], dtype)), -1e10 if name == "a sum" else LOWEST)
    model = g.done(g.Softmax(g.Add(g.input("scores", [2, 2, 8, 8]), mask)))
    keep = np.ones((2, 1, 1, 8), tensor_dtype_to_np_dtype(dtype))
    stats = surveyed(model, feed(model, keep=keep))
    assert len(list(ClampMasks.offer(stats.model, stats, {}))) == is_switch


def test_an_integer_gate_that_a_sample_shows_to_be_more_than_a_switch_is_not_clamped():
    model, sample, _ = masked(MASKS["billion"])
    sample["keep"][0, ..., 0] = -1
    stats = surveyed(model, sample)
    assert not list(ClampMasks.offer(stats.model, stats, {}))


def test_a_billion_does_not_swallow_large_scores():
    model, _, _ = masked(MASKS["billion"])
    for scale, offers in ((1, 1), (8, 0)):
        stats = surveyed(model, feed(model, scale=scale, keep=padding()))
        assert len(list(ClampMasks.offer(stats.model, stats, {}))) == offers


def test_a_mask_that_is_also_an_output_keeps_its_value(tmp_path):
    g = Net()
    y, _ = attention(g, mask=MASKS["added where"], offset=0)
    model = g.done(y, next(node.output[0] for node in g.nodes if node.op_type == "Where"))
    result = search(model, feed(model, keep=padding()))
    assert [rewrite.parameters["readers"] for rewrite in result.plan.rewrites] == [[]]
    assert_sound(model, result, feed(model, 1, keep=padding(masked_row=True)), tmp_path)


def test_a_huge_factor_on_real_values_is_no_mask():
    g = Net()
    model = g.done(g.Softmax(g.Mul(g.input("x", [4, 8]), -1e10)))
    stats = surveyed(model, feed(model, scale=1e-10))
    assert not list(ClampMasks.offer(stats.model, stats, {}))


def test_a_node_with_nothing_to_clamp_is_refused():
    rewrite = ClampMasks(readers=("scores",), softmaxes=(), finding=Finding("", Fault.GIVEN))
    with pytest.raises(RewriteNotApplicable, match="'scores' has no constant"):
        rewrite.apply(load_model(masked(MASKS["where"])[0]))
