"""`optimize`'s own options, and what they make of a DataLoader."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prefetch.vision import kernels, patching
from prefetch.vision.attach import loading
from prefetch.vision.floats.obstacles import NOTHING_FOUND
from prefetch.vision.options import Options
from prefetch.vision.plan.jobs import default_threads
from prefetch.vision.report import Totals
from prefetch.vision.session import Session

_NEVER_MET = {
    "decode": "no image is decoded by a reader that it knows",
    "resize": "no image is resized by a step that it knows",
    "kernels": "no image goes through an operation that has one",
    "normalization": NOTHING_FOUND,
    "cache": "nothing is decoded from files or bytes",
    "read_ahead": "no image file is opened by a reader that it knows",
}

# The latest user of each temporary cache, which keeps that cache until the process ends.
_temporary_caches: dict[str, Any] = {}


class Setup:
    """One loader's cache and totals, and the sessions in which its samples are loaded.

    Attributes:
        cache: The image cache, or None.
        strict: Only normalization moves, and an obstacle to that is an error.
        checks_cache: Whether to warn at the end of an epoch, should the cache have had no effect.
    """

    def __init__(self, options: Options, *, strict: bool = False) -> None:
        from prefetch.vision.cache import open_cache

        self.options, self.strict = options, strict
        self.cache = open_cache(options.cache, options.cache_size)
        if self.cache is not None and options.cache is True:
            _temporary_caches[self.cache.store.root] = self.cache
        self.totals = Totals(self.cache, skip_unreadable=options.skip_unreadable)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._threads: int | None = None
        self.checks_cache = self.cache is not None
        self._is_closed = False

    def changes(
        self, loader: Any, collate_fn: Callable[[Any], Any], *, is_last: bool = True
    ) -> dict[str, Any]:
        """The attributes that `loader` must start with, if it is to collate by `collate_fn`."""
        self._is_closed = False
        if self.cache is not None:
            self.cache.attach()
        is_batched = getattr(loader, "batch_sampler", None) is not None
        changes: dict[str, Any] = {
            "collate_fn": loading.Collate(collate_fn, self.totals.address, is_batched, is_last)
        }
        if loader.num_workers:
            session = self.new_session(loader.num_workers)
            # Forked workers inherit what is imported and loaded here, and need not each do it.
            loading.routes(session)
            if self.totals.state_of("kernels") is not None:
                kernels.prepare_fork()
            changes["worker_init_fn"] = loading.StartWorker(loader.worker_init_fn, session)
        return changes

    def new_session(self, workers: int) -> Session:
        options = self.options
        self._threads = 1 if self.strict else options.threads or default_threads(workers)
        session = Session(
            options.fidelity, self.cache, self.strict, self._threads, options.skip_unreadable
        )
        session.unreadable_list = self.totals.unreadable_list
        self._sessions.add(session)
        return session

    def load(self, read: Callable[[], Any], session: Session) -> Any:
        """The result of `read`, which runs the user's code for a batch in this process."""
        while not session.in_use.acquire(blocking=False):  # by another iterator's thread
            session = replace(session, threads=1, overlaps=False)
        try:
            with patching.patched(loading.routes(session), session):
                try:
                    return read()
                finally:
                    loading.end_batch(session)
        finally:
            if self._is_closed:  # A reading thread has outlasted `close`.
                session.close()
            report = session.report.take()
            session.in_use.release()
            self.totals.add(report)

    def end_epoch(self) -> None:
        self.totals.end_epoch()
        if self.checks_cache and self.totals.has_reports:
            self.checks_cache = False
            if self.totals.state_of("cache") is None:
                warnings.warn(
                    f"cache={self.options.cache!r} has no effect on a loader in which "
                    f"{_NEVER_MET['cache']}. Read the images with Pillow, OpenCV or "
                    "torchvision.io, or leave the cache out.",
                    stacklevel=2,
                )

    def close(self) -> None:
        """Stop the threads that have loaded in this process."""
        self._is_closed = True
        for session in list(self._sessions):
            session.close()

    def paths(self, why_not_set_up: str | None = None) -> dict[str, str]:
        paths = {}
        for name in ("normalization",) if self.strict else _NEVER_MET:
            unmet = _NEVER_MET[name] if self.totals.has_reports else "not started"
            paths[name] = self.totals.state_of(name) or f"off: {why_not_set_up or unmet}"
        if self.strict:
            return paths
        if self.cache is None:
            paths["cache"] = "off: cache=True is not given"
        if self._threads is None:
            paths["threads"] = f"off: {why_not_set_up or 'not started'}"
        elif self._threads > 1:
            paths["threads"] = f"on: {self._threads} in each loading process"
        elif self.options.threads:
            paths["threads"] = "off: threads=1"
        else:
            paths["threads"] = "off: no loading process has a second core to itself"
        return paths
