"""Runs plans some time after they are recorded, on the calling thread and on a pool of others.

Even without a pool this is quicker than running each plan at once: the user's code for a whole
batch then runs back to back, from the CPU's caches.
"""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import numpy as np

from prefetch.limits import cores_for_this_rank
from prefetch.vision.plan import Pixels, Plan
from prefetch.vision.report import Report, Stopwatch
from prefetch.vision.run import runner
from prefetch.vision.session import Session, timed, using

_MAX_THREADS = 8  # by default, as more would mostly wait for the GIL
_MAX_WAITING_BYTES = 64 << 20  # that the sources of plans hold until those are run
_MAX_WAITING_SOURCES = 48  # each may hold a descriptor


def default_threads(workers: int) -> int:
    """A loading process's share of the cores."""
    return min(max(cores_for_this_rank() // max(workers, 1), 1), _MAX_THREADS)


class Later:
    """Stands for pixels that may not be computed yet. `np.asarray` waits for them."""

    __slots__ = ("_compute", "shape")

    def __init__(self, shape: tuple[int, ...], compute: Callable[[], Pixels]) -> None:
        self.shape, self._compute = shape, compute

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, box: tuple[slice, ...]) -> "Later":
        shape = tuple(len(range(size)[part]) for size, part in zip(self.shape, box, strict=True))
        return Later(shape, lambda: self._compute()[box])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Pixels:
        return self._compute()


class _Job:
    __slots__ = ("_error", "_jobs", "_pixels", "plan")

    def __init__(self, plan: Plan, jobs: "Jobs") -> None:
        self.plan: Plan | None = plan
        self._jobs = jobs
        self._pixels: Any = None
        self._error: Exception | None = None

    def result(self) -> Pixels:
        if self.plan is not None:
            self._jobs.finish()
            self.run()  # Ctrl-C or another thread may have taken it from the queue.
        if self._error is not None:
            raise self._error
        return self._pixels

    def run(self) -> None:
        if (plan := self.plan) is not None:
            try:
                self._pixels = runner.run(plan)
            except Exception as error:  # It is raised where the pixels are used.
                self._error = error
            self.plan = None


class Jobs:
    """One session's waiting plans. Those of one source run on one thread, which decodes it once."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)  # which holds this object
        self._threads = session.threads
        self._group: list[_Job] = []  # of the latest source, to which more views may come
        self._groups: deque[list[_Job]] = deque()
        self._waiting_bytes = self._waiting_sources = 0
        # The first image runs alone, as it tells whether the cache makes reading files needless.
        self._limit = 1
        self._helpers: list[futures.Future[Report]] = []
        self._pool: futures.ThreadPoolExecutor | None = None

    def add(self, plan: Plan) -> Later:
        source = plan.source
        if self._group and (first := self._group[0].plan) and first.source is source:
            if not isinstance(source, np.ndarray):
                source.has_views = True
        else:
            if self._group:
                self._groups.append(self._group)
                self._group = []
                self._call_helper()
            if self._waiting_bytes > _MAX_WAITING_BYTES or self._waiting_sources >= self._limit:
                self.finish()
            self._waiting_bytes += getattr(source, "held_bytes", source.nbytes)
            self._waiting_sources += 1
        self._group.append(job := _Job(plan, self))
        return Later((len(plan.mode), plan.size[1], plan.size[0]), job.result)

    def finish(self) -> None:
        """Run all that waits, and wait for the threads that help."""
        group, self._group = self._group, []
        if group:
            self._groups.append(group)
        self._waiting_bytes = self._waiting_sources = 0
        self._limit = _MAX_WAITING_SOURCES
        self._work()
        helpers, self._helpers = self._helpers, []
        for helper in helpers:
            with timed(""), suppress(ReferenceError):  # A helper's own times stand for this wait.
                self._session.report.add(helper.result())

    def close(self) -> None:
        """Stop the pool's threads, once they have run what waits. Later plans start new ones."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown()

    def _work(self) -> None:
        with suppress(IndexError):  # Another thread took the last group.
            while self._groups:
                for job in self._groups.popleft():
                    job.run()

    def _call_helper(self) -> None:
        if sum(not helper.done() for helper in self._helpers) >= self._threads - 1:
            return
        with _forking, suppress(RuntimeError):  # No thread can start, so the caller does it all.
            if self._pool is None:
                self._pool = futures.ThreadPoolExecutor(self._threads - 1, "prefetch-images")
                _with_pools.add(self)
            self._helpers.append(self._pool.submit(self._help, self._session.stopwatch is not None))

    def _help(self, is_timed: bool) -> Report:
        session = Session(stopwatch=Stopwatch(rest="") if is_timed else None)
        with using(session):
            self._work()
        if session.stopwatch is not None:
            session.report.seconds = session.stopwatch.stop()
        return session.report


_with_pools: "weakref.WeakSet[Jobs]" = weakref.WeakSet()
_forking = threading.RLock()


def _stop_pools() -> None:
    """A thread that is alive at a fork may hold a lock, which the child then waits for for ever."""
    _forking.acquire()
    for jobs in list(_with_pools):
        jobs.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stop_pools, after_in_parent=_forking.release, after_in_child=_forking.release
    )
