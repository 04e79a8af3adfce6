from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from precbisect import Limits, Plan, PrecbisectError, reduce_model, verify_plan
from precbisect.backends import choice
from precbisect.cli import app
from precbisect.errors import BuildError
from precbisect.graph import writing
from precbisect.reduce.search import shrink
from tests.helpers import faulty
from tests.helpers.graphs import BOOL, Builder, broken_norm, normal, rms_norm, with_outlier
from tests.helpers.plans import plan_for

SAMPLE = {"x": normal(4, 64)}


def negations(g, value, count, prefix="step"):
    for number in range(count):
        value = g.op("Neg", f"{prefix}{number}", value)
    return value


def neg_chain(count=40):
    g = Builder()
    return g.model(negations(g, g.input("x", [4, 64]), count))


def install_noise(monkeypatch, prepare):
    """A backend that asks `prepare(model)` which nodes to get wrong in each build."""

    class Backend(faulty.FaultyBackend):
        def prepare(self, model, variant, engine=None):
            assert not variant.exposed
            self.faults = replace(self.faults, noisy=dict.fromkeys(prepare(model), 0.2))
            return super().prepare(model, variant, engine)

    monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": partial(Backend, faulty.Faults())})


@pytest.mark.parametrize("first", [0, 1, 517, 997])
def test_shrinking_takes_few_questions(first):
    nodes, asked = [str(number) for number in range(1000)], set()
    fault = frozenset(nodes[first : first + 3])
    # Every other node is a side branch.
    feeders = {node: nodes[max(at - 2, 0) : at][:1] for at, node in enumerate(nodes)}
    assert shrink(nodes, feeders, lambda kept: asked.add(kept) or fault <= kept) == fault
    assert len(asked) <= 19


@pytest.mark.slow
def test_an_overflow_is_saved_with_the_worst_samples_real_inputs(tmp_path):
    g = Builder()
    before = g.op("Mul", "/block/Mul", negations(g, g.input("x", ["rows", 64]), 30), 2.0)
    model = g.model(negations(g, rms_norm(g, before), 30, "after"))
    samples = [SAMPLE, {"x": with_outlier(3, 64)}, SAMPLE]
    found = reduce_model(model, tmp_path, samples, backend="emulator")

    assert (found.fails, found.nodes) == (True, ("square",))
    assert found.trials <= 9
    assert sorted(found.files) == sorted(tmp_path.glob("[!.]*"))
    saved, inputs, plan = found.files
    onnx.checker.check_model(saved, full_check=True)
    with np.load(inputs) as arrays:
        assert list(arrays) == [before]
        np.testing.assert_array_equal(arrays[before], samples[1]["x"] * 2)
    assert not verify_plan(saved, plan, inputs, backend="emulator").target_met


def test_a_harmless_infinity_is_passed_over(tmp_path):
    g = Builder()
    x = g.input("x", [4, 64])
    masked = g.op("Add", "mask", x, g.op("Mul", "bias", g.input("hidden", [64]), -1e4 * 6))
    masked = g.op("Add", "again", masked, "bias_out")
    weights = g.op("Softmax", "soft", negations(g, masked, 12))
    model = g.model(rms_norm(g, g.op("Add", "join", weights, g.input("y", [4, 64]))))
    sample = SAMPLE | {"hidden": np.float32(np.arange(64) > 50), "y": with_outlier(4, 64)}
    assert reduce_model(model, tmp_path, [sample], backend="emulator").nodes == ("square",)


def test_a_plans_pins_go_with_the_cut_and_any_target_serves(tmp_path):
    model, sample = broken_norm()
    plan = plan_for(model, "square", "head")
    found = reduce_model(model, tmp_path, [sample], plan=plan, target="head_out:top1=1", backend="emulator")
    assert found.nodes == ("mean",)
    assert Plan.load(found.files[2]).target == ("rel_l2=0.01",)


def test_where_only_a_guard_fails_ordinary_rounding_is_no_fault(tmp_path):
    g = Builder()
    boxes = g.op("Mul", "boxes", negations(g, g.input("x", [64, 4]), 6), 500.0)
    scores = g.op("Sub", "scores", g.op("Add", "lift", g.input("y", [64, 4]), 300.0), 300.0)
    model = g.model(g.op("Concat", "join", boxes, negations(g, scores, 6, "after"), axis=1))
    sample = {"x": normal(64, 4), "y": normal(64, 4, seed=1) / 4}
    found = reduce_model(model, tmp_path, [sample], backend="emulator")
    assert found.fails
    assert found.nodes == ("lift",)
    assert Plan.load(found.files[2]).target == ("rel_l2=0.01", "guards=0.05")


def test_where_only_a_guard_sees_the_fault_the_cut_keeps_that_guard(tmp_path):
    g = Builder()
    model = g.model(g.op("Add", "lift", negations(g, g.input("x", [4, 64]), 9), 1000.0))
    found = reduce_model(model, tmp_path, [SAMPLE], backend="emulator")
    assert (found.fails, found.nodes) == (True, ("lift",))
    saved, inputs, plan = found.files
    assert not verify_plan(saved, plan, inputs, backend="emulator").target_met
    assert Plan.load(plan).target == ("rel_l2=0.01", "guards=0.05", "varies=0.03")


