"""Measuring a plan again, and carrying it to another GPU."""

import hashlib
import itertools
import json
from functools import cached_property, partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from precbisect import Plan, find_culprit_layers, verify_plan
from precbisect.backends import choice
from tests.helpers.commands import save_case
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import broken_norm
from tests.helpers.plans import strict
from tests.helpers.scripted import Script


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Stand in for TensorRT, with these faults."""
    return lambda **faults: Script(tmp_path, faults=Faults(**faults)).install(monkeypatch, "tensorrt")


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "plan.json"


@pytest.fixture
def verify(cli, gpu, tmp_path, plan):
    """The verify command, after `find` on GPU A."""
    gpu(gpu="A")
    model, sample = broken_norm()
    path, inputs = save_case(tmp_path, model, [sample])
    assert cli("find", path, "--inputs", inputs, "--out", tmp_path)[0] == 0
    return partial(cli, "verify", path, plan, "--inputs", inputs)


def drop_pins(plan):
    plan.write_text(json.dumps(json.loads(plan.read_bytes()) | {"fp32_nodes": []}))


def summary(plan):
    document = strict(plan.read_bytes())
    return document["target_met"], [(p["gpu"], p["target_met"], p["stale"]) for p in document["proofs"]]


@pytest.mark.slow
def test_the_status_tells_met_from_missed_from_unmeasured(verify, plan, tmp_path, monkeypatch):
    before = plan.read_bytes()
    status, out, _ = verify()
    assert (status, out[:10]) == (0, "Target met")
    status, out, _ = verify("--target", "rel_l2=1e-6")
    assert (status, out[:14]) == (1, "Target not met")
    assert "times what the target allows" in out
    Script(tmp_path, dict.fromkeys(range(99), "crash")).install(monkeypatch, "tensorrt")
    status, out, errors = verify("--json")
    assert (status, out) == (2, "")
    assert "last words" in errors
    assert plan.read_bytes() == before


@pytest.mark.slow
def test_json_is_strict_and_alone_on_standard_output(verify, plan):
    status, out, errors = verify("--json")
    report = strict(out)
    assert (status, errors, report["target_met"], report["proof"]["gpu"]) == (0, "", True, "A")
    assert report["error"] == Plan.load(plan).error_after
    assert report["margin"] == pytest.approx(1 - report["error"] / 1e-2)
    assert (report["run_spread"], report["build_spread"]) == (None, None)


@pytest.mark.slow
def test_json_spells_out_what_is_no_number(verify, gpu):
    gpu(noisy={"head": np.nan})
    status, out, _ = verify("--json", "--runs", 2, "--builds", 2)
    report = strict(out)
    assert (status, report["error"], report["margin"], report["build_errors"]) == (
        1,
        "nan",
        "-inf",
        ["nan"] * 2,
    )


@pytest.mark.slow
def test_record_lists_each_gpu_once(verify, gpu, plan):
    gpu(gpu="B")
    assert [verify("--record")[0] for _ in range(2)] == [0, 0]
    assert summary(plan) == (True, [("A", True, False), (None, True, False), ("B", True, False)])


@pytest.mark.slow
def test_a_recorded_miss_ends_the_claim_and_the_emulator_cannot_restore_it(verify, gpu, plan):
    gpu(gpu="B", noisy={"head": 0.1})
    assert verify("--record")[0] == 1
    assert verify("--record", "--backend", "emulator")[0] == 0
    assert summary(plan) == (False, [("A", True, False), ("B", False, False), (None, True, False)])


@pytest.mark.slow
def test_record_brings_an_edited_plan_up_to_date(verify, gpu, plan):
    drop_pins(plan)
    gpu(gpu="B", ignores_fp16=True)
    assert verify("--record")[0] == 0
    assert summary(plan) == (True, [("A", True, True), (None, True, True), ("B", True, False)])


@pytest.mark.slow
def test_synthetic_samples_outweigh_no_real_ones(verify, cli, plan, tmp_path):
    drop_pins(plan)
    assert verify("--record")[0] == 1
    assert cli("verify", tmp_path / "model.onnx", plan, "--record")[0] == 0
    recorded = Plan.load(plan)
    assert not recorded.target_met
    assert [(p.target_met, p.samples.synthetic) for p in recorded.own_proofs()] == [
        (False, False),
        (True, True),
    ]


@pytest.mark.slow
def test_an_engine_file_is_measured_and_not_built(verify, gpu, plan, tmp_path):
    script, engine = gpu(gpu="A"), tmp_path / "model.engine"
    assert verify("--record")[0] == 0
    builds, before = script.builds(), Plan.load(plan).proofs
    status, out, _ = verify("--engine", engine, "--json", "--record")
    report = strict(out)
    assert (status, report["warnings"], script.builds()) == (0, [], builds)
    assert report["proof"]["engine_sha256"] == hashlib.sha256(engine.read_bytes()).hexdigest()
    assert Plan.load(plan).proofs == (*before[1:], before[0])
    engine.write_bytes(b"built elsewhere")
    assert "does not list this engine" in verify("--engine", engine)[2]


@pytest.mark.slow
def test_an_engine_from_before_an_edit_proves_nothing(verify, gpu, plan, tmp_path):
    drop_pins(plan)
    gpu(gpu="A", ignores_fp16=True)
    status, _, errors = verify("--engine", tmp_path / "model.engine", "--record")
    assert status == 0
    assert "built before the pins" in errors
    assert summary(plan) == (False, [(None, True, True), ("A", True, True)])


@pytest.mark.slow
def test_bad_options_are_named(verify, tmp_path):
    (tmp_path / "empty").touch()
    engine = tmp_path / "model.engine"
    for options, words in [
        (["--engine", tmp_path / "absent"], "Cannot read the engine"),
        (["--engine", tmp_path / "empty"], "is empty"),
        (["--engine", engine, "--backend", "emulator"], "only on TensorRT"),
        (["--engine", engine, "--builds", 2], "not built again"),
        (["--runs", 0], "above zero"),
    ]:
        status, out, errors = verify(*options)
        assert (status, out, words in errors) == (2, "", True)


@pytest.mark.slow
def test_retrained_weights_need_the_option_and_outdate_the_proofs(verify, gpu, plan, tmp_path):
    model, before = onnx.load(tmp_path / "model.onnx"), Plan.load(plan).model
    weight = model.graph.initializer[-1]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 2, weight.name))
    onnx.save(model, tmp_path / "model.onnx")
    status, _, errors = verify()
    assert (status, "--accept-retrained" in errors) == (2, True)
    gpu(gpu="B")
    assert verify("--accept-retrained", "--record")[0] == 0
    assert summary(plan) == (True, [("A", True, True), (None, True, True), ("B", True, False)])
    after = Plan.load(plan).model
    assert (after.graph_sha256, after.sha256 != before.sha256) == (before.graph_sha256, True)
    assert verify()[0] == 0


class Drifting(FaultyBackend):
    """Each backend that builds, and each of its runs, scales the outputs a little further."""

    def __init__(self, builders, per_build, per_run, setup):
        super().__init__(Faults(ignores_fp16=True), setup)
        self.builders, self.per_build, self.per_run = builders, per_build, per_run

    @cached_property
    def scales(self):
        return itertools.count(1 + self.per_build * next(self.builders), self.per_run)

    def run(self, sample):
        scale = np.float32(next(self.scales))
        return {name: value * scale for name, value in super().run(sample).items()}


@pytest.mark.slow
@pytest.mark.parametrize(("per_build", "per_run", "status"), [(2e-3, 1e-3, 0), (6e-3, 0, 1), (0, 6e-3, 1)])
def test_spreads_are_measured_and_the_worst_run_decides(verify, monkeypatch, per_build, per_run, status):
    def run(*options):
        opener = partial(Drifting, itertools.count(), per_build, per_run)
        monkeypatch.setitem(choice._BY_NAME, "tensorrt", {"tensorrt": opener})
        return verify("--runs", 3, "--builds", 3, *options)

    code, out, _ = run("--json")
    report, near = strict(out), partial(pytest.approx, rel=0.02, abs=1e-6)
    assert code == status
    assert (report["run_spread"], report["build_spread"]) == near((2 * per_run, 2 * per_build))
    assert report["build_errors"] == near([2 * per_run + build * per_build for build in range(3)])
    assert report["margin"] == near(1 - 200 * (per_run + per_build))
    assert all(label in run()[1] for label in ("Margin", "Run-to-run spread", "Build-to-build spread"))


def test_the_emulators_spread_is_zero_and_says_so():
    model, sample = broken_norm()
    plan = find_culprit_layers(model, sample, backend="emulator").plan
    found = verify_plan(model, plan, sample, backend="emulator", runs=2, builds=2)
    assert (found.run_spread, found.build_spread) == (0, 0)
    assert "says nothing about a GPU" in found.notes[-1]


@pytest.mark.slow
def test_a_plan_is_carried_across_gpus(verify, cli, gpu, plan, tmp_path):
    def carry():
        options = ("--inputs", tmp_path / "x.npy", "--from-plan", plan, "--out", tmp_path)
        assert cli("find", tmp_path / "model.onnx", *options)[0] == 0
        return {node.name: (node.cause, node.reason) for node in Plan.load(plan).fp32_nodes}

    first = {node.name: (node.cause, node.reason) for node in Plan.load(plan).fp32_nodes}
    gpu(gpu="B")
    assert carry() == first
    assert summary(plan) == (True, [("A", True, False), ("B", True, False), (None, True, False)])

    gpu(gpu="C", noisy={"head": 0.1})
    assert verify()[0] == 1
    carried = carry()
    assert (carried.items() > first.items(), carried.keys() - first.keys()) == (True, {"head"})
    assert summary(plan) == (
        True,
        [("A", True, True), ("B", True, True), ("C", True, False), (None, True, False)],
    )

    gpu(gpu="A")
    assert carry() == carried
    assert summary(plan) == (
        True,
        [("B", True, True), ("C", True, False), ("A", True, False), (None, True, False)],
    )
