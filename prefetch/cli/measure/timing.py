"""The steady speed of one loop, start-up apart."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from prefetch.cli import machine
from prefetch.cli.data.sources import Batches
from prefetch.cli.measure import usage


class OutOfTime(BaseException):
    """Like an interrupt, this is no fault of the loop that it ends."""


@dataclass(frozen=True)
class Timing:
    batches_per_second: float
    cpu_seconds_per_batch: float | None


def warm_up_batches(workers: int, prefetch_factor: int = 2) -> int:
    """Enough to use up what the workers had ready, and to touch each of their buffers."""
    return workers * (prefetch_factor + 1) + 2


def time_loop(
    batches: Iterator[Any],
    step: Callable[[Any], None],
    device: torch.device,
    *,
    seconds: float,
    workers: int,
    warm_up: int,
    deadline: float = math.inf,
    limit: float = math.inf,
) -> Timing:
    """Stops early rather than take more than `limit` batches. Raises OutOfTime at `deadline`."""
    wave = max(workers, 1)  # workers deliver in waves, so time whole ones

    def advance(count: int) -> int:
        for _ in range(count):
            step(next(batches))
            if perf_counter() > deadline:
                raise OutOfTime
        return count

    advance(warm_up)
    cpu_before = usage.cpu_seconds()
    machine.synchronize(device)
    start, count = perf_counter(), 0
    while not count or (perf_counter() - start < seconds and warm_up + count + wave <= limit):
        count += advance(wave)
    machine.synchronize(device)
    elapsed, cpu_after = perf_counter() - start, usage.cpu_seconds()
    cpu = None if cpu_before is None or cpu_after is None else (cpu_after - cpu_before) / count
    return Timing(count / elapsed, cpu)


@contextmanager
def running(batches: Batches) -> Iterator[Batches]:
    """Leaves no thread or worker of this loop to slow the next one."""
    try:
        yield batches
    finally:
        batches.close()
        gc.collect()


def threads_beside(workers: int) -> int:
    return min(torch.get_num_threads(), max(machine.cores() - workers, 1))


@contextmanager
def room_for_workers(device: torch.device, workers: int) -> Iterator[None]:
    """A step on the CPU whose threads fight the workers for cores can be many times slower."""
    threads = torch.get_num_threads()
    if device.type == "cpu":
        torch.set_num_threads(threads_beside(workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def short_collections() -> Iterator[None]:
    """A pass of the collector over all that torch has imported would spoil a round."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
