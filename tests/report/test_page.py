"""The report in real headless Chromium."""

import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from precbisect import Limits
from precbisect.report import printable, render_page
from tests.helpers import faults
from tests.helpers.graphs import overflow_then_offset, three_layers
from tests.helpers.report_findings import (
    HOSTILE,
    REASON,
    REMEDY,
    healthy,
    hostile,
    missed_without_trace,
    overflowing,
    rewritten,
    wrong_engine,
)
from tests.helpers.searching import find

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 740}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards checks that it logged nothing and fetched nothing but itself."""
    file, complaints, requests = tmp_path / "report.html", [], []

    def open_report(findings, viewport=DESKTOP, **options):
        file.write_bytes(render_page(findings).encode())
        page = browser.new_page(viewport=viewport, offline=True, **options)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        page.set_default_timeout(10_000)
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert complaints == []
    assert requests == [file.as_uri()]


def series(page, name, chart="#error-chart"):
    """The height of each layer's dot."""
    script = "(chart, name) => chart.data.filter(t => t.name === name).map(t => [t.x, t.y])[0]"
    return dict(zip(*page.eval_on_selector(chart, script, name), strict=True))


def ticks(page, chart="#error-chart"):
    axis = page.eval_on_selector(chart, "chart => chart.layout.yaxis")
    return dict(zip(axis["ticktext"], axis["tickvals"], strict=True))


def in_view(page):
    first, second = page.eval_on_selector_all(".chart", "all => all.map(chart => chart.layout.xaxis.range)")
    assert first == second
    return first


def dot(page, position):
    page.locator("#error-chart").scroll_into_view_if_needed()
    # The scroll event comes with the next frame, and would close a tooltip.
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = (
        page.locator("#error-chart .scatterlayer .trace").first.locator(".point").nth(position).bounding_box()
    )
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_dot(page, position):
    """As a hand does: Plotly clicks only what it has seen hovered."""
    x, y = dot(page, position)
    page.mouse.move(0, 0)
    page.mouse.move(x, y, steps=2)
    expect(page.locator("#tooltip")).to_be_visible()
    page.mouse.click(x, y)
    # Any sooner, Plotly would take the next click for the second half of a double click.
    page.wait_for_timeout(350)


def column(page, number):
    return page.locator(f"#layers tbody td:nth-child({number})").all_text_contents()


