"""Dimensions whose size follows from others, as a decoder's mask spans its cache and its new tokens."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from precbisect.samples.probing import Resizer
from precbisect.samples.profile import Dimension, Sizes

# Where the samples have one size only, a larger factor is more likely to be chance than a stride.
_LARGEST_FACTOR = 32


class Relation(NamedTuple):
    """dimension = factor * sum(terms) + offset"""

    dimension: Dimension
    terms: tuple[Dimension, ...]
    factor: int = 1
    offset: int = 0

    def size(self, sizes: Sizes) -> int:
        return self.factor * sum(sizes[term] for term in self.terms) + self.offset


def follow(sizes: Sizes, relations: Sequence[Relation]) -> Sizes:
    return sizes | {relation.dimension: relation.size(sizes) for relation in relations}


def is_cache(dimension: Dimension) -> bool:
    return bool(re.search(r"past|cache", str(dimension), re.IGNORECASE))


def declared_relations(dimensions: Collection[Dimension]) -> list[Relation]:
    """Those that exporters spell out in a symbol, such as "past_length + length"."""
    relations = []
    for symbol in (dimension for dimension in dimensions if isinstance(dimension, str)):
        text = symbol
        others = [other for other in dimensions if isinstance(other, str) and other != symbol]
        past = [other for other in others if is_cache(other)]
        new = [
            other for other in others if other not in past and re.search("seq|len|tok", other, re.IGNORECASE)
        ]
        if text in ("total_sequence_length", "past_sequence_length + 1") and "sequence_length" in dimensions:
            text = "past_sequence_length + sequence_length"
        elif "total" in text.lower() and len(past) == len(new) == 1:
            # Samples whose cache is empty cannot show this.
            text = f"{past[0]} + {new[0]}"
        parts = [part.strip() for part in text.split("+")]
        terms = tuple(part for part in parts if part in dimensions)
        numbers = [int(part) for part in parts if part not in terms and re.fullmatch(r"\d{1,9}", part)]
        if terms and 1 < len(parts) == len(terms) + len(numbers):
            relations.append(Relation(symbol, terms, offset=sum(numbers)))
    return relations


def find_relations(seen: Sequence[Sizes], declared: Sequence[Relation], resizer: Resizer) -> list[Relation]:
    """The declared relations, and those that hold in all the samples and that the model shows it needs."""
    settled = {dimension for relation in declared for dimension in (relation.dimension, *relation.terms)}
    candidates = [
        candidate
        for candidate in _candidates(seen)
        if candidate.dimension not in settled
        and all(candidate.size(sizes) == sizes[candidate.dimension] for sizes in seen)
    ]
    # A dimension that can shrink on its own follows no other, and the later runs are cheaper for it.
    start = resizer.sizes
    for dimension in sorted(dict.fromkeys(c.dimension for c in candidates), key=lambda d: -resizer.sizes[d]):
        for size in (2, start[dimension] // 2):
            if 1 < size < start[dimension] and resizer.runs(start | {dimension: size}):
                start = start | {dimension: size}
                candidates = [candidate for candidate in candidates if candidate.dimension != dimension]
                break
    relations = list(declared)
    for candidate in candidates:
        derived = {relation.dimension for relation in relations}
        terms = {term for relation in relations for term in relation.terms}
        if (
            candidate.dimension not in derived | terms
            and derived.isdisjoint(candidate.terms)
            and _is_needed(candidate, relations, start, resizer)
        ):
            relations.append(candidate)
    return relations


def _candidates(seen: Sequence[Sizes]) -> Iterator[Relation]:
    first = seen[0]
    for count in (2, 1):
        for dimension, size in first.items():
            for terms in itertools.combinations((other for other in first if other != dimension), count):
                total = sum(first[term] for term in terms)
                varies = len({sum(sizes[term] for term in terms) for sizes in seen}) > 1
                if size - total in (0, 1) or (varies and size > total):
                    yield Relation(dimension, terms, offset=size - total)
                if count == 1 and 0 < total < size and (varies or size <= total * _LARGEST_FACTOR):
                    yield Relation(dimension, terms, factor=size // total)


def _is_needed(candidate: Relation, known: Sequence[Relation], sizes: Sizes, resizer: Resizer) -> bool:
    """Whether a change to any term breaks the model, unless the dimension follows it."""
    start = sizes | {term: max(sizes[term], 1) for term in candidate.terms}
    start = follow(start, [*known, candidate])

    def needs(term: Dimension, size: int) -> bool:
        alone = follow(start | {term: size}, known)
        return resizer.runs(alone) is False and bool(resizer.runs(follow(alone, [candidate])))

    # A step up also shows a mask that may be too long but not too short. Halving also suits a model that
    # needs a multiple or is at its limit. A size of 1 shows nothing, since it is broadcast.
    return all(
        needs(term, start[term] + 1) or (start[term] > 3 and needs(term, start[term] // 2))
        for term in candidate.terms
    )
