import ast
import json
import os
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from precbisect import BuildOptions, PrecbisectError, export_plan, verify_plan
from precbisect.cli import app
from precbisect.common.signature import ShapeRange
from tests.helpers.graphs import INT64, Builder, broken_norm, normal
from tests.helpers.marks import posix
from tests.helpers.plans import plan_for

WRITABLE = ["$(touch hit)", "`touch hit`", 'a "b"; touch hit', "new\nline", "scope:0", "層\\n", '"""', "-x=1"]
UNWRITABLE = {"a,b": "a_b_2", "it's": "it_s", "any*": "any_"}
OPTIONS = BuildOptions(workspace_mib=64, optimization_level=2, tactic_sources=("CUBLAS",))


def tanh_chain(names, source="x", shape=(4,)):
    g = Builder()
    value = g.input(source, shape)
    for number, name in enumerate(names):
        [value] = g.op("Tanh", name, value, outputs=[f"t{number}"])
    return g.model(value)


def argv_of(script, *extra, shell=()):
    """What the script hands to its program, which is a stand-in that prints its arguments."""
    tools = script.parent.parent / "tools"
    tools.mkdir(exist_ok=True)
    for name in ("trtexec", "polygraphy"):
        (tools / name).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
        (tools / name).chmod(0o755)
    environment = (os.environ if shell else {}) | {"PATH": f"{tools}{os.pathsep}{os.defpath}"}
    command = [*shell, script, *extra]
    printed = subprocess.run(command, env=environment, cwd=tools, capture_output=True, check=True)
    assert not (tools / "hit").exists()
    return printed.stdout.decode().split("\0")[:-1]


def listed(argv, flag):
    """Read a flag as trtexec does: split at commas, then at each entry's last colon."""
    [value] = [word.partition("=")[2] for word in argv if word.startswith(f"{flag}=")]
    return dict(entry.rsplit(":", 1) for entry in value.split(","))


def verdict_in(folder):
    return {e.key: e.value for e in onnx.load(folder / "model.mixed.onnx").metadata_props}[
        "precbisect.verdict"
    ]


@posix
def test_trtexec_gets_the_pins_the_shapes_and_the_options(tmp_path):
    model, _ = broken_norm("rows")
    shapes = {"x": ShapeRange((1, 64), (4, 64), (8, 64))}
    out = tmp_path / "a folder's $name"
    exported = export_plan(model, plan_for(model, "square", "mean", shapes=shapes, build=OPTIONS), out)
    settings = [
        *("--noTF32", "--minShapes=x:1x64", "--optShapes=x:4x64", "--maxShapes=x:8x64"),
        *("--memPoolSize=workspace:64", "--builderOptimizationLevel=2"),
    ]
    assert exported.warnings == ()
    assert sorted(exported.files) == sorted(out.glob("[!.]*"))
    assert argv_of(out / "trtexec.sh", "--verbose") == [
        *(f"--onnx={out}/model.fp32.onnx", "--saveEngine=trtexec.engine"),
        *("--fp16", "--precisionConstraints=obey"),
        "--layerPrecisions=square:fp32,mean:fp32,graph_constant0:fp32",
        "--layerOutputTypes=square:fp32,mean:fp32,graph_constant0:fp32",
        *settings,
        "--tacticSources=+CUBLAS,-CUBLAS_LT,-CUDNN,-EDGE_MASK_CONVOLUTIONS,-JIT_CONVOLUTIONS",
        "--verbose",
    ]
    assert argv_of(out / "trtexec-typed.sh") == [
        *(f"--onnx={out}/model.mixed.onnx", "--saveEngine=trtexec.engine", "--stronglyTyped"),
        *settings,
        "--tacticSources=+CUBLAS,-EDGE_MASK_CONVOLUTIONS,-JIT_CONVOLUTIONS",
    ]


