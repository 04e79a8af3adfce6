"""Recording in a plan where it was measured."""

from collections.abc import Iterable
from pathlib import Path

from precbisect.common.files import sha256_of
from precbisect.graph.hashing import graph_hash
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions, Environment, ModelIdentity, Plan, Proof
from precbisect.targets import Verdict
from precbisect.trials.problem import Problem


def proof_of(
    problem: Problem,
    environment: Environment,
    options: BuildOptions,
    verdict: Verdict,
    pins_sha256: str,
    engine: Path | None,
    built: Model,
) -> Proof:
    """`built` is the model with the rewrites that were measured."""
    return Proof(
        **environment.model_dump(),
        target=problem.target.specs,
        target_met=verdict.met,
        error=verdict.error,
        pins_sha256=pins_sha256,
        model_sha256=problem.model.identity.sha256,
        rewritten_sha256=None if built is problem.model else graph_hash(built.proto),
        samples=problem.sample_set,
        edges=problem.edge_kinds,
        build=None if environment.route == "emulated" else options,
        engine_sha256=sha256_of(engine) if engine else None,
    )


def for_graph(plan: Plan, built: Model) -> Plan:
    """Another release of onnx may give the rewrites another result, which the plan's proofs do not cover."""
    valid = (None, graph_hash(built.proto))
    if all(proof.rewritten_sha256 in valid for proof in plan.proofs):
        return plan
    proofs = (p if p.rewritten_sha256 in valid else p.model_copy(update={"stale": True}) for p in plan.proofs)
    return plan.model_copy(update={"proofs": tuple(proofs)}).reviewed()


def with_earlier(plan: Plan | None, model: ModelIdentity, proofs: Iterable[Proof]) -> tuple[Proof, ...]:
    """The plan's proofs, less those that the new ones repeat or outdate, then the new ones."""
    new, earlier = list(proofs), plan.proofs if plan else ()
    if plan and plan.model.sha256 != model.sha256:
        earlier = tuple(proof.model_copy(update={"stale": True}) for proof in earlier)
    return (*(old for old in earlier if not any(_replaces(proof, old) for proof in new)), *new)


def _replaces(new: Proof, old: Proof) -> bool:
    def setting(proof: Proof) -> tuple[object, ...]:
        build = proof.build and proof.build.without_cache()
        place = proof.backend, proof.route, proof.versions, proof.gpu
        return *place, build, proof.target, proof.edges, proof.pin_form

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


def as_listed(proof: Proof, plan: Plan) -> tuple[Proof, bool]:
    """An engine file does not show how it was built. Only an earlier proof with its hash can."""
    listed = next((old for old in reversed(plan.proofs) if old.engine_sha256 == proof.engine_sha256), None)
    if listed is None:
        return proof, False
    is_stale = listed.stale or plan.model.sha256 != proof.model_sha256
    origin = {
        name: getattr(listed, name)
        for name in ("pins_sha256", "model_sha256", "build", "route", "pin_form", "rewritten_sha256")
    }
    latency = listed.latency_ms if listed.gpu == proof.gpu else None
    return proof.model_copy(update={**origin, "stale": is_stale, "latency_ms": latency}), True
