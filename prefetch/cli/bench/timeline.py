"""Records when batches were read, copied and computed on, over a few steps of one row."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset, get_worker_info

from prefetch.cli.bench.rows import Loop
from prefetch.cli.display import Document
from prefetch.cli.timing import running, warm_up_batches
from prefetch.cli.workload import Workload
from prefetch.device import device_module
from prefetch.source import traits
from prefetch.stats.timer import now

STEPS = 6
_LATER_STEPS = 3  # not shown, but their batches are read and copied during those that are
_READS_KEPT = 64


def record(work: Workload, loop: Loop) -> Document:
    """Intervals in seconds from the first step's start. `read` has a list for each worker."""
    loader, settings = work.source.loader, {}
    if traits.is_indexed(loader) and loader.batch_sampler is not None:
        settings["dataset"] = _TimedReads(loader.dataset, work.source.workers)
    warm_up = warm_up_batches(work.source.workers, work.source.prefetch_factor)
    with running(loop.start(**settings)) as batches:
        work.step(next(batches))
        clock = _Clock(work.device)
        for _ in range(warm_up + STEPS + _LATER_STEPS):
            with clock.interval("wait"), _TimedCopies(clock):
                batch = next(batches)
            with clock.interval("compute"):
                work.step(batch)
        lanes = clock.read()
    waits, steps = (lanes[name][:-_LATER_STEPS][-STEPS:] for name in ("wait", "compute"))
    begin, end = steps[0][0], steps[-1][1]

    def visible(intervals: list[list[float]]) -> list[list[float]]:
        return [[a - begin, b - begin] for a, b in intervals if b >= begin and a <= end]

    reads = settings["dataset"].intervals.tolist() if settings else []
    return {
        "read": [visible(sorted(worker)) for worker in reads],
        "copy": visible(lanes["copy"]),
        "wait": visible(waits[1:]),
        "compute": visible(steps),
    }


class _Clock:
    """Intervals of the current stream, from events that are read afterwards in the host's time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lanes: dict[str, list[tuple[Any, Any]]] = {"copy": [], "wait": [], "compute": []}
        device_module(device).synchronize()
        self._origin, self._origin_seconds = now(self.device), perf_counter()

    @contextmanager
    def interval(self, lane: str) -> Iterator[None]:
        start = now(self.device)
        yield
        self._lanes[lane].append((start, now(self.device)))

    def read(self) -> dict[str, list[list[float]]]:
        device_module(self.device).synchronize()
        return {
            lane: [[self._seconds(mark) for mark in interval] for interval in intervals]
            for lane, intervals in self._lanes.items()
        }

    def _seconds(self, mark: Any) -> float:
        if isinstance(mark, float):
            return mark
        return self._origin_seconds + float(self._origin.elapsed_time(mark)) / 1000


class _TimedCopies(TorchFunctionMode):
    """Times each copy to the device on its own stream, with no hook in the loader."""

    def __init__(self, clock: _Clock) -> None:
        super().__init__()
        self._clock = clock

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        device = self._clock.device
        is_move = func is Tensor.to and len(args) > 1 and isinstance(args[1], torch.device)
        if is_move and args[1] == device != args[0].device:
            with self._clock.interval("copy"):
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _Samples(list[Any]):
    """A list that can have a finalizer."""


class _TimedReads(Dataset[Any]):
    """Wraps a dataset, and times each batch until its samples are dropped after collation."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset = dataset
        self._count = 0  # each worker has its own
        shape = (max(workers, 1), _READS_KEPT, 2)
        self.intervals = torch.full(shape, -torch.inf, dtype=torch.float64).share_memory_()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: list[Any]) -> Any:
        start = perf_counter()  # one clock for all processes
        together = getattr(self._dataset, "__getitems__", None)
        samples = together(indices) if together else [self._dataset[index] for index in indices]
        if type(samples) is list:
            samples = _Samples(samples)
            weakref.finalize(samples, self._note, start)
        else:
            self._note(start)
        return samples

    def _note(self, start: float) -> None:
        worker = get_worker_info()
        ring = self.intervals.numpy()[worker.id if worker else 0]
        ring[self._count % _READS_KEPT] = start, perf_counter()
        self._count += 1
