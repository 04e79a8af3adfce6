"""Whether to ship what a search made, and what to do next."""

from precbisect.common.notes import Event, Limit
from precbisect.common.spelling import number
from precbisect.diagnose.measures import NOTABLE_ERROR, severity
from precbisect.explain.notes import sentence
from precbisect.explain.phrases import runtime_name
from precbisect.explain.verdict import caveats
from precbisect.explain.warnings import about_extra_outputs
from precbisect.search.outcome import Outcome

_REDUCE = "`precbisect reduce MODEL {}`, with the same --inputs and --target"
_NEW_METRIC = "Run again with a metric for the task: --target metrics.py:function."
_LOCATED = (Event.FP32_DIVERGES, Event.ONE_MARK_MENDS, Event.MARKS_MEND)
_FOR_UNPROVED = {
    Event.DRAWS_DIFFER: "Make the noise an input of the model, and run again.",
    Event.FP32_IS_CHAOTIC: _NEW_METRIC,
    Event.NOT_BUILT_YET: "Let the search finish.",
}


def advice(outcome: Outcome, is_fp32: bool) -> tuple[str, ...]:
    """The first sentence says whether to ship."""
    if unproved := outcome.state.unproved:
        limit = unproved.facts.get("limit")
        step = _raise_limit(limit) if limit else _FOR_UNPROVED.get(unproved.event, "")
        return (f"Do not ship: no engine was measured. {step}".rstrip(),)
    if not outcome.met:
        located = _where_it_begins(outcome)
        return (f"Do not ship. {_after_a_miss(outcome)}", *([located] if located else []))
    model = outcome.problem.model
    return _after_a_pass(outcome, is_fp32), *about_extra_outputs(model, outcome.state.assignment.model(model))


def _after_a_pass(outcome: Outcome, is_fp32: bool) -> str:
    environment, samples = outcome.engine.environment, outcome.problem.sample_set
    if samples and samples.synthetic:
        return "Do not ship yet: the samples were synthetic. Run again with real ones: --inputs PATH."
    if is_fp32:
        step = _raise_limit(outcome.stopped_by) if outcome.stopped_by else "For speed, try a looser --target."
        return f"Do not ship it as FP16: it is no better than an FP32 build. {step}"
    if any(caveats(outcome, is_fp32)):
        return "Do not ship yet: first settle what the warnings say."
    if environment.route == "emulated":
        return "Do not ship yet. Prove it: run again on the GPU, or from here with --host USER@HOST."
    if not environment.on_engine:
        runtime = runtime_name(environment)
        return f"Ship the mixed ONNX for {runtime}. For an engine, run again with --backend tensorrt."
    return "Ship the engine. On another GPU, run again with --from-plan plan.json."


def _raise_limit(limit: Limit) -> str:
    return f"Run again with --max-{limit.unit}s above {limit.value:g}; it resumes."


def _after_a_miss(outcome: Outcome) -> str:
    facts = {each.event: each.facts for each in outcome.state.obstacles}
    reachable = next((each["reachable"] for each in facts.values() if each.get("reachable")), ())
    looser = " ".join(f"--target '{spec}'" for spec in reachable)
    events = {each.event for each in outcome.notes}
    if Event.OUTPUT_OVERFLOWS in events:
        return "Export the model with FP32 outputs, and run again."
    if Event.OPTION_MENDS in facts:
        return f"Run again with {facts[Event.OPTION_MENDS]['option'].flag}."
    if Event.FP32_IS_CHAOTIC in facts:
        return _NEW_METRIC
    is_edge = outcome.engine.verdicts["mixed"].misses_on_edges_alone
    leave_out = "If your inputs never hold such a case, leave that edge sample out with --edges."
    if Event.FORCED_NODES_MISS in facts:
        return "Run again with fewer nodes in --force-fp16." + f" {leave_out}" * is_edge
    if is_edge and not outcome.stopped_by:
        return f"Only an edge sample misses. {leave_out}"
    if Event.FP32_ENGINE_MISSES in facts and Event.FP32_ONLY_ROUNDS not in events:
        if outcome.stopped_by and events.isdisjoint(_LOCATED):
            return _raise_limit(outcome.stopped_by)
        return _after_a_wrong_engine(events)
    if facts:
        return f"If it will do, run again with {looser}." if looser else "Choose a target that FP32 meets."
    if outcome.stopped_by:
        return _raise_limit(outcome.stopped_by)
    return f"To cut out the part that fails, run {_REDUCE.format('--plan plan.json')}."


def _after_a_wrong_engine(events: set[Event]) -> str:
    if Event.FP32_DIVERGES in events:
        # That note has the command.
        return "The runtime is at fault: try another version, or report it."
    if events & {Event.ONE_MARK_MENDS, Event.MARKS_MEND}:
        return "A fused kernel is at fault. Run again with rewrites allowed, or mark its tensors as outputs."
    return f"Try another version of the runtime. For a bug report, run {_REDUCE.format('--fp32')}."


def _where_it_begins(outcome: Outcome) -> str | None:
    """Where the miss begins, as far as that was measured."""
    state = outcome.state
    errors = state.evidence.on_engine
    worst = max(errors, key=lambda name: severity(errors[name]), default=None)
    if found := [each for each in outcome.notes if each.event in _LOCATED]:
        return sentence(found[-1])
    if worst and severity(errors[worst]) > NOTABLE_ERROR:
        return f"On the engine, '{worst}' errs the most on its own inputs, by {number(errors[worst])}."
    return None
