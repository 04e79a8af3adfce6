"""The terminal summary, the trace table, the CSV and the notebook fragment."""

import csv
import io
import math
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console

from precbisect.common.spelling import near_one, number, percent, shorten
from precbisect.explain.phrases import modules, proof, role
from precbisect.report import printable, render_fragment, summary, summary_text, trace_csv, trace_table
from precbisect.report.neighbourhood import LayerGraph
from precbisect.results.records import CulpritGroup
from tests.helpers.report_findings import (
    EMULATOR,
    ENGINE,
    HOSTILE,
    REASON,
    REMEDY,
    healthy,
    hostile,
    missed_without_trace,
    overflowing,
    rewritten,
)


def printed(renderable, width=80, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, newline="")
    Console(file=stream, width=width, height=24, color_system=None).print(renderable)
    stream.seek(0)
    return stream.read()


def rows_of(table):
    cells = (line.removeprefix(">").split() for line in table.splitlines())
    return [int(row[0]) for row in cells if len(row) == 6 and row[1].startswith("/")]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/block.0/Pow 层 é", "/block.0/Pow 层 é"),
        ("C:\\models\\a.onnx", "C:\\models\\a.onnx"),
        ("a\x1b[2J\r\n\t\x00\x7f\x9b", r"a\x1b[2J\r\n\t\x00\x7f\x9b"),
        ("\u202e\u2066\u200b\u2028", r"\u202e\u2066\u200b\u2028"),
        ("bad\udcff", r"bad\udcff"),
    ],
)
def test_printable_escapes_only_what_is_invisible(text, shown):
    assert printable(text) == shown


def test_numbers_are_spelled_without_misleading_rounding():
    errors = (None, 0.0, 1.84e-3, math.inf, math.nan)
    assert [number(error) for error in errors] == ["-", "0", "1.8e-3", "infinity", "NaN"]
    sizes = (65504.0, 65600.0, 9.7e6, 1.234, -3120.0, 1e-12, math.nan)
    assert list(map(number, sizes)) == ["65,504", "65,600", "9.7e6", "1.23", "-3,120", "1e-12", "NaN"]
    shares = (0.0, 1e-5, 0.964, 0.99999, 1.0)
    assert list(map(percent, shares)) == ["0%", "<0.1%", "96.4%", ">99.9%", "100%"]
    cosines = (0.5, 0.9987, 0.999928, 1 - 1e-9, 1.0)
    assert list(map(near_one, cosines)) == ["0.5", "0.9987", "0.999928", ">0.999999", "1"]
    assert shorten("abcdefghijklmnopqrstuvwxyz", 12) == "abc...uvwxyz"


def test_summary_answers_the_four_questions():
    assert summary_text(overflowing()).splitlines() == [
        "Can I ship this? Yes.",
        "  The plan meets the target.",
        "  Target check: logits: rel_l2 1.8e-3, at most 0.01",
        "",
        "What was wrong?",
        "  Plain FP16 gives NaN.",
        "  Cause: 13 RMSNorms (overflow), in blocks.{1-13}.norm",
        f"    {REASON}",
        "",
        "What was done, and at what cost?",
        "  The plan keeps 39 nodes in FP32.",
        "  One run takes 1.62 ms: 1.08x the time of plain FP16 (1.5 ms) and 0.39x the time of FP32 (4.2 ms).",
        "",
        "What do I run next?",
        "  Deploy it.",
    ]


def test_summary_gives_each_rewrite_and_leaves_advice_on_the_source_model_to_the_report():
    lines = summary_text(rewritten()).splitlines()
    start = lines.index("What was done, and at what cost?")
    assert lines[start + 1 : start + 4] == [
        "  The plan keeps 36 nodes in FP32, and rewrites the graph without changing its FP32 outputs.",
        "  Rewrite: Scaled 3 nodes.",
        "  Rewrite: Clamps the mask.",
    ]
    assert not any(REMEDY in line for line in lines)


