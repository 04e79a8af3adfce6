"""Sentences are for people: rewording one changes no decision."""

import io
import pickle
from functools import partial

import pytest
from rich.console import Console

from precbisect import BuildOptions, Plan
from precbisect.backends.tensorrt.remedies import other_options
from precbisect.cli import console
from precbisect.explain import patterns
from precbisect.explain.phrases import cures, is_about_error
from precbisect.results.progress import WarningLine
from precbisect.targets.check import Reading
from tests.helpers import faults
from tests.helpers.searching import find


def decisions(result):
    return [(g.cause, g.remedy, g.is_precaution, cures(result, g)) for g in result.groups]


@pytest.mark.slow
def test_a_plan_with_other_reasons_gives_the_same_groups(tmp_path):
    case = faults.mask_constant()
    first = find(*case, rewrites=False, edges="none")
    assert "masked_row" in {culprit.fault for culprit in first.culprits}
    reworded = tuple(culprit.model_copy(update={"reason": "Because."}) for culprit in first.culprits)
    first.plan.model_copy(update={"fp32_nodes": reworded}).save(tmp_path / "plan.json")
    again = find(*case, rewrites=False, edges="none", from_plan=Plan.load(tmp_path / "plan.json"))
    assert [group.title for group in again.groups] == [group.title for group in first.groups]
    assert decisions(again) == decisions(first)


@pytest.mark.slow
@pytest.mark.parametrize("case", [faults.square_in_rms_norm, faults.huge_weight, faults.epsilon_underflow])
def test_other_titles_give_the_same_remedies(monkeypatch, case):
    before = decisions(find(*case()))
    monkeypatch.setattr(patterns, "_NAMES", dict.fromkeys(patterns.Pattern, "thing{s}"))
    assert decisions(find(*case())) == before != []


def test_every_pattern_has_a_singular_and_a_plural():
    for pattern in patterns.Pattern:
        one, two = (patterns.counted_name(pattern, count, "Add")[1:] for count in (1, 2))
        assert one != two


@pytest.mark.parametrize(("target", "expected"), [("rel_l2=1e-2", True), ("max_abs=10", False)])
def test_a_checks_wording_does_not_decide_whether_it_is_the_error(monkeypatch, target, expected):
    misleading = "y: error" if expected else "y: rel_l2 0.1"
    monkeypatch.setattr(
        Reading, "at_most", lambda _, used, most: Reading(used, most, used <= most, misleading)
    )
    figures = find(*faults.square_in_rms_norm(peak=2), target=target, edges="none").figures["mixed"]
    assert (figures.tightest, is_about_error(figures)) == (misleading, expected)


def test_a_builder_option_brings_its_flag_from_another_process():
    changes = pickle.loads(pickle.dumps(other_options(BuildOptions(tf32=True), ["CUDNN"], [0])))
    assert {change: change.flag for change in changes} == {
        "TF32 off": "--no-tf32",
        "tactic source CUDNN off": "--tactic-sources none",
        "optimization level 0": "--optimization-level 0",
    }


def test_a_warning_stays_on_the_terminal_whatever_its_words(monkeypatch):
    screen = io.StringIO()
    terminal = partial(Console, file=screen, force_terminal=True, force_interactive=False)
    monkeypatch.setattr(console, "Console", terminal)
    with console.progress_display(quiet=False) as progress:
        progress(WarningLine("Mind the gap"))
        progress("Tracing")
    assert "Mind the gap" in screen.getvalue()
