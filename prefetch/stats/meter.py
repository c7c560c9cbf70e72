"""Counting and timing one epoch, in constant memory and without waiting for the device."""

import os
from collections import Counter, defaultdict, deque
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch

from prefetch.device import device_module, selected, stream_getter
from prefetch.torch_private import is_profiling

ALWAYS_SAMPLED = 4  # steps
EARLY_STEPS = 32
_LEAST_SHARE, _GREATEST_SHARE = 1 / 100, 1 / 8
_SECONDS_FOR_A_SAMPLE = 0.05  # of the loop, so that sampling is a negligible part of it
_GOLDEN_RATIO = 0.6180339887  # samples at irregular steps, to avoid aliasing with the workers


class Span:
    """Adds up the host's time in a stage, and names it for profilers. For one thread at a time."""

    __slots__ = ("_name", "_nvtx", "_range", "_start", "seconds")

    def __init__(self, name: str, nvtx: Any = None) -> None:
        self.seconds = 0.0
        self._name = f"prefetch.{name}"
        self._nvtx = nvtx
        self._range: Any = None

    def __enter__(self) -> None:
        if is_profiling():  # a range costs microseconds even when nobody looks
            self._range = torch.profiler.record_function(self._name)
            self._range.__enter__()
        if self._nvtx:
            self._nvtx.range_push(self._name)
        self._start = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.seconds += perf_counter() - self._start
        if self._nvtx:
            self._nvtx.range_pop()
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None


class Meter:
    """One epoch's counts and times, by the host's clock, which suits a device without streams.

    The reader's thread uses `read` and `stage`, and the loop's thread all else.
    """

    def __init__(self, nvtx: Any = None) -> None:
        self.read = Span("read", nvtx)
        self.stage = Span("stage", nvtx)
        self.late_stage = Span("stage", nvtx)  # the caller's share, as the reader has the other
        self.copy = Span("copy", nvtx)
        self.transform = Span("transform", nvtx)
        self.batches = 0
        self.bytes = 0
        self.is_closed = False
        self._steps = 0  # that have ended
        self._waits = 0  # that have ended, after the start-up
        self._step = self._wait = self._startup = self._prepared_at_startup = 0.0
        self._is_starting = True
        self._last = perf_counter()

    def add_to_startup(self, seconds: float) -> None:
        """Count time that was spent on the epoch before this meter was made."""
        self._last -= seconds

    def step_ended(self) -> None:
        if not self._is_starting:
            now = perf_counter()
            self._step += now - self._last
            self._steps += 1
            self._last = now

    def mark(self, phase: str) -> None:
        """End a phase of the wait, on the loop's stream. Only a `DeviceMeter` records it."""

    def step_began(self, delivered: bool) -> None:
        now = perf_counter()
        if self._is_starting:
            self._is_starting, self._startup = False, now - self._last
            self._prepared_at_startup = self.copy.seconds + self.transform.seconds
        else:
            self._wait += now - self._last
            self._waits += 1
        self._last = now
        self.batches += delivered

    def close(self) -> None:
        self.is_closed = True

    def totals(self) -> dict[str, float]:
        preparing = self.copy.seconds + self.transform.seconds - self._prepared_at_startup
        preparing = min(preparing, self._wait)
        return {
            "batches": self.batches,
            "bytes": self.bytes,
            "startup_seconds": self._startup,
            "read_seconds": self.read.seconds,
            "stage_seconds": self.stage.seconds + self.late_stage.seconds,
            "copy_seconds": self.copy.seconds,
            "transform_seconds": self.transform.seconds,
            "step_seconds": self._step,
            "loader_wait_seconds": self._wait - preparing,
            "copy_wait_seconds": preparing,
        }


