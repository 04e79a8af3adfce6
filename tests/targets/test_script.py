import pickle
import sys

import pytest

from precbisect import find_culprit_layers, verify_plan
from precbisect.errors import TargetError
from precbisect.targets import parse_target
from tests.helpers.graphs import broken_norm
from tests.helpers.samples import spec
from tests.helpers.targets import f32

METRICS = """
from precbisect import Metric

def close(outputs, reference):
    from beside_the_metrics import LIMIT
    return abs(outputs["y"] - reference["y"]).max() < LIMIT

def total(outputs, reference, index):
    return outputs["y"].sum()

small = Metric(total, at_most=3, over="mean")
number = 3
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside_the_metrics.py").write_text("LIMIT = 0.5")
    (tmp_path / "metrics.py").write_text(METRICS)
    yield tmp_path / "metrics.py"
    sys.modules.pop("beside_the_metrics", None)


@pytest.mark.parametrize(
    ("name", "stored"), [("close", "metric:close=true"), ("small", "metric:mean(small)<=3")]
)
def test_a_function_or_metric_from_a_file_also_reaches_a_worker(script, name, stored):
    before = list(sys.path)
    loaded = parse_target([f"{script}:{name}", "rel_l2=9"], [spec("y")], run_scripts=True)
    assert loaded.specs == ("rel_l2=9", stored)
    for target in (loaded, pickle.loads(pickle.dumps(loaded))):
        for actual, met in ((2.1, True), (4, False)):
            assert target.judge([target.measure({"y": f32(2)}, {"y": f32(actual)}, 0)]).met == met
    assert sys.path == before


def test_an_output_may_be_named_like_a_file():
    assert parse_target("m.py:top1=1", [spec("m.py")], run_scripts=True).specs == ("m.py:top1=1",)


def test_mistakes(script):
    script.with_name("bad.py").write_text("raise SystemExit(3)")
    for text, message in (
        (f"{script}:absent", "no function or Metric 'absent'"),
        (f"{script}:number", "no function or Metric 'number'"),
        (f"{script.with_name('bad.py')}:f", "raised SystemExit"),
        (r"C:\work\metrics.py:close", r"'C:\\work\\metrics.py' does not exist"),
        (str(script), "metrics.py:function"),
    ):
        with pytest.raises(TargetError, match=message):
            parse_target(text, [spec("y")], run_scripts=True)


def test_a_plan_never_runs_a_file(tmp_path):
    mark, script = tmp_path / "ran", tmp_path / "metrics.py"
    script.write_text(f"open({str(mark)!r}, 'w').close()")
    model, sample = broken_norm()
    plan = find_culprit_layers(model, sample, backend="emulator").plan
    with pytest.raises(TargetError, match="Give it again"):
        verify_plan(model, plan.model_copy(update={"target": (f"{script}:f",)}), sample, backend="emulator")
    assert not mark.exists()