def test_summary_names_every_host():
    class OnHosts(type(overflowing())):
        hosts = ("me@orin", "me@thor")

    text = summary_text(OnHosts(**vars(overflowing())))
    assert "Proved on me@orin, me@thor. The figures are from TensorRT 10.3.0" in text


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ("a.0.n a.1.n a.2.n final", ["a.{0-2}.n", "final"]),
        ("a.3 a.10", ["a.{3,10}"]),
        ("a.0 a.1 a.3 a.4 a.5 a.9 a.10 a.11", ["a.{0,1,3-5,9-11}"]),
        ("a.0.b.1 a.1.b.0 a.1.b.1", ["a.{0,1}.b.1", "a.1.b.0"]),
        ("layer1.0 layer2.0", ["layer1.0", "layer2.0"]),
    ],
)
def test_modules_are_folded_without_naming_a_sound_one(names, folded):
    pin = overflowing().culprits[0]
    instances = tuple((pin.model_copy(update={"module": name}),) for name in names.split())
    assert modules(CulpritGroup("", "overflow", "", instances)) == folded


def test_a_node_that_was_never_tried_is_no_source():
    pin = overflowing().culprits[0]
    assert (role(pin), role(pin.model_copy(update={"fault": "not_tried"}))) == ("source", "not tried")


def test_summary_claims_no_proof_that_it_lacks():
    emulated, missed = summary_text(healthy()), summary_text(missed_without_trace())
    assert "Speed is unknown without an engine." in emulated
    assert "Plain FP16 (emulated) has an error of infinity." in missed
    assert "Warning: The samples are random." in missed
    assert "Proved" not in emulated + missed


@pytest.mark.parametrize(
    ("backend", "module", "name"),
    [("tensorrt", "tensorrt_rtx", "TensorRT-RTX"), ("onnxruntime", "onnxruntime", "ONNX Runtime")],
)
def test_the_proof_names_the_runtime(backend, module, name):
    versions = {"cuda_driver": "13.0", module: "1.7"}
    environment = ENGINE.model_copy(update={"backend": backend, "route": "typed", "versions": versions})
    assert proof(overflowing(2, environment)) == f"Proved on {name} 1.7, Orin, typed graph."


@pytest.mark.slow
@pytest.mark.parametrize("width", [80, 100])
@pytest.mark.parametrize("remarks", [0, 9])
def test_summary_of_200_culprits_fits_one_screen_and_counts_the_rest(width, remarks):
    findings = overflowing(68)
    groups = tuple(
        CulpritGroup(pin.op_type, "overflow", REASON, ((pin,),)) for pin in findings.culprits[:200]
    )
    lines = tuple(
        f"Remark {n} is long enough to take a second line of the screen. " * 2 for n in range(remarks)
    )
    text = printed(summary(replace(findings, groups=groups, warnings=lines, notes=lines)), width)
    assert len(text.splitlines()) <= 22
    assert "Cause: Pow (overflow), in blocks.1.norm" in text
    assert text.endswith("What do I run next?\n  Deploy it.\n")
    words = " ".join(text.split())
    assert f"{200 - text.count('(overflow)')} more causes" in words
    assert not remarks or f"{remarks - text.count('Warning:')} more warnings" in words


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE[:-1])
def test_names_reach_the_terminal_as_text(name):
    findings = hostile()
    findings = replace(findings, groups=(findings.groups[HOSTILE.index(name)],))
    for renderable, label in (
        (summary(findings), ", in "),
        (trace_table(findings.trace, limit=None), ""),
    ):
        text = printed(renderable, width=600)
        assert label + printable(name) in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
@pytest.mark.parametrize("width", [20, 80])
def test_a_console_without_utf8_shows_what_it_can(encoding, width):
    findings = replace(hostile(), verdict="层 failed")
    assert printed(summary(findings), width, encoding).count("? failed") == 1
    assert "?" in printed(trace_table(findings.trace, limit=None), width, encoding)


def test_trace_table_marks_the_blow_up_and_names_the_environment():
    trace = overflowing().trace
    text = printed(trace_table(trace, limit=None), width=100)
    assert rows_of(text) == list(range(140))
    marked = [line.split() for line in text.splitlines() if line.startswith(">")]
    assert marked == [[">", "11", "/block.1/Pow", "Pow", "9.7e6", "infinity", "infinity"]]
    assert text.startswith("140 layers against FP32: emulated\n")
    assert "in 2 weights; by measurement, 1 matters." in text
    assert "epsilon in /block.0/Add" in text
    on_engine = printed(trace_table(replace(trace, environment=ENGINE), limit=3))
    assert "TensorRT 10.3.0, Orin" in on_engine
    assert "emulated" not in on_engine


