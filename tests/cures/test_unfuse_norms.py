"""No search unfuses norms, but plans from 0.2.0 may hold that rewrite."""

import pytest

from precbisect import PrecbisectError
from precbisect.api.arguments import load_planned
from precbisect.graph.load import load_model
from precbisect.plan.schema import RewriteRecord
from tests.helpers.graphs import normal
from tests.helpers.graphs_rewritten import SPELLINGS, WIDTH, Net, assert_same_in_fp32, torch_norm
from tests.helpers.searching import holds, search

SHAPE = (2, 4, WIDTH)
SAMPLE, UNSEEN = ({"x": normal(*SHAPE, seed=seed)} for seed in (0, 1))


def with_unfused_norm(opset=14, spelling=torch_norm):
    """A model, and its plan as 0.2.0 made it."""
    g = Net(opset)
    model = g.done(g.Tanh(spelling(g, g.input("x", SHAPE), g.weight(WIDTH), g.weight(WIDTH))))
    plan = search(model, SAMPLE).plan
    (fusing,) = plan.rewrites
    unfusing = RewriteRecord(kind="unfuse_norms", parameters=fusing.parameters, reason="For speed.")
    return model, plan.model_copy(update={"rewrites": (fusing, unfusing)})


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_saved_plan_still_applies(spelling, opset):
    model, plan = with_unfused_norm(opset, spelling)
    authored = load_model(model)
    built = load_planned(model, plan, False, None, None).candidate.assignment.model(authored)
    assert "LayerNormalization" not in {node.op_type for node in built.nodes.values()}
    assert_same_in_fp32(authored, built, UNSEEN)
    assert holds(model, plan, UNSEEN)


def test_a_search_from_the_plan_keeps_it():
    model, plan = with_unfused_norm()
    assert search(model, SAMPLE, from_plan=plan).plan.rewrites == plan.rewrites


@pytest.mark.slow
def test_a_search_from_the_plan_copes_with_samples_that_overflow_the_unfused_norm():
    model, plan = with_unfused_norm()
    loud = {"x": normal(*SHAPE, scale=1000)}
    assert holds(model, search(model, loud, from_plan=plan).plan, loud)


@pytest.mark.slow
def test_each_entry_can_be_deleted_or_says_why_not():
    model, plan = with_unfused_norm()
    assert holds(model, plan.model_copy(update={"rewrites": plan.rewrites[:1]}), UNSEEN)
    with pytest.raises(PrecbisectError, match=r"'unfuse_norms' cannot be applied.*no LayerNormalization"):
        holds(model, plan.model_copy(update={"rewrites": plan.rewrites[1:]}), UNSEEN)


@pytest.mark.parametrize(("has_bias", "axis"), [(False, -1), (True, 2)])
def test_an_edit_that_names_a_norm_of_another_form_is_refused(has_bias, axis):
    g = Net(17)
    weights = [g.weight(WIDTH)] * (1 + has_bias)
    model = g.done(g.LayerNormalization(g.input("x", SHAPE), *weights, axis=axis, name="norm"))
    record = RewriteRecord(kind="unfuse_norms", parameters={"norms": ["norm"]})
    with pytest.raises(PrecbisectError, match="'norm' is not a norm as 'fuse_norms' writes them"):
        holds(model, search(model, SAMPLE).plan.model_copy(update={"rewrites": (record,)}), SAMPLE)
