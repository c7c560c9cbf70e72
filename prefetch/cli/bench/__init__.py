"""`prefetch bench`: the same training loop, fed in several ways."""

import sys
from argparse import Namespace

from prefetch.cli import display, machine
from prefetch.cli.bench import plot, timeline
from prefetch.cli.bench.contest import Contest
from prefetch.cli.bench.results import summarize, tables
from prefetch.cli.bench.rivals import RIVALS
from prefetch.cli.bench.rows import ROWS
from prefetch.cli.bench.setup import Row
from prefetch.cli.bench.text import show
from prefetch.cli.errors import describe
from prefetch.cli.machine import Document
from prefetch.cli.measure.timing import room_for_workers, short_collections
from prefetch.cli.measure.workload import Workload
from prefetch.vision.run import kernels

__all__ = ["exit_status", "run", "show"]

VERSION = 1
FEEDING_ROWS = ("plain", "optimize", "cached")


def run(options: Namespace) -> Document:
    if options.plot:
        plot.check_target(options.plot)
    with display.progress() as announce:
        announce("preparing the data and the model", 0)
        work = Workload(options)
        announce("compiling the kernels, which is done once", 0)
        kernels.wait()
        with room_for_workers(work.device, work.source.workers):
            document = _measure(work, options, announce)
    if options.plot:
        plot.save(document, options.plot)
    return document


def _measure(work: Workload, options: Namespace, announce: display.Announce) -> Document:
    # First, as a fault on the device can make every later call fail.
    document = machine.header("prefetch-bench", VERSION, work.device)
    feeding = None
    if work.model and not options.model:  # on a GPU, the default run asks both questions
        rows = {name: ROWS[name] for name in FEEDING_ROWS}
        feeding = _compare(work.without_model(), rows, options, _part(announce, 0, 1 / 3))
        if feeding["interrupted"]:
            return document | feeding | {"feeding": None}
        announce = _part(announce, 1 / 3, 1)
    rows = ROWS | RIVALS if options.rivals else ROWS
    try:
        main = _compare(work, rows, options, announce)
    except KeyboardInterrupt:
        if feeding is None:
            raise
        main, feeding = feeding | {"interrupted": True}, None
    return document | main | {"feeding": feeding}


def _part(announce: display.Announce, start: float, end: float) -> display.Announce:
    return lambda text, done: announce(text, start + done * (end - start))


def _compare(
    work: Workload, rows: dict[str, Row], options: Namespace, announce: display.Announce
) -> Document:
    contest = Contest(work, rows, options.seconds)
    intervals, interrupted = None, False
    try:
        contest.run(options.rounds, announce)
        if options.plot and set(plot.TITLES) <= set(rows):
            announce("recording the timeline", 0.99)
            intervals = _timelines(contest, work)
    except KeyboardInterrupt:
        if not contest.rounds:
            raise
        interrupted = True
    return {
        "workload": work.as_dict(),
        "rounds": contest.rounds,
        "seconds": options.seconds,
        "interrupted": interrupted,
        "values_checked": contest.reference.has_values,
        "rows": summarize(contest, work.batch_size or 1),
        "timeline": intervals,
    }


def _timelines(contest: Contest, work: Workload) -> Document | None:
    setups = {name: contest.entries[name].best.setup for name in plot.TITLES}
    try:
        with short_collections():
            return {name: timeline.record(work, setup) for name, setup in setups.items() if setup}
    except Exception as error:  # the rounds are worth keeping without it
        print(f"prefetch: no timeline: {describe(error)}", file=sys.stderr)
        return None


def exit_status(document: Document) -> int:
    rows = [row for table in tables(document) for row in table["rows"]]
    if any(row["name"] in ROWS and row["status"] in ("wrong", "failed") for row in rows):
        return 1
    return 130 if document["interrupted"] else 0
