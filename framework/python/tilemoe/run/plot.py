"""A picture of a run: the load on each expert, and the rows that go from rank to rank."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tilemoe._files import FileError
from tilemoe.errors import UnavailableError
from tilemoe.run.exchange import Report

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise UnavailableError(
        f"--plot needs matplotlib ({error}); get it with `pip install matplotlib`, "
        "or install tilemoe with its extra, `tilemoe[plot]`"
    ) from None

_SHADES = ("#2f6ea5", "#8fb8dc")  # Of even and odd ranks.
_MOST_LABELLED_RANKS = 16


def check_path(path: Path) -> None:
    """Before the run, so that a slip costs no time."""
    if path.suffix.lower().lstrip(".") not in ("png", "svg", "pdf"):
        raise FileError(path, None, "a plot must end in .png, .svg or .pdf")
    if not os.path.isdir(path.parent):  # Path.is_dir raises on a name that is too long.
        raise FileError(path, None, f"cannot be written: there is no folder {path.parent}")


def _draw_loads(axes: Any, report: Report) -> None:
    loads, per_rank = np.array(report.rows_per_expert), -(-report.experts // report.ranks)
    starts = range(0, report.experts, per_rank)
    for rank, start in enumerate(starts):
        own = loads[start : start + per_rank]
        if report.experts <= 256:
            axes.bar(start + np.arange(len(own)), own, 0.85, color=_SHADES[rank % 2])
        else:  # Bars would be thinner than a pixel.
            edges = start + np.arange(len(own) + 1) - 0.5
            axes.stairs(
                own,
                edges,
                fill=True,
                color=_SHADES[rank % 2],
                linewidth=0.3,
                edgecolor=_SHADES[rank % 2],
            )

    mean = loads.mean()
    axes.axhline(mean, color="#c2452d", linestyle="--", linewidth=1, label=f"mean {mean:,.1f}")
    axes.legend(loc="upper right", frameon=False)
    busiest = f": expert {loads.argmax()} has {loads.max() / mean:.1f}× the mean" if mean else ""
    axes.set(xlabel="expert", ylabel="routes received", xlim=(-0.7, report.experts - 0.3))
    axes.set(ylim=(0, 1.12 * max(loads.max(), 1)), title=f"Load per expert{busiest}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1))

    top = axes.secondary_xaxis("top")
    labelled = list(enumerate(starts))[:: -(-len(starts) // _MOST_LABELLED_RANKS)]
    middles = [(start + min(start + per_rank, report.experts) - 1) / 2 for _, start in labelled]
    top.set_ticks(middles, [str(rank) for rank, _ in labelled])
    top.set_xlabel("rank")
    top.tick_params(length=0)


def _draw_traffic(axes: Any, report: Report) -> None:
    counts = np.array(report.rank_counts)
    most = max(counts.max(), 1)
    image = axes.imshow(counts, cmap="Blues", vmin=0, vmax=most)
    axes.figure.colorbar(image, ax=axes, label="rows", shrink=0.85, ticks=MaxNLocator(integer=True))
    axes.set(xlabel="to rank", ylabel="from rank", title=f"Traffic: {counts.sum():,} rows")
    ticks = range(0, report.ranks, -(-report.ranks // _MOST_LABELLED_RANKS))
    axes.set(xticks=ticks, yticks=ticks)
    if report.ranks * len(str(most)) <= 40:
        for (source, destination), rows in np.ndenumerate(counts):
            colour = "white" if rows > 0.6 * most else "black"
            axes.text(destination, source, rows, ha="center", va="center", color=colour, size=8)


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(13, 4.8), dpi=130, layout="constrained")
    figure.suptitle(
        f"{report.tokens:,} tokens, top-{report.topk} of {report.experts} experts, "
        f"{report.ranks} ranks",
        weight="bold",
    )
    loads, traffic = figure.subplots(1, 2, width_ratios=(5, 3))
    _draw_loads(loads, report)
    _draw_traffic(traffic, report)
    try:
        figure.savefig(path)
    except OSError as error:
        raise FileError(path, None, f"cannot be written: {error.strerror}") from None