class _EventIntervals:
    """Intervals between device events, each read once it has passed."""

    def __init__(self, device: torch.device) -> None:
        self.is_on = True
        self.unread: deque[tuple[str, Any, Any]] = deque(maxlen=128)
        self._device = device
        self._new_event = device_module(device).Event
        self._spare: list[Any] = []
        self._current_stream = stream_getter(device)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def now(self) -> Any:
        event = self._spare.pop() if self._spare else self._new_event(enable_timing=True)
        event.record(self._current_stream())
        return event

    def add(self, name: str, start: Any) -> Any:
        end = self.now()
        self.unread.append((name, start, end))
        return end

    def read(self) -> None:
        if self.unread:
            with selected(self._device):
                self._read_passed()

    def _read_passed(self) -> None:
        unread, passed = self.unread, None
        while unread:
            name, start, end = sample = unread.popleft()
            if not (end.query() and (start is passed or start.query())):  # maybe on two streams
                unread.appendleft(sample)
                return
            self._seconds[name] += max(start.elapsed_time(end), 0) / 1000
            self._counts[name] += 1
            self._spare.append(start)  # an interval that ends with it has been read before
            passed = end

    def mean(self, name: str, per: str | None = None) -> float:
        return self._seconds[name] / max(self._counts[per or name], 1)


class _DeviceSpan(Span):
    __slots__ = ("_event", "_samples", "_stage")

    def __init__(self, name: str, nvtx: Any, samples: _EventIntervals) -> None:
        super().__init__(name, nvtx)
        self._stage, self._samples = name, samples

    def __enter__(self) -> None:
        Span.__enter__(self)
        self._event = self._samples.now() if self._samples.is_on else None

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._event is not None:
            self._samples.add(self._stage, self._event)
        Span.__exit__(self, kind, error, traceback)


class _NoSpan(nullcontext[None]):
    seconds = 0.0


_UNWATCHED: Any = _NoSpan(), _NoSpan()


class DeviceMeter(Meter):
    """A meter that uses the device's clock.

    A host that waits while the device has work costs nothing. So the wait is measured as the gap
    between two steps on the loop's stream.
    """

    def __init__(self, device: torch.device) -> None:
        # Nsight loads its collector by this variable. Without one, a range only costs time.
        is_collected = device.type == "cuda" and "NVTX_INJECTION64_PATH" in os.environ
        nvtx = torch.cuda.nvtx if is_collected else None
        super().__init__(nvtx)
        self._samples = _EventIntervals(device)
        self._spans = tuple(
            _DeviceSpan(name, nvtx, self._samples) for name in ("copy", "transform")
        )
        self.copy, self.transform = self._spans
        self._is_collected = is_collected
        self._event: Any = None

    def step_ended(self) -> None:
        Meter.step_ended(self)
        samples = self._samples
        if self._event is not None:
            self._event = samples.add("step", self._event)
        if samples.unread:
            samples.read()
        is_on = samples.is_on = self._is_sampled(self._steps)
        is_timed = is_on and not self._is_starting
        self._event = (self._event or samples.now()) if is_timed else None
        is_watched = is_on or self._is_collected or is_profiling()
        self.copy, self.transform = self._spans if is_watched else _UNWATCHED

    def _is_sampled(self, step: int) -> bool:
        """Whether to time this step. That takes dozens of CUDA calls, so short steps get fewer."""
        if step < ALWAYS_SAMPLED:
            return True
        turn = step * _GOLDEN_RATIO % 1
        if turn >= _GREATEST_SHARE and step >= EARLY_STEPS:
            return False
        return turn < max((self._step + self._wait) / step / _SECONDS_FOR_A_SAMPLE, _LEAST_SHARE)

    def mark(self, phase: str) -> None:
        if self._event is not None:
            self._event = self._samples.add(phase, self._event)

    def step_began(self, delivered: bool) -> None:
        if self._event is not None:
            self.mark("reading ahead")
        Meter.step_began(self, delivered)

    def close(self) -> None:
        super().close()
        self._event = None

    def totals(self) -> dict[str, float]:
        self._samples.read()
        mean = self._samples.mean
        return super().totals() | {
            "copy_seconds": mean("copy") * self.batches,
            "transform_seconds": mean("transform", per="copy") * self.batches,  # as it may be split
            "step_seconds": mean("step") * self._steps,
            "loader_wait_seconds": (mean("late") + mean("reading ahead")) * self._waits,
            "copy_wait_seconds": mean("in transit") * self._waits,
        }