@posix
def test_names_stay_text_or_are_renamed_and_reported(tmp_path):
    names, out = [*WRITABLE, *UNWRITABLE], tmp_path / "out"
    model = tanh_chain([*names, "a_b"])
    exported = export_plan(model, plan_for(model, *names), out)
    expected = [*WRITABLE, *UNWRITABLE.values()]
    assert listed(argv_of(out / "trtexec.sh"), "--layerPrecisions") == dict.fromkeys(expected, "fp32")
    assert [node.name for node in onnx.load(out / "model.fp32.onnx").graph.node] == [*expected, "a_b"]
    assert exported.renamed == UNWRITABLE
    assert all(repr(name) in exported.warnings[0] for name in UNWRITABLE)

    script = out / "polygraphy_pins.py"
    tree = ast.parse(script.read_text(encoding="ascii"), feature_version=(3, 8))
    assert not any(
        "precbisect" in ast.dump(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)
    )
    assert runpy.run_path(str(script))["FP32"] == names


@posix
def test_unnamed_nodes_have_their_ids_in_the_copy(tmp_path):
    model, out = tanh_chain(["", "", ""]), tmp_path / "out"
    export_plan(model, plan_for(model, "Tanh_t1"), out, formats="trtexec")
    assert listed(argv_of(out / "trtexec.sh"), "--layerPrecisions") == {"Tanh_t1": "fp32"}
    assert onnx.load(out / "model.fp32.onnx").graph.node[1].name == "Tanh_t1"


@pytest.mark.slow
@posix
def test_long_lists_are_shortened_to_fit_one_argument(tmp_path):
    names, out = [f"{'block/' * 200}{number}" for number in range(120)], tmp_path / "out"
    model = tanh_chain([*names, "last"])
    exported = export_plan(model, plan_for(model, *names), out, formats="trtexec")
    assert list(listed(argv_of(out / "trtexec.sh"), "--layerPrecisions")) == [f"n{n}" for n in range(120)]
    assert onnx.load(out / "model.fp32.onnx").graph.node[7].name == exported.renamed[names[7]] == "n7"
    assert "128 KiB" in exported.warnings[0]


@pytest.mark.slow
def test_windows_gets_a_command_that_it_can_hold_or_a_warning(tmp_path):
    names = [f"/{'block/' * 30}{number}" for number in range(120)]
    model = tanh_chain([*names, "last"])
    exported = export_plan(model, plan_for(model, *names), tmp_path / "long", formats="trtexec")
    assert len(exported.renamed) == 120
    assert len((tmp_path / "long" / "trtexec.ps1").read_text(encoding="utf-8")) < 32_767

    names = [f"node{number}" for number in range(1600)]
    model = tanh_chain([*names, "last"])
    exported = export_plan(model, plan_for(model, *names), tmp_path / "many", formats="trtexec")
    assert {path.name for path in exported.files if path.suffix == ".ps1"} == {"trtexec-typed.ps1"}
    assert "trtexec-typed.ps1" in exported.warnings[-1]


@posix
@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
def test_powershell_passes_what_the_shell_does(tmp_path):
    names, out = (
        [*WRITABLE, "$env:PATH", "\u2019; touch hit", 'ends\\"', "%PATH%"],
        tmp_path / "a folder's $name",
    )
    model, extra = tanh_chain([*names, "last"], "/in put:0", ["n"]), ['a "b"', "c d\\"]
    export_plan(model, plan_for(model, *names, shapes={"/in put:0": ShapeRange((1,), (2,), (3,))}), out)
    shell = [shutil.which("pwsh"), "-NoProfile", "-File"]
    for stem in ("trtexec", "trtexec-typed"):
        assert argv_of(out / f"{stem}.ps1", *extra, shell=shell) == argv_of(out / f"{stem}.sh", *extra)


