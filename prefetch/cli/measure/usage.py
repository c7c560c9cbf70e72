"""The CPU time and memory of this process and its workers. None where the system does not tell."""

import ctypes
import multiprocessing
import os
import time
from pathlib import Path

import torch

from prefetch.device import device_module, has_streams
from prefetch.torch_private import empty_pinned_cache

_PROC = Path("/proc")


def cpu_seconds() -> float | None:
    workers = multiprocessing.active_children()  # first, as it moves ended ones into `os.times`
    try:
        ticks = sum(_ticks(worker.pid) for worker in workers)
    except OSError:
        return None
    ended = os.times()
    running = ticks / os.sysconf("SC_CLK_TCK") if ticks else 0.0
    return time.process_time() + ended.children_user + ended.children_system + running


def _ticks(pid: int | None) -> int:
    fields = (_PROC / str(pid) / "stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


class PeakMemory:
    """Sampling is slow, so this is for passes whose speed is not reported."""

    INTERVAL = 0.2

    def __init__(self, device: torch.device) -> None:
        self.host_bytes: int | None = None
        self._module = device_module(device) if has_streams(device) else None
        self._due = 0.0
        self.restart()
        if device.type == "cuda":
            empty_pinned_cache()
        self._shared_before = _entry(_PROC / "meminfo", "Shmem")

    def restart(self) -> None:
        """Give back what earlier work has left in caches."""
        for name in ("empty_cache", "reset_peak_memory_stats"):
            getattr(self._module, name, lambda: None)()
        if _PROC.exists():
            getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)

    @property
    def device_bytes(self) -> int | None:
        return getattr(self._module, "max_memory_reserved", lambda: None)()

    def sample_if_due(self) -> None:
        if time.perf_counter() >= self._due:
            self.sample()

    def sample(self) -> None:
        pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
        private = [_entry(_PROC / str(pid) / "smaps_rollup", "Pss_Anon") for pid in pids]
        # A batch on its way between two processes is mapped by neither, so ask the system.
        shared = _entry(_PROC / "meminfo", "Shmem")
        if private[0] is not None and shared is not None and self._shared_before is not None:
            total = sum(filter(None, private)) + max(shared - self._shared_before, 0)
            self.host_bytes = max(self.host_bytes or 0, total)
        self._due = time.perf_counter() + self.INTERVAL


def _entry(file: Path, name: str) -> int | None:
    try:
        lines = file.read_text().splitlines()
    except OSError:
        return None
    return next(
        (1024 * int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None
    )
