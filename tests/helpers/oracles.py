"""Arbitrary oracles for property tests of the search, monotone or not."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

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


oracles = given(st.integers(1, 40), st.integers(), st.floats(0, 1))
