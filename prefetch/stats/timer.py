"""Timing a region on any device."""

from collections import deque
from time import perf_counter
from typing import Any, Self

import torch

from prefetch.device import DeviceLike, device_module, has_streams, resolve_device, selected


def now(device: torch.device) -> Any:
    """A timing event on the current stream, or without streams, the host's seconds."""
    module = device_module(device)
    if not has_streams(device):
        module.synchronize()  # MPS queues its work too
        return perf_counter()
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    return event


class Timer:
    """`with timer:` adds the device's time for the region to `timer.seconds`.

    On a device with streams the region is that of the current stream, and only reading `seconds`
    waits for it.
    """

    def __init__(self, device: DeviceLike = None) -> None:
        self.device = resolve_device(device)
        self._seconds = 0.0
        self._start: Any = None
        self._nesting = 0
        self._unread: deque[tuple[Any, Any]] = deque()

    def __enter__(self) -> Self:
        if not self._nesting:
            self._start = now(self.device)
        self._nesting += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._nesting -= 1
        if self._nesting:
            return
        if has_streams(self.device):
            self._unread.append((self._start, now(self.device)))
            with selected(self.device):
                self._read(wait=False)
        else:
            self._seconds += now(self.device) - self._start

    @property
    def seconds(self) -> float:
        if self._unread:
            with selected(self.device):
                self._read(wait=True)
        return self._seconds

    def _read(self, *, wait: bool) -> None:
        while self._unread and (wait or all(event.query() for event in self._unread[0])):
            start, end = self._unread.popleft()
            if wait:
                start.synchronize()
                end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
