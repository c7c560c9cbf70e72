"""Decodes a batch's likely files on idle cores, for a dataset that wants all the pixels at once.

A result is handed over only for the very bytes that it was decoded from, and the same recipe. So
the values never depend on a guess.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from prefetch.vision import formats
from prefetch.vision.context import active, note_off, timed, using
from prefetch.vision.plan import Box, Pixels
from prefetch.vision.plan.jobs import ON_LOADING_THREAD, ON_POOL
from prefetch.vision.pool import Pool
from prefetch.vision.read.ahead import MISSED, ReadAhead
from prefetch.vision.read.forecast import Forecast
from prefetch.vision.read.guessing import Rule
from prefetch.vision.report import Report

MAX_HELD_BYTES = 128 << 20  # of the files that are decoded ahead, and their pixels
WASTEFUL = "what was decoded ahead was not asked for"

_RECENT_PATHS = 8  # of which one may be the bytes' file, as a sample can open several
_USUAL_GROWTH = 10  # from a file to its pixels, until one has been decoded
_WASTE_TO_STOP = 8  # files decoded in vain, beyond those that were used


class Task(NamedTuple):
    """A way to decode whole files. `recipe` names all that its result depends on."""

    recipe: str
    decode: Callable[[bytes], np.ndarray | None]


class _Outcome(NamedTuple):
    recipe: str
    data: bytes
    pixels: np.ndarray
    report: Report


class DecodeAhead:
    """Gives each guessed file the task that the last one of its rule had. One for each session."""

    def __init__(self, forecast: Forecast, files: ReadAhead, pool: Pool) -> None:
        self._forecast, self._files, self._pool = forecast, files, pool
        self._futures: dict[str, tuple[Task, Future[_Outcome | None]]] = {}
        self._started: set[str] = set()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._tasks: dict[Rule, Task] = {}
        self._largest = self._waste = 0

    def take(self, data: bytes, task: Task) -> np.ndarray | None:
        """What the task makes of a file's content, if that was decoded ahead. It starts on more."""
        if self._waste > _WASTE_TO_STOP or (position := self._locate(data)) is None:
            note_off("threads", WASTEFUL if self._waste > _WASTE_TO_STOP else MISSED)
            return None
        path, rule = self._forecast.guesses[position]
        self._tasks[rule] = task
        self._largest = self._largest or _USUAL_GROWTH * max(len(data), 1)
        self._started.add(path)
        _, future = self._futures.pop(path, (None, None))
        is_underway = future is not None and not future.cancel()
        self._look_ahead(position)
        if future is not None and is_underway:
            with timed("decoding"):
                outcome = self._wait_for(future)
            if outcome is not None and (outcome.recipe, outcome.data) == (task.recipe, data):
                self._waste = max(self._waste - 1, 0)
                active.report.add(outcome.report)
                return outcome.pixels
            self._waste += 1
        active.report.paths[ON_LOADING_THREAD] += 1
        return None

    def end_batch(self) -> None:
        for path in list(self._futures):
            self._drop(path)
        self._started.clear()

    def _locate(self, data: bytes) -> int | None:
        """The position of the file that these bytes probably come from."""
        if self._forecast.thread == threading.get_ident():
            for path in reversed(self._forecast.asked[-_RECENT_PATHS:]):
                with suppress(OSError, ValueError):
                    if os.path.getsize(path) == len(data):
                        return self._forecast.locate(path)
        return None

    def _look_ahead(self, position: int) -> None:
        forecast = self._forecast
        for path in [p for p in self._futures if forecast.positions[p] < position - _RECENT_PATHS]:
            self._drop(path)
        room = min(2 * self._pool.threads + 2, MAX_HELD_BYTES // self._largest)
        for path, rule in forecast.guesses[position + 1 :]:
            if len(self._futures) >= room:
                break
            if path not in self._started and (task := self._tasks.get(rule)):
                self._started.add(path)
                if future := self._pool.submit(self._decode, path, task, True):
                    self._futures[path] = task, future

    def _wait_for(self, future: Future[_Outcome | None]) -> _Outcome | None:
        """Meanwhile, this thread decodes the files that no other has started on."""
        for path, (task, other) in list(self._futures.items()):
            if not future.done() and other.cancel():
                done: Future[_Outcome | None] = Future()
                done.set_result(self._decode(path, task, False))
                self._futures[path] = task, done
        return future.result()

    def _drop(self, path: str) -> None:
        self._waste += not self._futures.pop(path)[1].cancel()

    def _decode(self, path: str, task: Task, is_on_pool: bool) -> _Outcome | None:
        # The dataset's own call meets any error again.
        with using(None, report := Report()), suppress(Exception):
            file = self._files.peek(path)
            if (
                file.size < MAX_HELD_BYTES
                and (pixels := task.decode(data := file.peek())) is not None
            ):
                self._largest = max(self._largest, len(data) + pixels.nbytes)
                report.paths[ON_POOL if is_on_pool else ON_LOADING_THREAD] += 1
                return _Outcome(task.recipe, data, pixels, report)
        return None


class AheadDecoder:
    """Wraps a `formats.Decoder`, for the case that the dataset's own code wants most pixels."""

    def __init__(self, decoder: formats.Decoder) -> None:
        self.data, self.size, self.mode = decoder.data, decoder.size, decoder.mode
        self.can_reduce, self._decoder = decoder.can_reduce, decoder

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        (left, top, right, bottom), (width, height) = box, self.size
        is_most = scale == 1 and 2 * (right - left) * (bottom - top) >= width * height
        ahead = active.session and active.session.files.decoding  # A queued plan has no session.
        if is_most and ahead and (pixels := ahead.take(self.data, _WHOLE)) is not None:
            return pixels, (0, 0, width, height)
        return self._decoder.decode(box, scale)


def _refuse() -> NoReturn:
    raise formats.Unsupported("irregular data, which each library treats in its own way")


def _decode_whole(data: bytes) -> Any:
    decoder = formats.check(data, _refuse)
    return decoder.decode((0, 0, *decoder.size), 1)[0]


_WHOLE = Task("our decoders", _decode_whole)
