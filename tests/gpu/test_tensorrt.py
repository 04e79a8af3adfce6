"""Real TensorRT on a real GPU. The builder keeps tiny graphs in FP32 unless it is held to FP16."""

import hashlib

import numpy as np
import onnx
import pytest

import precbisect
from precbisect import BuildOptions, find_culprit_layers, trace_layers, verify_plan
from precbisect.backends.tensorrt.builder import Request, build
from tests.helpers.graphs import BOOL, INT64, Builder, broken_norm, names, normal, rms_norm, with_outlier
from tests.helpers.graphs_rewritten import shared_epsilon

pytestmark = pytest.mark.gpu
STRICT = BuildOptions(strict_fp16=True)


def find(model, inputs, build=STRICT, **options):
    result = find_culprit_layers(model, inputs, backend="tensorrt", build=build, **options)
    print(result, *result.trials, sep="\n")
    return result


def test_main_job_delivers_the_engine_that_it_proved(tensorrt, tmp_path):
    model, sample = broken_norm()
    result = find(model, sample)
    assert result.target_met
    assert names(result) == ["square", "mean"]
    assert result.figures["fp16"].error > 0.5
    assert 1e-5 < result.figures["mixed"].error < 1e-2
    assert result.figures["fp32"].error < 1e-5
    assert all(not figures.emulated and figures.latency_ms > 0 for figures in result.figures.values())
    assert result.plan.engine_builds == 3

    result.save_engine(tmp_path / "model.engine")
    proof = result.plan.proofs[0]
    assert (proof.gpu, proof.versions) == (tensorrt.gpu, tensorrt.versions)
    assert proof.engine_sha256 == hashlib.sha256((tmp_path / "model.engine").read_bytes()).hexdigest()
    assert verify_plan(model, result.plan, sample, engine=tmp_path / "model.engine").error == proof.error


def test_build_and_verify_follow_the_plan(tensorrt, tmp_path):
    model, sample = broken_norm()
    plan = find_culprit_layers(model, sample, backend="emulator", build=STRICT).plan
    with pytest.warns(precbisect.NotRunWarning):
        precbisect.build_engine(model, plan.model_copy(update={"fp32_nodes": ()}), tmp_path / "plain.engine")
    assert verify_plan(model, plan, sample, engine=tmp_path / "plain.engine").error > 0.5
    repeated = verify_plan(model, plan, sample, backend="tensorrt", runs=3, builds=2)
    assert repeated.target_met
    assert repeated.run_spread == 0
    assert repeated.build_spread < 1e-2


def test_trace_names_the_blow_up(tensorrt):
    model, sample = broken_norm()
    trace = trace_layers(model, sample, backend="tensorrt", build=STRICT)
    print(*trace.layers, sep="\n")
    assert trace.environment == tensorrt
    assert trace.first_blow_up == "square"


def test_accumulation_that_the_emulator_misses(weak_tensorrt, no_pin_is_free):
    g = Builder()
    x = g.op("Relu", "act", g.input("x", [1, 512, 14, 14]))
    deep = g.op("Conv", "deep", x, normal(64, 512, 3, 3, seed=1, scale=0.02), pads=[1, 1, 1, 1])
    model = g.model(g.op("Mul", "gain", deep, 0.5))
    sample = {"x": normal(1, 512, 14, 14)}
    target = "rel_l2=7e-4"
    assert not find_culprit_layers(model, sample, target=target, backend="emulator").culprits
    result = find(model, sample, target=target, measure_latency=False)
    assert result.target_met
    assert [(c.name, c.cause) for c in result.culprits] == [("deep", "accumulation")]


def test_tf32_is_named_when_fp32_misses_a_tight_target(weak_tensorrt, no_pin_is_free):
    g = Builder()
    product = g.op(
        "MatMul", "product", g.op("Abs", "size", g.input("x", [512, 1024])), normal(1024, 1024, seed=1)
    )
    model = g.model(g.op("Neg", "flip", product))
    result = find(
        model, {"x": normal(512, 1024)}, BuildOptions(tf32=True), target="rel_l2=1e-5", measure_latency=False
    )
    assert not result.target_met
    assert "FP32 nodes cannot help" in result.verdict
    assert "With TF32 off it meets the target" in result.verdict
    assert any("first diverges at 'product'" in note for note in result.notes)
    assert not result.culprits


def test_dynamic_profile_with_overflow_at_the_largest_shape_only(tensorrt):
    g = Builder()
    total = g.op("ReduceSum", "total", g.op("Abs", "size", g.input("x", ["rows", 256])), [0, 1], keepdims=1)
    model = g.model(g.op("Div", "share", "x", g.op("Sqrt", "root", total)))
    samples = [{"x": normal(rows, 256)} for rows in (1, 16, 512)]
    shapes = {"min_shapes": "x:1x256", "opt_shapes": "x:16x256", "max_shapes": "x:[512,256]"}
    result = find(model, samples, measure_latency=False, **shapes)
    assert result.target_met
    assert names(result) == ["total", "root"]
    assert result.plan.shapes["x"].max == (512, 256)


