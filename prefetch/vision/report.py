"""What workers tell the parent: fast paths taken, counters, and where the time goes."""

import os
import tempfile
import threading
import uuid
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary, finalize

from prefetch import janitor

if TYPE_CHECKING:
    from prefetch.vision.cache import Cache

STREAMED_BATCHES = "batches of an iterable dataset"
NORMALIZED = "images that the transform has normalized"
IMAGE_BATCHES = "batches since the first image"
FLOATS_ON_CPU = "batches whose floats a device could have made"
DATASET = "dataset"  # a stopwatch's name for the time that nothing else claims
UNREPORTED = ""  # a stopwatch's name for time that is dropped, such as a wait for the pool

_RECENT = 16  # timed batches. Older ones may be from before a cache was warm.


@dataclass
class Report:
    """Counts and times. A worker sends a report with each batch, and the parent sums them.

    Attributes:
        paths: Images by (path, whether it was taken, how or why not).
        seconds: Time by name, over `timed_samples` samples.
        functions: Seconds by function, in a profile of the dataset's own code.
        unreadable: The error of each file that was skipped, by its name.
        stopwatch: Set while a batch is being timed.
    """

    paths: defaultdict[tuple[str, bool, str], int] = field(default_factory=lambda: defaultdict(int))
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    timed_samples: int = 0
    functions: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    unreadable: dict[str, str] = field(default_factory=dict)
    stopwatch: "Stopwatch | None" = None

    def take(self) -> "Report":
        """Move what it holds into a new report."""
        taken = Report()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken

    def stop_timing(self, samples: int = 0) -> None:
        """Add the stopwatch's times, if there is one, as those of so many samples."""
        stopwatch, self.stopwatch = self.stopwatch, None
        if stopwatch is not None:
            self.add(Report(seconds=stopwatch.stop(), timed_samples=samples))
            self.seconds.pop(UNREPORTED, None)

    def add(self, other: "Report") -> None:
        _add(self.paths, other.paths)
        _add(self.counts, other.counts)
        _add(self.seconds, other.seconds)
        _add(self.functions, other.functions)
        self.timed_samples += other.timed_samples
        self.unreadable |= other.unreadable


def _add(sums: defaultdict[Any, Any], amounts: Mapping[Any, float]) -> None:
    for key, amount in list(amounts.items()):  # A dataset's thread may be adding to it.
        sums[key] += amount


class Stopwatch:
    """Splits one thread's time between names, with no overlap. Other threads are not timed."""

    def __init__(self, rest: str) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._thread = threading.get_ident()
        self._names, self._since = [rest], perf_counter()

    @property
    def name(self) -> str:
        """Whose time is running."""
        return self._names[-1]

    def span(self, name: str) -> AbstractContextManager[None]:
        """Count the time as `name`'s from now on, until the result is left as a context."""
        if threading.get_ident() != self._thread:
            return nullcontext()
        now = perf_counter()
        self._seconds[self._names[-1]] += now - self._since
        self._names.append(name)
        self._since = now
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        now = perf_counter()
        self._seconds[self._names.pop()] += now - self._since
        self._since = now

    def stop(self) -> defaultdict[str, float]:
        self._seconds[self._names[-1]] += perf_counter() - self._since
        return self._seconds


class PathState(NamedTuple):
    """An entry of `stats.paths`: the share of images that took it, how, and why not the rest."""

    share: float
    how: str = ""
    obstacle: str = ""

    @classmethod
    def off(cls, obstacle: str) -> "PathState":
        return cls(0, "", obstacle)

    def __str__(self) -> str:
        if not self.share:
            return f"off: {self.obstacle}"
        parts = [self.how] if self.how else []
        if self.share < 1:
            percent = min(max(round(self.share * 100), 1), 99)
            parts.append(f"for {percent}% of the images. For others, {self.obstacle}")
        return f"on: {', '.join(parts)}" if parts else "on"


class Totals:
    """The sums of one loader's reports, in its own process. Any thread may add or read.

    Attributes:
        unreadable_list: The file in which the workers list unreadable files, once there is one.
    """

    by_address: ClassVar[WeakValueDictionary[str, "Totals"]] = WeakValueDictionary()

    def __init__(self, cache: "Cache | None", skip_unreadable: int = 0) -> None:
        self.address = uuid.uuid4().hex
        self.has_reports = False
        self._cache, self._skip_unreadable = cache, skip_unreadable
        self._lock = threading.Lock()
        self._sums = Report()
        self._timed: deque[Report] = deque(maxlen=_RECENT)
        self._are_times_stale = False
        self.by_address[self.address] = self
        self.unreadable_list = ""
        if skip_unreadable:
            name = f"prefetch-unreadable-{self.address}"
            self.unreadable_list = os.path.join(tempfile.gettempdir(), name)
            finalize(self, _remove_list, self.unreadable_list, os.getpid())
            janitor.after_exit(os.remove, self.unreadable_list)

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

    def has_counted(self, name: str) -> bool:
        return name in self._sums.counts

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._sums.counts)

    def sample_times(self) -> dict[str, float]:
        recent = Report()
        with self._lock:
            for report in self._timed:
                recent.add(report)
        return {name: total / recent.timed_samples for name, total in recent.seconds.items()}

    def costliest_functions(self) -> dict[str, float]:
        """The three in the dataset's own code, with their shares of its time."""
        with self._lock:
            seconds = Counter(self._sums.functions)
        whole = sum(seconds.values())
        return {name: part / whole for name, part in seconds.most_common(3) if part}

    def state_of(self, path: str) -> PathState | None:
        """How far a fast path has applied, with the commonest reasons. None if nothing is noted."""
        with self._lock:
            noted = [(n, on, text) for (at, on, text), n in self._sums.paths.items() if at == path]
        if not noted:
            return None
        noted.sort(reverse=True)
        how, obstacle = (next((t for _, on, t in noted if on is v), "") for v in (True, False))
        share = sum(n for n, on, _ in noted if on) / (sum(n for n, _, _ in noted) or 1)
        return PathState(share, how, obstacle)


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
    if (totals := Totals.by_address.get(address)) is not None:
        totals.add(report)
    return batch
