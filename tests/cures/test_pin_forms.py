"""Where a rewrite is not wanted or cannot be built, the pins that it replaced stand in for it."""

import json
import sys
import warnings
from enum import Enum
from functools import partial
from types import SimpleNamespace

import onnx
import pytest

from precbisect import NotRunWarning, Plan, apply_plan, export_plan, find_culprit_layers, verify_plan
from precbisect.errors import BuildError
from precbisect.plan.schema import Culprit
from tests.helpers import faulty
from tests.helpers.graphs import names
from tests.helpers.rewritten_plans import (
    KINDS,
    StandIn,
    computing_in_fp32,
    each_case,
    error_between,
    exported,
    found,
    retrained,
    rewrites_in,
    verify,
)
from tests.helpers.searching import kinds, search

WHOLE_NORM = {"mean", "centre", "square", "variance", "shift", "root", "scale"}


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("from_plan", [False, True])
def test_find_without_rewrites_gives_pins_alone(name, from_plan, tmp_path):
    case = found(name)
    result = search(case.model, case.sample, rewrites=False, from_plan=case.plan if from_plan else None)
    assert (result.plan.rewrites, result.rewrites) == ((), ())
    assert {culprit.cure for culprit in result.culprits} == {"pin"}
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert rewrites_in(mixed) == []
    assert case.freed <= set(names(result)) <= computing_in_fp32(mixed)


@pytest.mark.slow
@each_case
def test_an_export_without_rewrites_has_the_authored_nodes_and_its_own_proof(name, tmp_path):
    case = found(name)
    export = partial(export_plan, case.model, folder=tmp_path, rewrites=False)
    assert export(case.plan).verdict == "This model has not been run."
    fp32, mixed = exported(tmp_path)
    assert (fp32.graph.node, fp32.opset_import) == (case.model.graph.node, case.model.opset_import)
    assert error_between(case.model, fp32, case.unseen) == 0
    assert rewrites_in(mixed) == []
    assert case.pin_form <= computing_in_fp32(mixed)
    assert error_between(case.model, mixed, case.unseen) < 1e-2
    proved = verify(case.model, case.plan, case.sample, rewrites=False).plan
    assert export(proved).verdict == "This model meets the target (emulated)."


@pytest.mark.slow
@each_case
def test_verify_without_rewrites_measures_the_pins_and_leaves_the_plans_claim(name, monkeypatch):
    case = found(name)
    checked = verify(case.model, case.plan, case.sample, rewrites=False)
    pins = tuple(Culprit(name=pin) for pin in case.pin_form)
    alone = case.plan.model_copy(update={"rewrites": (), "fp32_nodes": pins})
    assert checked.target_met
    assert checked.error == verify(case.model, alone, case.sample).error
    assert [(p.pin_form, p.stale) for p in checked.plan.proofs] == [(False, False), (True, False)]
    assert (checked.plan.error_after, checked.plan.rewrites) == (case.plan.error_after, case.plan.rewrites)

    faulty.install(monkeypatch, unbuildable=tuple(case.freed))
    assert verify_plan(case.model, case.plan, case.sample, backend="faulty").target_met
    with pytest.raises(BuildError):
        verify_plan(case.model, case.plan, case.sample, backend="faulty", rewrites=False)


@pytest.mark.slow
@each_case
def test_a_build_without_rewrites_pins_the_authored_graph(name, tmp_path):
    case, trtexec = found(name), StandIn(tmp_path, "10.3.0")
    trtexec.build(case.model, case.plan, rewrites=False)
    assert trtexec.graph.graph.node == case.model.graph.node
    assert case.pin_form <= trtexec.pins
    assert trtexec.pins.isdisjoint({"head", "out"})


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-rewrites"]], ids=["default", "no rewrites"])
def test_the_four_commands_take_the_flag(flags, cli, tmp_path):
    case, trtexec, expected = found("all"), StandIn(tmp_path, "8.6.0"), [] if flags else KINDS
    model, plan, sample = case.files(tmp_path)
    emulated = ["--inputs", sample, "--backend", "emulator", *flags]
    assert cli("find", model, *emulated, "--out", tmp_path / "found")[0] == 0
    assert [each.kind for each in Plan.load(tmp_path / "found" / "plan.json").rewrites] == expected
    assert rewrites_in(onnx.load(tmp_path / "found" / "model.mixed.onnx")) == expected
    status, printed, _ = cli("verify", model, plan, *emulated, "--json")
    assert (status, json.loads(printed)["proof"]["pin_form"]) == (0, bool(flags))
    assert cli("build", model, plan, "--trtexec", trtexec.program, "--out", trtexec.engine, *flags)[0] == 0
    assert rewrites_in(trtexec.graph) == expected
    assert cli("export", model, plan, "--out", tmp_path / "out", *flags)[0] == 0
    assert list(map(rewrites_in, exported(tmp_path / "out"))) == [expected] * 2


BuilderFlag = Enum("BuilderFlag", "FP16 OBEY_PRECISION_CONSTRAINTS TF32")


class Layer:
    type, precision = SimpleNamespace(name="ELEMENTWISE"), None

    def __init__(self, node):
        def tensors(names):
            kind = {"dtype": "float32", "is_shape_tensor": False, "is_network_output": False}
            return [SimpleNamespace(name=name, **kind) for name in names]

        self.name, self.num_inputs, self.num_outputs = node.name, len(node.input), len(node.output)
        self.get_input, self.get_output = tensors(node.input).__getitem__, tensors(node.output).__getitem__

    def set_output_type(self, slot, dtype):
        pass


