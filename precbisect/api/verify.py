"""Measuring a plan, or an engine file, again on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from precbisect.api import remarks
from precbisect.api.bench import Facilities, open_bench
from precbisect.api.proofs import proof_of, with_proof
from precbisect.api.subject import PlanLike, load_planned, load_subject
from precbisect.errors import OptionError
from precbisect.files import StrPath
from precbisect.options import Limits, Plugins, Progress
from precbisect.plan import BuildOptions, Number, Plan, Proof, pins_digest
from precbisect.spelling import number
from precbisect.targets import TargetLike
from precbisect.trace.measures import severity
from precbisect.trials import tasks


@dataclass(frozen=True)
class Verification:
    """What `verify_plan` measured. With repeats, everything is that of the worst run."""

    target_met: bool
    verdict: str
    # Relative L2 of the worst output on the worst sample.
    error: Number
    # The share of its allowance that the tightest check has left. It is negative for a miss.
    margin: Number
    checks: tuple[str, ...]
    # The largest relative L2 between the outputs of two runs of one build, and of two builds.
    run_spread: Number | None
    build_spread: Number | None
    # Each build's error.
    build_errors: tuple[Number, ...]
    proof: Proof
    # The plan with this proof added.
    plan: Plan
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def verify_plan(
    model: Any,
    plan: PlanLike,
    inputs: Any = None,
    *,
    target: TargetLike = None,
    backend: str = "auto",
    engine: StrPath | None = None,
    runs: int = 1,
    builds: int = 1,
    accept_retrained: bool = False,
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Build the plan, or load `engine`, and judge it. The target defaults to the plan's."""
    if min(runs, builds) < 1:
        raise OptionError(f"runs is {runs} and builds is {builds}. Give numbers above zero.")
    serialized = None if engine is None else _read_engine(engine, backend, builds)
    subject = load_subject(
        load_planned(model, plan, accept_retrained, build, plugins), inputs, target, (None,) * 3
    )
    assert subject.plan is not None
    facilities = Facilities("tensorrt" if serialized else backend, limits, plugins, progress=progress)
    with open_bench(subject, facilities) as bench:
        judge, candidate = bench.judge, subject.candidate
        repeats = []
        for count in range(builds):
            judge.ledger.progress(f"Measuring build {count + 1} of {builds}")
            # A builder that is kept would reuse its timings, and so its choices.
            judge.pool.renew()
            repeats.append(judge.pool.call(tasks.repeat, judge.job, candidate, serialized, runs, builds > 1))

    per_build = [max(map(subject.target.judge, repeat.runs), key=lambda v: v.ratio) for repeat in repeats]
    verdict = max(per_build, key=lambda v: v.ratio)
    old = subject.plan
    digest = pins_digest((culprit.name for culprit in old.fp32_nodes), old.fp16_nodes)
    proof = proof_of(judge, candidate, verdict, digest, serialized)
    notes, warnings = bench.notes, [*bench.warnings, *verdict.unchecked]
    if serialized:
        proof, doubts = _as_listed(proof, old)
        warnings += doubts
    if judge.emulated and max(runs, builds) > 1:
        notes.append(
            "The emulator gives the same numbers every time, so its spread says nothing about a GPU."
        )
    updated = with_proof(old, subject.model.identity, proof)
    warnings += remarks.about_other_misses(updated, [proof])
    spreads = [tasks.spread(a.outputs, b.outputs) for a, b in combinations(repeats, 2)]
    return Verification(
        target_met=verdict.met,
        verdict=f"Target {'met' if verdict.met else 'not met'}: the error is {number(verdict.error)} "
        f"({remarks.where(judge.job.environment)}).",
        error=verdict.error,
        margin=1 - verdict.ratio,
        checks=verdict.checks,
        run_spread=_largest([repeat.spread for repeat in repeats]) if runs > 1 else None,
        build_spread=_largest(spreads) if spreads else None,
        build_errors=tuple(each.error for each in per_build),
        proof=proof,
        plan=updated,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _as_listed(proof: Proof, plan: Plan) -> tuple[Proof, list[str]]:
    """An engine file does not show how it was built. Only an earlier proof with its hash does."""
    listed = next((old for old in reversed(plan.proofs) if old.engine_sha256 == proof.engine_sha256), None)
    if listed is None:
        return proof, [
            "The plan does not list this engine, so nothing shows that it was built with these pins."
        ]
    is_stale = listed.stale or plan.model.sha256 != proof.model_sha256
    origin = {name: getattr(listed, name) for name in ("pins_sha256", "model_sha256", "build", "route")}
    latency = listed.latency_ms if listed.gpu == proof.gpu else None
    doubt = "This engine was built before the pins or the weights changed, so it does not prove the plan."
    return proof.model_copy(update={**origin, "stale": is_stale, "latency_ms": latency}), [doubt] * is_stale


def _largest(spreads: Sequence[float]) -> float:
    return max(spreads, key=severity)


def _read_engine(path: StrPath, backend: str, builds: int) -> bytes:
    if backend not in ("auto", "tensorrt"):
        raise OptionError(f"An engine file runs only on TensorRT, and the backend is '{backend}'. Drop one.")
    if builds > 1:
        raise OptionError(f"An engine file is not built again, and builds is {builds}. Repeat runs instead.")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read the engine '{path}': {error.strerror}. Check its path.") from error
    if not content:
        raise OptionError(f"The engine '{path}' is empty. Build it again.")
    return content
