"""The plan file: its schema, the first version for good, and hand edits."""

import json
import math

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel

from precbisect import Plan, export_plan, find_culprit_layers, verify_plan
from precbisect.errors import PlanError
from precbisect.graph.load import load_model
from precbisect.plan.schema import Culprit
from tests.helpers.graphs import Builder, broken_norm, rms_norm, with_outlier
from tests.helpers.paths import FIXTURES, ROOT
from tests.helpers.plans import assert_within, strict

SCHEMA = json.loads((ROOT / "docs" / "plan.schema.json").read_text(encoding="utf-8"))
VERSION_1 = FIXTURES / "plan-v1.json"


def version_1_model():
    """The fixture holds this model's hashes, so it draws no random numbers and must never change."""
    g = Builder("v1")
    x = g.input("x", ["rows", 64])
    mean = g.op("ReduceMean", "mean", g.op("Pow", "square", x, 2.0), axes=[-1])
    scaled = g.op("Div", "scale", x, g.op("Sqrt", "root", g.op("Add", "shift", mean, 1e-6)))
    weight = (np.arange(64 * 64).reshape(64, 64) % 17 - 8) / 64
    return g.model((g.op("MatMul", "head", scaled, weight), ["rows", 64]))


def meaning(node, definitions):
    """A schema less what pydantic's versions spell differently: titles, notes, defaults and references."""
    if isinstance(node, list):
        return [meaning(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return meaning(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if "allOf" in node:
        return meaning(node["allOf"][0], definitions)
    if "const" in node:
        return {"enum": [node["const"]]}
    return {
        key: {name: meaning(field, definitions) for name, field in value.items()}
        if key == "properties"
        else meaning(value, definitions)
        for key, value in node.items()
        if key not in ("title", "description", "default", "$defs", "$schema")
        # Older versions leave out the ban on extra keys in a plain dataclass.
        if key != "additionalProperties" or "min" not in node.get("properties", ())
    }


@pytest.fixture(scope="module")
def found_plan():
    return find_culprit_layers(*broken_norm(), backend="emulator").plan


@pytest.fixture
def edited(found_plan, tmp_path):
    def write(edit):
        document = json.loads(found_plan.model_dump_json())
        edit(document)
        (tmp_path / "plan.json").write_text(json.dumps(document))
        return tmp_path / "plan.json"

    return write


def test_the_published_schema_is_the_models():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    current = Plan.model_json_schema()
    assert meaning(SCHEMA, SCHEMA["$defs"]) == meaning(current, current["$defs"])


def test_a_saved_plan_is_strict_json_that_fits_the_schema(found_plan, tmp_path):
    odd = Culprit(name='层 "1"\n', evidence={"a": math.nan, "b": math.inf, "c": -math.inf})
    for plan in (found_plan, found_plan.model_copy(update={"fp32_nodes": (odd,), "error_before": math.nan})):
        plan.save(tmp_path / "plan.json")
        text = (tmp_path / "plan.json").read_text(encoding="utf-8")
        jsonschema.validate(strict(text), SCHEMA)
        assert Plan.load(tmp_path / "plan.json").model_dump_json(indent=2) + "\n" == text
    assert strict(text)["fp32_nodes"][0]["evidence"] == {"a": "nan", "b": "inf", "c": "-inf"}


def test_version_1_is_read_whole_and_saved_in_the_newest_format(tmp_path):
    document = strict(VERSION_1.read_bytes())
    jsonschema.validate(document, SCHEMA)
    Plan.load(VERSION_1).save(tmp_path / "plan.json")
    saved = strict((tmp_path / "plan.json").read_bytes())
    assert document["format_version"] == 1
    assert_within(document | {"format_version": 3}, saved)
    assert (saved["edges"], saved["state"]) == (None, {})
    assert (saved["rewrites"], saved["typing_rules"]) == ([], 1)
    assert {node["cure"] for node in saved["fp32_nodes"]} == {"pin"}
    assert {proof["pin_form"] for proof in saved["proofs"]} == {False}
    assert Plan.load(tmp_path / "plan.json").model_dump_json() == Plan.load(VERSION_1).model_dump_json()


def test_version_1_fills_every_field_that_it_had():
    plan = Plan.load(VERSION_1)
    records: list[BaseModel] = [plan, plan.model, plan.build, plan.fp32_nodes[0], plan.proofs[-1]]
    empty = [name for record in records for name, value in record if value in (None, "", (), {})]
    assert empty == [
        "edges",
        "state",
        "rewrites",
        "int8",
        "structure",
        "fault",
        "line",
        "rewritten_sha256",
        "edges",
    ]


def test_version_1_still_verifies():
    model, plan = version_1_model(), Plan.load(VERSION_1)
    identity = load_model(model, plan.model.plugin_ops).identity
    assert (identity.sha256, identity.graph_sha256) == (plan.model.sha256, plan.model.graph_sha256)
    checked = verify_plan(model, VERSION_1, {"x": with_outlier(4, 64, peak=800)}, backend="emulator")
    assert checked.target_met
    assert checked.proof.pins_sha256 == plan.proofs[-1].pins_sha256
    assert [proof.stale for proof in checked.plan.proofs] == [True, False, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_an_editors_encoding_and_line_ends_change_nothing(tmp_path, encoding):
    text = VERSION_1.read_text(encoding="utf-8").replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert Plan.load(tmp_path / "plan.json").model_dump_json() == Plan.load(VERSION_1).model_dump_json()


def test_a_bare_name_is_a_pin(edited):
    path = edited(
        lambda plan: plan.update(fp32_nodes=[{"name": "mean"}, {"name": "square"}], **{"$schema": "x"})
    )
    jsonschema.validate(json.loads(path.read_text()), SCHEMA)
    plan = Plan.load(path)
    assert plan.target_met
    assert not plan.proofs[0].stale
    model, sample = broken_norm()
    assert verify_plan(model, path, sample, backend="emulator").target_met


EDITS = {
    "a pin removed": (lambda plan: plan["fp32_nodes"].pop(), [True]),
    "a pin added": (lambda plan: plan["fp32_nodes"].append({"name": "head"}), [True]),
    "a node forced low": (lambda plan: plan["fp16_nodes"].append("head"), [True]),
    "another hash": (lambda plan: plan["model"].update(sha256="0" * 64), [True]),
    "another target": (lambda plan: plan.update(target=["rel_l2=1e-9"]), [False]),
    "no proofs": (lambda plan: plan.update(proofs=[]), []),
    "a better error": (lambda plan: plan.update(error_after=0), [False]),
}


@pytest.mark.parametrize(("edit", "stale"), EDITS.values(), ids=EDITS)
def test_an_edited_plan_claims_nothing(edited, edit, stale):
    plan = Plan.load(edited(edit))
    assert (plan.target_met, plan.error_after, plan.stop_reason) == (
        False,
        None,
        "edited since it was measured",
    )
    assert [proof.stale for proof in plan.proofs] == stale


def test_other_builder_options_void_the_claim_but_a_timing_cache_does_not(tmp_path):
    for change, stands in [({"tf32": False}, False), ({"timing_cache": None}, True)]:
        document = json.loads(VERSION_1.read_bytes())
        document["build"].update(change)
        (tmp_path / "plan.json").write_text(json.dumps(document))
        assert Plan.load(tmp_path / "plan.json").target_met == stands


def test_a_plan_edited_in_python_claims_nothing_in_any_file(found_plan, tmp_path):
    plan = found_plan.model_copy(update={"fp32_nodes": ()})
    plan.save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_bytes())
    assert (saved["target_met"], saved["proofs"][0]["stale"]) == (False, True)
    assert (
        export_plan(broken_norm()[0], plan, tmp_path, formats="onnx").verdict
        == "This model has not been run."
    )


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda plan: plan.update(format_version=4, novelty=1), "format_version 4.*Upgrade"),
        (lambda plan: plan.update(typing_rules=4), "typing_rules 4.*Upgrade"),
        (lambda plan: plan.pop("format_version"), "format_version: Field required"),
        (lambda plan: plan.update(fp32_node=[]), "fp32_node: Extra"),
        (lambda plan: plan.update(fp32_nodes=["mean"]), r"fp32_nodes\.0: .*object"),
        (lambda plan: plan.update(target="rel_l2=1e-2"), "target: .*array"),
        (lambda plan: plan.update(error_before=math.nan), 'bare NaN.*"nan"'),
        (lambda plan: plan["shapes"]["x"].update(min=[9, 64]), "'x' needs .*min <= opt"),
        (lambda plan: plan["shapes"]["x"].update(min=[4]), "'x' needs one rank"),
        (lambda plan: plan["shapes"].update(y=plan["shapes"]["x"]), "input 'y', which"),
        (lambda plan: plan["fp32_nodes"].append({"name": "sqare"}), "'sqare'.*Did you mean 'square'"),
        (lambda plan: plan["fp32_nodes"][0].update(op_type="Relu"), "a Relu, but it is a Pow"),
        (lambda plan: plan["fp16_nodes"].append("mean"), "'mean' in both"),
    ],
)
def test_a_slip_is_named(edited, edit, words):
    with pytest.raises(PlanError, match=words):
        verify_plan(broken_norm()[0], edited(edit), backend="emulator")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"format_version": 1,\n"fp32_nodes": [],\n}', "not valid JSON.*line [23]"),
        (b'{"fp32_nodes": [], "fp32_nodes": []}', "'fp32_nodes' is given twice"),
        (b"[]", "no JSON object"),
        (b"\x08\x09\xff\xfe\x12", "not valid JSON"),
    ],
)
def test_a_file_that_is_no_plan_is_named(tmp_path, content, words):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(PlanError, match=words):
        Plan.load(tmp_path / "plan.json")


def test_a_plan_with_no_structure_is_refused_for_another_graph_even_as_retrained(found_plan):
    g = Builder()
    other = g.model(rms_norm(g, g.input("x", [4, 64]), "other/"))
    with pytest.raises(PlanError, match=r"another model.*lacks 2 of its nodes.*--record"):
        verify_plan(other, found_plan.model_copy(update={"structure": {}}), accept_retrained=True)
