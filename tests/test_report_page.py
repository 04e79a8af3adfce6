"""The report in real headless Chromium."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from precbisect.report import printable, render_page
from tests.report_findings import HOSTILE, REASON, healthy, hostile, missed_without_trace, overflowing

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 740}

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")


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
    box = (
        page.locator("#error-chart .scatterlayer .trace").first.locator(".point").nth(position).bounding_box()
    )
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def column(page, number):
    return page.locator(f"#layers tbody td:nth-child({number})").all_text_contents()


def scrolls_sideways(page):
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_report_shows_the_findings_and_its_charts_zoom(show):
    page = show(overflowing())
    for selector, text in {
        "h1": "With 39 nodes in FP32",
        "#error-figures": "NaN Plain FP16 → 1.8e-3 With the plan",
        "#latency-figures": "1.5 ms Plain FP16 → 1.62 ms With the plan FP32: 4.2 ms",
        "#share": "96.4%",
        "#proof": "Proved on TensorRT 10.3.0, Orin",
    }.items():
        expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    for fact in (
        "13 RMSNorms",
        "overflow",
        REASON,
        "/block.1/Pow source",
        "blocks.1.norm",
        "max abs 9.7e6",
    ):
        expect(page.locator(".group")).to_contain_text(fact)
    assert page.locator(".node.source text").all_text_contents() == ["Pow", "9.7e6"]
    worst_weight = page.locator("#weights tbody tr").first.inner_text().split()
    assert worst_weight == ["epsilon", "/block.0/Add", "yes", "4e-1", "0", "0", "1", "1"]
    assert page.locator("#trials td:nth-child(5)").all_text_contents() == ["missed", "failed", "met"]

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
    page.mouse.dblclick(x + 300, y + 60)
    page.wait_for_selector("#range-chart .xtick:has-text('120')")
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

    expect(page.locator("#shown")).to_have_text("1\u2013100 of 10,000")
    page.click("#next")
    assert column(page, 1) == [str(index) for index in range(100, 200)]
    page.click("th[data-key=local_error]")
    assert column(page, 8)[:4] == ["NaN", "inf", "5e-1", "2.8e-4"]
    page.click("th[data-key=local_error]")
    assert column(page, 8)[0] == "2e-4"
    page.fill("#filter", "BLOCK.99 pow")
    page.click("th[data-key=name]")
    assert page.locator("#layers tbody code").all_text_contents() == [
        f"/block.{block}/Pow" for block in (99, *range(990, 1000))
    ]
    page.fill("#filter", "/block.7/")
    page.select_option("#subset", "pinned")
    assert column(page, 3) == ["Pow", "ReduceMean", "Sqrt"]
    page.select_option("#subset", "outOfRange")
    assert column(page, 3) == ["Pow", "ReduceMean"]
    page.fill("#filter", "no such layer")
    expect(page.locator("#shown")).to_have_text("No layer matches")


def test_hostile_names_stay_text_and_fit_a_phone(show):
    page = show(hostile(), PHONE)
    names = [printable(name) for name in HOSTILE]
    assert page.title().startswith("</title></script>")
    for selector in ("#layers tbody code", "#weights code", ".group h3"):
        assert page.locator(selector).all_text_contents() == names
    for position, name in enumerate(names):
        page.mouse.move(*dot(page, position))
        expect(page.locator("#tooltip code")).to_have_text(name)
    assert not scrolls_sideways(page)
    assert "".join(page.inner_text("body").split()).isprintable()
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 3
    assert page.evaluate("window.hacked") is None


def test_a_healthy_emulated_model_on_a_phone(show):
    page = show(healthy(), PHONE, has_touch=True, color_scheme="dark")
    expect(page.locator("#proof")).to_contain_text("Only emulated")
    expect(page.locator("#share")).to_be_in_viewport(ratio=1)
    expect(page.locator("#latency-figures")).to_contain_text("Not measured")
    expect(page.locator("#errors")).to_contain_text("No layer blows up.")
    expect(page.locator("#culprits")).to_contain_text("The plan keeps no node in FP32.")
    assert "NaN" not in ticks(page)
    page.touchscreen.tap(*dot(page, 4))
    expect(page.locator("#tooltip code")).to_have_text("/block.0/Div")
    assert not scrolls_sideways(page)


def test_a_missed_target_with_no_trace(show):
    page = show(missed_without_trace(), PHONE)
    expect(page.locator(".verdict.missed h1")).to_have_text("The best plan misses the target.")
    assert page.title() == "model.onnx: target not met · precbisect"
    expect(page.locator("#proof")).to_contain_text("Measured on")
    expect(page.locator("#error-figures")).to_contain_text("inf Plain FP16 (emulated)")
    for fact in ("The samples are random.", "Turning TF32 off", "joined the search"):
        expect(page.locator("header")).to_contain_text(fact)
    expect(page.locator("#untraced")).to_be_visible()
    expect(page.locator(".group")).to_contain_text("/block.1/Pow")
    expect(page.locator("#search")).to_contain_text("The budget ran out.")
    assert not scrolls_sideways(page)
