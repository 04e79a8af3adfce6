"""TF32 makes a real all-FP32 engine miss a tight target."""

import pytest

from precbisect import BuildOptions, reduce_model
from tests.helpers.graphs import Builder, normal

pytestmark = pytest.mark.gpu


def matmul_among_elementwise():
    g = Builder()
    x = g.input("x", [1024, 1024])
    for stage in ("before", "after"):
        x = g.op("Add", f"{stage}_shift", g.op("Mul", f"{stage}_scale", x, 1.5), 0.25)
        x = g.op("Neg", f"{stage}_flip", g.op("Relu", f"{stage}_relu", x))
        if stage == "before":
            # Large enough that tensor cores win the builder's timing by far.
            x = g.op("MatMul", "dense", x, normal(1024, 1024, seed=1, scale=1 / 32))
    return g.model((x, [1024, 1024])), {"x": normal(1024, 1024)}


def test_tf32_reduces_to_the_matmul(tensorrt, tmp_path):
    model, sample = matmul_among_elementwise()
    options = {"fp32": True, "target": "rel_l2=1e-5", "build": BuildOptions(tf32=True)}
    found = reduce_model(model, tmp_path, [sample], backend="tensorrt", progress=print, **options)
    assert found.fails, found.verdict
    assert "dense" in found.nodes
    assert len(found.nodes) <= 3
    # TF32 keeps ten bits of each factor.
    assert 1e-5 < found.error < 5e-3
