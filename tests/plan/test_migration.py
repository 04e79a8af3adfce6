"""What earlier plans told only by a sentence or a name is read once, as they are loaded."""

import json

import pytest

from precbisect import Plan
from precbisect.errors import PlanError
from precbisect.plan.schema import digest_of
from tests.helpers.paths import FIXTURES

# As the releases wrote them.
SENTENCES = {
    "not_tried": "The search ended before it could try without this pin.",
    "fusion": "The engine needs this pin. Its error also vanishes when a tensor beside this node is marked "
    "as an output, which points to a fused kernel.",
    "split_norm": "Part of a split-up norm. The engine missed the target until such norms were pinned whole, "
    "and was not tried without this pin alone.",
    "masked_row": "Its mask becomes infinite in FP16, so an input that masks a whole row would give NaN.",
    "unreached_branch": "No sample ran this body of 'if', so nothing shows that it would be right in FP16.",
    None: "Pow squares values up to 800.",
}


@pytest.fixture
def old():
    return json.loads((FIXTURES / "plan-v1.json").read_bytes())


@pytest.fixture
def reopen(tmp_path):
    def run(document):
        (tmp_path / "plan.json").write_text(json.dumps(document))
        return Plan.load(tmp_path / "plan.json")

    return run


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("fault", SENTENCES)
def test_only_an_earlier_format_gets_its_faults_from_its_sentences(old, reopen, version, fault):
    before = reopen(old)
    old["fp32_nodes"][0]["reason"] = SENTENCES[fault]
    plan = reopen(old | {"format_version": version})
    assert plan.fp32_nodes[0].fault == (fault if version < 3 else None)
    assert (digest_of(plan), plan.proofs) == (digest_of(before), before.proofs)
    assert reopen(json.loads(plan.model_dump_json())).fp32_nodes[0].fault == plan.fp32_nodes[0].fault


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(
    ("backend", "on_engine"),
    [("emulator", False), ("onnxruntime", False), ("tensorrt", True), ("trtexec", True)],
)
def test_a_proof_that_names_only_its_backend_tells_of_its_engine(old, reopen, version, backend, on_engine):
    old["proofs"][-1]["backend"] = backend
    assert reopen(old | {"format_version": version}).proofs[-1].on_engine == on_engine


@pytest.mark.parametrize(
    "damage",
    [{"fp32_nodes": 3}, {"fp32_nodes": [3, {"reason": 3}]}, {"proofs": [3]}, {"proofs": [{"backend": []}]}],
)
def test_a_malformed_earlier_plan_is_still_named_as_such(old, reopen, damage):
    with pytest.raises(PlanError, match="is malformed"):
        reopen(old | damage)
