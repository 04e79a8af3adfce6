"""What the trtexec backend sends and reads, here and through a real sshd. The program is a stand-in."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from precbisect import BuildOptions, Limits, Plugins
from precbisect.backends import choice
from precbisect.backends.base import PinsUnsupported, Setup, Variant
from precbisect.backends.trtexec.backend import TrtexecBackend
from precbisect.common.options import Trtexec
from precbisect.common.signature import ShapeRange
from precbisect.errors import BackendError, BuildError, OptionError
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers import trtexec_stand_in
from tests.helpers.graphs import INT64, Builder, normal
from tests.helpers.marks import posix
from tests.helpers.paths import ROOT
from tests.helpers.runtimes import wait_for
from tests.helpers.scripted import is_gone
from tests.helpers.sshd import loopback, write_program

pytestmark = posix

HOSTILE = '$(touch hit) `touch hit` "a"; b\\ 層:0'
X = normal(2, 32)
RANGE = ShapeRange((1, 32), (2, 32), (4, 32))


def small_model(source="x", outputs=("y",), first="first"):
    g = Builder()
    g.input("ids", [2], INT64)
    hidden = g.op("MatMul", first, g.input(source, ["rows", 32]), normal(32, 32))
    for number, name in enumerate(outputs):
        g.op("Tanh", f"last{number}", hidden, outputs=[name])
    return load_model(g.model(*outputs))


class Site:
    """A stand-in trtexec, and backends that use it."""

    def __init__(self, folder, host, stack):
        self.folder, self._stack = folder / f"it's {HOSTILE}", stack
        self.folder.mkdir()
        self.setup = Setup(trtexec=self.folder / "trtexec", host=host, scratch=folder)
        write_program(self.setup.trtexec, sys.executable, "-SE", trtexec_stand_in.__file__, self.folder)
        (self.folder / "calls").touch()
        self._settings = {}
        self.set(version="8.6.0", outputs={"y": "x"})

    def set(self, **settings):
        self._settings |= settings
        (self.folder / "settings.json").write_text(json.dumps(self._settings))

    def open(self, **changes):
        return self._stack.enter_context(closing(TrtexecBackend(replace(self.setup, **changes))))

    def prepare(self, backend, model=None, pins=(), source="x", **options):
        model, engine = model or small_model(), self.folder / f"{len(self.calls)}.engine"
        backend.prepare(model, Variant(decide(model, pins), BuildOptions(**options), {source: RANGE}), engine)
        return engine

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().split("\n")[:-1]]

    @property
    def flags(self):
        return self.calls[-1]["flags"]


@pytest.fixture(scope="module")
def path_with_ssh(tmp_path_factory):
    with loopback(tmp_path_factory.mktemp("sshd")) as path:
        yield path


@pytest.fixture(params=[None, "loop"], ids=["here", "ssh"])
def site(request, tmp_path, monkeypatch):
    if request.param:
        monkeypatch.setenv("PATH", request.getfixturevalue("path_with_ssh"))
    with ExitStack() as stack:
        yield Site(tmp_path, request.param, stack)


here = pytest.mark.parametrize("site", [None], indirect=True, ids=["here"])
over_ssh = pytest.mark.parametrize("site", ["loop"], indirect=True, ids=["ssh"])


@pytest.mark.slow
@here
@pytest.mark.parametrize("version", trtexec_stand_in.FLAGS)
def test_each_release_builds_runs_and_times(site, version):
    site.set(version=version)
    backend, is_typed = site.open(), version.startswith("11")
    found = backend.describe(BuildOptions())
    assert (found.backend, found.versions, found.gpu) == ("trtexec", {"tensorrt": version}, "Stand-in GPU")
    assert found.route == ("typed" if is_typed else "constraints")
    assert bool(backend.missing_ops()) == (version in ("8.2.1", "8.5.2"))

    built = onnx.load(site.prepare(backend, workspace_mib=64), "protobuf", load_external_data=False)
    assert any(node.op_type == "Cast" for node in built.graph.node) == is_typed
    assert ("--fp16" in site.flags) != is_typed
    assert [site.flags[f"--{end}Shapes"] for end in ("min", "opt", "max")] == ["x:1x32", "x:2x32", "x:4x32"]
    assert site.flags.keys() & {"--buildOnly", "--skipInference"}
    assert site.flags.get("--memPoolSize", "workspace:" + site.flags.get("--workspace", "")) == "workspace:64"

    sample = {"x": X.copy(), "ids": np.array([1, 2])}
    sample["x"][0, :3] = np.nan, np.inf, -np.inf
    tolerance = 1e-5 if version in ("8.2.1", "8.5.2") else 0
    np.testing.assert_allclose(backend.run(sample)["y"], sample["x"], rtol=tolerance, strict=True)
    sent = bytes.fromhex(site.calls[-1]["inputs"]["ids"])
    assert np.frombuffer(sent, "int32" if version.startswith("8") else "int64").tolist() == [1, 2]
    assert backend.latency(sample) == 2
    for options in backend.remedies(BuildOptions(tf32=True)).values():
        backend.describe(options)


@pytest.mark.slow
@here
def test_a_release_without_pins_refuses_only_them(site):
    backend = site.open()
    pinned = site.prepare(backend, pins=["first"])
    assert site.flags["--layerPrecisions"] == "first:fp32,graph_constant0:fp32"
    site.set(version="8.2.1")
    old, model = site.open(), small_model()
    with pytest.raises(PinsUnsupported, match=r"8\.2\.1 cannot set a layer's precision"):
        site.prepare(old, pins=["first"])
    old.prepare(model, Variant(decide(model, ["first"]), BuildOptions(), {}), pinned)
    assert old.run({"x": X})["y"].shape == X.shape
    site.prepare(old, pins=model.pinnable)
    assert "--fp16" not in site.flags
    for lacking in ({"optimization_level": 1}, {"strongly_typed": True}, {"tactic_sources": ("CUBLAS",)}):
        with pytest.raises(OptionError, match="has no"):
            old.describe(BuildOptions(**lacking))


@here
def test_attention_takes_the_typed_route_by_itself(site):
    site.set(version="10.3.0")
    g = Builder()
    x = g.input("x", [1, 2, 8, 16])
    site.prepare(site.open(), load_model(g.model(g.op("Attention", "attend", x, x, x), opset=23)))
    assert site.flags.keys() & {"--stronglyTyped", "--fp16", "--minShapes"} == {"--stronglyTyped"}


@here
def test_an_input_that_is_a_shape_gets_its_values(site):
    g = Builder()
    flat = g.op("Reshape", "flat", g.input("size", [1, 2], INT64), [2])
    model = load_model(g.model(g.op("Reshape", "fold", g.input("x", [64]), flat)))
    variant, backend = Variant(decide(model, ()), BuildOptions(), {}), site.open()
    with pytest.raises(OptionError, match="range of the input 'size'"):
        backend.prepare(model, variant, site.folder / "engine")
    backend.prepare(model, replace(variant, shape_values={"size": RANGE}), site.folder / "engine")
    assert site.flags["--maxShapes"] == "size:4x32"
    backend.run({"x": X.ravel(), "size": np.array([[2, 32]])})
    assert site.flags["--shapes"] == "size:2x32"


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [(f"{HOSTILE}!", ".dot", "-rf", "../up"), ("a/b", "a:b", 'q" ]')])
def test_names_stay_text(site, outputs):
    site.set(outputs=dict.fromkeys(outputs, HOSTILE))
    backend = site.open()
    site.prepare(backend, small_model(HOSTILE, outputs, f"{HOSTILE}\nit's"), [f"{HOSTILE}\nit's"], HOSTILE)
    assert site.flags["--layerOutputTypes"].startswith(f"{HOSTILE}\nit_s:fp32,")
    found = backend.run({HOSTILE: X})
    assert found.keys() == set(outputs)
    assert all(np.allclose(values, X) for values in found.values())
    # Only names that would share a raw file cost the digits that JSON drops.
    assert ("--exportOutput" in site.flags) == ("a/b" in outputs)
    assert not any("hit" in call["files"] for call in site.calls)


@here
def test_an_input_that_cannot_be_named_is_an_error(site):
    with pytest.raises(OptionError, match="cannot name the input 'x,y'"):
        site.prepare(site.open(), small_model("x,y"), source="x,y")


@pytest.mark.slow
@here
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shape": "2x-1"}, "size depends on the data"),
        ({"takes": "Half"}, "takes the input 'x' as float16"),
        ({"fault": "extra input"}, "input 'extra' that the model lacks"),
    ],
)
def test_outputs_that_cannot_be_trusted_are_an_error(site, settings, words):
    site.prepare(backend := site.open())
    site.set(**settings)
    with pytest.raises(BuildError, match=words):
        backend.run({"x": X})


@pytest.mark.slow
@here
@pytest.mark.parametrize(
    ("outputs", "is_exact"),
    [(["a" * 140, "b" * 140, "y"], True), ([f"{'a' * 75}{middle}{'z' * 75}" for middle in "bc"], False)],
)
def test_outputs_whose_file_names_are_cut_are_told_apart(site, outputs, is_exact):
    sample = {"x": X, "other": X[::-1]}
    sources = dict(zip(outputs, ["x", "other", "x"], strict=False))
    site.set(version="11.0.0", outputs=sources, shape="2x32")
    site.prepare(backend := site.open(), small_model(outputs=outputs))
    found = backend.run(sample)
    for name, source in sources.items():
        np.testing.assert_allclose(found[name], sample[source], rtol=0 if is_exact else 1e-5, strict=True)


@pytest.mark.slow
@here
@pytest.mark.parametrize("values", [X, X[:, :0]], ids=["some", "none"])
def test_a_recent_release_gives_outputs_of_data_dependent_shape(site, values):
    site.set(version="11.0.0", shape="2x-1")
    site.prepare(backend := site.open())
    np.testing.assert_allclose(backend.run({"x": values})["y"], values, rtol=1e-5, strict=True)


@pytest.mark.slow
def test_a_run_is_judged_by_its_files_and_never_by_an_earlier_one(site):
    site.set(fault="SIGSEGV")
    backend = site.open()
    assert site.prepare(backend).exists()
    np.testing.assert_array_equal(backend.run({"x": X})["y"], X)
    for fault, words in (("fail", "no tactic fits"), ("SIGKILL", "memory runs out")):
        site.set(fault=None)
        site.prepare(backend)
        site.set(fault=fault)
        with pytest.raises(BuildError, match=f"cannot run the engine.*{words}"):
            backend.run({"x": X})
        with pytest.raises(BuildError, match=f"cannot build the engine.*{words}"):
            site.prepare(backend)
    assert len(list(site.folder.glob("*.engine"))) == 3


@pytest.mark.slow
def test_what_does_not_work_is_said_at_the_start(site):
    with pytest.raises(BackendError, match=r"no program '/no/trtexec' on .*--trtexec"):
        site.open(trtexec="/no/trtexec").describe(BuildOptions())
    with pytest.raises(BackendError, match="does not answer as trtexec does"):
        site.open(trtexec="true").describe(BuildOptions())
    with pytest.raises(OptionError, match=r"no TensorRT plugin library '/no/lib\.so'"):
        site.open(plugins=Plugins(tensorrt=["/no/lib.so"])).describe(BuildOptions())
    site.set(fault="no GPU")
    with pytest.raises(BackendError, match="no CUDA-capable device"):
        site.open().describe(BuildOptions())


@pytest.mark.slow
def test_plugins_the_device_and_the_timing_cache_reach_the_program(site):
    old, new, cache = (site.folder / name for name in ("old.so", "new.so", "cache"))
    old.write_bytes(b"\0")
    new.write_bytes(b"\0setLoggerFinder\0")
    backend = site.open(plugins=Plugins(tensorrt=[old, new]), device=1)
    for _ in range(2):
        site.prepare(backend, timing_cache=str(cache))
    assert cache.read_bytes() == b"ticktick"
    backend.run({"x": X})
    for call in site.calls:
        given = [call["flags"][flag] for flag in ("--staticPlugins", "--dynamicPlugins", "--device")]
        assert given == [str(old), str(new), "1"]


@pytest.mark.slow
def test_a_build_that_takes_too_long_is_ended_and_costs_one_trial(site):
    backend = site.open(limits=Limits(build_seconds=3))
    site.set(fault="hang")
    with pytest.raises(BuildError, match="did not finish in 3 s"):
        site.prepare(backend)
    assert is_gone(site.calls[-1]["pid"])
    site.set(fault=None)
    assert site.prepare(backend).exists()


@pytest.mark.slow
def test_closing_ends_a_build_and_leaves_nothing(site):
    site.set(fault="hang")
    with ThreadPoolExecutor(1) as threads:
        build = threads.submit(site.prepare, backend := site.open())
        [call] = wait_for(lambda: site.calls)
        backend.close()
        assert "stopped" in str(build.exception())
    assert is_gone(call["pid"])
    assert not Path(call["folder"]).exists()


@pytest.mark.slow
@over_ssh
def test_weights_and_engines_travel_once(site):
    backend = site.open()
    site.prepare(backend)
    engine = site.prepare(backend, pins=["first"])
    backend.run({"x": X})
    backend.prepare(small_model(), Variant(decide(small_model(), ()), BuildOptions(), {}), engine)
    backend.run({"x": X})
    files = [call["files"] for call in site.calls]
    [weights] = [name for name in files[0] if name.endswith(".data")]
    assert "tmp dir" in site.calls[0]["folder"]
    assert [listing[weights] for listing in files] == [[32 * 32 * 4, files[0][weights][1]]] * 4
    assert files[2]["model.engine"] == files[3]["model.engine"]
    assert files[3].keys() == {weights, "model.engine", "input0.bin"}


@pytest.mark.slow
@over_ssh
def test_a_large_tensor_arrives_whole(site):
    site.prepare(backend := site.open())
    large = np.frombuffer(np.random.default_rng(0).bytes(3 << 20), np.float32).reshape(-1, 32)
    assert backend.run({"x": large})["y"].tobytes() == large.tobytes()


@pytest.mark.slow
@over_ssh
def test_a_dropped_connection_costs_one_trial(site):
    site.set(fault="hang")
    with ThreadPoolExecutor(1) as threads:
        build = threads.submit(site.prepare, backend := site.open())
        [call] = wait_for(lambda: site.calls)
        [ssh] = [child for child in psutil.Process().children() if child.name() == "ssh"]
        ssh.kill()
        assert "connection to 'loop' was lost" in str(build.exception())
    wait_for(lambda: is_gone(call["pid"]) and not Path(call["folder"]).exists())
    site.set(fault=None)
    site.prepare(backend)
    np.testing.assert_array_equal(backend.run({"x": X})["y"], X)


PARENT = """
import signal, sys
from pathlib import Path
from precbisect import BuildOptions
from precbisect.backends.base import Setup, Variant
from precbisect.backends.trtexec.backend import TrtexecBackend
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import broken_norm

