"""Presenting a bench document: as text, and as the picture of `--plot`."""

import importlib.util
import os
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from rich.text import Text

from prefetch.cli import display
from prefetch.cli.bench.rows import RIVALS
from prefetch.cli.display import Block, Document
from prefetch.cli.errors import BadInput
from prefetch.cli.workload import workload_label
from prefetch.sizes import format_size
from prefetch.stats.report import sample_breakdown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TIE = 0.02
TIMELINES = {"baseline": "Without prefetching (baseline)", "prefetch": "With PrefetchLoader"}

_STYLES = {"faster": "green", "tie": "", "slower": "red"}
_WAYS = {
    "plain": "with the plain loader",
    "prefetch": "with PrefetchLoader",
    "optimize": "with optimize",
    "cached": "with its cache",
}
_NOT_OF_OPTIMIZE = ("side_stream", "reader_thread", "cache")  # The cache has its own row.
_COLUMNS = [
    ("spread", "spread", "{:.0%}", 1),
    ("CPU ms/batch", "cpu_seconds_per_batch", "{:,.1f}", 1e3),
    ("host MB", "peak_host_bytes", "{:,.0f}", 1e-6),
    ("GPU MB", "peak_device_bytes", "{:,.0f}", 1e-6),
]

_OURS, _OTHERS = "#1f6fb4", "#9aa5b1"
_COLOURS = {"prefetch": "#8db8dd", "optimize": _OURS, "cached": "#144a79", "ceiling": "#dde2e7"}
_LABELS = {
    "plain": "plain loader",
    "baseline": "by hand (baseline)",
    "prefetch": "PrefetchLoader",
    "cached": "optimize, cache=True",
    "ceiling": "the step alone",
}
_LANES = {"read": "#5aa469", "copy": "#e08a1e", "wait": "#c8504b", "compute": _OURS}


def tables(document: Document) -> list[Document]:
    """The document's tables. A GPU's default run has two: loading alone, and then training."""
    return [table for table in (document.get("feeding"), document) if table]


def measured(table: Document) -> dict[str, Document]:
    return {row["name"]: row for row in table["rows"] if row["status"] == "measured"}


def verdict(ours: list[float], theirs: list[float]) -> str:
    """Compare two rows' rates. It is a tie if their ranges overlap or their medians are close."""
    ratio = median(ours) / median(theirs)
    overlap = min(ours) <= max(theirs) and min(theirs) <= max(ours)
    if overlap or abs(ratio - 1) <= TIE:
        return "tie"
    return "faster" if ratio > 1 else "slower"


def render(document: Document) -> Iterator[Block]:
    for table in tables(document):
        yield Text(headline(table), "bold")
        yield from _figures(table)
        yield Text(workload_label(table["workload"]), "dim")
    has_model = document["workload"]["model"] is not None
    noted = [row for row in document["rows"] if has_model or row["name"] != "ceiling"]
    yield display.table(["", ""], [(row["name"], _note(row)) for row in noted])
    if "optimize" in (rows := measured(document)):
        yield from _speed_ups(rows, is_users=document["workload"]["size"] is None)
    yield Text(" ".join(_footnotes(document)), "dim")


def headline(table: Document) -> str:
    """The result in one sentence."""
    rows, work = measured(table), table["workload"]
    for row in table["rows"]:
        if row["name"] in _WAYS and row["status"] in ("wrong", "failed"):
            what = "gave wrong batches" if row["status"] == "wrong" else "failed"
            return f"The row {row['name']} {what}: {row['reason']}."
    plain = rows["plain"]
    ours: list[str] = [name for name in ("optimize", "cached") if name in rows] or ["prefetch"]
    subject = f"{work['model']} trains on" if work["model"] else "This machine feeds"
    parts = [f"{subject} {plain['median']:,.0f} {work['unit']} a second {_WAYS['plain']}"]
    parts += [
        f"{rows[name]['median']:,.0f} {_WAYS[name]} ({comparison(rows[name], plain)})"
        for name in ours
    ]
    return f"{', '.join(parts[:-1])} and {parts[-1]}."


def comparison(row: Document, other: Document) -> str:
    ratio = row["median"] / other["median"]
    outcome = verdict(row["rates"], other["rates"])
    if outcome == "tie":
        return "no clear change"
    if outcome == "slower":
        return f"{1 - ratio:.0%} slower"
    return f"{ratio:.1f}x as fast" if ratio >= 1.5 else f"{ratio - 1:.0%} faster"


def _figures(table: Document) -> Iterator[Block]:
    rows = measured(table)
    plain = rows.get("plain")
    columns = [c for c in _COLUMNS if any(row[c[1]] is not None for row in rows.values())]

    def cells(row: Document) -> list[display.Cell]:
        style = "bold" if row["name"] in ("optimize", "cached") else ""
        change = Text()
        if plain is not None and row is not plain:
            change = Text(comparison(row, plain), _STYLES[verdict(row["rates"], plain["rates"])])
        costs = [
            "-" if row[key] is None else form.format(row[key] * scale)
            for _, key, form, scale in columns
        ]
        return [Text(row["name"], style), Text(f"{row['median']:,.0f}", style), change, *costs]

    headings = ["row", f"{table['workload']['unit']}/s", "against plain", *(c[0] for c in columns)]
    yield display.table(headings, map(cells, rows.values()), numbers=range(1, len(headings)))
    ours = rows.get("optimize") or rows.get("prefetch")
    if ours and (rivals := [row for name, row in rows.items() if name in RIVALS]):
        best = max(rivals, key=lambda row: row["median"])
        outcome = comparison(ours, best)
        yield f"{ours['name']} against the fastest rival, {best['name']}: {outcome}."