def test_pin_inside_a_subgraph(tensorrt):
    then, otherwise, g = Builder("then"), Builder("else"), Builder()
    x = g.input("x", [4, 64])
    branches = {
        "then_branch": then.graph((rms_norm(then, x), [4, 64])),
        "else_branch": otherwise.graph((otherwise.op("Neg", "flip", x), [4, 64])),
    }
    model = g.model(g.op("If", "choose", g.input("flag", [], BOOL), **branches))
    samples = [{"x": with_outlier(4, 64), "flag": np.array(flag)} for flag in (True, False)]
    result = find(model, samples)
    assert result.target_met
    assert names(result) == ["square", "mean"]
    assert result.figures["fp16"].error > 0.5


def test_input_that_holds_a_shape(tensorrt):
    g = Builder()
    model = g.model(rms_norm(g, g.op("Reshape", "fold", g.input("x", [256]), g.input("shape", [2], INT64))))
    result = find(
        model, {"x": with_outlier(4, 64).ravel(), "shape": np.array([4, 64])}, measure_latency=False
    )
    assert result.target_met
    assert names(result) == ["fold", "square", "mean"] or names(result) == ["square", "fold", "mean"]


def test_built_in_plugin_makes_the_fp32_engine_the_reference(weak_tensorrt):
    g = Builder()
    activated = g.op("CustomGeluPluginDynamic", "plugin", g.input("x", [4, 4, 64]), domain="trt", type_id=0)
    model = g.model(rms_norm(g, activated), domains=["trt"])
    # This plugin needs neither cuBLAS nor cuDNN, so they need not be installed.
    options = BuildOptions(strict_fp16=True, tactic_sources=())
    result = find(model, {"x": with_outlier(4, 4, 64)}, options, measure_latency=False)
    assert result.target_met
    assert names(result) == ["square", "mean"]
    assert result.culprits[0].cause == "overflow"
    assert any("the FP32 engine is the reference" in note for note in result.notes)


def test_apply_plan_to_own_network(weak_tensorrt, tmp_path):
    import tensorrt as trt

    model, sample = broken_norm()
    for node in model.graph.node:
        node.name = ""
    plan = find_culprit_layers(model, sample, backend="emulator", build=STRICT).plan
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    config = builder.create_builder_config()
    precbisect.apply_plan(model, plan, network, config)
    (tmp_path / "own.engine").write_bytes(bytes(builder.build_serialized_network(network, config)))
    assert 1e-5 < verify_plan(model, plan, sample, engine=tmp_path / "own.engine").error < 1e-2


def test_builder_options_are_recorded_and_two_workers_build(weak_tensorrt, tmp_path):
    model, sample = broken_norm()
    cache = tmp_path / "timing.cache"
    options = BuildOptions(strict_fp16=True, workspace_mib=256, tactic_sources=(), timing_cache=str(cache))
    result = find(model, sample, options, workers=precbisect.Workers(jobs=2, devices=[0]))
    assert result.target_met
    assert result.plan.proofs[0].build == options
    assert cache.stat().st_size > 0


def test_builds_with_the_same_settings_share_their_timings(weak_tensorrt, tmp_path):
    import tensorrt as trt

    g = Builder()
    onnx.save(g.model(g.op("Conv", "conv", g.input("x", [1, 8, 16, 16]), normal(8, 8, 3, 3))), tmp_path / "m")
    logger, timings = trt.Logger(), {}
    maker = trt.Builder(logger)
    empty = maker.create_builder_config().create_timing_cache(b"").serialize().nbytes
    for tf32 in (False, False, True):
        request = Request(str(tmp_path / "m"), BuildOptions(tf32=tf32), {}, {}, None)
        build(trt, maker, logger, request, timings=timings)
    assert [cache.serialize().nbytes > empty for cache in timings.values()] == [True, True]


def test_a_file_that_is_no_engine_is_an_error_with_tensorrts_words(tensorrt, tmp_path):
    model, sample = broken_norm()
    plan = find_culprit_layers(model, sample, backend="emulator").plan
    (tmp_path / "junk.engine").write_bytes(bytes(range(256)) * 8)
    with pytest.raises(precbisect.PrecbisectError, match=r"(?i)cannot load the engine.*serialization"):
        verify_plan(model, plan, sample, engine=tmp_path / "junk.engine")


def test_the_mixed_onnx_is_built_with_its_own_types(tensorrt):
    result = find(*broken_norm(), BuildOptions(strongly_typed=True))
    assert result.environment.route in ("typed", "held")
    assert (result.target_met, names(result)) == (True, ["square", "mean"])
    assert result.figures["fp16"].error > 0.5


def test_pinned_nodes_in_a_transformer_may_share_a_constant_that_fp16_lacks(weak_tensorrt):
    model, sample = shared_epsilon()
    result = find(model, sample, measure_latency=False, edges="none", rewrites=False)
    assert (result.target_met, result.plan.engine_builds) == (True, 1)
    assert result.figures["mixed"].error > 1e-5