# A test runner in the background hands down an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
backend = TrtexecBackend(Setup(trtexec=sys.argv[1], host="loop", scratch=Path(sys.argv[2])))
model = load_model(broken_norm()[0])
backend.build(model, Variant(decide(model, ()), BuildOptions(), {}), Path(sys.argv[2], "engine"))
"""


@pytest.mark.slow
@over_ssh
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_the_remote_build_ends_with_the_process_that_asked_for_it(site, end):
    site.set(fault="hang")
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, site.setup.trtexec, site.folder], cwd=ROOT
    ) as parent:
        [call] = wait_for(lambda: site.calls)
        parent.send_signal(end)
    wait_for(lambda: is_gone(call["pid"]) and not Path(call["folder"]).exists())


@over_ssh
def test_an_unknown_host_key_is_not_accepted(site):
    with pytest.raises(BackendError, match=r"Cannot reach 'stranger'.*Host key verification failed"):
        site.open(host="stranger").describe(BuildOptions())


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "me@-x", "", "a b", "a;b", "$(x)", "a\n"])
def test_a_host_that_ssh_could_misread_is_refused(host):
    with pytest.raises(OptionError, match="no host name"):
        Trtexec(hosts=[host])
    with pytest.raises(OptionError, match="no host name"):
        Setup(host=host)


@pytest.mark.slow
def test_hosts_are_a_list_and_trtexec_is_taken_only_by_name():
    assert Trtexec(hosts=["me@jetson-1.local", "ssh://me@[::1]:2222", "orin"]).hosts
    for hosts in ("me@box", ["box", "box"]):
        with pytest.raises(OptionError):
            Trtexec(hosts=hosts)
    assert list(choice.openers("trtexec")) == ["trtexec"]
    assert "trtexec" not in choice.openers("auto")
