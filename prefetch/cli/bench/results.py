"""The figures of a contest, as JSON and as a table."""

from statistics import median

from rich.text import Text

from prefetch.cli import display, machine
from prefetch.cli.bench.contest import Contest, Entry
from prefetch.cli.bench.rivals import RIVALS
from prefetch.cli.machine import Document
from prefetch.cli.measure import workload

TIE = 0.02
_STYLES = {"faster": "green", "tie": "", "slower": "red"}


def summarize(contest: Contest, batch_size: int) -> list[Document]:
    rows = {
        name: _figures(entry, contest.rounds, batch_size) for name, entry in contest.entries.items()
    }
    ours, baseline = rows["prefetch"], rows["baseline"]
    for row in rows.values():
        if row["median"] and baseline["median"]:
            row["ratio"] = row["median"] / baseline["median"]
        if row["median"] and ours["median"] and row is not ours:
            row["prefetch_ratio"] = ours["median"] / row["median"]
            row["prefetch_is"] = verdict(ours["rates"], row["rates"])
    return list(rows.values())


def verdict(ours: list[float], theirs: list[float]) -> str:
    ratio = median(ours) / median(theirs)
    overlap = min(ours) <= max(theirs) and min(theirs) <= max(ours)
    if overlap or abs(ratio - 1) <= TIE:
        return "tie"
    return "faster" if ratio > 1 else "slower"


def _figures(entry: Entry, rounds: int, batch_size: int) -> Document:
    timings = entry.best.timings[:rounds]
    rates = [timing.batches_per_second * batch_size for timing in timings]
    cpu = [t.cpu_seconds_per_batch for t in timings if t.cpu_seconds_per_batch is not None]
    return {
        "name": entry.name,
        "version": machine.version_of(entry.name) if entry.name in RIVALS else None,
        "status": entry.status,
        "reason": entry.reason,
        "settings": entry.best.setup and entry.best.setup.description,
        "rates": rates,
        "median": median(rates) if rates else None,
        "spread": (max(rates) - min(rates)) / median(rates) if len(rates) > 1 else None,
        "ratio": None,
        "prefetch_ratio": None,
        "prefetch_is": None,
        "cpu_seconds_per_batch": median(cpu) if cpu else None,
        "peak_host_bytes": entry.best.memory[0],
        "peak_device_bytes": entry.best.memory[1],
    }


def show(document: Document) -> None:
    rows = document["rows"]
    measured = [row for row in rows if row["status"] == "measured"]
    display.say(f"prefetch bench on {machine.label(document)}", "bold")
    display.say(workload.label(document["workload"]))
    display.say()
    columns = [
        (f"{document['workload']['unit']}/s", "median", "{:,.0f}", 1),
        ("spread", "spread", "{:.1%}", 1),
        ("ratio", "ratio", "{:.2f}x", 1),
        ("CPU ms", "cpu_seconds_per_batch", "{:,.1f}", 1e3),
        ("host MB", "peak_host_bytes", "{:,.0f}", 1e-6),
        ("GPU MB", "peak_device_bytes", "{:,.0f}", 1e-6),
    ]
    columns = [c for c in columns if any(row[c[1]] is not None for row in measured)]

    def cells(row: Document) -> list[display.Cell]:
        style = "bold" if row["name"] == "prefetch" else ""
        figures = [
            "-" if row[key] is None else form.format(row[key] * scale)
            for _, key, form, scale in columns
        ]
        outcome = row["prefetch_is"]
        last = Text(f"{row['prefetch_ratio']:.2f}x {outcome}", _STYLES[outcome]) if outcome else ""
        return [*(Text(text, style) for text in (row["name"], *figures)), last]

    headings = ["row", *(column[0] for column in columns), "prefetch is"]
    display.table(headings, map(cells, measured), numbers=range(1, len(columns) + 1))
    display.say()
    display.table(["", ""], [(row["name"], _note(row)) for row in rows])
    display.say()
    for line in _footnotes(document):
        display.say(line, "dim")


def _note(row: Document) -> display.Cell:
    if row["status"] == "measured":
        return Text(row["settings"], "dim")
    style = "yellow" if row["status"] == "unavailable" else "red"
    return Text(f"{row['status']}: {row['reason']}", style)


def _footnotes(document: Document) -> list[str]:
    notes = [
        f"Medians of {document['rounds']} round(s). Ratios are to the baseline; "
        "CPU time is for one batch.",
        "The first batches of every loader above were checked against the source's."
        if document["values_checked"]
        else "Values were NOT checked: under one seed, this loader gives different batches.",
    ]
    if document["interrupted"]:
        notes.append("Interrupted: the later rounds are missing.")
    if document["hardware"]["device"] == "cpu":
        notes.append("These are CPU figures: there is no copy to a device to overlap.")
    return notes
