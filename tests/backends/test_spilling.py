"""References that went to disk are mapped a few at a time."""

import mmap
import weakref

import pytest

from precbisect import Limits
from tests.helpers.graphs import Builder, normal
from tests.helpers.searching import search


@pytest.mark.slow
def test_a_search_never_maps_all_its_references_at_once(monkeypatch):
    mapped, counts = weakref.WeakSet(), []

    class Counted(mmap.mmap):
        def __init__(self, *arguments, **options):
            mapped.add(self)
            counts.append(len(mapped))

    monkeypatch.setattr(mmap, "mmap", Counted)
    g = Builder()
    model = g.model(g.op("Sigmoid", "squash", g.input("x", [300, 256])))
    search(model, [{"x": normal(300, 256, seed=seed)} for seed in range(20)], limits=Limits(memory_mib=1))
    assert 0 < max(counts) <= 4
