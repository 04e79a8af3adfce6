"""Searching on one block, whose builds are quick, for a fault that every block has."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from precbisect.common.spelling import counted
from precbisect.cures.barrier import Barrier
from precbisect.cures.candidate import Candidate, with_cures
from precbisect.cures.pin import Pin
from precbisect.diagnose.costs import costly_nodes
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import NOTABLE_ERROR
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.graph.patterns.block import in_every_block, outer_blocks
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves, Names
from precbisect.search.state import State, Update
from precbisect.trials.block import block_problem, within


def search_on_cuts(search: Callable[[Attempt], State], at: Attempt) -> Iterator[Update]:
    """What `search` finds on the first or the last block is given to all blocks."""
    if at.judge.problem.recordings or not (
        at.state.stats.peak and at.oracles.exceeds_rounding_error(at.trial)
    ):
        return
    attempts = filter(None, (_attempt_on(at, nodes) for nodes in outer_blocks(at.stats.model)))
    if (cut := next((each for each in attempts if each.trial.verdict and not each.trial.met), None)) is None:
        return
    solved = search(cut)
    if cut.oracles.answer(cut.judge.trial(solved.assignment, "cut")):
        yield from (*solved.notes, *_for_every_block(at, solved.candidate, cut.assignment.pins))
    elif cut.judge.budget.limit_reached(builds=True):
        # With builds left, the whole model is looked into next, and gets notes of its own.
        yield from solved.notes


def _attempt_on(at: Attempt, nodes: Names) -> Attempt | None:
    """The block with the candidate's pins. Only a gross error is a miss."""
    oracle, emulator, base = at.judge, at.oracles.emulator, at.assignment
    if (problem := block_problem(oracle.problem, oracle.active[0], base, at.stats, nodes)) is None:
        return None
    model = problem.model
    pinned = sorted(base.typing(oracle.problem.model).pinned & model.nodes.keys())
    start = replace(
        at.state.candidate,
        cures=tuple(Pin(Finding(name, Fault.GIVEN)) for name in pinned),
        forced_low=base.forced_low.intersection(model.nodes),
    )
    if not (rounding := emulator.on(problem).require_result(start.assignment, "cut").error) < 1:
        return None
    problem = within(problem, max(policy.GROSS_FACTOR * rounding, NOTABLE_ERROR))
    oracle.budget.progress(f"Searching on a cut of {counted(len(model.graph.nodes), 'node')}")
    on_cut = replace(
        at.oracles, judge=oracle.on(problem), emulator=emulator.on(problem), minimizes_latency=False
    )
    empty = TensorStats(at.stats.interpreter.on(model))
    stats = collect_stats(empty, problem.samples, start.assignment.typing(model), oracle.budget.progress)
    state = State(stats, start)
    # If the block misses, its FP32 engine is asked for next.
    on_cut.judge.prefetch([state.assignment, state.fp32][: oracle.runner.pool.jobs])
    return Attempt(state, on_cut, on_cut.judge.trial(state.assignment, "cut"))


def _for_every_block(at: Attempt, solved: Candidate, given: Names) -> Iterator[Update]:
    model, pinnable, found = at.stats.model, at.unpinned, solved.findings
    barriers = [
        replace(each, nodes=tuple(node.id for node in model.in_order(in_every_block(model, each.nodes))))
        for each in solved.rewrites
        if isinstance(each, Barrier)
    ]
    seen = sorted(solved.assignment.pins - given)
    repeats = {twin: name for name in seen for twin in in_every_block(model, [name]) & pinnable}
    pins = {twin: Finding(twin, found[name].fault, seen_at=found[name]) for twin, name in repeats.items()}
    pins |= {name: found[name] for name in seen if name in pinnable}
    # Builds of the whole model are worth it only for pins that cost time.
    group = at.by_place(list(model.nodes)) if costly_nodes(model) & pins.keys() else None
    moves = Moves("every block", [Move.pinning(pins, pins)], group=group)
    yield from (*barriers, *at.oracles.find_needed(moves, with_cures(at.assignment, barriers)))
