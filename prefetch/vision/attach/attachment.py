"""Attaches the image code to a loader. `optimize` and `enable` both do so through this."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from prefetch.source import handover
from prefetch.vision import kernels, patches
from prefetch.vision.attach.collate import ImageCollate, Receiver
from prefetch.vision.cache import Cache, open_cache
from prefetch.vision.context import use_in_process
from prefetch.vision.floats.obstacles import NOTHING_FOUND
from prefetch.vision.options import Options
from prefetch.vision.patching import Function, Patch, libraries, patched
from prefetch.vision.plan.jobs import default_threads
from prefetch.vision.read.unreadable import spare_indices
from prefetch.vision.report import IMAGE_BATCHES, PathState, Totals
from prefetch.vision.session import Session

_NEVER_MET = {
    "decode": "no image is decoded by a reader that it knows",
    "resize": "no image is resized by a step that it knows",
    "kernels": "no image goes through an operation that has one",
    "normalization": NOTHING_FOUND,
    "cache": "nothing is decoded from files or bytes",
    "read_ahead": "no image file is opened by a reader that it knows",
}
_NOTHING_TO_SHARE = "the dataset's own code needs each image at once, or does all the work"


def patches_for(session: Session) -> tuple[Patch, ...]:
    return patches.NORMALIZATION if session.strict else patches.ALL


@dataclass
class WorkerInit:
    """The `worker_init_fn`: runs the user's own, then patches the worker's libraries."""

    user_init_fn: Callable[[int], None] | None
    session: Session

    def __call__(self, worker: int) -> None:
        if self.user_init_fn is not None:
            self.user_init_fn(worker)
        use_in_process(self.session)
        libraries.install(patches_for(self.session))
        handover.at_next_move(self._undo)

    def _undo(self) -> None:
        use_in_process(None)
        libraries.release()
        self.session.close()


class Attachment:
    """One loader's cache and totals, and the sessions in which its samples are loaded.

    Attributes:
        strict: Only normalization moves, and an obstacle to that is an error.
        checks_cache: Whether to warn at the end of an epoch, should the cache have had no effect.
    """

    # The latest user of each temporary cache, which keeps that cache until the process ends.
    _temporary_caches: ClassVar[dict[str, Cache]] = {}

    def __init__(self, options: Options, *, strict: bool = False, times_steps: bool = True) -> None:
        self.options, self.strict, self._times_steps = options, strict, times_steps
        self.cache = open_cache(options.cache, options.cache_size)
        if self.cache is not None and options.cache is True:
            self._temporary_caches[self.cache.store.root] = self.cache
        self.totals = Totals(self.cache, skip_unreadable=options.skip_unreadable)
        self.checks_cache = self.cache is not None
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._threads: int | None = None
        self._is_closed = False

    @property
    def has_images(self) -> bool:
        """Whether a batch for the loop has had any."""
        return self.totals.has_counted(IMAGE_BATCHES)

    def attach(self, loader: Any, collate_fn: Function, receiver: Receiver) -> dict[str, Any]:
        """The attributes that `loader` must start with, if it is to collate by `collate_fn`."""
        self._is_closed = False
        if self.cache is not None:
            self.cache.attach()
        is_batched = getattr(loader, "batch_sampler", None) is not None
        collate = ImageCollate(collate_fn, self.totals.address, is_batched, receiver)
        if not loader.num_workers:
            return {"collate_fn": collate}
        if self.totals.state_of("kernels") is not None:
            kernels.prepare_fork()  # Forked workers then need not each load them.
        session = self.new_session(loader.num_workers)
        session.spare_indices = spare_indices(loader, self.options.skip_unreadable)
        return {"collate_fn": collate, "worker_init_fn": WorkerInit(loader.worker_init_fn, session)}

    def new_session(self, workers: int) -> Session:
        options = self.options
        self._threads = 1 if self.strict else options.threads or default_threads(workers)
        session = Session(
            options.fidelity,
            self.cache,
            self.strict,
            self._threads,
            options.skip_unreadable,
            self.totals.unreadable_list,
            address=self.totals.address,
            times_steps=self._times_steps,
            has_images=self.has_images,
        )
        self._sessions.add(session)
        return session

    def load(self, read: Callable[[], Any], session: Session) -> Any:
        """The result of `read`, which runs the user's code for a batch in this process."""
        while not session.in_use.acquire(blocking=False):  # by another iterator's thread
            session = replace(session, threads=1, overlaps=False)
        has_news = True
        try:
            with patched(patches_for(session), session):
                return read()
        except StopIteration:  # An empty epoch, as after a resume, says nothing of the pipeline.
            has_news = self.totals.has_reports
            raise
        finally:
            if self._is_closed:  # A reading thread has outlasted `close`.
                session.close()
            report = session.report.take()
            session.in_use.release()
            if has_news:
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

    def paths(self, why_not_attached: str | None = None) -> dict[str, PathState]:
        paths = {}
        for name in ("normalization",) if self.strict else _NEVER_MET:
            unmet = _NEVER_MET[name] if self.totals.has_reports else "not started"
            paths[name] = self.totals.state_of(name) or PathState.off(why_not_attached or unmet)
        if self.strict:
            return paths
        if self.cache is None:
            paths["cache"] = PathState.off("cache=True is not given")
        if self._threads is None:
            paths["threads"] = PathState.off(why_not_attached or "not started")
        elif self._threads > 1:
            state = self.totals.state_of("threads") or PathState.off(_NOTHING_TO_SHARE)
            paths["threads"] = state._replace(how=f"{self._threads} in each loading process")
        elif self.options.threads:
            paths["threads"] = PathState.off("threads=1")
        else:
            paths["threads"] = PathState.off("no loading process has a second core to itself")
        return paths
