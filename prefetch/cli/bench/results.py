"""The figures of a contest, as JSON."""

from statistics import median

from prefetch.cli import machine
from prefetch.cli.bench.contest import Contest, Entry
from prefetch.cli.bench.rivals import RIVALS
from prefetch.cli.machine import Document

TIE = 0.02


def summarize(contest: Contest, batch_size: int) -> list[Document]:
    rows = {
        name: _figures(entry, contest.rounds, batch_size) for name, entry in contest.entries.items()
    }
    timed = {name: row for name, row in rows.items() if row["median"]}
    for row in timed.values():
        if plain := timed.get("plain"):
            row["speedup"] = row["median"] / plain["median"]
        if baseline := timed.get("baseline"):
            row["ratio"] = row["median"] / baseline["median"]
        if (ours := timed.get("prefetch")) and row is not ours:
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
        "speedup": None,
        "ratio": None,
        "prefetch_ratio": None,
        "prefetch_is": None,
        "cpu_seconds_per_batch": median(cpu) if cpu else None,
        "peak_host_bytes": entry.best.memory[0],
        "peak_device_bytes": entry.best.memory[1],
        **dict.fromkeys(["paths", "sample_seconds", "cache"]),
        **(entry.best.setup.details() if entry.best.setup else {}),
    }


def tables(document: Document) -> list[Document]:
    """The document's comparisons: that without a model if it has two, and then its own."""
    return [table for table in (document.get("feeding"), document) if table]


def measured(table: Document) -> dict[str, Document]:
    return {row["name"]: row for row in table["rows"] if row["status"] == "measured"}
