"""Forcing nodes to FP32 or FP16."""

import pytest

from precbisect import find_culprit_layers
from precbisect.errors import OptionError
from tests.helpers.graphs import broken_norm, names
from tests.helpers.scripted import chain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("mix2", {"mix2"}),
        ("bend[12]", {"bend1", "bend2"}),
        ("MatMul", {f"mix{block}" for block in range(6)}),
        ("op:LeakyRelu", {f"bend{block}" for block in range(6)}),
    ],
)
def test_nodes_are_forced_by_name_pattern_or_op_type(pattern, expected):
    high = find_culprit_layers(*chain(), backend="emulator", force_fp32=[pattern])
    assert {node.name: node.cause for node in high.culprits} == dict.fromkeys(expected, "forced")
    low = find_culprit_layers(*chain(), backend="emulator", force_fp16=[pattern], from_plan=high.plan)
    assert (names(low), set(low.plan.fp16_nodes), low.plan.reviewed().target_met) == ([], expected, True)


def test_a_node_forced_to_fp16_is_never_pinned():
    result = find_culprit_layers(*broken_norm(), backend="emulator", force_fp16=["square"])
    assert not result.target_met
    assert "square" not in names(result)
    assert result.plan.reviewed().stop_reason == result.plan.stop_reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"force_fp32": ["mix9*"]}, "matches no node"),
        ({"force_fp32": ["mix*"], "force_fp16": ["mix1"]}, "both"),
    ],
)
def test_a_bad_pattern_is_named(options, words):
    with pytest.raises(OptionError, match=words):
        find_culprit_layers(*chain(), backend="emulator", **options)