def scrolls_sideways(page):
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_report_shows_the_findings_and_its_charts_zoom(show):
    page = show(overflowing())
    for selector, text in {
        "h1": "Ship the engine.",
        "#error-figures": "NaN Plain FP16 → 1.8e-3 With the plan",
        "#latency-figures": "1.5 ms Plain FP16 → 1.62 ms With the plan FP32: 4.2 ms",
        "#share": "96.4%",
        "#advice": "Next: Deploy it.",
        "#blame": "13 RMSNorms (overflow): kept in FP32, in blocks.{1-13}.norm",
        "#proof": "Proved on TensorRT 10.3.0, Orin",
    }.items():
        expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    for fact in (
        "13 RMSNorms",
        "overflow",
        REASON,
        "/block.1/Pow source kept in FP32",
        REMEDY,
        "blocks.1.norm",
        "max abs 9.7e6",
    ):
        expect(page.locator(".group")).to_contain_text(fact)
    assert page.locator(".node.source text").all_text_contents() == ["Pow", "9.7e6"]
    worst_weight = page.locator("#weights tbody tr").first.inner_text().split()
    assert worst_weight == ["epsilon", "/block.0/Add", "yes", "0.4", "0", "0", "1", "1"]
    assert page.locator("#trials td:nth-child(4)").all_text_contents() == ["missed", "failed", "met"]
    assert page.locator("#trials td:nth-child(5)").all_text_contents() == ["NaN", "-", "logits: top1 0.99"]
    expect(page.locator("#errors h2")).to_have_text("Error by layer emulated")

    heights, lanes = series(page, "Plain FP16"), ticks(page)
    nearest = [min(lanes, key=lambda label: abs(lanes[label] - heights[i])) for i in (0, 1, 11, 14)]
    assert nearest == ["0", "1e-3", "inf", "NaN"]
    assert 9 not in heights
    assert series(page, "With the plan")[1] == pytest.approx(-3.0285, abs=1e-3)
    assert page.eval_on_selector("#error-chart", "chart => chart.layout.annotations[0].x") == 11
    assert list(series(page, "Largest, out of range", "#range-chart"))[:4] == [11, 12, 21, 22]

    x, y = dot(page, 10)
    page.mouse.move(x, y)
    expect(page.locator("#tooltip code")).to_have_text("/block.1/Pow")
    assert page.locator("#tooltip dd").all_text_contents()[1:4] == ["9.7e6", "infinity", "infinity"]

    whole = in_view(page)
    page.mouse.down()
    page.mouse.move(*dot(page, 34))
    page.mouse.up()
    page.wait_for_selector("#range-chart .xtick:has-text('15')")
    assert in_view(page) == pytest.approx([11, 37], abs=1)
    # On a busy machine, the two clicks may arrive too far apart to count as a double click.
    for _ in range(4):
        page.mouse.dblclick(x + 300, y + 60)
        with suppress(AssertionError):
            expect(page.locator("#range-chart .xtick:has-text('120')")).to_be_visible(timeout=3000)
            break
    assert in_view(page) == whole
    page.locator("#error-chart .legend .traces", has_text="Local error").click()
    expect(page.locator("#error-chart .scatterlayer .trace")).to_have_count(4)
    page.locator("#errors").get_by_label("Zoom in").click()
    expect(page.locator("#error-chart .scatterlayer .trace")).to_have_count(4)
    assert in_view(page) == pytest.approx([34.05, 104.95])


def test_10_000_layers_lose_no_outlier_and_can_be_sorted_and_filtered(show):
    findings = overflowing(1000)
    layers = list(findings.trace.layers)
    layers[7777] = replace(layers[7777], error_after=0.1, local_error=0.5)
    layers[8888] = replace(layers[8888], local_error=float("nan"))
    page = show(replace(findings, trace=replace(findings.trace, layers=tuple(layers))))
    assert series(page, "With the plan")[7777] == pytest.approx(-1)
    assert page.locator(".chart .point").count() < 3000
    page.locator("#errors").get_by_role("button", name="First blow-up").click()
    assert sorted(series(page, "Plain FP16")) == [index for index in range(60) if index % 10 != 9]

    expect(page.locator("#shown")).to_have_text("1\u201350 of 10,000")
    page.click("#next")
    assert column(page, 1) == [str(index) for index in range(50, 100)]
    page.click("th[data-key=local_error]")
    assert column(page, 8)[:4] == ["NaN", "infinity", "0.5", "2.8e-4"]
    page.click("th[data-key=local_error]")
    assert column(page, 8)[0] == "2e-4"
    page.fill("#filter", "BLOCK.99 pow")
    page.click("th[data-key=name]")
    assert page.locator("#layers tbody code").all_text_contents() == [
        f"/block.{block}/Pow" for block in (99, *range(990, 1000))
    ]
    page.fill("#filter", "/block.7/")
    page.select_option("#subset", "changed")
    assert column(page, 3) == ["Pow", "ReduceMean", "Sqrt"]
    page.select_option("#subset", "outOfRange")
    assert column(page, 3) == ["Pow", "ReduceMean"]
    page.fill("#filter", "no such layer")
    expect(page.locator("#shown")).to_have_text("No layer matches")


