"""A plan means the same in whatever order its keys are saved."""

import json

import pytest

from precbisect import Plan, export_plan, find_culprit_layers, verify_plan
from tests.helpers.graphs import broken_norm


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
