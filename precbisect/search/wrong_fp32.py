"""When the all-FP32 engine misses the target too. Pins cannot help then, but other things may."""

from dataclasses import replace

from precbisect.search.context import Context
from precbisect.search.inspect import inspect_engine
from precbisect.spelling import number
from precbisect.targets import Verdict
from precbisect.trace.measures import FP32_NOISE, mild_limit, severity
from precbisect.trace.sentences import reachable
from precbisect.trials.judge import Judge


def diagnose_fp32(context: Context, judge: Judge, verdict: Verdict) -> None:
    context.obstacle = (
        f"The all-FP32 engine misses the target too (error {number(verdict.error)}), so pins cannot help."
        f"{reachable(verdict.reachable)}"
    )
    fp32 = context.fp32
    if verdict.error <= FP32_NOISE:
        context.notes.append("The FP32 engine differs from the reference only by ordinary FP32 rounding.")
        return

    local = inspect_engine(context, judge, fp32).errors.local
    errors = {node: severity(local[node.id].raw) for node in context.model.in_order(local)}
    # A small difference early on must not hide a gross one later.
    floor = max(FP32_NOISE, mild_limit(errors.values()))
    if first := next((node for node, error in errors.items() if error > floor), None):
        context.notes.append(
            f"The FP32 engine first diverges at '{first.id}' ({first.op_type}), by "
            f"{number(errors[first])} on its own inputs. `precbisect reduce --fp32` cuts out a small "
            "model that shows it."
        )

    remedies = judge.remedies(fp32.options)
    judge.prefetch(replace(fp32, options=options) for options in list(remedies.values())[: judge.pool.jobs])
    useless: list[str] = []
    untried: list[str] = []
    for label, options in remedies.items():
        outcome = judge.judge(replace(fp32, options=options), label)
        if outcome.verdict and outcome.met:
            error = number(outcome.verdict.error)
            context.obstacle += f" With {label} it meets the target (error {error}); search again that way."
            break
        (untried if outcome.failure else useless).append(label)
    if useless:
        context.notes.append(f"These did not mend the FP32 engine: {'; '.join(useless)}.")
    if untried:
        context.notes.append(f"These could not be built: {'; '.join(untried)}.")
