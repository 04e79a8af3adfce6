"""The search core against arbitrary oracles, monotone or not."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from precbisect.search import core
from precbisect.search.core import Answer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


class Oracle:
    def __init__(self, rule):
        self.rule, self.answers = rule, {}

    def __call__(self, chosen):
        found = self.rule(chosen)
        return self.answers.setdefault(chosen, found if isinstance(found, Answer) else Answer.of(found))


def arbitrary(size, seed, odds, unresolved=0.2):
    """Everything passes and nothing fails; any other set is left to chance."""

    def rule(chosen):
        dice = random.Random(f"{seed}{sorted(chosen)}")
        if len(chosen) in (0, size):
            return bool(chosen)
        return Answer.UNRESOLVED if dice.random() < unresolved else dice.random() < odds

    return Oracle(rule)


def search(size):
    return lambda passes: core.prune(sorted(core.passing_prefix(range(size), passes)), passes)


oracles = given(st.integers(1, 40), st.integers(), st.floats(0, 1))


@seeded
@oracles
def test_the_answer_was_accepted_and_no_single_item_can_be_dropped(size, seed, odds):
    oracle = arbitrary(size, seed, odds)
    kept = search(size)(oracle)
    assert oracle.answers[kept] is Answer.PASS
    assert all(oracle.answers[kept - {item}] is not Answer.PASS for item in kept)


@seeded
@oracles
def test_a_prefix_passes_where_the_one_before_it_fails(size, seed, odds):
    oracle = arbitrary(size, seed, odds)
    prefix = core.passing_prefix(range(size), oracle)
    assert prefix == frozenset(range(len(prefix)))
    assert oracle.answers[prefix]
    assert not oracle.rule(frozenset(range(len(prefix) - 1)))
    assert len(oracle.answers) <= 2 * math.log2(size) + 2


@seeded
@given(st.sets(st.integers(0, 499), min_size=1, max_size=6))
def test_planted_items_are_found_exactly_in_few_questions(needed):
    oracle = Oracle(needed.issubset)
    assert search(500)(oracle) == needed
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
