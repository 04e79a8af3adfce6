"""A backend that nothing knows by name or class works through its Protocol and its capabilities."""

import json
from dataclasses import replace
from functools import partial

import pytest

from precbisect import NotRunWarning, Plan, build_engine, find_culprit_layers, verify_plan
from precbisect.backends import choice, cuda
from precbisect.backends.base import Capabilities
from precbisect.backends.tensorrt import backend as tensorrt
from precbisect.errors import BackendError, OptionError
from tests.helpers.commands import save_case
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import broken_norm
from tests.helpers.plans import plan_for


class Acme(FaultyBackend):
    capabilities = Capabilities(builds_engines=True, feeds_state_back=False)

    def describe(self, options):
        return super().describe(options).model_copy(update={"backend": "acme"})


class AcmeWithoutEngines(Acme):
    capabilities = replace(Acme.capabilities, builds_engines=False)


@pytest.fixture
def register(monkeypatch):
    return lambda kind: monkeypatch.setitem(choice._BY_NAME, "acme", {"acme": partial(kind, Faults())})


@pytest.mark.slow
def test_a_new_backend_finds_verifies_and_builds(register, cli, tmp_path):
    register(Acme)
    source, sample = broken_norm()
    model, inputs = save_case(tmp_path, source, [sample])
    assert cli("find", model, "--inputs", inputs, "--backend", "acme", "--out", tmp_path)[0] == 0
    plan, engine = tmp_path / "plan.json", tmp_path / "model.engine"
    proofs = json.loads(plan.read_text())["proofs"]
    told = {proof["backend"]: (proof["on_engine"], proof["feeds_state_back"]) for proof in proofs}
    assert told == {"acme": (True, False), "emulator": (False, True)}

    check = verify_plan(model, plan, inputs, backend="acme", engine=engine)
    assert (check.target_met, check.proof.engine_sha256) == (True, proofs[0]["engine_sha256"])
    with pytest.warns(NotRunWarning, match="built with acme"):
        build_engine(model, plan, tmp_path / "again.engine", backend="acme")
    assert (tmp_path / "again.engine").stat().st_size == Acme.engine_bytes


@pytest.mark.slow
def test_a_new_backend_without_engines_proves_no_engine(register, tmp_path):
    register(AcmeWithoutEngines)
    result = find_culprit_layers(*broken_norm(), backend="acme", measure_latency=False)
    result.plan.save(tmp_path / "plan.json")
    assert result.target_met
    assert not any(proof.on_engine for proof in Plan.load(tmp_path / "plan.json").proofs)
    assert result.advice[0].startswith("Ship the mixed ONNX for acme.")


@pytest.mark.parametrize("name", ["acme", "emulator", "onnxruntime"])
def test_a_backend_without_engines_neither_builds_nor_loads_one(register, tmp_path, name):
    register(AcmeWithoutEngines)
    model, engine = broken_norm()[0], tmp_path / "model.engine"
    with pytest.raises(OptionError, match=rf"'{name}' builds no engines\. Choose tensorrt or trtexec\."):
        build_engine(model, plan_for(model), engine, backend=name)
    with pytest.raises(OptionError, match=f"only on TensorRT, and the backend is '{name}'"):
        verify_plan(model, plan_for(model), backend=name, engine=engine)


def test_what_stops_an_installed_builder_is_told_before_that_another_is_absent(monkeypatch, tmp_path):
    def no_driver():
        raise BackendError("this machine has no NVIDIA driver")

    monkeypatch.setattr(tensorrt, "installed_modules", lambda: ["tensorrt"])
    monkeypatch.setattr(cuda, "require_gpu", no_driver)
    model = broken_norm()[0]
    with pytest.raises(BackendError, match=r"builds only on a GPU.*pip install tensorrt-rtx"):
        build_engine(model, plan_for(model), tmp_path / "model.engine")


def test_a_backend_that_is_not_installed_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(tensorrt, "installed_modules", list)
    with pytest.raises(BackendError, match="is not installed; run `pip install tensorrt "):
        find_culprit_layers(*broken_norm(), backend="tensorrt")
