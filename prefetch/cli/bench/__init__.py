"""`prefetch bench`: time one training loop that is fed in several ways, each a row of the table."""

import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

from prefetch.cli import display, timing
from prefetch.cli.bench import report, timeline
from prefetch.cli.bench.report import render
from prefetch.cli.bench.rows import RIVALS, ROWS, ByHand, Loop, MakeLoops
from prefetch.cli.display import Announce, Document
from prefetch.cli.errors import BadInput, Skipped, WrongResult, describe, without_folders
from prefetch.cli.workload import Workload

__all__ = ["exit_status", "render", "run"]

VERSION = 1
FEEDING_ROWS = ("plain", "optimize", "cached")
_STATUSES: dict[type, str] = {Skipped: "unavailable", WrongResult: "wrong"}


def run(options: Namespace, announce: Announce) -> Document:
    if options.plot:
        report.check_plot_file(options.plot)
    work = Workload(options, announce)
    # First, as a fault on the device can make every later call fail.
    document = display.header("prefetch-bench", VERSION, work.device)
    comparisons = [(work, ROWS | RIVALS if options.rivals else ROWS)]
    if work.model and not options.model:  # A GPU's default run also times loading alone.
        comparisons.insert(0, (work.without_model(), {name: ROWS[name] for name in FEEDING_ROWS}))
    tables, is_interrupted = {}, False
    try:
        with timing.room_for_workers(work.device, work.source.workers):
            for index, comparison in enumerate(comparisons):
                for table in _compare(*comparison, options, announce):
                    tables[index] = table
    except KeyboardInterrupt:
        if not tables:
            raise
        is_interrupted = True
    *earlier, last = tables.values()
    document |= last | {"interrupted": is_interrupted, "feeding": earlier[0] if earlier else None}
    if options.plot:
        report.save_plot(document, options.plot)
    return document


def exit_status(document: Document) -> int:
    rows = [row for table in report.tables(document) for row in table["rows"]]
    if any(row["name"] in ROWS and row["status"] in ("wrong", "failed") for row in rows):
        return 1
    return 130 if document["interrupted"] else 0


@dataclass
class Row:
    name: str
    status: str = "measured"  # or "unavailable", "wrong" or "failed", with a reason
    reason: str | None = None
    loops: list[Loop] = field(default_factory=list)

    @property
    def best(self) -> Loop | None:
        """The loop with the best median. One noisy round could pick a rival's slower loop."""
        return max(self.loops, key=lambda loop: median(loop.rates), default=None)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Turn an error into this row's status, so that the other rows go on."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They keep a DataLoader's workers alive.
            if isinstance(error, BadInput):
                raise
            self.status, self.loops = _STATUSES.get(type(error), "failed"), []
            self.reason = without_folders(describe(error))


def _compare(
    work: Workload, makers: dict[str, MakeLoops], options: Namespace, announce: Announce
) -> Iterator[Document]:
    """Check every row, and time them in rounds. Yield the table so far after each round."""
    hand, rows = ByHand(work), [Row(name) for name in makers]
    table = {
        "workload": work.as_dict(),
        "seconds": options.seconds,
        "interrupted": False,
        "values_checked": work.source.is_repeatable,
        "timeline": None,
    }
    for place, row in enumerate(rows):
        announce(f"checking and warming up: {row.name}", place / len(rows) / (options.rounds + 1))
        with row.recording_errors():
            row.loops = makers[row.name](hand)
            for loop in row.loops:
                loop.check(work, options.seconds / 4)
    for number in range(1, options.rounds + 1):
        able = [row for row in rows if row.loops]
        # Each round starts with another row, so that a drifting machine favours none.
        first = number % max(len(able), 1)
        for place, row in enumerate(able[first:] + able[:first]):
            done = (number + place / len(able)) / (options.rounds + 1)
            announce(f"round {number} of {options.rounds}: {row.name}", done)
            with row.recording_errors():
                for loop in row.loops:
                    loop.time(work, options.seconds)
        yield (table := table | {"rounds": number, "rows": _figures(rows)})
    if options.plot and makers.keys() >= report.TIMELINES.keys():
        announce("recording the timeline", 0.99)
        loops = {row.name: row.best for row in rows if row.name in report.TIMELINES}
        try:
            timelines = {name: timeline.record(work, loop) for name, loop in loops.items() if loop}
            yield table | {"timeline": timelines}
        except Exception as error:  # The rounds are worth keeping without it.
            print(f"prefetch: no timeline: {describe(error)}", file=sys.stderr)


def _figures(rows: list[Row]) -> list[Document]:
    rates = {row.name: list(row.best.rates) for row in rows if row.best}

    def ratio(name: str, other: str) -> float | None:
        are_timed = name in rates and other in rates
        return median(rates[name]) / median(rates[other]) if are_timed else None

    def figures(row: Row) -> Document:
        best, own = row.best, rates.get(row.name, [])
        is_compared = own and "prefetch" in rates and row.name != "prefetch"
        return {
            "name": row.name,
            "version": display.version_of(row.name) if row.name in RIVALS else None,
            "status": row.status,
            "reason": row.reason,
            "settings": best and best.description,
            "rates": own,
            "median": best and median(own),
            "spread": (max(own) - min(own)) / median(own) if len(own) > 1 else None,
            "speedup": ratio(row.name, "plain"),
            "ratio": ratio(row.name, "baseline"),
            "prefetch_ratio": ratio("prefetch", row.name) if is_compared else None,
            "prefetch_is": report.verdict(rates["prefetch"], own) if is_compared else None,
            "cpu_seconds_per_batch": best and median(best.cpu_seconds),
            "peak_host_bytes": best and best.host_bytes,
            "peak_device_bytes": best and best.device_bytes,
            **dict.fromkeys(["paths", "sample_seconds", "cache"]),
            **(best.details() if best else {}),
        }

    return [figures(row) for row in rows]
