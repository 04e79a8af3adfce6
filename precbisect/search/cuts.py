"""Searching on one block, whose builds are quick, for a fault that every block has."""

from dataclasses import replace

from precbisect.common.formats import FP16
from precbisect.common.spelling import counted
from precbisect.cures.barrier import Barrier
from precbisect.cures.pin import Pin
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import NOTABLE_ERROR
from precbisect.errors import SampleError
from precbisect.graph.cutting import cut, outline
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.patterns.block import in_every_block, outer_blocks
from precbisect.samples import load_samples
from precbisect.search import policy
from precbisect.search.costs import costly_nodes, grouping_by_place, pin_costs
from precbisect.search.oracles import Moves, Names, Oracles, Step
from precbisect.search.state import State
from precbisect.targets import parse_target
from precbisect.targets.check import round_up
from precbisect.trials.cache import digest
from precbisect.trials.oracle import Trial
from precbisect.trials.problem import Problem


def search_on_cuts(search: Step, state: State, oracles: Oracles, missed: Trial) -> State:
    """What `search` finds on the first or the last block is given to all blocks."""
    if not (state.stats.peak and oracles.exceeds_rounding_error(missed)) or oracles.judge.problem.recordings:
        return state
    state = state.with_built_stats(oracles.judge)
    for nodes in outer_blocks(state.built_stats.model):
        if (prepared := _prepare(state, oracles, nodes)) is None:
            continue
        start, on_cut = prepared
        trial = on_cut.judge.trial(start.assignment, "cut")
        if trial.verdict and not trial.met:
            solved = search(start, on_cut, trial)
            if not on_cut.answer(on_cut.judge.trial(solved.assignment, "cut")):
                # With builds left, the whole model is looked into next, and gets notes of its own.
                return (
                    state.noting(*solved.notes) if on_cut.judge.budget.limit_reached(builds=True) else state
                )
            return _for_every_block(state, oracles, start, solved)
    return state


def _prepare(state: State, oracles: Oracles, nodes: Names) -> tuple[State, Oracles] | None:
    """The cut as a problem of its own, fed with FP32's tensors. Only a gross error is a miss."""
    built_stats, oracle = state.built_stats, oracles.judge
    index, part = oracle.active[0], outline(built_stats.model, nodes)
    outputs = tuple(
        name
        for name in part.outputs
        if name in built_stats.model.varying and 0 < built_stats.peak.get(name, 0) < FP16.largest
    )
    if not outputs:
        return None
    values = built_stats.interpreter.values(oracle.problem.feed(index), {*part.inputs, *outputs})
    model, sample = cut(built_stats.model, replace(part, outputs=outputs), values)
    try:
        samples = load_samples([sample], input_specs(model))
    except SampleError:
        return None
    pins = state.typing.pinned & model.nodes.keys()
    start = replace(
        state.candidate,
        cures=tuple(Pin(Finding(name, Fault.GIVEN)) for name in sorted(pins)),
        forced_low=state.assignment.forced_low.intersection(model.nodes),
    )
    key = digest(
        oracle.problem.key, [(r.kind, r.parameters) for r in state.assignment.rewrites], sorted(nodes), index
    )
    references = [{name: values[name] for name in outputs}]

    def within(bound: float) -> Problem:
        target = parse_target(f"rel_l2={round_up(bound)}", output_specs(model))
        return Problem(key, model, samples.items, samples.profile, target, references)

    rounding = oracles.emulator.on(within(1.0)).require_result(start.assignment, "cut").error
    if not rounding < 1:
        return None
    problem = within(max(policy.GROSS_FACTOR * rounding, NOTABLE_ERROR))
    oracle.budget.progress(f"Searching on a cut of {counted(len(model.graph.nodes), 'node')}")
    on_cut = replace(
        oracles, judge=oracle.on(problem), emulator=oracles.emulator.on(problem), minimizes_latency=False
    )
    stats = state.stats_of(model, problem.samples[0], start.assignment.typing(model), oracle)
    return State(stats, start), on_cut


def _for_every_block(state: State, oracles: Oracles, start: State, solved: State) -> State:
    model, pinnable, found = state.built_stats.model, state.unpinned, solved.candidate.findings
    barriers = [
        replace(each, nodes=tuple(node.id for node in model.in_order(in_every_block(model, each.nodes))))
        for each in solved.candidate.rewrites
        if isinstance(each, Barrier)
    ]
    state = replace(state, candidate=state.candidate.adding(barriers)).noting(*solved.notes)
    seen = sorted(solved.assignment.pins - start.assignment.pins)
    repeats = {twin: name for name in seen for twin in in_every_block(model, [name]) & pinnable}
    pins = {twin: Finding(twin, found[name].fault, seen_at=found[name]) for twin, name in repeats.items()}
    pins |= {name: found[name] for name in seen if name in pinnable}

    # Builds of the whole model are worth it only for pins that cost time.
    group = grouping_by_place(model, pin_costs(state.built_stats), list(model.nodes))
    moves = Moves("every block", [Names(pins)], group=group if costly_nodes(model) & pins.keys() else None)
    needed = oracles.find_needed(moves, state.assignment) or ()
    return state.pinning({name: pins[name] for name in sorted(needed)})
