"""`prefetch bench`: time one training loop that is fed in several ways, each a row of the table."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.tree import Tree
from prefetch.cli import display, timing
from prefetch.cli.bench import report, timeline
from prefetch.cli.bench.report import show
from prefetch.cli.bench.rows import RIVALS, ROWS, ByHand, MakeSetups, Setup
from prefetch.cli.display import Announce, Document
from prefetch.cli.errors import (
    BadInput,
    Skipped,
    WrongResult,
    describe,
    releasing_workers,
    without_folders,
)
from prefetch.cli.sources import Batches
from prefetch.cli.workload import CHECKED_BATCHES, Workload, normalized_in_float64
from prefetch.vision import kernels

__all__ = ["exit_status", "run", "show"]

VERSION = 1
FEEDING_ROWS = ("plain", "optimize", "cached")


def run(options: Namespace) -> Document:
    if options.plot:
        report.check_plot_file(options.plot)
    with display.progress() as announce:
        announce("preparing the data and the model", 0)
        work = Workload(options)
        announce("compiling the kernels, which is done once", 0)
        kernels.wait()
        with timing.room_for_workers(work.device, work.source.workers):
            document = _measure(work, options, announce)
    if options.plot:
        report.save_plot(document, options.plot)
    return document


def _measure(work: Workload, options: Namespace, announce: Announce) -> Document:
    # First, as a fault on the device can make every later call fail.
    document = display.header("prefetch-bench", VERSION, work.device)
    feeding = None
    if work.model and not options.model:  # A GPU's default run also times loading alone.
        rows = {name: ROWS[name] for name in FEEDING_ROWS}
        feeding = _compare(work.without_model(), rows, options, _scaled(announce, 0, 1 / 3))
        if feeding["interrupted"]:
            return document | feeding | {"feeding": None}
        announce = _scaled(announce, 1 / 3, 1)
    rows = ROWS | RIVALS if options.rivals else ROWS
    try:
        main = _compare(work, rows, options, announce)
    except KeyboardInterrupt:
        if feeding is None:
            raise
        main, feeding = feeding | {"interrupted": True}, None
    return document | main | {"feeding": feeding}


def _scaled(announce: Announce, start: float, end: float) -> Announce:
    """Report progress within one stretch of the bar."""
    return lambda text, done: announce(text, start + done * (end - start))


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
    setups: list[Setup] = field(default_factory=list)

    @property
    def best(self) -> Setup | None:
        """The setup with the best median. One noisy round could pick a rival's slower setup."""

        def speed(setup: Setup) -> float:
            return median([each.batches_per_second for each in setup.timings] or [0])

        return max(self.setups, key=speed, default=None)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Turn an error into this row's status, so that the other rows go on."""
        try:
            with releasing_workers():
                yield
        except BadInput:
            raise
        except Exception as error:
            known = {Skipped: "unavailable", WrongResult: "wrong"}
            self.status = known.get(type(error), "failed")
            self.reason = without_folders(
                describe(error) if self.status == "failed" else str(error)
            )
            self.setups = []


def _compare(
    work: Workload, makers: dict[str, MakeSetups], options: Namespace, announce: Announce
) -> Document:
    """Check every row, time them in alternating rounds, and return one table of the document."""
    reference, hand = Reference(work), ByHand(work)
    rows = [Row(name) for name in makers]
    for row in rows:
        announce(f"preparing {row.name}", 0)
        with row.recording_errors():
            row.setups = makers[row.name](hand)
    finished, intervals, interrupted = 0, None, False
    try:
        with timing.frozen_gc():
            for number in range(options.rounds + 1):
                able = [row for row in rows if row.setups]
                # Each round starts with another row, so that a drifting machine favours none.
                first = number % max(len(able), 1)
                what = (
                    f"round {number} of {options.rounds}" if number else "checking and warming up"
                )
                for place, row in enumerate(able[first:] + able[:first]):
                    done = (number + place / len(able)) / (options.rounds + 1)
                    announce(f"{what}: {row.name}", done)
                    with row.recording_errors():
                        for setup in row.setups:
                            if number:
                                _time_round(work, setup, options.seconds)
                            else:
                                _check_round(work, setup, options.seconds / 4, reference)
                finished = number
            if options.plot and makers.keys() >= report.TIMELINES.keys():
                announce("recording the timeline", 0.99)
                intervals = _timelines(work, rows)
    except KeyboardInterrupt:
        if not finished:
            raise
        interrupted = True
    return {
        "workload": work.as_dict(),
        "rounds": finished,
        "seconds": options.seconds,
        "interrupted": interrupted,
        "values_checked": reference.has_values,
        "rows": _with_ratios([_figures(row, finished, work.batch_size or 1) for row in rows]),
        "timeline": intervals,
    }


def _check_round(work: Workload, setup: Setup, seconds: float, reference: "Reference") -> None:
    """Check a setup's first batches, and measure its memory."""
    memory = timing.PeakMemory(work.device)

    def step(batch: Any) -> None:
        work.step(batch)
        memory.sample_if_due()

    with timing.running(setup.start()) as batches:
        if setup.loads:
            reference.check(batches)
        memory.restart()
        _time(work, setup, batches, step, seconds)
        memory.sample()
    setup.host_bytes, setup.device_bytes = memory.host_bytes, memory.device_bytes


