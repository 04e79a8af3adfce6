"""What a run trusts on disk, what its figures cover, and what must not change its words."""

import json

import pytest

from precbisect import NotRunWarning, Plan, build_engine, export_plan, find_culprit_layers, verify_plan
from precbisect.graph.load import load_model
from tests.helpers import faulty
from tests.helpers.commands import save_case
from tests.helpers.graphs import BOOL, INT64, Builder, broken_norm, normal, with_outlier
from tests.helpers.plans import essence


def numbers(change):
    """Every measurement stays well-formed, and says something else."""

    def damage(records):
        return [
            [checksum, {at: {key: change(v) for key, v in found.items()} for at, found in record.items()}]
            for checksum, record in records
        ]

    return damage


def each_record(change):
    return lambda records: [[checksum, change(record)] for checksum, record in records]


DAMAGE = {
    "zeros": numbers(lambda value: 0.0),
    "a little larger": numbers(lambda value: value * 1.01),
    "text": numbers(str),
    "nulls": numbers(lambda value: None),
    "another sample": each_record(lambda record: {"7": record["0"]}),
    "no index": each_record(lambda record: {"first": record["0"]}),
    "a list": each_record(lambda record: list(record.values())),
    "no checksum": lambda records: [record for _, record in records],
    "another trial's record": lambda records: [*records[1:], records[0]],
    "null": lambda records: [None] * len(records),
    "two letters": lambda records: ["ab"] * len(records),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_a_cached_trial_that_is_valid_json_but_damaged_is_measured_again(
    backend, damage, monkeypatch, tmp_path
):
    def search():
        result = find_culprit_layers(*broken_norm(), backend=backend, work_dir=tmp_path)
        return essence(result.plan), [(trial.purpose, trial.error, trial.cached) for trial in result.trials]

    faulty.install(monkeypatch)
    plan, trials = search()
    files = sorted(tmp_path.glob("trials/*/*.json"))
    sound = [file.read_bytes() for file in files]
    assert len(files) > 1
    assert not all(cached for *_, cached in trials)
    assert all(cached for *_, cached in search()[1])

    for file, document in zip(files, DAMAGE[damage](list(map(json.loads, sound))), strict=True):
        file.write_text(json.dumps(document))
    assert search() == (plan, trials)
    assert [file.read_bytes() for file in files] == sound


def reordered(document, order):
    if isinstance(document, dict):
        return {key: reordered(document[key], order) for key in order(document)}
    return [reordered(item, order) for item in document] if isinstance(document, list) else document


@pytest.mark.parametrize("order", [list, reversed, sorted])
@pytest.mark.parametrize(
    ("versions", "runtime"),
    [
        ({"tensorrt": "10.3.0", "cuda_driver": "12.6"}, "TensorRT 10.3.0"),
        ({"tensorrt_rtx": "1.7.1", "cuda_driver": "13.0"}, "TensorRT-RTX 1.7.1"),
    ],
)
def test_the_order_of_keys_in_a_plan_changes_no_word(versions, runtime, order, tmp_path):
    model, sample = broken_norm()
    document = json.loads(find_culprit_layers(model, sample, backend="emulator").plan.model_dump_json())
    [emulated] = document["proofs"]
    on_gpu = emulated | {"backend": "tensorrt", "route": "typed", "versions": versions}
    document["proofs"] += [on_gpu | {"gpu": "A"}, on_gpu | {"gpu": "B", "target_met": False}]
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(reordered(document, order)))

    assert Plan.load(path).target_met
    assert export_plan(model, path, tmp_path, formats="onnx").verdict == (
        f"This model meets the target (emulated); it meets the target (measured with {runtime} on A); "
        f"it misses the target (measured with {runtime} on B)."
    )
    [warning] = verify_plan(model, path, sample, backend="emulator").warnings
    assert f"{runtime} on B" in warning


def classifier(ending):
    g = Builder()
    scores = g.op("MatMul", "head", g.input("x", ["rows", 16]), normal(16, 8))
    if ending == "labels":
        return g.model((g.op("ArgMax", "label", scores, axis=1, keepdims=0), ["rows"], INT64))
    return g.model((g.op("Greater", "flag", scores, 0.0), ["rows", 8], BOOL))