def test_hostile_names_stay_text_and_fit_a_phone(show):
    page = show(hostile(), PHONE)
    names = [printable(name) for name in HOSTILE]
    assert page.title().startswith(f"{HOSTILE[0]}/</title></script>")
    for selector in ("#layers tbody code", "#weights code", ".group h3"):
        assert page.locator(selector).all_text_contents() == names
    for position, name in enumerate(names):
        page.mouse.move(*dot(page, position))
        expect(page.locator("#tooltip code")).to_have_text(name)
    assert not scrolls_sideways(page)
    assert "".join(page.inner_text("body").split()).isprintable()
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 4
    assert page.text_content("#pinned pre").split("\n") == names
    assert page.evaluate("window.hacked") is None


def test_a_healthy_emulated_model_on_a_phone(show):
    page = show(healthy(), PHONE, has_touch=True, color_scheme="dark")
    expect(page.locator("#proof")).to_contain_text("simulated on the CPU")
    expect(page.locator("#share")).to_be_in_viewport(ratio=1)
    expect(page.locator("#latency-figures")).to_contain_text("Not measured")
    expect(page.locator("#errors")).to_contain_text("No layer blows up.")
    expect(page.locator("#culprits")).to_contain_text("No node needs FP32.")
    assert "NaN" not in ticks(page)
    page.touchscreen.tap(*dot(page, 4))
    expect(page.locator("#tooltip code")).to_have_text("/block.0/Div")
    page.get_by_role("link", name="Show in the table").tap()
    expect(page.locator("tr.chosen code")).to_have_text("/block.0/Div")
    assert not scrolls_sideways(page)


def test_each_cure_shows_with_what_it_bought(show):
    page = show(rewritten())
    for fact in (
        "/block.13/Add divided by 4",
        "Optional, to mend your source model instead: Mask with -10,000.",
    ):
        expect(page.locator("#cures")).to_contain_text(fact)
    expect(page.locator(".gains li")).to_have_text(
        [
            "Pins alone on the engine Target missed → met Error NaN → 1.7e-3 Latency 1.5 ms → 2.4 ms",
            "Rewrites on the engine Target met → met Error 1.7e-3 → 1.8e-3 Latency 2.4 ms → 1.62 ms "
            "Work in FP16 80% → 96.4%, estimated",
        ]
    )
    page.select_option("#subset", "culprits")
    assert column(page, 4) == ["kept in FP32"] * 36 + ["rescaled"] * 3
    page.select_option("#subset", "changed")
    assert column(page, 4)[36] == "divided by 4"


def test_a_miss_leads_with_the_engines_own_errors_and_the_next_command(show):
    page = show(wrong_engine())
    expect(page.locator("#advice code")).to_have_text("reduce --fp32")
    expect(page.locator("#advice")).to_be_in_viewport(ratio=1)
    expect(page.locator("main h2").first).to_have_text("Error by layer on the engine")
    expect(page.locator("#errors .lead code")).to_have_text("/block.9/Gemm")
    drawn = page.eval_on_selector(
        "#error-chart", "c => c.data.filter(t => t.visible === true).map(t => t.name)"
    )
    assert drawn == ["On the engine"]
    heights = series(page, "On the engine")
    assert max(heights, key=heights.get) == 98


def test_an_emulated_chart_under_a_missed_engine_says_so(show):
    page = show(replace(missed_without_trace(), trace=overflowing().trace))
    expect(page.locator("#errors .lead")).to_contain_text("This is not the engine that missed")


def test_a_layer_leads_to_its_explanation_and_back_leaves_the_table_true(show):
    page = show(overflowing())
    page.fill("#filter", "mul")
    assert set(column(page, 3)) == {"Mul", "MatMul"}
    page.select_option("#op", "Mul")
    assert set(column(page, 3)) == {"Mul"}
    page.fill("#filter", "")
    page.select_option("#op", "Sqrt")
    page.locator("#layers").get_by_role("link", name="/block.12/Sqrt").click()
    expect(page.locator(":target")).to_contain_text("/block.12/Sqrt carrier")
    expect(page.locator(":target")).to_be_in_viewport(ratio=1)
    page.go_back()
    assert (page.input_value("#op"), set(column(page, 3))) == ("Sqrt", {"Sqrt"})

    click_dot(page, 10)
    page.get_by_role("link", name="Why it is a culprit").click()
    expect(page.locator(":target")).to_contain_text(REASON)
    click_dot(page, 122)
    name = page.inner_text("#tooltip code")
    page.get_by_role("link", name="Show in the table").click()
    expect(page.locator("tr.chosen code")).to_have_text(name)
    expect(page.locator("tr.chosen")).to_be_in_viewport()


