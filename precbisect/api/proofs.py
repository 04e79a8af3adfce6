"""Recording in a plan where it was measured."""

import hashlib
from collections.abc import Iterable

from precbisect.plan import ModelIdentity, Plan, Proof
from precbisect.targets import Verdict
from precbisect.trials.judge import Judge
from precbisect.trials.tasks import Candidate


def proof_of(
    judge: Judge, candidate: Candidate, verdict: Verdict, pins_sha256: str, engine: bytes | None = None
) -> Proof:
    return Proof(
        **judge.job.environment.model_dump(),
        target=judge.job.target.specs,
        target_met=verdict.met,
        error=verdict.error,
        pins_sha256=pins_sha256,
        build=None if judge.emulated else candidate.options,
        engine_sha256=hashlib.sha256(engine).hexdigest() if engine else None,
    )


def with_earlier(plan: Plan | None, model: ModelIdentity, proofs: Iterable[Proof]) -> tuple[Proof, ...]:
    """The plan's proofs, then the new ones. A new proof replaces one of the same setting."""

    def setting(proof: Proof) -> tuple[object, ...]:
        return proof.backend, proof.route, proof.versions, proof.gpu, proof.build, proof.target

    new = list(proofs)
    earlier = [proof for proof in plan.proofs if setting(proof) not in map(setting, new)] if plan else []
    if plan and plan.model.sha256 != model.sha256:
        earlier = [proof.model_copy(update={"stale": True}) for proof in earlier]
    return (*earlier, *new)
