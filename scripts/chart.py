"""Draws the charts of docs/performance.md, each from the first table under its heading."""

import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# Each op's column, and its baseline's.
OPS = {"`dispatch`": "PyTorch gather", "`combine`": "PyTorch sum"}
OURS = "#1f6fb2"
PEER_COLOURS = ["#e08a2e", "#4c9f70", "#9a6fb0", "#b5bcc4"]

Table = list[dict[str, str]]


def table_under(page: str, heading: str) -> Table:
    """Empty if the page has no such heading."""
    found = re.search(r"(^\|.*\n)+", page.partition(f"\n{heading}\n")[2], re.MULTILINE)
    if not found:
        return []
    lines = found[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def number(cell: str) -> float:
    return float(cell.strip("*").replace(",", ""))


def experts(table: Table) -> Figure:
    """The table's columns are Case, Tokens, Floor, tilemoe, and one for each peer.

    An empty Case repeats the one above, and an empty time is a peer that did not run.
    """
    names = [name for name in table[0] if name not in ("Case", "Tokens", "Floor")]
    colours = dict(zip(names, [OURS, *PEER_COLOURS], strict=False))
    cases: dict[str, Table] = {}
    for row in table:
        cases.setdefault(row["Case"] or next(reversed(cases)), []).append(row)
    down = -(-len(cases) // 2)
    figure = Figure(figsize=(8, 0.6 + 1.7 * down), layout="constrained")
    legend = {}
    for place, (case, rows) in enumerate(cases.items()):
        axes = figure.add_subplot(down, 2, place + 1)
        ran = [name for name in names if any(row[name] for row in rows)]
        width = 0.84 / len(ran)
        for bar, name in enumerate(ran):
            shares = {
                i + width * (bar + 0.5) - 0.42: 100 * number(row["Floor"]) / number(row[name])
                for i, row in enumerate(rows)
                if row[name]
            }
            legend[name] = axes.bar(list(shares), list(shares.values()), width, color=colours[name])
            axes.bar_label(legend[name], fmt="%.0f", fontsize=6)
        axes.set_xticks(range(len(rows)), [row["Tokens"] for row in rows])
        axes.set(title=case.replace("`", ""), ylim=(0, 112))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Tokens", fontsize=9)
    figure.supylabel("Speed, as % of the floor's (higher is better)", fontsize=9)
    handles: list[Any] = list(legend.values())  # Matplotlib's types leave out groups of bars.
    figure.legend(handles, legend, loc="outside upper center", ncols=len(legend), frameon=False)
    return figure


def exchange(table: Table) -> Figure:
    rows = [row for row in table if re.fullmatch(r"[\d,]+", row["Tokens a rank"])]
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    for axes, (op, baseline) in zip(figure.subplots(1, 2, sharey=True), OPS.items(), strict=True):
        series = [(op, "tilemoe", OURS), (baseline, "PyTorch, rows alone", "#b5bcc4")]
        for place, (column, label, colour) in enumerate(series):
            shares = [100 * number(row["Floor"]) / number(row[column]) for row in rows]
            places = [i + 0.4 * place - 0.2 for i in range(len(rows))]
            axes.bar_label(axes.bar(places, shares, 0.38, label=label, color=colour), fmt="%.0f")
        axes.set_xticks(range(len(rows)), [row["Tokens a rank"] for row in rows])
        axes.set(title=op.strip("`"), xlabel="Tokens a rank", ylim=(0, 110))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("% of the H100's read bandwidth")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main(docs: Path = DOCS) -> None:
    """Draws the charts that the page shows."""
    mpl.rcParams.update({"svg.hashsalt": "tilemoe", "svg.fonttype": "none", "font.size": 9})
    page = (docs / "performance.md").read_text()
    for draw, heading in (experts, "### Beside the peers"), (exchange, "### Normal mode"):
        name = f"{draw.__name__}.svg"
        if f"({name})" in page:
            if not (table := table_under(page, heading)):
                raise SystemExit(f"performance.md shows {name}, but has no table under {heading!r}")
            draw(table).savefig(docs / name, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