def test_the_table_agrees_with_its_controls_after_leaving_the_page(browser, tmp_path):
    (file := tmp_path / "report.html").write_bytes(render_page(overflowing()).encode())
    with browser.new_page() as page:
        page.goto(file.as_uri())
        page.fill("#filter", "block.3/")
        page.select_option("#subset", "changed")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("#range-chart .point")
        state = page.input_value("#filter"), page.input_value("#subset"), len(column(page, 1))
    assert state in (("", "all", 50), ("block.3/", "changed", 3))


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_tooltip_stays_by_its_dot_and_on_the_screen(show, viewport):
    page = show(overflowing(), viewport)
    for position in (0, 10, 60, 125):
        x, y = dot(page, position)
        page.mouse.move(x, y)
        page.wait_for_timeout(120)
        expect(page.locator("#tooltip")).to_be_in_viewport(ratio=1)
        box = page.locator("#tooltip").bounding_box()
        assert box["x"] - 20 < x < box["x"] + box["width"] + 20
        assert box["y"] - 20 < y < box["y"] + box["height"] + 20


def test_a_finger_on_a_chart_scrolls_the_page(show):
    page = show(overflowing(), PHONE, has_touch=True, is_mobile=True)
    x, y = dot(page, 60)
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, step in (("touchStart", 0), *(("touchMove", step) for step in range(1, 11))):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 12 * step}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {before + 60}", timeout=3000)
    zoom = page.locator("#errors")
    zoom.get_by_label("Zoom in").tap()
    start = in_view(page)[0]
    zoom.get_by_label("Later layers").tap()
    assert in_view(page)[0] > start + 30


def test_a_missed_target_with_no_trace(show):
    page = show(missed_without_trace(), PHONE)
    expect(page.locator(".verdict.missed h1")).to_have_text("Do not ship.")
    assert page.title() == "t5/model.onnx (abababa): target not met, Orin · precbisect"
    expect(page.locator("#proof")).to_contain_text("Measured on")
    expect(page.locator("#error-figures")).to_contain_text("infinity Plain FP16 (emulated)")
    for fact in ("The samples are random.", "Turning TF32 off", "the search went on with them"):
        expect(page.locator("header")).to_contain_text(fact)
    expect(page.locator("#untraced")).to_be_visible()
    expect(page.locator(".group")).to_contain_text("/block.1/Pow")
    expect(page.locator("#search")).to_contain_text("The budget ran out.")
    assert not scrolls_sideways(page)


def is_cut_off(page):
    """Whether any box hides part of its content, with all folds open."""
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    script = """all => all.some(box => getComputedStyle(box).overflowY !== "visible"
        && (box.scrollHeight > box.clientHeight + 1 || box.scrollWidth > box.clientWidth + 1))"""
    return page.eval_on_selector_all(":is(header, main) :is(div, dd, p, pre):not(.chart, .chart *)", script)


@pytest.mark.parametrize("width", [360, 700, 920, 1200])
def test_the_blow_up_leads_to_a_row_with_its_name_and_error_and_no_list_is_cut_off(show, width):
    findings = overflowing(40)
    findings = replace(findings, checks=findings.checks * 30, groups=findings.groups * 20)
    page = show(findings, {"width": width, "height": 740})
    page.locator("#errors").get_by_role("link", name="/block.1/Pow").click()
    for selector, text in (("code", "/block.1/Pow"), ("[data-label='Plain FP16']", "infinity")):
        expect(page.locator(f"tr.chosen {selector}")).to_have_text(text)
        expect(page.locator(f"tr.chosen {selector}")).to_be_in_viewport(ratio=1)
    assert (is_cut_off(page), scrolls_sideways(page)) == (False, False)


