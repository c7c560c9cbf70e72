"""Runs plans some time after they are recorded, on the calling thread and on a pool of others.

Even without a pool this is quicker than running each plan at once: the user's code for a whole
batch then runs back to back, from the CPU's caches.
"""

from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from prefetch.limits import cores_for_this_rank
from prefetch.vision.context import active, timed, using
from prefetch.vision.plan import Crop, Flip, Pixels, Plan, runner
from prefetch.vision.report import UNREPORTED, Report, Stopwatch

if TYPE_CHECKING:
    from prefetch.vision.session import Session

# What a report notes of an image, by the thread that has computed it.
ON_POOL, ON_LOADING_THREAD = (
    ("threads", True, ""),
    ("threads", False, "the loading thread does the work"),
)

_MAX_THREADS = 8  # by default, as more would mostly wait for the GIL
_LEAST_PIXELS_FOR_A_THREAD = 384 * 384  # of a result
_MAX_QUEUED_BYTES = 64 << 20  # that the sources of plans hold until those are run


def default_threads(workers: int) -> int:
    """A loading process's share of the cores."""
    return min(max(cores_for_this_rank() // max(workers, 1), 1), _MAX_THREADS)


class PendingPixels:
    """Stands for pixels that may not be computed yet. `np.asarray` waits for them."""

    shape: tuple[int, ...]

    def __getitem__(self, box: tuple[slice, ...]) -> "PendingPixels":
        return _Part(self, box)

    def queue(self) -> "PendingPixels":
        """Let the pool compute them, as no more operations are expected. Returns a stand-in."""
        return self

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        raise NotImplementedError


class _Part(PendingPixels):
    def __init__(self, whole: PendingPixels, box: tuple[slice, ...]) -> None:
        self._whole, self._box = whole, box
        sides = zip(whole.shape, box, strict=True)
        self.shape = tuple(len(range(side)[part]) for side, part in sides)

    def queue(self) -> PendingPixels:
        self._whole = self._whole.queue()
        return self

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        return np.asarray(self._whole)[self._box]


class PlannedPixels(PendingPixels):
    """The pixels of a uint8 tensor, to whose plan crops and other operations may yet be added."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.shape = plan, (len(plan.mode), plan.size[1], plan.size[0])
        self._result: Pixels | PendingPixels | None = None

    def __getitem__(self, box: tuple[slice, ...]) -> PendingPixels:
        channels, rows, columns = map(range.__getitem__, map(range, self.shape), box)
        is_dense = rows and columns and abs(rows.step) == abs(columns.step) == 1
        if channels != range(self.shape[0]) or not is_dense:
            return _Part(self, box)
        (top, bottom), (left, right) = (
            sorted((rows[0], rows[-1])),
            sorted((columns[0], columns[-1])),
        )
        plan = self.plan
        if (len(rows), len(columns)) != self.shape[1:]:
            plan = plan.then(Crop((left, top, right + 1, bottom + 1)))
        if columns.step < 0 or rows.step < 0:
            plan = plan.then(Flip(columns.step < 0, rows.step < 0, False))
        return PlannedPixels(plan)

    def queue(self) -> PendingPixels:
        if self._result is None and active.session is not None:
            self._result = active.session.images.jobs.add(self.plan)
        return self._result if isinstance(self._result, PendingPixels) else self

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        if self._result is None:
            self.plan.want()
            self._result = runner.run(self.plan)
        pixels = self._result = np.asarray(self._result)
        self.plan = Plan(pixels, self.plan.size, self.plan.mode)  # It frees the source.
        return pixels


class _Job(PendingPixels):
    _outcome: Pixels | Exception

    def __init__(self, plan: Plan, jobs: "Jobs") -> None:
        self.plan: Plan | None = plan
        self.shape = len(plan.mode), plan.size[1], plan.size[0]
        self._jobs = jobs

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        if self.plan is not None:
            self._jobs.finish()
            self.run()  # Ctrl-C or another thread may have taken it from the queue.
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def run(self) -> None:
        if (plan := self.plan) is not None:
            try:
                self._outcome = runner.run(plan)
            except Exception as error:  # It is raised where the pixels are used.
                self._outcome = error
            self.plan = None


class Jobs:
    """One session's waiting plans. Those of one source run on one thread, which decodes it once.

    It needs no lock for a dataset's own threads: a plan that a race drops or takes twice is run
    where its pixels are used, and always gives the same ones.
    """

    def __init__(self, session: "Session") -> None:
        self._report = session.report
        self._threads, self._is_timed = session.threads, False
        self._latest: list[_Job] = []  # of the latest source, to which more views may come
        self._queue: deque[list[_Job]] = deque()
        self._queued_bytes = 0  # since the last `finish`
        self._is_first = session.cache is not None
        self._helpers: list[Future[Report]] = []
        self._pool = session.pool

    def add(self, plan: Plan) -> PendingPixels:
        plan.want()
        source, latest = plan.source, self._latest
        first = latest[0].plan if latest else None
        if latest and not (first and first.source is source):
            if first and self._threads > 1 and _is_worth_a_thread(first):
                self.start()
            self._enqueue()
            if self._is_first or self._queued_bytes > _MAX_QUEUED_BYTES:
                # The first image tells whether the cache makes reading the files needless.
                self._is_first = False
                self.finish()
        self._is_timed = self._report.stopwatch is not None
        self._latest.append(job := _Job(plan, self))
        return job

    def start(self) -> None:
        """Hand all that waits to the pool, if there is one."""
        self._enqueue()
        has_room = sum(not helper.done() for helper in self._helpers) < self._threads - 1
        if self._queue and has_room and (helper := self._pool.submit(self._work, ON_POOL)):
            self._helpers.append(helper)

    def finish(self) -> None:
        """Run all that waits, together with the pool."""
        self._enqueue()
        self._queued_bytes = 0
        if not self._queue and not self._helpers:
            return
        with timed(UNREPORTED):  # Each thread's own report has this time, by operation.
            reports = [self._work(ON_LOADING_THREAD)]
            helpers, self._helpers = self._helpers, []
            reports += (helper.result() for helper in helpers)
        for report in reports:
            self._report.add(report)

    def _enqueue(self) -> None:
        group, self._latest = self._latest, []
        if group and (plan := group[0].plan):
            self._queue.append(group)
            source = plan.source
            self._queued_bytes += (
                source.nbytes if isinstance(source, np.ndarray) else source.held_bytes
            )

    def _work(self, path: tuple[str, bool, str]) -> Report:
        """Empty the queue. Each thread reports on its own, as a stopwatch serves only one."""
        report = Report(stopwatch=Stopwatch(rest=UNREPORTED) if self._is_timed else None)
        with using(None, report), suppress(IndexError):  # Another thread took the last group.
            while self._queue:
                for job in self._queue.popleft():
                    job.run()
                report.paths[path] += 1
        report.stop_timing()
        return report


def _is_worth_a_thread(plan: Plan) -> bool:
    """Whether it has long calls without the GIL. Short ones lose more by passing the GIL around."""
    if not isinstance(plan.source, np.ndarray) and not plan.source.is_cached:
        return True
    return max(plan.source.nbytes // 8, plan.size[0] * plan.size[1]) >= _LEAST_PIXELS_FOR_A_THREAD


def queued(pixels: Pixels | PendingPixels) -> Pixels | PendingPixels:
    return pixels if isinstance(pixels, np.ndarray) else pixels.queue()
