"""A plan carries over to a new export of its model."""

import onnx
import pytest
from onnx import helper

from precbisect import verify_plan
from precbisect.errors import PlanError
from tests.helpers.graphs import Builder, names, normal, rms_norm, with_outlier
from tests.helpers.graphs_int8 import images, residual_net
from tests.helpers.rewritten_plans import each_case, found
from tests.helpers.searching import holds, kinds, search

pytestmark = pytest.mark.slow


def exported_again(model):
    """With a no-op at the front, and every node and inner value renamed."""
    new = onnx.ModelProto()
    new.CopyFrom(model)
    source, outputs = new.graph.input[0].name, {info.name for info in new.graph.output}
    values = {name: f"val_{name}" for node in new.graph.node for name in node.output if name not in outputs}
    values[source] = "copied"
    for number, node in enumerate(new.graph.node):
        node.name = f"node_{number + 1}"
        node.input[:], node.output[:] = (
            [values.get(n, n) for n in each] for each in (node.input, node.output)
        )
    new.graph.node.insert(0, helper.make_node("Identity", [source], ["copied"], "node_0"))
    return new, {old.name: node.name for old, node in zip(model.graph.node, new.graph.node[1:], strict=True)}


def normed_blocks(gain=1.0, blocks=1):
    g = Builder()
    x = rms_norm(g, g.input("x", [4, 64]))
    for block in range(blocks):
        x = g.op("MatMul", f"up{block}", x, normal(64, 64, seed=1, scale=gain / 8))
        x = g.op("MatMul", f"down{block}", rms_norm(g, x, f"{block}/"), normal(64, 64, seed=2, scale=0.1))
    return g.model((x, [4, 64])), {"x": with_outlier(4, 64)}


@each_case
def test_rewrites_and_pins_find_their_nodes(name):
    case = found(name)
    model, renamed = exported_again(case.model)
    with pytest.raises(PlanError, match="--accept-retrained"):
        holds(model, case.plan, case.sample)
    check = verify_plan(model, case.plan, case.sample, backend="emulator", accept_retrained=True)
    assert (check.target_met, check.error) == (True, pytest.approx(case.plan.error_after, rel=0.5))
    assert [c.name for c in check.plan.fp32_nodes] == [renamed[c.name] for c in case.plan.fp32_nodes]
    assert [proof.stale for proof in check.plan.proofs] == [False]
    assert holds(model, check.plan, case.sample)
    assert kinds(search(model, case.sample, from_plan=case.plan)) == case.kinds


def test_a_users_choices_survive():
    model, sample = normed_blocks()
    plan = search(model, sample, force_fp32=["up0"], force_fp16=["down0"], target="rel_l2=0.02").plan
    new, renamed = exported_again(model)
    again = search(new, sample, from_plan=plan)
    assert set(names(again)) - {"node_0"} == {renamed[c.name] for c in plan.fp32_nodes} >= {renamed["up0"]}
    assert (again.plan.fp16_nodes, again.plan.target) == ((renamed["down0"],), plan.target)


def test_headroom_follows_the_new_weights_although_the_old_plan_still_passes():
    calm, loud = (normed_blocks(gain)[0] for gain in (1, 55))
    sample = normed_blocks()[1]
    plan = search(calm, sample).plan
    assert holds(loud, plan, sample, accept_retrained=True, edges="none")
    wider = search(loud, sample, from_plan=plan, accept_retrained=True, edges="none")
    assert "0/square" in set(names(wider)) - {c.name for c in plan.fp32_nodes}
    assert "0/square" not in names(search(calm, sample, from_plan=wider.plan, accept_retrained=True))


def test_a_pin_whose_node_is_gone_is_named():
    model, sample = normed_blocks()
    plan = search(model, sample, force_fp32=["0/shift"]).plan
    shift = next(node for node in model.graph.node if node.name == "0/shift")
    shift.op_type = "Max"
    assert any(
        "1 node with no match" in each and "0/shift" in each
        for each in search(model, sample, from_plan=plan).warnings
    )


def test_another_architecture_is_refused_at_its_first_difference():
    with pytest.raises(PlanError, match=r"another model.*has nothing more, it has MatMul 64x64 \('up1'\)"):
        search(*normed_blocks(blocks=2), from_plan=search(*normed_blocks()).plan)


def test_int8_is_calibrated_again():
    plan = search(residual_net(), images(), precision="int8", target="rel_l2=0.1").plan
    model, renamed = exported_again(residual_net())
    with pytest.raises(PlanError, match="calibrate them again"):
        holds(model, plan, images(), accept_retrained=True)
    int8 = search(model, images(), from_plan=plan).plan.int8
    assert int8.nodes == {renamed[name]: slots for name, slots in plan.int8.nodes.items()}
    assert int8.scales["copied"] == plan.int8.scales["x"]