def _note(row: Document) -> display.Cell:
    if row["status"] == "measured":
        return Text(row["settings"], "dim")
    style = "yellow" if row["status"] == "unavailable" else "red"
    return Text(f"{row['status']}: {row['reason']}", style)


def _speed_ups(rows: dict[str, Document], *, is_users: bool) -> Iterator[Block]:
    if is_users:
        paths = rows["optimize"]["paths"]
        own = {name: state for name, state in paths.items() if name not in _NOT_OF_OPTIMIZE}
        yield display.paths_table(["speed-up", "under optimize"], own)
    if times := rows["optimize"]["sample_seconds"]:
        yield f"Under optimize, {sample_breakdown(times)}."
    if cached := rows.get("cached"):
        cache = cached["cache"]
        part = f"the first {cache['batches']:,} batches" if cache["batches"] else "these images"
        yield (
            f"The cache had {cache['hit_rate']:.0%} hits on {part}. It held "
            f"{format_size(cache['bytes'])}, of a budget of {format_size(cache['budget_bytes'])}."
        )


def _footnotes(document: Document) -> list[str]:
    rounds = document["rounds"]
    notes = [
        f"Medians of {rounds} round{'s' * (rounds != 1)} on {display.hardware_label(document)}.",
        "Each loader's first batches were checked against the plain one's."
        if document["values_checked"]
        else "Values were NOT checked: under one seed, this loader gives different batches.",
    ]
    if document["interrupted"]:
        notes.append("Interrupted: the later rounds are missing.")
    if document["hardware"]["device"] == "cpu":
        notes.append("These are CPU figures: there is no copy to a device to overlap.")
    return notes


def check_plot_file(file: Path) -> None:
    """Raise if the plot cannot be saved. Call it before the run, which a typo would waste."""
    if importlib.util.find_spec("matplotlib") is None:
        raise BadInput("--plot needs matplotlib. Install it, or the extra `plot`.")
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"--plot {file} must end in .png, .svg or .pdf.")
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise BadInput(f"--plot {file} cannot be written. Name a file in a folder that exists.")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save_plot(document: Document, file: Path) -> None:
    # Without a step, there is nothing for a timeline to show an overlap with.
    timelines = (document["workload"]["model"] and document["timeline"]) or {}
    compared = tables(document)
    heights = [*(0.9 + 0.34 * len(measured(table)) for table in compared), *[1.9] * len(timelines)]
    figure = new_figure(8, sum(heights) + 0.6)
    figure.suptitle(textwrap.fill(headline(compared[0]), 80), fontweight="bold", fontsize=11)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, table in zip(panels, compared, strict=False):
        draw_comparison(axes, table)
    _draw_timelines(panels[len(compared) :], timelines, document["hardware"]["device"])
    figure.supxlabel(
        f"prefetch bench on {display.hardware_label(document)}", fontsize=9, color="dimgrey"
    )
    figure.savefig(file)


def draw_comparison(axes: "Axes", table: Document) -> None:
    rows = measured(table)
    for place, (name, row) in enumerate(rows.items()):
        low, middle, high = min(row["rates"]), row["median"], max(row["rates"])
        spread = [[middle - low], [high - middle]]
        axes.barh(place, middle, color=_COLOURS.get(name, _OTHERS), xerr=spread, capsize=3)
        is_compared = name != "plain" and "plain" in rows
        change = f"  ({comparison(row, rows['plain'])})" if is_compared else ""
        axes.text(high, place, f"  {middle:,.0f}{change}", va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), [_LABELS.get(name, name) for name in rows])
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.set_title(workload_label(table["workload"]), loc="left", fontsize=9)
    rounds = f"{table['rounds']} round{'s' * (table['rounds'] != 1)}"
    axes.set_xlabel(f"{table['workload']['unit']} a second (median and range of {rounds})")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_timelines(all_axes: Iterable["Axes"], timelines: Document, device: str) -> None:
    end = max((lanes["compute"][-1][1] for lanes in timelines.values()), default=0.0)
    for axes, (name, lanes) in zip(all_axes, timelines.items(), strict=True):
        for place, (lane, colour) in enumerate(_LANES.items()):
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
        axes.set_yticks(range(len(_LANES)), names)
        axes.set(xlim=(0, 1000 * end or 1), ylim=(len(_LANES) - 0.5, -0.5), xlabel="ms")
        steps = len(lanes["compute"])
        title = f"{TIMELINES[name]}: {steps} steps measured on {device}"
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
