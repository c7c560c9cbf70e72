"""Opens and reads a batch's files concurrently, where storage is slow.

What a thread reads stays in the system's page cache, and the dataset gets the open file. So the
values never depend on a guess.
"""

import ctypes
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from time import perf_counter

from prefetch.vision.cache.origin import EncodedFile, FilePath
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import note_off, note_on
from prefetch.vision.pool import Pool
from prefetch.vision.read.forecast import Forecast

SLOW_SECONDS = 0.0005  # to open a file and read its start
QUICK, MISSED = "files are read quickly", "their paths cannot be guessed from the indices"
CROWDED = "few file descriptors are to spare"

_THREADS = 16
_AHEAD, _BEHIND = 48, 16  # files around the latest one asked for. Each holds a descriptor.
_LEAST_SPARE = 2 * (_AHEAD + _BEHIND)  # descriptors, so that the dataset keeps half
_START_BYTES = 256 << 10  # what a probe reads
_MAX_BYTES = 16 << 20  # Of a larger file, such as a video or a volume, a sample may read little.
_PROBED_EVERY = 128  # samples
_SLOW_TO_START, _QUICK_TO_STOP = 3, 8  # probes. A slow one or two may be the scheduler's doing.

# Linux's `getrusage`. The module `resource` will not do, as a project may have one of that name.
# Through `PyDLL` the call keeps the GIL, a wait for which would count as sleep.
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
_RUSAGE_THREAD, _USAGE_FIELDS, _VOLUNTARY_SWITCHES = 1, 18, 16


class ReadAhead:
    """Reads a batch's likely files on threads, which end with the batch. One for each session."""

    _has_descriptors: bool | None  # to spare, once this batch has asked

    def __init__(self, forecast: Forecast, policy: CachePolicy | None) -> None:
        self._forecast, self._policy = forecast, policy
        self._is_slow = False
        self._probes: list[bool] | None = None  # whether each was slow, until they give a verdict
        self._until_probe = 0  # samples
        self._pool = Pool(_THREADS, "prefetch-files")
        self._forget_batch()

    def begin_batch(self, samples: int) -> None:
        if self._until_probe <= 0 and self._probes is None:
            self._probes, self._until_probe = [], _PROBED_EVERY
        self._until_probe -= max(samples, 1)

    def take(self, path: FilePath) -> EncodedFile | None:
        """The file at `path` as it is now, if a thread or a probe has been there."""
        forecast = self._forecast
        if forecast.thread != threading.get_ident():
            return None
        forecast.asked.append(path := os.fsdecode(path))
        if self._probes is not None:
            return self._probe(path, self._probes)
        if not self._is_slow:
            note_off("read_ahead", QUICK)
            return None
        if self._has_descriptors is None:
            self._has_descriptors = _spare_descriptors() >= _LEAST_SPARE
        if not self._has_descriptors:
            note_off("read_ahead", CROWDED)
            return None
        if (position := forecast.locate(path)) is None:
            note_off("read_ahead", MISSED)
            return None
        for guess, _ in forecast.guesses[position : position + _AHEAD]:
            self._start(guess)
        near = range(position - _BEHIND, position + _AHEAD)
        for far in [each for each in self._files if forecast.positions[each] not in near]:
            self._files.pop(far).cancel()
        note_on("read_ahead")
        return _if_current(self._files.pop(path).result(), path) if path in self._files else None

    def peek(self, path: str) -> EncodedFile:
        """The file as a thread has opened it, or else as it is now. Any thread may call this."""
        future = self._files.get(path)
        return (future and future.result()) or EncodedFile(path)

    def end_batch(self) -> None:
        for unasked in self._files.values():
            unasked.cancel()
        self.stop()
        self._forget_batch()

    def stop(self) -> None:
        self._pool.stop()

    def _forget_batch(self) -> None:
        self._has_descriptors = None
        self._files: dict[str, Future[EncodedFile | None]] = {}
        self._started: set[str] = set()

    def _probe(self, path: str, probes: list[bool]) -> EncodedFile | None:
        """Time one file. A read that never slept was only kept from a core, however late it is."""
        sleeps, start = _sleeps(), perf_counter()
        file = self._fetch(path, _START_BYTES)
        is_late = perf_counter() - start > SLOW_SECONDS
        is_slow = is_late and (not sleeps or _sleeps() > sleeps)
        # A quick hit says nothing of the files that a full cache has no room for.
        is_cache_full = self._policy is not None and self._policy.cache.was_full
        if is_slow or not (is_cache_full and file is not None and not file.is_open):
            probes.append(is_slow)
        slow, quick = probes.count(True), probes.count(False)
        if slow >= (1 if self._is_slow else _SLOW_TO_START):
            self._is_slow, self._probes = True, None
        elif quick >= (_QUICK_TO_STOP if self._is_slow else 2 + slow):
            self._is_slow, self._probes = False, None
            note_off("read_ahead", QUICK)
        self._started.add(path)
        return file

    def _fetch(self, path: str, nbytes: int) -> EncodedFile | None:
        with suppress(OSError, ValueError):  # The dataset's own call meets the error again.
            file = EncodedFile(path)
            if self._policy is None or not self._policy.expects_hit(file):
                file.preload(nbytes if file.size <= _MAX_BYTES else _START_BYTES)
            return file
        return None

    def _start(self, path: str) -> None:
        if path not in self._started:
            self._started.add(path)
            if future := self._pool.submit(self._fetch, path, _MAX_BYTES):
                self._files[path] = future


def _if_current(file: EncodedFile | None, path: str) -> EncodedFile | None:
    """`file`, if `path` still leads to it unchanged. A relative path may now lead elsewhere."""
    return file if file is not None and file.is_unchanged(path) else None


def _spare_descriptors() -> int:
    """How many more files this process may open."""
    if not hasattr(os, "sysconf"):  # Windows allows thousands.
        return sys.maxsize
    with suppress(OSError):
        return os.sysconf("SC_OPEN_MAX") - len(os.listdir("/dev/fd"))
    return 0


def _sleeps() -> int:
    """How often this thread has waited for something other than a core. 0 if that is unknown."""
    usage = (ctypes.c_long * _USAGE_FIELDS)()
    if _libc is not None:
        _libc.getrusage(_RUSAGE_THREAD, usage)
    return int(usage[_VOLUNTARY_SWITCHES])
