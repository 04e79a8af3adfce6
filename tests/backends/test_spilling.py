"""References and edge samples that went to disk are mapped a few at a time."""

import mmap
import pickle
import weakref

import numpy as np
import pytest

from precbisect import BuildOptions, Limits
from precbisect.backends import spilling
from precbisect.backends.base import Setup, Variant
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.spilling import Spiller
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import Builder, normal
from tests.helpers.graphs_beyond import loud_row
from tests.helpers.plans import essence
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


def test_a_spilled_samples_tensors_are_mapped_one_by_one_and_spare_the_budget():
    spiller = Spiller(Limits(memory_mib=1))
    large = {"a": normal(200, 300), "b": normal(300, 200).T, "few": np.arange(3)}
    kept, small = spiller.keep(large), spiller.keep({"a": large["a"]})
    assert small["a"].flags.owndata
    first, second = weakref.ref(kept["a"].base), kept["b"]
    assert (first(), len(second.base)) == (None, second.nbytes)
    for copy in (kept, pickle.loads(pickle.dumps(kept))):
        np.testing.assert_equal(dict(copy), large)


@pytest.mark.slow
def test_edge_samples_on_disk_find_what_those_in_memory_do(monkeypatch):
    model, samples = loud_row()[:2]
    in_memory = search(model, samples)
    monkeypatch.setattr(spilling, "_stays_in_memory", lambda value: not value.size)
    monkeypatch.setattr(Spiller, "__init__", lambda self, _: setattr(self, "_spare_bytes", -1))
    assert in_memory.culprits
    assert essence(search(model, samples).plan) == essence(in_memory.plan)


def test_the_emulator_resumes_on_a_spilled_sample_and_keeps_none_of_it_mapped(monkeypatch):
    g, x = Builder(), "x"
    g.input("x", [300, 256])
    for number in range(3):
        x = g.op("Sigmoid", f"squash{number}", x)
    model = load_model(g.model(g.op("Add", "skip", x, "x")))
    sample = Spiller(Limits(memory_mib=1)).keep({"x": normal(300, 256)})
    maps, map_file = [], spilling._File.map
    monkeypatch.setattr(spilling._File, "map", lambda *given: maps.append(map_file(*given)) or maps[-1])
    emulator = Emulator(Setup())
    for pins in ((), ("skip",), ("skip", "squash2")):
        emulator.prepare(model, Variant(typing := decide(model, pins), BuildOptions(), {}), None)
        np.testing.assert_equal(emulator.run(sample), Interpreter(model).run(sample, typing))
    held = [weakref.ref(each) for each in maps]
    maps.clear()
    assert held
    assert all(each() is None for each in held)