@posix
def test_git_bash_is_told_to_leave_names_alone_and_to_convert_paths(tmp_path):
    model, out = tanh_chain(["/a/Tanh", "b"], "/x", ["n"]), tmp_path / "out"
    export_plan(model, plan_for(model, "/a/Tanh", shapes={"/x": ShapeRange((1,), (2,), (3,))}), out)
    (tmp_path / "show").write_text('#!/bin/sh\nprintf %s "$MSYS2_ARG_CONV_EXCL"\n')
    (tmp_path / "show").chmod(0o755)
    environment = os.environ | dict.fromkeys(("TRTEXEC", "POLYGRAPHY"), str(tmp_path / "show"))
    for script in out.glob("*.sh"):
        spared = tuple(subprocess.check_output([script], env=environment, text=True).split(";"))
        slashed = [word for word in argv_of(script) if "/" in word]
        assert [word.startswith(spared) for word in slashed] == [str(out) not in word for word in slashed]


@posix
def test_strict_fp16_spares_indices_shapes_and_network_outputs(tmp_path):
    g, out = Builder(), tmp_path / "out"
    x = g.input("x", [4, 8])
    size = g.op("Sqrt", "size", g.op("Cast", "float", g.op("Size", "count", x), to=1))
    y = g.op("Gemm", "dense", g.op("Div", "scale", x, size), g.constant(normal(8, 8), "w,1"))
    values, indices = g.op("TopK", "top", y, np.array([2]), outputs=["values", "indices"])
    model = g.model(g.op("Tanh", "last", values), (indices, None, INT64))
    exported = export_plan(model, plan_for(model, "dense", build=BuildOptions(strict_fp16=True)), out)
    argv = argv_of(out / "trtexec.sh")
    assert listed(argv, "--layerPrecisions") == {
        "scale": "fp16",
        "dense": "fp32",
        "top": "fp16",
        "last": "fp16",
    }
    assert listed(argv, "--layerOutputTypes") == {"scale": "fp16", "dense": "fp32"}
    assert not any("Shapes" in word for word in argv)
    assert "'w,1'" in exported.warnings[0]
    assert "several layers of 'dense'" in exported.warnings[1]
    assert runpy.run_path(str(out / "polygraphy_pins.py"))["FP16"] == ["size", "scale", "top", "last"]


def test_an_input_that_trtexec_cannot_name_is_an_error(tmp_path):
    model = tanh_chain(["a", "b"], "x,y", ["n"])
    plan = plan_for(model, "a", shapes={"x,y": ShapeRange((1,), (2,), (3,))})
    with pytest.raises(PrecbisectError, match="input 'x,y'"):
        export_plan(model, plan, tmp_path)
    assert not list(tmp_path.iterdir())
    assert len(export_plan(model, plan, tmp_path, formats=["onnx", "polygraphy"]).files) == 4


@pytest.mark.slow
@posix
def test_polygraphy_accepts_the_command(tmp_path):
    model, out = tanh_chain(["a", "b"], "in put:0", ["n"]), tmp_path / "out"
    shapes = {"in put:0": ShapeRange((1,), (2,), (3,))}
    export_plan(model, plan_for(model, "a", shapes=shapes, build=OPTIONS), out)
    # `run` takes the builder flags of `convert`, and prints what it would do without needing TensorRT.
    flags = [
        word for word in argv_of(out / "polygraphy.sh")[1:] if not word.startswith(("--convert", "--output"))
    ]
    main = "import sys; from polygraphy.tools._main import main; sys.exit(main())"
    command = [sys.executable, "-c", main, "run", *flags, "--trt", "--gen-script", "-"]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in (
        *("fp16=True", "precision_constraints='obey'", "builder_optimization_level=2"),
        *(f"InvokeFromScript('{out}/polygraphy_pins.py', name='postprocess')", "[trt.TacticSource.CUBLAS]"),
        *("add('in put:0', min=[1], opt=[2], max=[3])", f"trt.MemoryPoolType.WORKSPACE: {64 << 20}"),
    ):
        assert expected in code
    assert "tf32" not in code


