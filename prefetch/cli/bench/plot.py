"""The picture of a bench document: the comparison, and the timelines if it has them."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from prefetch.cli import machine
from prefetch.cli.errors import BadInput
from prefetch.cli.machine import Document
from prefetch.cli.measure import workload

OURS, OTHERS, CEILING = "#1f6fb4", "#9aa5b1", "#dde2e7"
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
    timelines = document["timeline"] or {}
    heights = [0.9 + 0.32 * len(document["rows"]), *[1.9] * len(timelines)]
    figure = new_figure(9, sum(heights) + 0.5)
    figure.suptitle(f"prefetch bench on {machine.label(document)}", fontweight="bold")
    first, *others = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    draw_comparison(first, document)
    draw_timelines(others, document)
    figure.savefig(file)


def draw_comparison(axes: Any, document: Document) -> None:
    rows = [row for row in document["rows"] if row["median"]]
    for place, row in enumerate(rows):
        low, middle, high = min(row["rates"]), row["median"], max(row["rates"])
        colour = {"prefetch": OURS, "ceiling": CEILING}.get(row["name"], OTHERS)
        axes.barh(place, middle, color=colour, xerr=[[middle - low], [high - middle]], capsize=3)
        ratio = f"  ({row['ratio']:.2f}x)" if row["ratio"] else ""
        axes.text(high, place, f"  {middle:,.0f}{ratio}", va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set_title(workload.label(document["workload"]), loc="left", fontsize=10)
    axes.set_xlabel(
        f"{document['workload']['unit']}/s: median and range of {document['rounds']} round(s), "
        "and ratio to the baseline"
    )
    axes.spines[["top", "right"]].set_visible(False)


def draw_timelines(all_axes: Any, document: Document) -> None:
    timelines = document["timeline"] or {}
    end = max((lanes["compute"][-1][1] for lanes in timelines.values()), default=0.0)
    device = document["hardware"]["device"]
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