def test_the_list_of_fp32_nodes_and_the_command_are_copied_whole(show):
    findings = replace(overflowing(), command_line="precbisect export 'my model.onnx' plan.json")
    page = show(findings, permissions=["clipboard-read", "clipboard-write"])
    for place, text in (("#cures", "\n".join(findings.pinned)), ("#advice", findings.command_line)):
        page.locator(f"{place} .copier").click()
        expect(page.locator(f"{place} .copier")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_an_infinity_that_the_plan_passes_with_is_explained_and_not_red(show):
    findings = overflowing(2)
    layers = list(findings.trace.layers)
    layers[3] = replace(layers[3], error_after=float("inf"), harmless_infinity=True)
    page = show(replace(findings, trace=replace(findings.trace, layers=tuple(layers), sample=2)))
    assert column(page, 9)[3] == "harmless infinity"
    assert page.locator("#layers td:nth-child(9).bad").count() == 0
    expect(page.locator("#layers .lead")).to_contain_text("later layers make finite again")
    expect(page.locator("#errors .lead")).to_contain_text("are for sample 3 of 8")


def test_after_a_miss_the_page_points_to_what_is_still_wrong(show):
    page = show(find(*overflow_then_offset(), force_fp16=["lift"], rewrites=False), PHONE)
    expect(page.locator("#remaining")).to_contain_text("at 'lower' (Sub, emulated)")
    expect(page.locator("#culprits h2")).to_have_text("What the plan already deals with")
    assert "blow" not in page.inner_text("body")
    page.locator("#remaining a").click()
    expect(page.locator("tr.chosen code")).to_have_text("lower")


# The next three run whole searches. Their engine is the emulator with faults injected.


def test_the_page_of_a_proved_engine(show, find_on_engine):
    page = show(find_on_engine(faults.square_in_rms_norm(), {"slow_pins": {"square": 0.04}}), PHONE)
    expect(page.locator(".verdict.met h1")).to_have_text("Ship the engine.")
    expect(page.locator("#proof")).to_have_text("Proved on tensorrt, Faulty GPU, per-layer constraints.")
    expect(page.locator("#latency-figures")).to_contain_text("1 ms Plain FP16 → 1.04 ms With the plan")
    expect(page.locator("#proofs tbody tr").first).to_contain_text("Engine SHA-256")
    assert page.text_content("#pinned pre") == "square\nmean\nshift\nroot"
    assert not scrolls_sideways(page)


def test_the_page_of_a_plan_that_only_the_engine_misses(show, find_on_engine):
    page = show(find_on_engine(three_layers(), {"noisy": {"act1": 0.1}}, limits=Limits(max_builds=1)), PHONE)
    expect(page.locator(".verdict.missed h1")).to_have_text("Do not ship.")
    expect(page.locator("#verdict")).to_contain_text("the limit of 1 build was reached")
    expect(page.locator("#advice")).to_contain_text("without --max-builds")
    expect(page.locator("#errors .lead")).to_contain_text("This is not the engine that missed")
    assert page.locator("#proofs [data-label=Target]").all_text_contents() == ["missed", "met"]
    assert not scrolls_sideways(page)


def test_the_page_of_an_engine_that_misses_after_a_full_search(show, find_on_engine):
    page = show(find_on_engine(three_layers(), {"noisy": {"dense1": 0.1}, "in_fp32_too": True}), PHONE)
    expect(page.locator("#verdict")).to_contain_text("The all-FP32 engine misses the target too")
    expect(page.locator("#remaining")).to_contain_text("first diverges at 'dense1'")
    page.locator("#errors .lead a").click()
    expect(page.locator("tr.chosen code")).to_have_text("dense1")
    expect(page.locator("tr.chosen [data-label='On the engine']")).to_have_text("0.1")
    assert not scrolls_sideways(page)
