"""The real trtexec, from PATH, here and through an sshd on loopback."""

import os
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest

from precbisect import BuildOptions, export_plan, find_culprit_layers, verify_plan
from precbisect.backends.base import Setup, Variant
from precbisect.backends.trtexec.backend import TrtexecBackend
from precbisect.common.signature import ShapeRange
from precbisect.errors import BuildError
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.gpu.conftest import working
from tests.helpers.graphs import INT64, Builder, broken_norm, names, normal
from tests.helpers.plans import plan_for
from tests.helpers.sshd import loopback

pytestmark = pytest.mark.gpu

# So small a graph would stay in FP32 if the builder were free to choose.
STRICT = BuildOptions(strict_fp16=True)


@pytest.fixture(scope="module", autouse=True)
def trtexec():
    return working("trtexec")


@pytest.fixture(params=[None, "loop"], ids=["here", "ssh"])
def backend(request, tmp_path_factory, monkeypatch):
    with loopback(tmp_path_factory.mktemp("sshd")) as path:
        monkeypatch.setenv("PATH", path)
        with closing(TrtexecBackend(Setup(trtexec=shutil.which("trtexec"), host=request.param))) as opened:
            yield opened


def test_find_mends_a_norm():
    model, sample = broken_norm()
    result = find_culprit_layers(model, [sample], backend="trtexec", build=STRICT)
    assert result.target_met
    assert {"square", "mean"} <= set(names(result))
    assert any(proof.backend == "trtexec" and proof.target_met for proof in result.plan.proofs)


def test_int64_dynamic_shapes_odd_names_a_cache_and_latency(backend, tmp_path):
    # These two would share a raw file, so with both exposed the outputs come back as JSON.
    g, table, twins = Builder(), normal(50, 8), ("a/b", "a:b")
    g.op("Gather", "look $(up)", table, g.input("token ids:0", ["n"], INT64), outputs=[twins[0]])
    g.op("Neg", "negate", twins[0], outputs=[twins[1]])
    model = load_model(g.model(g.op("Abs", "/last/Abs", twins[1])))
    options = BuildOptions(timing_cache=str(tmp_path / "cache"))
    profile = {"token ids:0": ShapeRange((1,), (3,), (5,))}
    for exposed in ((), twins):
        variant = Variant(decide(model, model.pinnable), options, profile, exposed)
        backend.prepare(model, variant, tmp_path / f"{len(exposed)}.engine")
        for ids in ([49], [3, 1, 4, 1, 5]):
            outputs = backend.run({"token ids:0": np.array(ids)})
            assert outputs["/last/Abs_out"] == pytest.approx(abs(table[ids]), rel=1e-5)
    assert outputs["a:b"] == pytest.approx(-table[ids], rel=1e-5)
    assert (tmp_path / "cache").stat().st_size
    assert 0 < backend.latency({"token ids:0": np.array([1, 2, 3])}) < 10
    with pytest.raises(BuildError, match="cannot run the engine"):
        backend.run({"token ids:0": np.arange(6)})


@pytest.mark.parametrize("backend", [None], indirect=True)
def test_an_input_that_is_a_shape(backend, tmp_path):
    g, x = Builder(), normal(24)
    y = g.op("Reshape", "fold", g.op("Neg", "negate", g.input("x", [24])), g.input("size", [2], INT64))
    model, values = load_model(g.model(y)), {"size": ShapeRange((4, 6), (4, 6), (4, 6))}
    variant = Variant(decide(model, model.pinnable), BuildOptions(), {}, (), values)
    backend.prepare(model, variant, tmp_path / "engine")
    assert np.array_equal(backend.run({"x": x, "size": np.array([4, 6])})[y], -x.reshape(4, 6))


def test_the_exported_script_builds_a_passing_engine_only_with_the_pins(trtexec, tmp_path):
    model, sample = broken_norm()
    script, errors = "trtexec.sh" if trtexec.route == "constraints" else "trtexec-typed.sh", []
    for pins in (["square", "mean"], []):
        plan, out = plan_for(model, *pins, build=STRICT), tmp_path / str(len(pins))
        export_plan(model, plan, out)
        # trtexec may crash on its way out, with the engine saved.
        subprocess.run(["sh", out / script], env=os.environ | {"ENGINE": str(out / "engine")}, check=False)
        errors.append(verify_plan(model, plan, [sample], backend="trtexec", engine=out / "engine").error)
    assert errors[0] < 1e-2 < 0.5 < errors[1]
