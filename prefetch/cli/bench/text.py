"""A bench document in words and tables."""

from rich.text import Text

from prefetch.cli import display, machine
from prefetch.cli.bench.results import measured, tables, verdict
from prefetch.cli.bench.rivals import RIVALS
from prefetch.cli.machine import Document
from prefetch.cli.measure import workload
from prefetch.stats.report import sample_breakdown
from prefetch.vision.cache.machine import format_size

_STYLES = {"faster": "green", "tie": "", "slower": "red"}
_WAYS = {
    "plain": "with the plain loader",
    "prefetch": "with PrefetchLoader",
    "optimize": "with optimize",
    "cached": "with its cache",
}
_SPEED_UPS = ("decode", "resize", "kernels", "normalization", "shared_buffers")
_COLUMNS = [
    ("spread", "spread", "{:.0%}", 1),
    ("CPU ms/batch", "cpu_seconds_per_batch", "{:,.1f}", 1e3),
    ("host MB", "peak_host_bytes", "{:,.0f}", 1e-6),
    ("GPU MB", "peak_device_bytes", "{:,.0f}", 1e-6),
]


def show(document: Document) -> None:
    for table in tables(document):
        display.paragraph(headline(table), "bold")
        display.say()
        _show_figures(table)
        display.say()
        display.paragraph(workload.label(table["workload"]), "dim")
        display.say()
    display.table(["", ""], [(row["name"], _note(row)) for row in _worth_a_note(document)])
    display.say()
    rows = measured(document)
    if "optimize" in rows:
        _show_speed_ups(rows, is_users=document["workload"]["size"] is None)
    display.paragraph(" ".join(_footnotes(document)), "dim")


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


def _show_figures(table: Document) -> None:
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
    display.table(headings, map(cells, rows.values()), numbers=range(1, len(headings)))
    ours = rows.get("optimize") or rows.get("prefetch")
    if ours and (rivals := [row for name, row in rows.items() if name in RIVALS]):
        best = max(rivals, key=lambda row: row["median"])
        display.say()
        display.paragraph(
            f"{ours['name']} against the fastest rival, {best['name']}: {comparison(ours, best)}."
        )


def _worth_a_note(document: Document) -> list[Document]:
    has_model = document["workload"]["model"] is not None
    return [row for row in document["rows"] if has_model or row["name"] != "ceiling"]


def _note(row: Document) -> display.Cell:
    if row["status"] == "measured":
        return Text(row["settings"], "dim")
    style = "yellow" if row["status"] == "unavailable" else "red"
    return Text(f"{row['status']}: {row['reason']}", style)


def _show_speed_ups(rows: dict[str, Document], *, is_users: bool) -> None:
    paths, cached = rows["optimize"]["paths"], rows.get("cached")
    if is_users:
        states = [(name.replace("_", " "), paths[name]) for name in _SPEED_UPS if name in paths]
        display.table(["speed-up", "under optimize"], states)
        display.say()
    if times := rows["optimize"]["sample_seconds"]:
        display.paragraph(f"Under optimize, {sample_breakdown(times)}.")
    if cached is not None:
        cache = cached["cache"]
        part = f"the first {cache['batches']:,} batches" if cache["batches"] else "these images"
        display.paragraph(
            f"The cache had {cache['hit_rate']:.0%} hits on {part}. It held "
            f"{format_size(cache['bytes'])}, of a budget of {format_size(cache['budget_bytes'])}."
        )
    if times or cached:
        display.say()


def _footnotes(document: Document) -> list[str]:
    rounds = document["rounds"]
    notes = [
        f"Medians of {rounds} round{'s' * (rounds != 1)} on {machine.label(document)}.",
        "Each loader's first batches were checked against the plain one's."
        if document["values_checked"]
        else "Values were NOT checked: under one seed, this loader gives different batches.",
    ]
    if document["interrupted"]:
        notes.append("Interrupted: the later rounds are missing.")
    if document["hardware"]["device"] == "cpu":
        notes.append("These are CPU figures: there is no copy to a device to overlap.")
    return notes
