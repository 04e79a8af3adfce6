"""Programs and plans from every release keep working. The fixtures were written by that release."""

import json

import pytest

from precbisect import Plan, export_plan, find_culprit_layers, verify_plan
from precbisect.graph.importers import importer_of
from precbisect.graph.load import load_model
from tests.helpers import faults
from tests.helpers.graphs import names
from tests.helpers.paths import FIXTURES
from tests.helpers.plans import assert_within
from tests.helpers.surface import surface

RELEASES = sorted(FIXTURES.glob("release-*"))
PLANS = [path for release in RELEASES for path in sorted(release.glob("*.json"))]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_released_name_argument_and_flag_is_still_there(release):
    released, present = set((release / "surface.txt").read_text().splitlines()), surface()
    assert sorted(released - present) == []
    callers = {line.partition("(")[0].rpartition(" -")[0] or line.partition("(")[0] for line in released}
    demands = [line for line in present - released if line.endswith(" required")]
    assert [line for line in demands if line.startswith(tuple(callers))] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", PLANS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_plan_opens_whole_and_gives_the_same_numbers(path, tmp_path):
    saved, (model, sample) = json.loads(path.read_text()), getattr(faults, path.stem)()
    plan = Plan.load(path)
    assert_within(saved, plan.model_dump(mode="json") | {"format_version": saved["format_version"]})
    assert not any(proof.stale for proof in plan.proofs)

    check = verify_plan(model, path, sample, backend="emulator")
    assert (check.target_met, check.proof.target, check.beyond) == (True, tuple(saved["target"]), ())
    # Those releases did not round between the layers that the parser makes of a node.
    is_split = any(importer_of(node).layers for node in load_model(model).nodes.values())
    assert check.error == pytest.approx(saved["error_after"], rel=0.2, abs=1e-4 if is_split else 1e-6)
    assert "meets the target" in export_plan(model, path, tmp_path).verdict
    again = find_culprit_layers(model, sample, backend="emulator", from_plan=path, edges="none")
    assert sorted(names(again)) == sorted(node["name"] for node in saved["fp32_nodes"])
