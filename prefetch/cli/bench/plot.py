"""The picture of a bench document: the comparison, and the timelines if it has them."""

import importlib.util
import os
import textwrap
from pathlib import Path
from typing import Any

from prefetch.cli import machine
from prefetch.cli.bench.results import measured, tables
from prefetch.cli.bench.text import comparison, headline
from prefetch.cli.errors import BadInput
from prefetch.cli.machine import Document
from prefetch.cli.measure import workload

OURS, OTHERS = "#1f6fb4", "#9aa5b1"
COLOURS = {"prefetch": "#8db8dd", "optimize": OURS, "cached": "#144a79", "ceiling": "#dde2e7"}
LABELS = {
    "plain": "plain loader",
    "baseline": "by hand (baseline)",
    "prefetch": "PrefetchLoader",
    "cached": "optimize, cache=True",
    "ceiling": "the step alone",
}
LANES = {"read": "#5aa469", "copy": "#e08a1e", "wait": "#c8504b", "compute": OURS}
TITLES = {"baseline": "Without prefetching (baseline)", "prefetch": "With PrefetchLoader"}


def check_target(file: Path) -> None:
    """Before the run, so that none is lost to a typo."""
    if importlib.util.find_spec("matplotlib") is None:
        raise BadInput("--plot needs matplotlib. Install it, or the extra `plot`.")
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"--plot {file} must end in .png, .svg or .pdf.")
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise BadInput(f"--plot {file} cannot be written. Name a file in a folder that exists.")


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save(document: Document, file: Path) -> None:
    # Without a step, there is nothing for a timeline to show an overlap with.
    timelines = (document["workload"]["model"] and document["timeline"]) or {}
    compared = tables(document)
    heights = [*(0.9 + 0.34 * len(measured(table)) for table in compared), *[1.9] * len(timelines)]
    figure = new_figure(8, sum(heights) + 0.6)
    figure.suptitle(textwrap.fill(headline(compared[0]), 80), fontweight="bold", fontsize=11)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, table in zip(panels, compared, strict=False):
        draw_comparison(axes, table)
    draw_timelines(panels[len(compared) :], timelines, document["hardware"]["device"])
    figure.supxlabel(f"prefetch bench on {machine.label(document)}", fontsize=9, color="dimgrey")
    figure.savefig(file)


def draw_comparison(axes: Any, table: Document) -> None:
    rows = measured(table)
    for place, (name, row) in enumerate(rows.items()):
        low, middle, high = min(row["rates"]), row["median"], max(row["rates"])
        spread = [[middle - low], [high - middle]]
        axes.barh(place, middle, color=COLOURS.get(name, OTHERS), xerr=spread, capsize=3)
        is_compared = name != "plain" and "plain" in rows
        change = f"  ({comparison(row, rows['plain'])})" if is_compared else ""
        axes.text(high, place, f"  {middle:,.0f}{change}", va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), [LABELS.get(name, name) for name in rows])
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.set_title(workload.label(table["workload"]), loc="left", fontsize=9)
    rounds = f"{table['rounds']} round{'s' * (table['rounds'] != 1)}"
    axes.set_xlabel(f"{table['workload']['unit']} a second (median and range of {rounds})")
    axes.spines[["top", "right"]].set_visible(False)


def draw_timelines(all_axes: Any, timelines: Document, device: str) -> None:
    end = max((lanes["compute"][-1][1] for lanes in timelines.values()), default=0.0)
    for axes, (name, lanes) in zip(all_axes, timelines.items(), strict=True):
        for place, (lane, colour) in enumerate(LANES.items()):
            strips = lanes[lane] if lane == "read" else [lanes[lane]]
            for index, intervals in enumerate(strips):
                height = 0.8 / len(strips)
                bars = [(1000 * start, 1000 * (stop - start)) for start, stop in intervals]
                extent = (place - 0.4 + index * height, height)
                # The edge keeps the shortest intervals visible, and the fill tells two apart.
                axes.broken_barh(bars, extent, color=(colour, 0.6), edgecolor=colour, linewidth=0.7)
            if not any(strips):
                is_moot = lane == "copy" and device == "cpu"
                note = "nothing is copied on the CPU" if is_moot else "none recorded"
                axes.text(0, place, f" {note}", va="center", fontsize=8, color="grey")
        names = ["read", "copy", "wait, normalize", "compute"]
        axes.set_yticks(range(len(LANES)), names)
        axes.set(xlim=(0, 1000 * end or 1), ylim=(len(LANES) - 0.5, -0.5), xlabel="ms")
        steps = len(lanes["compute"])
        title = f"{TITLES[name]}: {steps} steps measured on {device}"
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
