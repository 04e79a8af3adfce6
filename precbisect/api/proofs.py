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
        model_sha256=judge.job.model.identity.sha256,
        samples=judge.job.sample_set,
        build=None if judge.emulated else candidate.options,
        engine_sha256=hashlib.sha256(engine).hexdigest() if engine else None,
    )


def with_earlier(plan: Plan | None, model: ModelIdentity, proofs: Iterable[Proof]) -> tuple[Proof, ...]:
    """The plan's proofs, less those that the new ones repeat or outdate, then the new ones."""
    new, earlier = list(proofs), plan.proofs if plan else ()
    if plan and plan.model.sha256 != model.sha256:
        earlier = tuple(proof.model_copy(update={"stale": True}) for proof in earlier)
    return (*(old for old in earlier if not any(_replaces(proof, old) for proof in new)), *new)


def _replaces(new: Proof, old: Proof) -> bool:
    def setting(proof: Proof) -> tuple[object, ...]:
        build = proof.build and proof.build.without_cache()
        return proof.backend, proof.route, proof.versions, proof.gpu, build, proof.target

    if setting(new) != setting(old) or (new.stale and not old.stale):
        return False
    # An engine that was handed over keeps its proof, whatever other builds are measured.
    is_repeat = new.samples == old.samples and new.engine_sha256 == old.engine_sha256
    return is_repeat or old.stale or old.pins_sha256 != new.pins_sha256


def with_proof(plan: Plan, model: ModelIdentity, proof: Proof) -> Plan:
    """The plan with one more proof. Its verdict follows the latest of its weightiest proofs."""

    def weight(proof: Proof) -> tuple[bool, bool]:
        return not (proof.samples and proof.samples.synthetic), proof.route != "emulated"

    changes: dict[str, object] = {"model": model, "proofs": with_earlier(plan, model, [proof])}
    if plan.model.sha256 != model.sha256:
        changes["error_before"] = None
    plan = plan.model_copy(update=changes)
    if latest := max(reversed(plan.own_proofs()), key=weight, default=None):
        changes = {"target_met": latest.target_met, "error_after": latest.error}
        if latest.target_met != plan.target_met or plan.error_after is None:
            changes["stop_reason"] = f"target {'met' if latest.target_met else 'missed'} when verified"
        plan = plan.model_copy(update=changes)
    return plan.reviewed()