class Network:
    """The shape of a weakly typed INetworkDefinition, which TensorRT-RTX lacks. Each node is one layer."""

    __module__ = "weakly_typed"

    def __init__(self, model):
        self.layers = [Layer(node) for node in model.graph.node]
        self.num_layers, self.get_layer = len(self.layers), self.layers.__getitem__


@pytest.fixture
def applied(monkeypatch):
    """The layers that `apply_plan` holds to FP32, and what it warns of."""
    trt = SimpleNamespace(
        __version__="10.3.0",
        BuilderFlag=BuilderFlag,
        ILayer=Layer,
        NetworkDefinitionCreationFlag=None,
        float32="float32",
        float16="float16",
    )
    monkeypatch.setitem(sys.modules, Network.__module__, trt)

    def apply(model, plan, **options):
        network, flags = Network(model), {BuilderFlag.TF32}
        config = SimpleNamespace(set_flag=flags.add, clear_flag=flags.discard)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            apply_plan(model, plan, network, config, **options)
        assert flags == {BuilderFlag.FP16, BuilderFlag.OBEY_PRECISION_CONSTRAINTS}
        held = {layer.name for layer in network.layers if layer.precision == trt.float32}
        return held, [str(each.message) for each in caught if each.category is NotRunWarning]

    return apply


@pytest.mark.slow
@each_case
def test_apply_plan_uses_the_pin_forms_and_warns(name, applied):
    case = found(name)
    held, [warning] = applied(case.model, case.plan)
    assert case.pin_form <= held
    assert held.isdisjoint({"head", "out"})
    assert "verify --no-rewrites --record" in warning
    assert applied(case.model, search(case.model, case.sample, rewrites=False).plan)[1] == []


@pytest.fixture
def proved_as_pins(monkeypatch):
    def prove(case, backend="faulty", rewrites=False, target=None, **faults):
        faulty.install(monkeypatch, **faults)
        return verify_plan(
            case.model, case.plan, case.sample, backend=backend, rewrites=rewrites, target=target
        ).plan

    return prove


@pytest.mark.slow
def test_only_an_engine_that_passed_with_these_pins_ends_the_warning(applied, proved_as_pins):
    case = found("all")
    covered = proved_as_pins(case)
    plans = {
        "covered": covered,
        "emulated": proved_as_pins(case, backend="emulator"),
        "rewritten": proved_as_pins(case, rewrites=True),
        "missed": proved_as_pins(case, noisy={"head": 0.2}),
        "edited": covered.model_copy(update={"fp32_nodes": (*covered.fp32_nodes, Culprit(name="head"))}),
    }
    assert [name for name, plan in plans.items() if not applied(case.model, plan)[1]] == ["covered"]


@pytest.mark.slow
def test_a_proof_for_other_weights_does_not_end_the_warning(applied, proved_as_pins):
    case = found("all")
    assert len(applied(retrained(case.model), proved_as_pins(case), accept_retrained=True)[1]) == 1


def test_a_pass_of_a_looser_target_does_not_end_the_warning(applied, proved_as_pins):
    case = found("all")
    plan = proved_as_pins(case, target="rel_l2=0.5", noisy={"head": 0.2})
    assert (plan.proofs[-1].target_met, plan.proofs[-1].error > 0.1) == (True, True)
    assert len(applied(case.model, plan)[1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("from_plan", [False, True])
def test_a_search_on_a_runtime_without_the_fused_op_pins_the_norm_whole(from_plan, monkeypatch, tmp_path):
    case = found("all")
    faulty.install(monkeypatch, missing_ops=("LayerNormalization",))
    earlier = case.plan if from_plan else None
    result = find_culprit_layers(case.model, case.sample, backend="faulty", from_plan=earlier)
    assert (result.target_met, kinds(result)) == (True, KINDS[1:])
    assert {c.name for c in result.culprits if c.cure == "pin"} == case.pins_left | WHOLE_NORM
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    assert (rewrites_in(mixed), mixed.opset_import) == (KINDS[1:], case.model.opset_import)


def test_verify_on_such_a_runtime_measures_the_whole_norm_in_fp32(monkeypatch):
    case = found("fuse_norms")
    noisy = dict.fromkeys(WHOLE_NORM, 0.2)
    faulty.install(monkeypatch, missing_ops=("LayerNormalization",), noisy=noisy, unbuildable=("head",))
    checked = verify_plan(case.model, case.plan, case.sample, backend="faulty")
    assert checked.target_met
    assert checked.error == verify(case.model, case.plan, case.sample, rewrites=False).error
    assert checked.error != case.plan.error_after


def test_a_build_before_tensorrt_8_6_pins_the_norm_whole_and_keeps_the_other_rewrites(tmp_path):
    case, trtexec = found("all"), StandIn(tmp_path, "8.5.2")
    trtexec.build(case.model, case.plan)
    assert rewrites_in(trtexec.graph) == KINDS[1:]
    assert trtexec.pins >= (WHOLE_NORM | case.pins_left) - {"graph/Transpose1"}
    assert trtexec.pins.isdisjoint({"head", "scores", "stream"})