def test_a_wrong_fp32_engine_is_reduced_with_its_weights(tmp_path, monkeypatch):
    g, weight = Builder(), normal(64, 64, seed=1)
    x = g.op("MatMul", "early", negations(g, g.input("x", [4, 64]), 9), normal(64, 64, seed=2))
    y = g.op("MatMul", "dense", x, g.op("Transpose", "turn", weight))
    faulty.install(monkeypatch, noisy={"dense": 1e-3}, in_fp32_too=True)
    # As for a model that is too large for one file.
    monkeypatch.setattr(writing, "SINGLE_FILE_BYTES", 0)
    model = g.model(negations(g, y, 9, "after"))
    found = reduce_model(model, tmp_path, [SAMPLE], fp32=True, target="rel_l2=1e-5", backend="faulty")

    assert found.nodes == ("turn", "dense")
    assert found.error == pytest.approx(1e-3, rel=0.01)
    assert (tmp_path / "reduced.onnx.data").read_bytes() == weight.tobytes()
    assert [node.name for node in Plan.load(found.files[2]).fp32_nodes] == ["dense"]


@pytest.mark.slow
def test_a_fusion_fault_keeps_the_fused_nodes(tmp_path, monkeypatch):
    fused = ("step16", "step17", "step18")

    def wrong(model):
        whole = model.nodes.keys() >= set(fused) and not {"step16_out", "step17_out"} & model.boundary
        return fused[-1:] if whole else ()

    install_noise(monkeypatch, wrong)
    assert reduce_model(neg_chain(), tmp_path, [SAMPLE], backend="faulty").nodes == fused


@pytest.mark.slow
def test_a_failed_build_never_counts_as_failing(tmp_path, monkeypatch):
    def wrong(model):
        if "step12" not in model.nodes:
            raise BuildError("no tactic conforms")
        return ["step14"]

    install_noise(monkeypatch, wrong)
    found = reduce_model(neg_chain(), tmp_path, [SAMPLE], backend="faulty")
    assert found.nodes == ("step12", "step14")
    assert "no tactic conforms" in found.notes[0]

    with pytest.raises(BuildError, match="no tactic conforms"):
        reduce_model(neg_chain(5), tmp_path, [SAMPLE], backend="faulty")


def test_nothing_is_saved_unless_it_fails_again(tmp_path, monkeypatch):
    install_noise(monkeypatch, lambda model: () if model.identity.name == "reduced.onnx" else ["step3"])
    found = reduce_model(neg_chain(8), tmp_path, [SAMPLE], backend="faulty")
    assert not found.fails
    assert "not when it was built again" in found.verdict
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("builds", "kept"), [(1, 40), (2, 20)])
def test_a_spent_budget_saves_the_smallest_so_far(tmp_path, monkeypatch, builds, kept):
    faulty.install(monkeypatch, noisy={"step3": 0.2})
    found = reduce_model(neg_chain(), tmp_path, [SAMPLE], backend="faulty", limits=Limits(max_builds=builds))
    assert (found.fails, len(found.nodes)) == (True, kept)
    assert "stopped early" in found.notes[0]


def test_branches_sequences_and_computed_shapes_survive_the_cut(tmp_path):
    g, then, otherwise = Builder(), Builder("then"), Builder("otherwise")
    x, flag = negations(g, g.input("x", ["rows", 64]), 4), g.input("file", [], BOOL)
    both = g.op("SequenceConstruct", "both", x, x)
    x = g.op("Reshape", "same", g.op("SequenceAt", "pick", both, np.array(1)), g.op("Shape", "shape", x))
    factor = g.constant(np.full((4, 64), 100.0) * np.ones((2, 1, 1)), "factor")
    product = then.op("Mul", "product", then.op("Reshape", "inner", x, "shape_out"), factor)
    branches = {
        "then_branch": then.graph(product),
        "else_branch": otherwise.graph(otherwise.op("Neg", "neg", x)),
    }
    model = g.model(negations(g, g.op("If", "choose", flag, **branches), 4, "after"))
    found = reduce_model(
        model, tmp_path, [{"x": with_outlier(4, 64, peak=800), "file": np.array(True)}], backend="emulator"
    )

    assert found.nodes == ("choose",)
    graph = onnx.load(found.files[0]).graph
    assert {info.name for info in graph.input} == {"file", "same_out"}
    assert {tensor.name for tensor in graph.initializer} == {"factor", "shape_out"}


@pytest.mark.slow
def test_the_command_and_its_exit_statuses(tmp_path):
    model, sample = broken_norm()
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **sample)
    out = tmp_path / "out"

    def run(source, *extra):
        flags = ["--inputs", tmp_path / "x.npz", "--backend", "emulator", "--out", out, *extra]
        return CliRunner().invoke(app, [str(word) for word in ("reduce", source, *flags)])

    assert run(tmp_path / "m.onnx", "--fp32").exit_code == 1
    assert not list(out.iterdir())
    result = run(tmp_path / "m.onnx")
    assert result.exit_code == 0
    assert "Kept 1 of 6 nodes" in result.output
    for refused, reason in (
        (run(out / "reduced.onnx"), "part of the source model"),
        (run(tmp_path / "m.onnx", "--fp32", "--plan", out / "reduced.plan.json"), "Give one of them"),
    ):
        assert isinstance(refused.exception, PrecbisectError)
        assert reason in str(refused.exception)
