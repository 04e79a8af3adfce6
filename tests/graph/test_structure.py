"""Matching the nodes of two exports."""

import random

import pytest

from precbisect.graph.structure import Mismatch, match

BLOCK = ["MatMul 8x8", "Add 8", "Reshape", "Relu", "MatMul 8x8", "Add"]


def named(prefix, descriptions):
    return {f"{prefix}{at}": each for at, each in enumerate(descriptions)}


@pytest.mark.parametrize("seed", range(20))
def test_repeated_blocks_keep_their_places_among_added_and_lost_movers(seed):
    draw, old = random.Random(seed), BLOCK * 8
    new = [(at, each) for at, each in enumerate(old) if each != "Reshape" or draw.random() < 0.7]
    for _ in range(draw.randint(0, 6)):
        new.insert(draw.randint(0, len(new)), (None, draw.choice(["Identity", "Cast"])))
    expected = {f"old{was}": f"new{now}" for now, (was, _) in enumerate(new) if was is not None}
    assert match(named("old", old), named("new", [each for _, each in new])) == expected


def test_another_head_is_a_small_change():
    names = match(named("old", [*BLOCK * 4, "MatMul 8x10"]), named("new", [*BLOCK * 4, "MatMul 8x3"]))
    assert list(names) == [f"old{at}" for at in range(24)]


@pytest.mark.parametrize(
    ("new", "difference"),
    [
        (BLOCK * 31, r"has nothing more, it has MatMul 8x8 \('new180'\)"),
        (
            [each.replace("8", "16") for each in BLOCK * 30],
            r"MatMul 8x8 \('old0'\), it has MatMul 16x16 \('new0'\)",
        ),
    ],
)
def test_another_depth_or_width_is_another_architecture(new, difference):
    with pytest.raises(Mismatch, match=difference):
        match(named("old", BLOCK * 30), named("new", new))
