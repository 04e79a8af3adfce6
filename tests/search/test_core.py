"""The search core against arbitrary oracles, monotone or not."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from precbisect.search import core
from precbisect.search.core import Answer
from tests.helpers.oracles import Oracle, arbitrary, oracles, seeded


def prefix_then_prune(size):
    return lambda passes: core.prune(sorted(core.passing_prefix(range(size), passes)), passes)


@pytest.mark.slow
@seeded
@oracles
def test_the_answer_was_accepted_and_no_single_item_can_be_dropped(size, seed, odds):
    oracle = arbitrary(size, seed, odds)
    kept = prefix_then_prune(size)(oracle)
    assert oracle.answers[kept] is Answer.PASS
    assert all(oracle.answers[kept - {item}] is not Answer.PASS for item in kept)


@pytest.mark.slow
@seeded
@oracles
def test_a_prefix_passes_where_the_one_before_it_fails(size, seed, odds):
    oracle = arbitrary(size, seed, odds)
    prefix = core.passing_prefix(range(size), oracle)
    assert prefix == frozenset(range(len(prefix)))
    assert oracle.answers[prefix]
    assert not oracle.rule(frozenset(range(len(prefix) - 1)))
    assert len(oracle.answers) <= 2 * math.log2(size) + 2


@pytest.mark.slow
@seeded
@given(st.sets(st.integers(0, 499), min_size=1, max_size=6))
def test_planted_items_are_found_exactly_in_few_questions(needed):
    oracle = Oracle(needed.issubset)
    assert prefix_then_prune(500)(oracle) == needed
    assert len(oracle.answers) <= 18 + len(needed) * 20


def test_nothing_passes():
    assert core.passing_prefix(range(9), lambda _: False) is None
    assert core.passing_prefix([], lambda _: True) is None


def test_the_earlier_of_two_alternatives_is_dropped():
    assert core.prune(["dear", "cheap"], bool) == {"cheap"}


def test_an_item_that_only_makes_up_for_another_goes_too():
    passing = [{"a", "b", "c"}, {"a", "c"}, {"c"}]
    assert core.prune(["a", "b", "c"], lambda chosen: set(chosen) in passing) == {"c"}


@seeded
@oracles
def test_looking_ahead_starts_with_the_real_next_question(size, seed, odds):
    rule, answers = arbitrary(size, seed, odds), {}

    def passes(question):
        if question not in answers:
            ahead = core.upcoming(lambda oracle: core.passing_prefix(range(size), oracle), answers, 3)
            assert ahead[0] == question
            assert len(set(ahead)) == len(ahead) <= 3
            assert answers.keys().isdisjoint(ahead)
            answers[question] = rule(question)
        return answers[question]

    assert core.passing_prefix(range(size), passes) == core.passing_prefix(range(size), rule)
