"""Draw the charts of docs/benchmarks.md from that page's own tables, so that the two cannot disagree.

    python benchmarks/charts.py

A chart shows the last table before its link.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
# For each chart: how many columns name a row, and the columns that get a panel.
CHARTS = {
    "engines": (1, ["Error in plain FP16", "Error with the plan", "Latency against plain FP16"]),
    "builds": (1, ["Builds", "Polygraphy's builds"]),
    "peers": (2, ["FP32 nodes", "Trials", "Seconds"]),
    "fresh": (1, ["Plans"]),
    "int8": (2, ["Error on unseen inputs", "Latency, ms"]),
    "memory": (1, ["Extra memory, MiB"]),
}
NUMBER = re.compile(r"\d[\d,]*\.?\d*(e-?\d+)?")


def table_before(text: str, link: str) -> list[dict[str, str]]:
    *_, table = re.findall(r"(?:^\|.*\n)+", text[: text.index(link)], re.MULTILINE)
    header, _, *rows = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def value_of(cell: str) -> float:
    """A cell such as "NaN" gets no bar, only its text."""
    return float(found[0].replace(",", "")) if (found := NUMBER.match(cell)) else 0.0


def draw(rows: list[dict[str, str]], naming: int, columns: list[str], path: Path) -> None:
    labels = [": ".join(filter(None, list(row.values())[:naming])) for row in rows]
    colours = ["#1b6ca8" if naming == 1 or "precbisect" in label else "#aaaaaa" for label in labels]
    figure, panels = plt.subplots(
        1, len(columns), figsize=(9, 0.6 + 0.27 * len(rows)), sharey=True, squeeze=False, layout="constrained"
    )
    largest = {column: max(value_of(row[column]) for row in rows) for column in columns}
    for panel, column in zip(panels[0], columns, strict=True):
        bars = panel.barh(range(len(rows)), [value_of(row[column]) for row in rows], 0.7, color=colours)
        panel.bar_label(bars, [row[column] for row in rows], padding=3)
        # Errors share one scale, and so do builds.
        kind = next((word for word in ("error", "builds") if word in column.lower()), column.lower())
        end = max(value for name, value in largest.items() if kind in name.lower())
        panel.set(xticks=[], xlim=(0, 1.25 * end))
        panel.set_title(column, loc="left")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].set_yticks(range(len(rows)), labels)
    panels[0, 0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "precbisect"})
    text = PAGE.read_text(encoding="utf-8")
    for name, (naming, columns) in CHARTS.items():
        link = f"charts/{name}.svg"
        draw(table_before(text, link), naming, columns, PAGE.parent / link)


if __name__ == "__main__":
    main()
