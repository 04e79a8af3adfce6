"""`export` and `build` do not let a plan that misses its target pass through CI."""

import onnx
import pytest
from typer.testing import CliRunner

from precbisect import find_culprit_layers, verify_plan
from precbisect.cli import app
from precbisect.errors import BackendError
from precbisect.plan.schema import Culprit
from tests.helpers import faulty
from tests.helpers.graphs import broken_norm, with_outlier
from tests.helpers.graphs_rewritten import WIDTH, Net, torch_norm


def status(command, model, plan, folder, *flags):
    if command == "build":
        pytest.importorskip("tensorrt_rtx")
    onnx.save(model, folder / "model.onnx")
    plan.save(folder / "plan.json")
    arguments = [command, folder / "model.onnx", folder / "plan.json", "--out", folder / "out", *flags]
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert any((folder / "out").glob("model.*")), done.output
    assert ("not proved to meet" in done.output) == (done.exit_code == 1)
    return done.exit_code


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "build"])
@pytest.mark.parametrize(("state", "expected"), [("met", 0), ("missed", 1), ("edited after a miss", 0)])
def test_only_a_measured_miss_exits_with_1(command, state, expected, tmp_path):
    model, sample = broken_norm()
    forced = () if state == "met" else ["Pow"]
    plan = find_culprit_layers(model, sample, backend="emulator", force_fp16=forced).plan
    if "edited" in state:
        plan = plan.model_copy(update={"fp16_nodes": (), "fp32_nodes": (Culprit(name="square"),)})
    assert status(command, model, plan, tmp_path) == expected


@pytest.mark.slow
def test_pins_alone_are_judged_by_their_own_proof(tmp_path):
    g = Net()
    model, sample = g.done(torch_norm(g, g.input("x", [4, WIDTH]))), {"x": with_outlier(4, WIDTH)}
    plan = find_culprit_layers(model, sample, backend="emulator").plan
    bare = tuple(each.model_copy(update={"replaces": (), "fallback": ()}) for each in plan.rewrites)
    plan = plan.model_copy(update={"fp32_nodes": (), "rewrites": bare})
    for rewrites in (True, False):
        plan = verify_plan(model, plan, sample, backend="emulator", rewrites=rewrites).plan
    assert status("export", model, plan, tmp_path) == 0
    assert status("export", model, plan, tmp_path, "--no-rewrites") == 1


def test_a_plan_that_an_engine_proved_does_not_pass_on_the_emulator_unasked(monkeypatch):
    model, sample = broken_norm()
    with monkeypatch.context() as patch:
        faulty.install(patch)
        plan = find_culprit_layers(model, sample, backend="faulty", measure_latency=False).plan
    with pytest.raises(BackendError, match=r"proved on a TensorRT engine.*--backend emulator"):
        verify_plan(model, plan, sample)
    assert verify_plan(model, plan, sample, backend="emulator").target_met
