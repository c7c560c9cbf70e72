"""Opens and reads a batch's files concurrently, where storage is slow.

What a thread reads stays in the system's page cache, and the dataset gets the open file. So the
values never depend on a guess.
"""

import ctypes
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import perf_counter
from typing import Any

from prefetch.vision.cache.origin import EncodedFile, FilePath
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import note_off, note_on
from prefetch.vision.pool import Pool
from prefetch.vision.read.guessing import Guesser, Rule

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
_MAX_FILES_PER_SAMPLE = 8
_MAX_FAILURES = 16  # searches for a rule, and rules, that come to nothing in one epoch

# Linux's `getrusage`. The module `resource` will not do, as a project may have one of that name.
# Through `PyDLL` the call keeps the GIL, a wait for which would count as sleep.
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
_RUSAGE_THREAD, _USAGE_FIELDS, _VOLUNTARY_SWITCHES = 1, 18, 16


class ReadAhead:
    """Reads a batch's likely files on threads, which end with the batch. One for each session."""

    def __init__(self, policy: CachePolicy | None) -> None:
        self._policy = policy
        self._is_slow = False
        self._probes: list[bool] | None = None  # whether each was slow, until they give a verdict
        self._rules: list[Rule] = []
        self._until_probe = 0  # samples
        self._has_descriptors: bool | None = None  # to spare, once this batch has asked
        self._thread: int | None = None  # that is loading a batch
        self._pool = Pool(_THREADS, "prefetch-files")
        self._forget_batch()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._guesser: Guesser | None = None  # the dataset may have made new lists
        self._made: Counter[Rule] = Counter()  # guesses, and those that the dataset asked for
        self._used: Counter[Rule] = Counter()
        self._failures = 0

    def begin_batch(self, dataset: Any, indices: Sequence[Any]) -> None:
        self._dataset, self._indices, self._thread = dataset, indices, threading.get_ident()
        if self._until_probe <= 0 and self._probes is None:
            self._probes, self._until_probe = [], _PROBED_EVERY
        self._until_probe -= max(len(indices), 1)

    def take(self, path: FilePath) -> EncodedFile | None:
        """The file at `path` as it is now, if a thread or a probe has been there."""
        if self._thread != threading.get_ident():
            return None
        if self._probes is not None:
            return self._probe(os.fsdecode(path), self._probes)
        if not self._is_slow:
            note_off("read_ahead", QUICK)
            return None
        if self._has_descriptors is None:
            self._has_descriptors = _spare_descriptors() >= _LEAST_SPARE
        if not self._has_descriptors:
            note_off("read_ahead", CROWDED)
            return None
        path = os.fsdecode(path)
        if self._guesses is None:
            self._guess()
        if path not in self._positions and not self._learn(path):
            note_off("read_ahead", MISSED)
            return None
        position = self._positions[path]
        self._asked.add(path)
        self._start(range(position, position + _AHEAD))
        near = range(position - _BEHIND, position + _AHEAD)
        for far in [each for each in self._files if self._positions[each] not in near]:
            self._files.pop(far).cancel()
        note_on("read_ahead")
        return _if_current(self._files.pop(path).result(), path) if path in self._files else None

    def end_batch(self) -> None:
        if self._guesses:
            guesses = set(self._guesses)
            self._made.update(rule for _, rule in guesses)
            self._used.update(rule for path, rule in guesses if path in self._asked)
            wrong = {rule for rule in self._rules if self._is_wrong(rule)}
            self._failures += len(wrong)
            self._rules = [rule for rule in self._rules if rule not in wrong]
        for unasked in self._files.values():
            unasked.cancel()
        self.stop()
        self._forget_batch()

    def stop(self) -> None:
        self._pool.stop()

    def _forget_batch(self) -> None:
        self._thread = self._dataset = None
        self._has_descriptors = None
        self._guesses: list[tuple[str, Rule]] | None = None  # in the order of the samples
        self._positions: dict[str, int] = {}
        self._files: dict[str, Future[EncodedFile | None]] = {}
        self._started: set[str] = set()
        self._asked: set[str] = set()

    def _is_wrong(self, rule: Rule) -> bool:
        """Whether a rule mostly misses. The path that it was learnt from is not counted."""
        return self._made[rule] > 8 and self._used[rule] - 1 < self._made[rule] / 8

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
        self._asked.add(path)
        return file

    def _fetch(self, path: str, nbytes: int) -> EncodedFile | None:
        with suppress(OSError, ValueError):  # The dataset's own call meets the error again.
            file = EncodedFile(path)
            if self._policy is None or not self._policy.expects_hit(file):
                file.preload(nbytes if file.size <= _MAX_BYTES else _START_BYTES)
            return file
        return None

    def _guess(self) -> None:
        guesser = self._guesser = self._guesser or Guesser(self._dataset)
        guesses = ((guesser.path(rule, i), rule) for i in self._indices for rule in self._rules)
        self._guesses = [(path, rule) for path, rule in guesses if path is not None]
        for position, (path, _) in reversed(list(enumerate(self._guesses))):
            self._positions[path] = position

    def _learn(self, path: str) -> bool:
        if self._failures >= _MAX_FAILURES or self._guesser is None:
            return False
        if len(self._guesses or ()) >= _MAX_FILES_PER_SAMPLE * len(self._indices):
            return False  # Each sample may suggest a new rule, which guesses for the whole batch.
        for rule in self._guesser.rules_for(path, self._indices):
            if rule not in self._rules and not self._is_wrong(rule):
                self._rules.append(rule)
                self._guess()
                return path in self._positions
        self._failures += 1
        return False

    def _start(self, positions: range) -> None:
        for path, _ in (self._guesses or ())[positions.start : positions.stop]:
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