def test_a_limit_keeps_the_rows_round_the_blow_up_and_the_worst_local_errors():
    trace = overflowing().trace
    layers = list(trace.layers)
    for index, error in ((130, math.nan), (70, 0.5), (100, 0.1), (50, 0.01)):
        layers[index] = replace(layers[index], local_error=error)
    trace = replace(trace, layers=tuple(layers))
    text = printed(trace_table(trace, limit=6))
    assert rows_of(text) == [10, 11, 12, 70, 100, 130]
    assert "Showing 6 of 140 layers." in text
    assert rows_of(printed(trace_table(replace(trace, first_blow_up=None), limit=2))) == [11, 130]


def test_long_names_give_their_shared_scope_once():
    trace = healthy().trace
    scope = "/model/vision_tower/encoder"
    layers = tuple(replace(layer, name=scope + layer.name) for layer in trace.layers)
    heading, first = printed(trace_table(replace(trace, layers=layers), limit=None), 100).splitlines()[2:4]
    assert f"Layer, in {scope}/block.0/ " in heading
    assert first.split() == ["0", "Add", "Add", "12", "0", "2e-4"]


def test_weights_that_do_not_matter_are_said_not_to():
    trace = overflowing().trace
    text = printed(trace_table(replace(trace, weights=trace.weights[:1]), limit=1), width=200)
    assert "None matters: rounding them changes a layer's output by at most 1.2e-7." in text


def test_csv_holds_exact_numbers():
    trace = overflowing().trace
    rows = list(csv.DictReader(io.StringIO(trace_csv(trace))))
    assert [row["name"] for row in rows] == [layer.name for layer in trace.layers]
    assert [row["index"] for row in rows if row["first_blow_up"] == "1"] == ["11"]
    assert float(rows[3]["error"]) == trace.layers[3].error
    assert [rows[index]["error"] for index in (0, 9, 11, 14)] == ["0.0", "", "inf", "nan"]
    assert (rows[11]["module"], rows[11]["max_abs"]) == ("blocks.1.norm", "9700000.0")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+a", "-a", "@SUM(A1)", "  =1", "\uff1d1")),
        ("\t=1\r\n=2", r"\t=1\r\n=2"),
        ('a,"b";=1', 'a,"b";=1'),
    ],
)
def test_csv_names_are_never_formulas(name, cell):
    trace = healthy().trace
    layer = replace(trace.layers[0], name=name, op_type=name, module=name)
    _, row = csv.reader(io.StringIO(trace_csv(replace(trace, layers=(layer,)))))
    assert row[1:4] == [cell] * 3


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_fragment_is_small_and_says_what_the_summary_says():
    findings = overflowing(200, EMULATOR)
    fragment = render_fragment(replace(findings, groups=findings.groups * 50))
    assert len(fragment) < 5000
    for fact in (findings.verdict, "199 RMSNorms", REASON, "Deploy it.", "47 more causes"):
        assert fact in Parsed(fragment).text


def test_fragment_keeps_names_as_text():
    parsed = Parsed(render_fragment(hostile()))
    assert parsed.tags == {"div", "b"}
    assert all(printable(name) in parsed.text for name in HOSTILE[:5])


def test_a_neighbourhood_holds_the_instance_its_neighbours_and_the_skip_edge():
    findings = overflowing()
    around = LayerGraph(findings.trace.layers).around(findings.groups[0].instances[0])
    assert [layer.op_type for layer in around.layers] == ["Add", "Pow", "ReduceMean", "Sqrt", "Div"]
    assert around.edges == ((0, 1), (0, 4), (1, 2), (2, 3), (3, 4))
    assert LayerGraph(()).around(findings.culprits) is None


def test_a_neighbourhood_of_a_large_instance_stays_round_its_source():
    findings = overflowing()
    pin = findings.culprits[0]
    instance = [
        pin.model_copy(update={"name": layer.name, "role": "source" if index == 76 else "carrier"})
        for index, layer in enumerate(findings.trace.layers)
    ]
    layers = LayerGraph(findings.trace.layers).around(instance).layers
    assert layers == findings.trace.layers[70:71] + findings.trace.layers[72:80]


@pytest.mark.slow
def test_importing_the_report_leaves_plotly_alone():
    code = "import sys, precbisect.report; sys.exit('plotly' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