def _time_round(work: Workload, setup: Setup, seconds: float) -> None:
    with timing.running(setup.start()) as batches:
        setup.timings.append(_time(work, setup, batches, work.step, seconds))


def _time(
    work: Workload, setup: Setup, batches: Batches, step: Callable[[Any], None], seconds: float
) -> timing.Timing:
    return timing.time_loop(
        batches,
        step,
        work.device,
        seconds=seconds,
        workers=work.source.workers if setup.loads else 0,
        warm_up=work.warm_up_batches if setup.loads else timing.warm_up_batches(0),
        limit=setup.limit,
    )


def _timelines(work: Workload, rows: list[Row]) -> Document | None:
    setups = {row.name: row.best for row in rows if row.name in report.TIMELINES}
    try:
        return {name: timeline.record(work, setup) for name, setup in setups.items() if setup}
    except Exception as error:  # The rounds are worth keeping without it.
        print(f"prefetch: no timeline: {describe(error)}", file=sys.stderr)
        return None


def _figures(row: Row, rounds: int, batch_size: int) -> Document:
    best = row.best
    timings = best.timings[:rounds] if best else []
    rates = [each.batches_per_second * batch_size for each in timings]
    cpu = [each.cpu_seconds_per_batch for each in timings]
    return {
        "name": row.name,
        "version": display.version_of(row.name) if row.name in RIVALS else None,
        "status": row.status,
        "reason": row.reason,
        "settings": best and best.description,
        "rates": rates,
        "median": median(rates) if rates else None,
        "spread": (max(rates) - min(rates)) / median(rates) if len(rates) > 1 else None,
        **dict.fromkeys(["speedup", "ratio", "prefetch_ratio", "prefetch_is"]),
        "cpu_seconds_per_batch": median(cpu) if cpu else None,
        "peak_host_bytes": best and best.host_bytes,
        "peak_device_bytes": best and best.device_bytes,
        **dict.fromkeys(["paths", "sample_seconds", "cache"]),
        **(best.details() if best else {}),
    }


def _with_ratios(rows: list[Document]) -> list[Document]:
    timed = {row["name"]: row for row in rows if row["median"]}
    for row in timed.values():
        if plain := timed.get("plain"):
            row["speedup"] = row["median"] / plain["median"]
        if baseline := timed.get("baseline"):
            row["ratio"] = row["median"] / baseline["median"]
        if (ours := timed.get("prefetch")) and row is not ours:
            row["prefetch_ratio"] = ours["median"] / row["median"]
            row["prefetch_is"] = report.verdict(ours["rates"], row["rates"])
    return rows


class Reference:
    """What every row's first batches must be, computed in float64 from the source's own."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._batches = [self._expect(batch) for batch in work.first_batches]
        # Where the source does not repeat itself, only the form of a batch can be checked.
        self.has_values = not work.source.is_users or work.source.repeats(
            work.first_batches, CHECKED_BATCHES
        )

    def check(self, batches: Iterator[Any]) -> None:
        """Read the first batches, and raise WrongResult if one differs."""
        first = islice(batches, len(self._batches))
        # The CPU has no stream to race with, and a step's dropout would shift the crops' RNG.
        seen = map(Tree, first) if self._work.device.type == "cpu" else self._after_steps(first)
        for number, (tree, wanted) in enumerate(zip(seen, self._batches, strict=True)):
            if problem := self._problem(tree, wanted):
                raise WrongResult(f"batch {number} {problem}")

    def _after_steps(self, batches: Iterator[Any]) -> list[Tree]:
        """Copy each batch after its step. Comparing it then would wait, and so hide a race."""
        copies = []
        for batch in batches:
            self._work.step(batch)
            tree = Tree(batch)
            copies.append(Tree(tree.build([leaf.clone() for leaf in tree.leaves])))
        return copies

    def _images(self, tree: Tree) -> list[int]:
        return self._work.locate_images(tree) if self._work.normalizes else []

    def _expect(self, batch: Any) -> list[Tensor]:
        tree = Tree(batch)
        leaves = list(tree.leaves)
        for position in self._images(tree):
            leaves[position] = normalized_in_float64(leaves[position]).to(self._work.dtype)
        return leaves

    def _problem(self, tree: Tree, wanted: list[Tensor]) -> str | None:
        work, leaves, images = self._work, tree.leaves, self._images(tree)
        if any(leaf.device != work.device for leaf in leaves):
            return f"is not all on {work.device}"
        for image in (leaves[position] for position in images):
            if image.dtype != work.dtype or not image.is_contiguous(memory_format=work.layout):
                return f"has images that are not {work.dtype} in {work.layout}"
        if not self.has_values:
            return None
        if len(leaves) != len(wanted):
            return f"has {len(leaves)} tensors, not {len(wanted)}"
        for position, (leaf, expected) in enumerate(zip(leaves, wanted, strict=True)):
            # Room for a rival that rounds its constants and each of its passes.
            tolerance = 8 * torch.finfo(work.dtype).eps + 2e-6 if position in images else 0.0
            if not _is_close(leaf, expected.to(work.device), tolerance):
                return f"differs from the source's in tensor {position}"
        return None


def _is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if tolerance and got.shape == wanted.shape:
        # Normalized images are finite. `assert_close` would take longer than a whole round on them.
        pairs = zip(got, wanted, strict=True)
        return all(bool((ours - theirs).abs_().max() <= tolerance) for ours, theirs in pairs)
    try:
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True
