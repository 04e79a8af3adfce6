"""Exported models and scripts hold a plan's rewrites."""

import runpy

import onnx
import pytest

from precbisect import export_plan
from tests.helpers.rewritten_plans import (
    computing_in_fp32,
    each_case,
    error_between,
    exported,
    found,
    rewrites_in,
)


@each_case
def test_both_exported_models_hold_the_rewrites_and_match_the_source(name, tmp_path):
    case = found(name)
    assert export_plan(case.model, case.plan, tmp_path).verdict == "This model meets the target (emulated)."
    fp32, mixed = exported(tmp_path)
    for model, allowed in ((fp32, 2e-4), (mixed, 1e-2)):
        onnx.checker.check_model(model, full_check=True)
        assert rewrites_in(model) == case.kinds
        assert (model.graph.input, model.graph.output) == (case.model.graph.input, case.model.graph.output)
        assert error_between(case.model, model, case.unseen) < allowed
    assert case.freed.isdisjoint(computing_in_fp32(mixed))
    assert case.pins_left <= computing_in_fp32(mixed)
    assert all(tensor.data_type != onnx.TensorProto.FLOAT16 for tensor in fp32.graph.initializer)


@each_case
def test_the_exported_scripts_pin_what_is_left_in_the_model_beside_them(name, tmp_path):
    case = found(name)
    export_plan(case.model, case.plan, tmp_path)
    nodes = {node.name for node in exported(tmp_path)[0].graph.node}
    script = runpy.run_path(str(tmp_path / "polygraphy_pins.py"))
    assert case.pins_left <= set(script["FP32"]) <= nodes - case.freed
    for file in ("trtexec.sh", "trtexec.ps1"):
        text = (tmp_path / file).read_text(encoding="utf-8")
        assert {node for node in nodes if f"{node}:fp32" in text} == set(script["FP32"])


@pytest.mark.slow
@each_case
def test_a_replay_needs_no_samples_and_gives_the_graph_that_was_found(name, tmp_path):
    case = found(name)
    model, plan, _ = case.files(tmp_path)
    source = model.read_bytes()
    first, second = (export_plan(model, plan, tmp_path / folder).files for folder in "ab")
    assert [file.read_bytes() for file in first] == [file.read_bytes() for file in second]
    case.result.save_onnx(tmp_path / "found.onnx")
    assert onnx.load(tmp_path / "found.onnx") == exported(tmp_path / "a")[1]
    assert model.read_bytes() == source
