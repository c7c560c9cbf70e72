"""Finds the costliest functions in the time that `stats` books as the dataset's own."""

import os
import sys
from collections import defaultdict
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from prefetch.vision.report import DATASET, Report, Stopwatch

_BUDGET = 0.01  # of the time spent loading
_LEAST_SHARE, _LEAST_SECONDS = 0.25, 2e-4  # of a sample, for the dataset's code to get a profile
_SECONDS_A_CALL = 3e-7  # that Python takes to call a profiler, which that cannot time
_SAMPLES = ("__getitem__", "__next__")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Profiler:
    """Profiles a few samples now and then, on the loading thread. One for each session."""

    def __init__(self) -> None:
        self._credit = 0.0  # seconds that it may still cost
        self._is_wanted = False
        self._stopwatch: Stopwatch | None = None
        self._sample: FrameType | None = None  # the call that loads one

    def earn(self, seconds: float) -> None:
        self._credit = self._credit + _BUDGET * seconds if self._is_wanted else 0

    def observe(self, times: dict[str, float], samples: int) -> None:
        """Take note of a timed batch."""
        least = max(_LEAST_SHARE * sum(times.values()), _LEAST_SECONDS * samples)
        self._is_wanted = times.get(DATASET, 0) >= least

    @property
    def is_due(self) -> bool:
        return self._is_wanted and self._credit > 0 and sys.getprofile() is None

    def start(self, stopwatch: Stopwatch) -> None:
        """Go on until the first sample that ends after the credit has, or until `stop`."""
        self._stopwatch, self._sample = stopwatch, None
        self._seconds: defaultdict[tuple[CodeType, Any], float] = defaultdict(float)
        self._running: tuple[CodeType, Any] | None = None
        self._since = perf_counter()
        sys.setprofile(self._on_event)

    def stop(self, report: Report) -> bool:
        """Add the profile to `report`, and return whether there was one."""
        if self._stopwatch is None:
            return False
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        self._stopwatch = self._sample = None
        for (code, native), seconds in self._seconds.items():
            if not code.co_filename.startswith(_PACKAGE):
                report.functions[_name_of(code, native)] += seconds
        return True

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Book the time since the last event to the function that ran, without its callees."""
        now = perf_counter()
        if self._running is not None:
            self._seconds[self._running] += max(now - self._since - _SECONDS_A_CALL, 0)
        running: FrameType | None = frame
        if event == "call" and self._sample is None and frame.f_code.co_name in _SAMPLES:
            self._sample = frame
        elif event == "return":
            running = frame.f_back
            if frame is self._sample:
                self._sample = None
                if self._credit < 0:
                    sys.setprofile(None)
        self._running = None
        if running is not None and self._stopwatch and self._stopwatch.name == DATASET:
            native = getattr(argument, "__name__", None) if event == "c_call" else None
            self._running = running.f_code, native
        self._since = perf_counter()
        self._credit -= self._since - now + _SECONDS_A_CALL


def _name_of(code: CodeType, native: str | None) -> str:
    function = f"{code.co_qualname} ({os.path.basename(code.co_filename)})"
    return function if native is None else f"{native} in {function}"
