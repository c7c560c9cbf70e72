"""What workers tell the parent: fast paths taken, counters, and where the time goes."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any


@dataclass
class Report:
    """Sums. A worker sends one with each batch, and the parent adds them up.

    Attributes:
        paths: Images by (path, whether it was taken, how or why not).
        seconds: Time by name, over `timed_samples` samples.
    """

    paths: defaultdict[tuple[str, bool, str], int] = field(default_factory=lambda: defaultdict(int))
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    timed_samples: int = 0

    def add(self, other: "Report") -> None:
        for name in ("paths", "counts", "seconds"):
            sums: Any = getattr(self, name)
            for key, amount in list(getattr(other, name).items()):
                sums[key] += amount
        self.timed_samples += other.timed_samples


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