def test_the_polygraphy_script_pins_a_parsed_network(tmp_path, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    model, _ = broken_norm()
    export_plan(model, plan_for(model, "square", "mean", build=BuildOptions(strict_fp16=True)), tmp_path)
    postprocess = runpy.run_path(str(tmp_path / "polygraphy_pins.py"))["postprocess"]
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(tmp_path / "model.fp32.onnx"))

    # TensorRT-RTX has the real parser but no per-layer precisions, so stand-ins record them.
    kept = ("name", "type", "metadata", "num_inputs", "num_outputs", "get_input", "get_output")
    layers = [
        SimpleNamespace(
            **{key: getattr(layer, key) for key in kept}, precision=None, set_output_type=lambda *_: 0
        )
        for layer in network
    ]
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    postprocess(network=SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__))
    held = {layer.name: layer.precision for layer in layers}
    assert [held[name] for name in ("graph_constant0", "square", "mean")] == [trt.float32] * 3
    assert [held[name] for name in ("shift", "root", "scale", "head")] == [trt.float16] * 4
    with pytest.raises(ValueError, match="no layer for 2 pinned"):
        postprocess(network=SimpleNamespace(num_layers=0))


def test_the_mixed_onnx_claims_only_what_fresh_proofs_show(tmp_path):
    model, sample = broken_norm()

    def verdict(plan, source=model):
        said = export_plan(source, plan, tmp_path, formats="onnx", accept_retrained=True).verdict
        assert verdict_in(tmp_path) == said
        return said

    def proved(*pins):
        return verify_plan(
            model, plan_for(model, *pins, target=["rel_l2=0.01"]), [sample], backend="emulator"
        ).plan

    good = proved("square", "mean")
    good = good.model_copy(update={"target": good.proofs[0].target})
    assert verdict(good) == "This model meets the target (emulated)."
    assert verdict(proved()).startswith("This model misses the target")
    assert "rel_l2" in verdict(good.model_copy(update={"target": ("max_abs=0",)}))

    constrained = good.proofs[0].model_copy(update={"route": "constraints"})
    retrained = onnx.ModelProto.FromString(model.SerializeToString())
    retrained.graph.initializer[-1].raw_data = normal(64, 64, seed=9).tobytes()
    assert {
        verdict(good.model_copy(update={"fp32_nodes": good.fp32_nodes[:1]})),
        verdict(good.model_copy(update={"proofs": (constrained,)})),
        verdict(good, retrained),
    } == {"This model has not been run."}
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["model.mixed.onnx"]


@pytest.mark.parametrize(
    ("name", "data"), [("model.fp32.onnx", "weights"), ("source.onnx", "model.mixed.onnx.data")]
)
def test_the_source_model_is_never_replaced(tmp_path, name, data):
    model, _ = broken_norm()
    plan = plan_for(model, "square")
    onnx.save(model, tmp_path / name, save_as_external_data=True, location=data)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(PrecbisectError, match="part of the source model"):
        export_plan(tmp_path / name, plan, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_command_writes_the_chosen_formats(tmp_path):
    model, out = tanh_chain(["a,b", "c"]), tmp_path / "out"
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "plan.json").write_text(json.dumps(plan_for(model, "a,b").model_dump(mode="json")))
    command = ["export", str(tmp_path / "m.onnx"), str(tmp_path / "plan.json"), "--out", str(out), "--format"]
    assert "Choose from onnx" in str(CliRunner().invoke(app, [*command, "yaml"]).exception)
    result = CliRunner().invoke(app, [*command, "trtexec"])
    assert result.exit_code == 0
    assert "'a,b' is 'a_b'" in result.output
    assert {p.name for p in out.glob("[!.]*")} == {
        "model.fp32.onnx",
        "model.mixed.onnx",
        "trtexec.sh",
        "trtexec-typed.sh",
        "trtexec.ps1",
        "trtexec-typed.ps1",
    }
