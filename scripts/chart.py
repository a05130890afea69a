"""Draws docs/exchange.svg from the normal mode's table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# Each op's column, and its baseline's.
OPS = {"`dispatch`": "PyTorch gather", "`combine`": "PyTorch sum"}


def results() -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().partition("### Normal mode\n\n")[2]
    table = section.partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    mpl.rcParams.update({"svg.hashsalt": "tilemoe", "svg.fonttype": "none", "font.size": 9})
    rows = [row for row in results() if re.fullmatch(r"[\d,]+", row["Tokens a rank"])]
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    for axes, (op, baseline) in zip(figure.subplots(1, 2, sharey=True), OPS.items(), strict=True):
        series = [(op, "tilemoe", "#1f6fb2"), (baseline, "PyTorch, rows alone", "#b5bcc4")]
        for place, (column, label, colour) in enumerate(series):
            times = [[float(row[c].replace(",", "")) for c in ("Floor", column)] for row in rows]
            shares = [100 * floor / time for floor, time in times]
            places = [i + 0.4 * place - 0.2 for i in range(len(rows))]
            axes.bar_label(axes.bar(places, shares, 0.38, label=label, color=colour), fmt="%.0f")
        axes.set_xticks(range(len(rows)), [row["Tokens a rank"] for row in rows])
        axes.set(title=op.strip("`"), xlabel="Tokens a rank", ylim=(0, 110))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("% of the H100's read bandwidth")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(DOCS / "exchange.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
