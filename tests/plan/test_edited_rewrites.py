"""Hand edits to a plan with rewrites are applied as written, or refused by name."""

import numpy as np
import pytest
from onnx import numpy_helper

from precbisect import Plan, export_plan
from precbisect.errors import PlanError
from tests.helpers.rewritten_plans import (
    FREED,
    KINDS,
    computing_in_fp32,
    each_kind,
    entry,
    error_between,
    exported,
    found,
    rewrites_in,
    verify,
)


def halve_again(document):
    for pair in entry(document, "rescale")["parameters"]["exponents"]:
        # The squares in the norm have twice the exponent.
        pair[1] += 2 if pair[0].startswith(("graph/Pow", "graph/ReduceMean", "graph/Add")) else 1


EDITS = {
    **{f"no {k}": lambda plan, k=k: plan["rewrites"].remove(entry(plan, k)) for k in KINDS},
    "a pin added": lambda plan: plan["fp32_nodes"].append({"name": "head"}),
    "other exponents": halve_again,
    "no products": lambda plan: entry(plan, "centre_keys")["parameters"].update(products=[]),
    "a pin brought back": lambda plan: entry(plan, "rescale")["replaces"].remove("stream"),
    "another fallback": lambda plan: entry(plan, "fuse_norms")["fallback"].remove("mean"),
    "older typing rules": lambda plan: plan.update(typing_rules=1),
    "no typing rules": lambda plan: plan.pop("typing_rules"),
    "another order": lambda plan: plan["rewrites"].reverse(),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_makes_the_proofs_stale_until_it_is_verified(edit, tmp_path):
    case = found("all")
    plan = Plan.load(case.edited(tmp_path, EDITS[edit]))
    assert (plan.target_met, plan.error_after, [p.stale for p in plan.proofs]) == (False, None, [True])
    assert export_plan(case.model, plan, tmp_path, formats="onnx").verdict == "This model has not been run."
    checked = verify(case.model, plan, case.sample)
    # With no keys centred, nothing stands in for the pins that the rewrite replaces. The pins that are left
    # of the other two hold on the sample, and not on the edge samples.
    holds = edit not in ("no products", "no fuse_norms", "no clamp_masks")
    assert checked.target_met == checked.plan.target_met == holds
    assert [proof.stale for proof in checked.plan.proofs] == [False]


def test_words_and_the_order_of_names_are_no_edit(tmp_path):
    def reword(document):
        document["fp32_nodes"].reverse()
        for node in document["fp32_nodes"]:
            del node["cure"]
        for rewrite in document["rewrites"]:
            rewrite["reason"] = "Mine."
            rewrite["replaces"].reverse()
            rewrite["fallback"].reverse()
            rewrite["parameters"] = dict(reversed(rewrite["parameters"].items()))

    case = found("all")
    plan = Plan.load(case.edited(tmp_path, reword))
    assert (plan.target_met, plan.proofs) == (True, case.plan.proofs)
    assert verify(case.model, plan, case.sample).error == case.plan.error_after


@pytest.mark.slow
@each_kind
def test_deleting_a_rewrite_brings_back_its_pins_and_no_others(kind, tmp_path):
    case = found("all")
    export_plan(case.model, case.edited(tmp_path, EDITS[f"no {kind}"]), tmp_path)
    fp32, mixed = exported(tmp_path)
    assert rewrites_in(fp32) == rewrites_in(mixed) == [each for each in KINDS if each != kind]
    assert computing_in_fp32(mixed) & case.freed == {FREED[kind]}


@pytest.mark.parametrize(("edit", "node"), [("a pin added", "head"), ("a pin brought back", "stream")])
def test_a_pin_by_hand_holds_beside_the_rewrites(edit, node, tmp_path):
    case = found("all")
    export_plan(case.model, case.edited(tmp_path, EDITS[edit]), tmp_path)
    _, mixed = exported(tmp_path)
    assert rewrites_in(mixed) == KINDS
    assert computing_in_fp32(mixed) & {"head", *case.freed} == {node}


def test_a_pin_by_hand_inside_a_fused_norm_passes_to_the_fused_node(tmp_path):
    case = found("fuse_norms")
    plan = case.edited(tmp_path, lambda plan: plan["fp32_nodes"].append({"name": "scale"}))
    export_plan(case.model, plan, tmp_path)
    assert "norm" in computing_in_fp32(exported(tmp_path)[1])


def test_edited_exponents_are_the_ones_applied(tmp_path):
    def weight_of_branch(plan):
        export_plan(case.model, plan, tmp_path)
        fp32, _ = exported(tmp_path)
        assert error_between(case.model, fp32, case.unseen) < 1e-6
        [name] = [node.input[1] for node in fp32.graph.node if node.name == "branch"]
        return next(numpy_helper.to_array(each) for each in fp32.graph.initializer if each.name == name)

    case = found("rescale")
    edited = case.edited(tmp_path, halve_again)
    np.testing.assert_array_equal(weight_of_branch(edited) * 2, weight_of_branch(case.plan))


def parameters(kind, **changes):
    return lambda plan: entry(plan, kind)["parameters"].update(changes)


SLIPS = {
    "unknown kind": (
        lambda plan: entry(plan, "rescale").update(kind="rescal"),
        "kind 'rescal'.*knows .*rescale",
    ),
    "a pin for a kind": (lambda plan: entry(plan, "rescale").update(kind="pin"), "kind 'pin'"),
    "unknown key": (lambda plan: entry(plan, "rescale").update(replace=[]), r"rewrites\.3\.replace: Extra"),
    "unknown parameter": (parameters("fuse_norms", norm=[]), "'fuse_norms'.*parameter 'norm'.*takes norms"),
    "missing parameter": (
        lambda plan: entry(plan, "clamp_masks")["parameters"].pop("softmaxes"),
        "'clamp_masks'.*parameter 'softmaxes'",
    ),
    "text for a list": (parameters("centre_keys", products="scores"), "'centre_keys' is malformed"),
    "half an exponent": (parameters("rescale", exponents=[["branch", 0.5]]), "'rescale' is malformed"),
    "huge exponent": (parameters("rescale", exponents=[["branch", 5000]]), "'rescale' cannot.*'branch'"),
    "no such region": (parameters("rescale", exponents=[["brunch", 6]]), "'rescale' cannot.*'brunch'"),
    "no scale passes": (parameters("rescale", exponents=[["softmax", 2]]), "'rescale' cannot.*'softmax'"),
    "no root": (parameters("rescale", floors=["head"]), "'rescale' cannot.*'head'"),
    "no norm": (parameters("fuse_norms", norms=["head"]), "'fuse_norms' cannot.*'head'"),
    "a stray mean": (parameters("centre_keys", by_mean=["softmax"]), "'softmax' is in by_mean"),
    "no product": (parameters("centre_keys", products=["softmax"]), "'centre_keys' cannot.*'softmax'"),
    "no mask": (parameters("clamp_masks", readers=["head"]), "'clamp_masks' cannot.*'head'"),
    "no softmax": (parameters("clamp_masks", softmaxes=["scores"]), "'clamp_masks' cannot.*'scores'"),
    "no such fallback": (
        lambda plan: entry(plan, "fuse_norms")["fallback"].append("gone"),
        "'fuse_norms' cannot.*'gone'",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "words"), SLIPS.values(), ids=SLIPS)
def test_a_slip_in_a_rewrite_is_named_before_anything_is_written(edit, words, tmp_path):
    case = found("all")
    with pytest.raises(PlanError, match=words):
        export_plan(case.model, case.edited(tmp_path, edit), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "key"), [("fuse_norms", "norms"), ("centre_keys", "products"), ("clamp_masks", "softmaxes")]
)
def test_a_name_that_is_listed_twice_is_refused_or_harmless(kind, key, tmp_path):
    case = found(kind)
    plan = case.edited(tmp_path, lambda plan: (given := entry(plan, kind)["parameters"][key]).extend(given))
    try:
        export_plan(case.model, plan, tmp_path)
    except PlanError as error:
        assert f"'{kind}'" in str(error)
    else:
        assert error_between(case.model, exported(tmp_path)[0], case.unseen) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("command", ["verify", "build", "export", "trace", "reduce", "find"])
def test_every_command_exits_with_2_on_such_a_slip(command, cli, tmp_path, monkeypatch):
    case = found("all")
    model, plan, _ = case.files(tmp_path)
    case.edited(tmp_path, SLIPS["no norm"][0])
    monkeypatch.chdir(tmp_path)
    flag = {"trace": ["--plan"], "reduce": ["--plan"], "find": ["--from-plan"]}.get(command, [])
    backend = [] if command == "export" else ["--backend", "emulator"]
    status, _, errors = cli(command, model, *flag, plan, *backend)
    assert status == 2
    assert "no split-up LayerNorm ends at 'head'" in " ".join(errors.split())


def test_pins_alone_are_the_way_round_a_rewrite_that_cannot_be_applied(tmp_path):
    case = found("all")
    plan = case.edited(tmp_path, SLIPS["no norm"][0])
    with pytest.raises(PlanError, match="pass --no-rewrites"):
        verify(case.model, plan, case.sample)
    assert verify(case.model, plan, case.sample, rewrites=False).target_met
