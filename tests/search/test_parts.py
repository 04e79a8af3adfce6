"""Bisection over parts, against arbitrary oracles and planted faults."""

import random
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from precbisect.search import core
from precbisect.search.core import Answer
from precbisect.search.policy import MOST_SINGLE_BUILDS
from tests.helpers.oracles import Oracle, arbitrary, oracles, seeded


def grid(count, repeats):
    """An item is (part, block)."""
    return [[(part, block) for block in range(repeats)] for part in range(count)]


def parts_then_trim(layout, passes):
    return core.search(
        list(map(frozenset, layout)),
        passes,
        group=lambda kept: [part for part in layout if part[0] in kept],
        most_singles=MOST_SINGLE_BUILDS,
    )


@seeded
@oracles
def test_the_answer_was_accepted_and_a_small_one_has_nothing_to_drop(size, seed, odds):
    oracle, step = arbitrary(size, seed, odds, unresolved=0), random.Random(seed).randint(1, 12)
    kept = parts_then_trim([range(at, min(at + step, size)) for at in range(0, size, step)], oracle)
    assert oracle.answers[kept] is Answer.PASS
    if len(kept) <= MOST_SINGLE_BUILDS:
        assert all(oracle.answers[kept - {item}] is Answer.FAIL for item in kept)


@pytest.mark.slow
@seeded
@given(st.sets(st.tuples(st.integers(0, 19), st.integers(0, 11)), min_size=1, max_size=3))
def test_scattered_items_are_found_with_no_part_that_has_none_of_them(needed):
    kept = parts_then_trim(grid(20, 12), Oracle(needed.issubset))
    assert kept >= needed
    assert {part for part, _ in kept} == {part for part, _ in needed}
    assert kept == needed or len(kept) > MOST_SINGLE_BUILDS


@pytest.mark.parametrize("faulty", [0, 7, 19])
def test_a_fault_in_every_block_takes_no_more_questions_in_a_deeper_model(faulty):
    questions = set()
    for depth in (12, 48, 200):
        layout = grid(20, depth)
        oracle = Oracle(set(layout[faulty]).issubset)
        assert parts_then_trim(layout, oracle) == set(layout[faulty])
        questions.add(len(oracle.answers))
    assert len(questions) == 1
    assert questions.pop() <= 13


def spoilt(layout, needed, spoilers):
    """Any set with a spoiler is unresolved."""
    spoiling = set(chain.from_iterable(layout[at] for at in spoilers))
    return Oracle(lambda chosen: Answer.UNRESOLVED if spoiling & chosen else chosen >= set(layout[needed]))


@pytest.mark.slow
@seeded
@given(st.lists(st.integers(0, 19), min_size=2, max_size=5, unique=True))
def test_parts_that_spoil_a_set_are_left_out(places):
    layout, (needed, *spoilers) = grid(20, 12), places
    assert parts_then_trim(layout, spoilt(layout, needed, spoilers)) == set(layout[needed])


@seeded
@oracles
def test_an_unresolved_set_is_never_the_answer(size, seed, odds):
    oracle = arbitrary(size, seed, odds)
    kept = parts_then_trim([range(at, min(at + 3, size)) for at in range(0, size, 3)], oracle)
    assert kept is None or oracle.answers[kept] is Answer.PASS
    assert kept is not None or Answer.UNRESOLVED in oracle.answers.values()


def test_the_search_gives_up_when_every_part_spoils_a_set():
    layout = grid(50, 2)
    oracle = spoilt(layout, 49, range(50))
    assert parts_then_trim(layout, oracle) is None
    assert len(oracle.answers) == 5


def test_a_needed_part_survives_an_accident_in_a_set_with_others():
    layout = grid(6, 12)
    needed, accident = {*layout[1], *layout[4]}, frozenset(layout[0] + layout[1])
    oracle = Oracle(lambda chosen: Answer.UNRESOLVED if chosen == accident else chosen >= needed)
    assert parts_then_trim(layout, oracle) == needed
