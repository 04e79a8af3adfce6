"""Whether to ship what a search made, and what to do next."""

import math
from typing import NamedTuple

from precbisect.common.notes import Event, Limit
from precbisect.common.options import Limits
from precbisect.common.spelling import number
from precbisect.explain.phrases import runtime_name
from precbisect.explain.remaining import LOCATED
from precbisect.explain.verdict import builder_kept_fp32, caveats, is_synthetic
from precbisect.explain.warnings import is_fragile, thin_margin
from precbisect.results.records import NextCommand, Readiness
from precbisect.search.outcome import Outcome
from precbisect.search.policy import SPREAD_ERROR
from precbisect.targets.check import round_up
from precbisect.targets.edges import CASES, cases_in

_AGAIN = NextCommand("find")
_ON_TENSORRT = NextCommand("find", ("--backend", "tensorrt"))


class Step(NamedTuple):
    """The sentence stands alone, since a search from Python has no command line."""

    sentence: str
    command: NextCommand | None


class Advice(NamedTuple):
    readiness: Readiness
    answer: str
    step: Step


_NEW_METRIC = Step(
    "Write a function `check` in metrics.py that judges what your task needs, and make it the target.",
    NextCommand("find", ("--target", "metrics.py:check")),
)
_FOR_UNPROVED = {
    Event.DRAWS_DIFFER: Step("Make the noise an input of the model, and search again.", _AGAIN),
    Event.FP32_IS_CHAOTIC: _NEW_METRIC,
}


def advise(outcome: Outcome, is_fp32: bool) -> Advice:
    environment = outcome.engine.environment
    if unproved := outcome.state.unproved:
        limit = unproved.facts.get("limit")
        step = _FOR_UNPROVED.get(unproved.event, Step("Let the search finish.", _AGAIN))
        return Advice("not_yet", "Do not ship yet.", _raise_limit(limit) if limit else step)
    if not outcome.met:
        return Advice("no", "Do not ship.", _after_a_miss(outcome))
    if is_fp32:
        step = _raise_limit(outcome.stopped_by) if outcome.stopped_by else _for_speed(outcome)
        return Advice("no", "Do not ship.", step)
    if unfinished := _before_shipping(outcome):
        return Advice("not_yet", "Do not ship yet.", unfinished)
    if not environment.on_engine:
        runtime = runtime_name(environment)
        step = Step(
            f"Deploy the mixed ONNX with {runtime}. For an engine, search again with --backend tensorrt.",
            _ON_TENSORRT,
        )
        return Advice("ship", f"Ship the mixed ONNX for {runtime}.", step)
    if thin_margin(outcome):
        step = Step(
            "Verify the engine on more inputs, in place of these samples, and then deploy it.",
            NextCommand("verify"),
        )
    else:
        step = Step(
            "Deploy the engine as it is. To build it with your own tools instead, export the plan.",
            NextCommand("export"),
        )
    return Advice("ship", "Ship the engine.", step)


def _before_shipping(outcome: Outcome) -> Step | None:
    if is_synthetic(outcome):
        return Step(
            "Save some real inputs as samples.npz, and search again with those.",
            NextCommand("find", ("--inputs", "samples.npz")),
        )
    if builder_kept_fp32(outcome) and not outcome.state.assignment.options.strict_fp16:
        return Step(
            "Search again with --strict-fp16, which makes the builder use FP16 where the plan allows it.",
            NextCommand("find", ("--strict-fp16",)),
        )
    if is_fragile(outcome):
        return Step("Add more real inputs to your samples, at least eight in all, and search again.", _AGAIN)
    if any(caveats(outcome)):
        return Step("Deal with the warnings, and then search again.", _AGAIN)
    if outcome.engine.environment.route == "emulated":
        return Step(
            "To build and test the engine, search again where your GPU and TensorRT are.", _ON_TENSORRT
        )
    return None