@pytest.mark.parametrize("ending", ["labels", "flags"])
@pytest.mark.parametrize("target", [(), ("agree=0.9",)], ids=["no target", "a target"])
def test_build_takes_inputs_for_a_model_with_no_float_output(ending, target, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model, path = classifier(ending), tmp_path / "model.engine"
    plan = Plan(format_version=2, model=load_model(model).identity, fp32_nodes=(), target=target)
    with pytest.warns(NotRunWarning):
        build_engine(model, plan, path, inputs=[{"x": normal(rows, 16)} for rows in (2, 5)])
    assert path.read_bytes()[1:4] == b"trt"


def spread_samples():
    return [{"x": with_outlier(4, 64, seed=seed, peak=480 - 23 * seed)} for seed in range(8)]


@pytest.fixture
def find_then_verify(cli, tmp_path):
    """The plan that `find` writes, and what `verify` prints for the same files on each backend."""

    def both(model, samples, backend):
        path, inputs = save_case(tmp_path, model, samples)
        assert cli("find", path, "--inputs", inputs, "--backend", backend, "--out", tmp_path)[0] == 0
        plan, checks = tmp_path / "plan.json", []
        for each in dict.fromkeys([backend, "emulator"]):
            status, printed, _ = cli("verify", path, plan, "--inputs", inputs, "--backend", each, "--json")
            assert status == 0
            checks.append(json.loads(printed)["proof"])
        return json.loads(plan.read_bytes()), checks

    return both


def assert_agree(plan, checks):
    def claims(proofs):
        return [[proof[key] for key in ("route", "target_met", "error", "samples")] for proof in proofs]

    assert claims(plan["proofs"]) == claims(checks)
    assert plan["error_after"] == checks[0]["error"]
    assert {proof["samples"]["count"] for proof in plan["proofs"]} == {8}


@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_the_figures_cover_a_worst_sample_that_was_held_out(backend, find_then_verify, monkeypatch):
    faulty.install(monkeypatch, noisy={"head": 1e-5})
    model, samples = broken_norm()[0], spread_samples()
    first = find_culprit_layers(model, samples, backend="emulator").plan

    def error(sample):
        return verify_plan(model, first, sample, backend="emulator").error

    samples.sort(key=error)
    assert error(samples[7]) > error(samples[6])
    plan, checks = find_then_verify(model, samples, backend)
    assert_agree(plan, checks)
    assert plan["proofs"][-1]["error"] == error(samples[7])


@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_the_figures_cover_held_out_samples_that_joined_the_search(backend, find_then_verify, monkeypatch):
    faulty.install(monkeypatch, noisy={"head": 1e-5})
    samples = [{"x": with_outlier(4, 64) if at == 3 else normal(4, 64, seed=at)} for at in range(8)]
    plan, checks = find_then_verify(broken_norm()[0], samples, backend)
    assert [node["name"] for node in plan["fp32_nodes"]] == ["square", "mean"]
    assert plan["error_before"] == 1
    assert_agree(plan, checks)


def test_pad_does_not_count_as_arithmetic():
    def search(is_padded):
        g = Builder()
        x = g.input("x", [4, 64])
        square = g.op("Pow", "square", x, 2.0)
        if is_padded:
            square = g.op("Pad", "inner", square, [0, 0, 0, 1])
        mean = g.op("ReduceMean", "mean", square, axes=[-1])
        y = g.op("Div", "scale", x, g.op("Sqrt", "root", g.op("Add", "shift", mean, 1e-6)))
        y = g.op("Pad", "outer", y, [0, 0, 0, 1]) if is_padded else y
        return find_culprit_layers(g.model(y), {"x": with_outlier(4, 64)}, backend="emulator")

    for result in map(search, (False, True)):
        assert (result.arithmetic_nodes, result.fp32_arithmetic_nodes) == (5, 2)
        assert result.verdict.startswith("Target met: 2 nodes in FP32")
        assert "2 of 5 arithmetic nodes in FP32" in " ".join(str(result).split())
