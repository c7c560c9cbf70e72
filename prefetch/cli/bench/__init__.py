"""`prefetch bench`: the same training loop, fed in several ways."""

import sys
from argparse import Namespace

from prefetch.cli import display, machine
from prefetch.cli.bench import plot, timeline
from prefetch.cli.bench.contest import Contest
from prefetch.cli.bench.results import show, summarize
from prefetch.cli.bench.rivals import RIVALS
from prefetch.cli.bench.rows import ROWS
from prefetch.cli.errors import describe
from prefetch.cli.machine import Document
from prefetch.cli.measure.timing import room_for_workers, short_collections
from prefetch.cli.measure.workload import Workload

__all__ = ["exit_status", "run", "show"]

VERSION = 1


def run(options: Namespace) -> Document:
    if options.plot:
        plot.check_target(options.plot)
    with display.progress() as announce:
        announce("preparing the data and the model", 0)
        work = Workload(options)
        with room_for_workers(work.device, work.source.workers):
            document = _measure(work, options, announce)
    if options.plot:
        plot.save(document, options.plot)
    return document


def _measure(work: Workload, options: Namespace, announce: display.Announce) -> Document:
    # First, as a fault on the device can make every later call fail.
    header = machine.header("prefetch-bench", VERSION, work.device)
    contest = Contest(work, ROWS | RIVALS if options.rivals else ROWS, options.seconds)
    intervals, interrupted = None, False
    try:
        contest.run(options.rounds, announce)
        if options.plot:
            announce("recording the timeline", 0.99)
            intervals = _timelines(contest, work)
    except KeyboardInterrupt:
        if not contest.rounds:
            raise
        interrupted = True
    return header | {
        "workload": work.as_dict(),
        "rounds": contest.rounds,
        "seconds": options.seconds,
        "interrupted": interrupted,
        "values_checked": contest.reference.has_values,
        "rows": summarize(contest, work.batch_size or 1),
        "timeline": intervals,
    }


def _timelines(contest: Contest, work: Workload) -> Document | None:
    setups = {name: contest.entries[name].best.setup for name in ("baseline", "prefetch")}
    try:
        with short_collections():
            return {name: timeline.record(work, setup) for name, setup in setups.items() if setup}
    except Exception as error:  # the rounds are worth keeping without it
        print(f"prefetch: no timeline: {describe(error)}", file=sys.stderr)
        return None


def exit_status(document: Document) -> int:
    if any(
        row["name"] in ROWS and row["status"] in ("wrong", "failed") for row in document["rows"]
    ):
        return 1
    return 130 if document["interrupted"] else 0
