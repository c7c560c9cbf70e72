"""What workers tell the parent: fast paths taken, counters, and where the time goes."""

import copy
import os
import tempfile
import threading
import uuid
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, finalize

STREAMED_BATCHES = "batches of an iterable dataset"
UNREPORTED = ""  # a stopwatch's name for time that is dropped, such as a wait for the pool

_RECENT = 16  # timed batches. Older ones may be from before a cache was warm.

_by_address: "WeakValueDictionary[str, Totals]" = WeakValueDictionary()


@dataclass
class Report:
    """Counts and times. A worker sends a report with each batch, and the parent sums them.

    Attributes:
        paths: Images by (path, whether it was taken, how or why not).
        seconds: Time by name, over `timed_samples` samples.
        unreadable: The error of each file that was skipped, by its name.
        stopwatch: Set while a batch is being timed.
    """

    paths: defaultdict[tuple[str, bool, str], int] = field(default_factory=lambda: defaultdict(int))
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    timed_samples: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    stopwatch: "Stopwatch | None" = None

    def take(self) -> "Report":
        """Move what it holds into a new report."""
        taken = copy.copy(self)
        vars(self).update(vars(Report()))
        return taken

    def stop_timing(self, samples: int = 0) -> None:
        """Add the stopwatch's times, if there is one, as those of so many samples."""
        stopwatch, self.stopwatch = self.stopwatch, None
        if stopwatch is not None:
            self.add(Report(seconds=stopwatch.stop(), timed_samples=samples))
            self.seconds.pop(UNREPORTED, None)

    def add(self, other: "Report") -> None:
        for name in ("paths", "counts", "seconds"):
            sums: Any = getattr(self, name)
            for key, amount in list(getattr(other, name).items()):
                sums[key] += amount
        self.timed_samples += other.timed_samples
        self.unreadable |= other.unreadable


class Stopwatch:
    """Splits one thread's time between names, with no overlap. Other threads are not timed."""

    def __init__(self, rest: str) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._thread = threading.get_ident()
        self._name, self._since = rest, perf_counter()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield
            return
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def stop(self) -> defaultdict[str, float]:
        self._switch(self._name)
        return self._seconds

    def _switch(self, name: str) -> str:
        now, before = perf_counter(), self._name
        self._seconds[before] += now - self._since
        self._name, self._since = name, now
        return before


class Totals:
    """The sums of one loader's reports, in its own process. Any thread may add or read.

    Attributes:
        unreadable_list: The file in which the workers list unreadable files, once there is one.
    """

    def __init__(self, cache: Any, skip_unreadable: int = 0) -> None:
        self.address = uuid.uuid4().hex
        self.has_reports = False
        self._cache, self._skip_unreadable = cache, skip_unreadable
        self._lock = threading.Lock()
        self._sums = Report()
        self._timed: deque[Report] = deque(maxlen=_RECENT)
        self._are_times_stale = False
        _by_address[self.address] = self
        self.unreadable_list = ""
        if skip_unreadable:
            name = f"prefetch-unreadable-{self.address}"
            self.unreadable_list = os.path.join(tempfile.gettempdir(), name)
            finalize(self, _remove_list, self.unreadable_list, os.getpid())

    def add(self, report: Report) -> None:
        with self._lock:
            self.has_reports = True
            messages = self._warnings_for(report) if self._skip_unreadable else []
            self._sums.add(report)
            if report.timed_samples:
                if self._are_times_stale:
                    self._timed.clear()
                self._are_times_stale = False
                self._timed.append(report)
            elif report.seconds and self._timed:  # The pool has finished a timed batch late.
                self._timed[-1].add(report)
        if self._cache is not None:
            self._cache.supervise(report.counts)
        for text in messages:
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _warnings_for(self, report: Report) -> list[str]:
        known = self._sums.unreadable
        new = [name for name in report.unreadable if name not in known]
        messages = [
            f"prefetch cannot read {name}, so another sample takes its place (file {number} of "
            f"skip_unreadable={self._skip_unreadable}). {report.unreadable[name]}"
            for number, name in enumerate(new, len(known) + 1)
        ]
        if STREAMED_BATCHES in report.counts and STREAMED_BATCHES not in self._sums.counts:
            messages.append(
                "skip_unreadable has no effect on an iterable dataset, which cannot go on after "
                "an error. Catch the error inside the dataset, as webdataset's handler= does."
            )
        return messages

    def unreadable_files(self) -> list[str]:
        with self._lock:
            return list(self._sums.unreadable)

    def end_epoch(self) -> None:
        """Mark the times as old. They are still shown until the next epoch has its own."""
        self._are_times_stale = True

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._sums.counts)

    def sample_times(self) -> dict[str, float]:
        recent = Report()
        with self._lock:
            for report in self._timed:
                recent.add(report)
        return {name: total / recent.timed_samples for name, total in recent.seconds.items()}

    def state_of(self, path: str) -> str | None:
        """The text of `stats.paths[path]`, with the commonest reasons. None if nothing is noted."""
        with self._lock:
            noted = [(n, on, text) for (at, on, text), n in self._sums.paths.items() if at == path]
        noted.sort(reverse=True)
        how, obstacle = (next((t for _, on, t in noted if on is v), None) for v in (True, False))
        if how is None:
            return obstacle and f"off: {obstacle}"
        if obstacle is None:
            return f"on: {how}" if how else "on"
        share = sum(n for n, on, _ in noted if on) / sum(n for n, _, _ in noted)
        percent = min(max(round(share * 100), 1), 99)
        return f"on: {how}{', ' if how else ''}for {percent}% of the images. For others, {obstacle}"


def _remove_list(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the `Totals`.
        with suppress(OSError):
            os.remove(path)


class Delivery(NamedTuple):
    """Unpickles as the batch itself, and leaves the report with the loader's `Totals`."""

    address: str
    report: Report
    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, tuple(self)


def _deliver(address: str, report: Report, batch: Any) -> Any:
    if (totals := _by_address.get(address)) is not None:
        totals.add(report)
    return batch
