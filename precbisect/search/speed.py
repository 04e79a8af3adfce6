"""Timing the engines, and trying cheaper plans when the pins cost real latency."""

import contextlib
from dataclasses import replace

from precbisect.errors import BuildError
from precbisect.findings import Figures
from precbisect.search.context import Context
from precbisect.search.lighten import ways_to_lighten
from precbisect.search.mend import MARGIN
from precbisect.spelling import number
from precbisect.trials.judge import Judge
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

_TOLERATED_SLOWDOWN = 1.05
# Timings of one plan mostly differ by about 1%, and at times by 3%.
_REAL_GAIN = 0.98
# Below this, a difference is launch jitter.
JITTER_MS = 0.005
_MOST_TRIES = 6


def compare_engines(context: Context, judge: Judge, best: Candidate) -> tuple[Candidate, dict[str, Figures]]:
    """Measure the mixed, FP16 and FP32 engines. A faster candidate that passes replaces `best`."""
    variants = {"mixed": best, "fp16": context.plain_fp16, "fp32": context.fp32}
    judge.prefetch(variants.values(), whole=True)
    # All are built before any is timed, so that no build is cancelled or runs beside a timing.
    built = {
        name: candidate for name, candidate in variants.items() if _is_built(context, judge, candidate, name)
    }
    figures = {name: _figures_of(context, judge, candidate) for name, candidate in built.items()}
    if "mixed" in figures and "fp16" in figures and judge.verdict(best).met:
        best, figures["mixed"] = _speed_up(context, judge, best, figures["mixed"], figures["fp16"])
    return best, figures


def _is_built(context: Context, judge: Judge, candidate: Candidate, name: str) -> bool:
    try:
        return not judge.judge(candidate, name.upper(), whole=True).failure
    except Spent as limit:
        context.notes.append(f"The {name.upper()} engine was not built for comparison: {limit}.")
        return False


def _figures_of(context: Context, judge: Judge, candidate: Candidate) -> Figures:
    try:
        latency = judge.latency(candidate)
    except BuildError as error:
        context.warnings.append(f"An engine could not be timed: {error}")
        latency = None
    return Figures(judge.verdict(candidate).error, emulated=False, latency_ms=latency)


def _speed_up(
    context: Context, judge: Judge, best: Candidate, figures: Figures, plain: Figures
) -> tuple[Candidate, Figures]:
    """The fastest passing candidate that dropping pins gives. It stops once the pins cost little."""
    if plain.latency_ms is None:
        return best, figures
    good_enough = max(plain.latency_ms * _TOLERATED_SLOWDOWN, plain.latency_ms + JITTER_MS)
    groups = ways_to_lighten(context, best, fp16_passes=judge.verdict(context.plain_fp16).met)
    before, original, tried = figures, best, {best}
    with contextlib.suppress(Spent):
        for group in groups:
            if figures.latency_ms is None or figures.latency_ms <= good_enough or len(tried) > _MOST_TRIES:
                break
            lighter = replace(best, pins=best.pins - group)
            if lighter in tried:
                continue
            tried.add(lighter)
            if judge.judge(lighter, "speed").ratio > max(MARGIN, judge.verdict(best).ratio):
                continue
            timed = _figures_of(context, judge, lighter)
            if timed.latency_ms and timed.latency_ms < _REAL_GAIN * figures.latency_ms:
                best, figures = lighter, timed
    if best != original and before.latency_ms and figures.latency_ms:
        context.warnings.append(
            f"{len(original.pins - best.pins)} pin(s) that this engine passes without were dropped, "
            f"which took it from {number(before.latency_ms)} to {number(figures.latency_ms)} ms. They "
            "may have been headroom for other inputs or GPUs; to keep them, turn the latency comparison off."
        )
    return best, figures
