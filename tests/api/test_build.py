"""Building an engine from a saved plan."""

import pytest

from precbisect import NotRunWarning, Plan, build_engine
from precbisect.graph.load import load_model
from tests.helpers.graphs import BOOL, INT64, Builder, normal

pytestmark = pytest.mark.slow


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
