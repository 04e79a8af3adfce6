"""A fusion fault that even the FP32 engine has. It is injected, and goes when one tensor is kept apart."""

import onnx
import pytest

from precbisect import Plan, export_plan, verify_plan
from precbisect.graph.load import load_model
from tests.helpers.graphs import names, normal
from tests.helpers.graphs_rewritten import Net, assert_same_in_fp32
from tests.helpers.searching import kinds

FUSION = {"noisy": {"act1": 0.1}, "in_fp32_too": True, "mended_by_marking": {"act1": "dense1_out"}}
BIND = (
    "The engine has 1 extra output, to keep the builder from fusing there. Bind a buffer to each, and ignore "
    "what it holds: "
)


def fusible_layers():
    g = Net()
    value = g.input("x", [4, 32])
    for at in range(3):
        value = g.Tanh(g.dense(value, name=f"dense{at}"), name=f"act{at}")
    return g.done(value), {"x": normal(4, 32, seed=9)}


@pytest.fixture
def find_fused(find_on_engine):
    return lambda faults, **options: find_on_engine(fusible_layers(), FUSION | faults, **options)


def output_shapes(path):
    return [
        (output.name, [dim.dim_value for dim in output.type.tensor_type.shape.dim])
        for output in onnx.load(path).graph.output
    ]


@pytest.mark.parametrize(("route", "form"), [("typed", "slice"), ("held", "inline")])
def test_a_builder_that_compiles_the_whole_graph_is_not_asked_for_an_inline_barrier(find_fused, route, form):
    result = find_fused({"barrier_ops": ("LeakyRelu", "Slice"), "route": route}, measure_latency=False)
    assert (result.target_met, result.plan.rewrites[0].parameters["form"]) == (True, form)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("barrier_ops", "form", "extra"),
    [
        (("LeakyRelu", "Slice"), "inline", []),
        (("Slice",), "slice", [("dense1__barrier_output", [4, 1])]),
        ((), "output", [("dense1_out", [4, 32])]),
    ],
)
def test_the_form_that_the_user_notices_least_is_taken_and_what_to_bind_is_said(
    find_fused, tmp_path, barrier_ops, form, extra
):
    result, (model, sample) = find_fused({"barrier_ops": barrier_ops}), fusible_layers()
    (barrier,) = result.plan.rewrites
    assert (result.target_met, names(result), result.fp32_arithmetic_nodes) == (True, [], 0)
    assert (barrier.kind, barrier.parameters) == ("barrier", {"nodes": ["dense1"], "form": form})
    result.save_onnx(tmp_path / "mixed.onnx")
    result.plan.save(tmp_path / "plan.json")
    exported = export_plan(model, tmp_path / "plan.json", tmp_path / "out")
    for name in ("mixed.onnx", "out/model.mixed.onnx", "out/model.fp32.onnx"):
        assert output_shapes(tmp_path / name) == [("act2_out", [4, 32]), *extra]
    told = tuple(f"{BIND}'{name}'." for name, _ in extra)
    assert (result.warnings, result.advice[2:], exported.warnings[: len(told)]) == (told, told, told)
    idle = ["inline barrier has no effect" in warning for warning in exported.warnings[len(told) :]]
    assert idle == [True] * (form == "inline")
    plan = Plan.load(tmp_path / "plan.json")
    assert verify_plan(model, plan, sample, backend="faulty").error == result.plan.error_after
    assert not verify_plan(model, plan, sample, backend="faulty", rewrites=False).target_met


@pytest.mark.slow
def test_the_inline_form_changes_no_value_and_no_end(find_fused, tmp_path):
    model, sample = fusible_layers()
    export_plan(model, find_fused({"barrier_ops": ("LeakyRelu",)}).plan, tmp_path)
    assert_same_in_fp32(load_model(model), load_model(tmp_path / "model.fp32.onnx"), sample, tolerance=0)


def test_the_outputs_do_not_change_for_speed_and_no_other_form_is_built(find_fused):
    result = find_fused({"barrier_ops": ("LeakyRelu", "Slice"), "slow_pins": {"LeakyRelu": 0.5}})
    assert result.plan.rewrites[0].parameters["form"] == "inline"
    assert result.plan.engine_builds <= 7


@pytest.mark.slow
def test_only_the_tensors_that_matter_are_kept_apart(find_fused):
    marks = {"act0": "dense0_out", "act2": "dense2_out"}
    result = find_fused({"noisy": dict.fromkeys(marks, 0.1), "mended_by_marking": marks})
    assert (result.target_met, result.plan.rewrites[0].parameters["nodes"]) == (True, ["dense0", "dense2"])


@pytest.mark.slow
def test_a_fault_that_a_pin_mends_gets_no_barrier(find_fused):
    result = find_fused({"in_fp32_too": False})
    assert (result.target_met, names(result), kinds(result)) == (True, ["act1"], [])


def test_without_rewrites_the_miss_names_the_tensor_and_the_way_out(find_fused):
    result = find_fused({}, rewrites=False)
    assert (result.target_met, kinds(result)) == (False, [])
    assert "Search again with rewrites allowed" in result.advice[1]
    assert "'dense1_out'" in result.remaining_fault


@pytest.mark.slow
def test_a_plan_keeps_its_barrier_on_a_gpu_that_needs_none(find_fused):
    first = find_fused({}).plan
    again = find_fused({"noisy": {}, "gpu": "B"}, from_plan=first, measure_latency=False).plan
    assert (again.rewrites, again.engine_builds) == (first.rewrites, 1)
    assert {proof.gpu for proof in again.own_proofs()} == {"Faulty GPU", "B", None}
