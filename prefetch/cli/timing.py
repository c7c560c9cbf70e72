"""Measuring one loop: its steady speed, and the CPU time and memory of all its processes."""

import ctypes
import gc
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import psutil
import torch

from prefetch.cli.sources import Batches
from prefetch.device import device_module, has_streams
from prefetch.limits import cores
from prefetch.torch_private import empty_pinned_cache


class Timing(NamedTuple):
    batches_per_second: float
    cpu_seconds_per_batch: float


def warm_up_batches(workers: int, prefetch_factor: int | None) -> int:
    """Enough to use up what the workers had ready, and to touch each of their buffers."""
    return workers * ((prefetch_factor or 2) + 1) + 2


def time_loop(
    batches: Iterator[Any],
    step: Callable[[Any], None],
    device: torch.device,
    seconds: float,
    workers: int,
    warm_up: int,
    limit: float = math.inf,
) -> Timing:
    """Run `warm_up` steps, and then time steps for `seconds`, or until `limit` batches in all."""
    wave = max(workers, 1)  # workers deliver in waves, so time whole ones
    for _ in range(warm_up):
        step(next(batches))
    cpu_before = _cpu_seconds()
    device_module(device).synchronize()
    start, count = perf_counter(), 0
    while not count or (perf_counter() - start < seconds and warm_up + count + wave <= limit):
        for _ in range(wave):
            step(next(batches))
        count += wave
    device_module(device).synchronize()
    elapsed = perf_counter() - start
    return Timing(count / elapsed, (_cpu_seconds() - cpu_before) / count)


def _cpu_seconds() -> float:
    """The CPU time of this process and of its workers, running or ended."""
    running = 0.0
    for worker in multiprocessing.active_children():  # This also reaps the ended ones.
        with suppress(psutil.NoSuchProcess):
            times = psutil.Process(worker.pid).cpu_times()
            running += times.user + times.system
    ended = os.times()
    return process_time() + running + ended.children_user + ended.children_system


@contextmanager
def running(batches: Batches) -> Iterator[Batches]:
    """Keep the garbage collector out of a loop's timing, and the loop out of the next one's."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()  # A pass over all of torch's objects takes long.
    try:
        yield batches
    finally:
        batches.close()  # stops their threads and workers
        gc.collect()
        if not was_frozen:
            gc.unfreeze()


def threads_beside(workers: int) -> int:
    """How many threads torch can use without taking the workers' cores."""
    return min(torch.get_num_threads(), max(cores() - workers, 1))


@contextmanager
def room_for_workers(device: torch.device, workers: int) -> Iterator[None]:
    """Limit torch's threads on the CPU, where sharing cores can slow a step many times over."""
    threads = torch.get_num_threads()
    if device.type == "cpu":
        torch.set_num_threads(threads_beside(workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class PeakMemory:
    """Samples the peak memory of a loop. That is slow, so do not report the same loop's speed.

    `host_bytes` is the private memory of all processes, plus the growth of the machine's shared
    memory. It is None except on Linux.
    """

    INTERVAL = 0.2

    def __init__(self, device: torch.device) -> None:
        self.host_bytes: int | None = None
        self._module = device_module(device) if has_streams(device) else None
        self._due = 0.0
        self.restart()
        if device.type == "cuda":
            empty_pinned_cache()
        self._shared_before = psutil.virtual_memory().shared if psutil.LINUX else 0

    def restart(self) -> None:
        """Free what earlier work has left in the allocators' caches."""
        for name in ("empty_cache", "reset_peak_memory_stats"):
            getattr(self._module, name, lambda: None)()
        if psutil.LINUX:
            getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)

    @property
    def device_bytes(self) -> int | None:
        return getattr(self._module, "max_memory_reserved", lambda: None)()

    def sample_if_due(self) -> None:
        if perf_counter() >= self._due:
            self.sample()

    def sample(self) -> None:
        pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
        if private := sum(map(_private_bytes, pids)):
            # A batch on its way between two processes is mapped by neither, so ask the system.
            shared = max(psutil.virtual_memory().shared - self._shared_before, 0)
            self.host_bytes = max(self.host_bytes or 0, private + shared)
        self._due = perf_counter() + self.INTERVAL


def _private_bytes(pid: int | None) -> int:
    """A process's share of anonymous memory. psutil's `pss` would add shared memory and files."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss_Anon:"):
                return 1024 * int(line.split()[1])
    return 0
