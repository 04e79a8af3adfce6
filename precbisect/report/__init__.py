"""A result as a page, a notebook cell, terminal text or a spreadsheet. No runtime is imported."""

from precbisect.common.spelling import printable
from precbisect.report.page import render_fragment, render_page
from precbisect.report.spreadsheet import trace_csv
from precbisect.report.terminal import summary, summary_text, trace_table

__all__ = [
    "printable",
    "render_fragment",
    "render_page",
    "summary",
    "summary_text",
    "trace_csv",
    "trace_table",
]