def _raise_limit(limit: Limit) -> Step:
    flag, default = f"--max-{limit.unit}s", getattr(Limits, f"max_{limit.unit}s")
    if default is None or limit.value < default:
        change, command = f"without {flag}", NextCommand("find", dropped=(flag,))
    else:
        more = (flag, str(2 * int(limit.value)))
        change, command = f"with {' '.join(more)}", NextCommand("find", more)
    return Step(f"Let the search finish: run it again {change}. It resumes where it stopped.", command)


def _for_speed(outcome: Outcome) -> Step:
    """The error varies by chance, so a plan is only chosen if it uses half of what the target allows."""
    verdicts = [point.verdict for point in outcome.state.curve[:-1]]
    verdicts += filter(None, [(outcome.strict or outcome.engine).verdicts.get("fp16")])
    errors = (each.error for each in verdicts if each.tightest_is_error and not each.met)
    error = next((each for each in errors if each < SPREAD_ERROR), math.nan)
    if math.isnan(error):
        return Step("Use an ordinary FP32 build, or search again with a looser --target.", None)
    return Step(
        f"Use an ordinary FP32 build. Or, if an error of about {number(error)} will do, search again with a "
        "looser --target.",
        NextCommand("find", ("--target", f"rel_l2={round_up(2 * error):g}")),
    )


def _after_a_miss(outcome: Outcome) -> Step:
    facts = {each.event: each.facts for each in outcome.state.obstacles}
    events = {each.event for each in outcome.notes}
    if Event.OUTPUT_OVERFLOWS in events:
        return Step("Export the model with FP32 outputs, and search again.", _AGAIN)
    if Event.OPTION_MENDS in facts:
        flag = facts[Event.OPTION_MENDS]["option"].flag
        return Step(f"Search again with {flag}.", NextCommand("find", tuple(flag.split())))
    if Event.FP32_IS_CHAOTIC in facts:
        return _NEW_METRIC
    if outcome.engine.verdicts["mixed"].misses_on_edges_alone and not outcome.stopped_by:
        return _without_missed_edges(outcome)
    if Event.FORCED_NODES_MISS in facts:
        return Step(
            "Search again without --force-fp16, or with fewer nodes in it.",
            NextCommand("find", dropped=("--force-fp16",)),
        )
    if Event.FP32_ENGINE_MISSES in facts and Event.FP32_ONLY_ROUNDS not in events:
        if outcome.stopped_by and events.isdisjoint(LOCATED):
            return _raise_limit(outcome.stopped_by)
        return _after_a_wrong_engine(events)
    if facts:
        specs = next((each["reachable"] for each in facts.values() if each.get("reachable")), ())
        if not specs or outcome.problem.target.has_callbacks:
            return Step("Choose a target that FP32 meets, and search again.", None)
        return Step(
            "If the tightest target that FP32 reaches will do, search again with that.",
            NextCommand("find", tuple(word for spec in specs for word in ("--target", spec))),
        )
    if outcome.stopped_by:
        return _raise_limit(outcome.stopped_by)
    return Step(
        "Use `reduce` to cut out a small model that still fails under the plan.", NextCommand("reduce")
    )


def _without_missed_edges(outcome: Outcome) -> Step:
    problem, measured = outcome.problem, outcome.measurements
    missed = {
        CASES[case][0]
        for index, edge in problem.edges.items()
        if index in measured and not problem.target.judge([measured[index]]).met
        for case in cases_in(edge.cases)
    }
    kinds = ",".join(kind for kind in problem.edge_kinds if kind not in missed) or "none"
    return Step(
        "Your samples pass, and only an edge case made from them misses. If your inputs never hold such a "
        "case, leave it out with --edges.",
        NextCommand("find", ("--edges", kinds)),
    )


def _after_a_wrong_engine(events: set[Event]) -> Step:
    if Event.FP32_DIVERGES not in events and events & {Event.ONE_MARK_MENDS, Event.MARKS_MEND}:
        return Step(
            "A fused kernel is at fault. Search again with rewrites allowed, or mark its tensors as outputs "
            "in your own build.",
            NextCommand("find", dropped=("--no-rewrites",)),
        )
    return Step(
        "Try another version of the runtime. For a bug report, `reduce --fp32` cuts out a small model that "
        "still fails.",
        NextCommand("reduce", ("--fp32",)),
    )
