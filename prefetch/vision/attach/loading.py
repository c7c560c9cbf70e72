"""What runs where samples are loaded: in a worker, or on the reading thread if there is none."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from prefetch.torch_private import FETCHES
from prefetch.vision import patches, patching
from prefetch.vision.context import active, current, note_off, timed, use_in_process
from prefetch.vision.floats import collate
from prefetch.vision.floats.collate import count_in, finish
from prefetch.vision.patching import Route
from prefetch.vision.report import STREAMED_BATCHES, Delivery, Stopwatch
from prefetch.vision.session import Session

_TIMED_EVERY = 8  # batches


def routes(session: Session) -> tuple[Route, ...]:
    return (*patches.routes(strict=session.strict), *_FETCH_ROUTES)


@dataclass
class StartWorker:
    """The `worker_init_fn`: runs the user's own, then patches the worker's libraries."""

    user_init_fn: Callable[[int], None] | None
    session: Session

    def __call__(self, worker: int) -> None:
        if self.user_init_fn is not None:
            self.user_init_fn(worker)
        use_in_process(self.session)
        patching.install(routes(self.session))


@dataclass
class Collate:
    """Runs the user's `collate_fn`, and makes raw images of the lazy ones that it returns.

    Attributes:
        address: Of the `Totals` that a worker's report goes to.
        is_last: No more of the user's code works on the batch.
    """

    __wrapped__: Callable[[Any], Any]
    address: str
    is_batched: bool
    is_last: bool = True

    def __call__(self, samples: Any) -> Any:
        session = active.session
        if session is None:
            return self.__wrapped__(samples)
        with timed("collation"):
            count = len(samples) if self.is_batched else count_in(samples)
            batch = finish(self.__wrapped__(samples), session, count, is_last=self.is_last)
        session.report.stop_timing(count)
        if get_worker_info() is None:
            return batch
        return Delivery(self.address, session.report.take(), batch)


def end_batch(session: Session) -> None:
    """Compute what is still lazy, once a batch has been loaded or has failed."""
    try:
        collate.end_batch(session)
    finally:
        session.images.end_batch()


def _fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Wrap torch's fetch of one batch, to time it, read ahead, and compute what stays lazy."""
    session = current()
    if session.is_fetching:  # a DataLoader inside the dataset
        return original(fetcher, indices)
    patching.catch_up(routes(session))  # the dataset may have imported a library since
    # Counted on the fetcher, which is new in each epoch, also in a persistent worker.
    number = next(vars(fetcher).setdefault("prefetch_batches", itertools.count()))
    if number == 0:
        session.files.begin_epoch()
    if number % _TIMED_EVERY == 0:
        session.report.stopwatch = Stopwatch(rest="dataset")
    collate.begin_batch(session, fetcher.dataset)
    session.is_fetching = True
    try:
        if session.strict:
            return original(fetcher, indices)
        if isinstance(fetcher.dataset, IterableDataset):
            note_off("read_ahead", "an iterable dataset has no indices")
            session.report.counts[STREAMED_BATCHES] += 1
            return original(fetcher, indices)
        return _fetch_by_index(original, fetcher, indices, session)
    finally:
        session.is_fetching, session.report.stopwatch = False, None
        end_batch(session)


def _fetch_by_index(
    original: Callable[..., Any], fetcher: Any, indices: Any, session: Session
) -> Any:
    listed = indices if fetcher.auto_collation else [indices]
    # A batch sampler may yield an iterator, which only the fetcher may use up.
    known = listed if type(listed) in (list, tuple, range, np.ndarray, Tensor) else ()
    if (dataset := session.files.begin_batch(fetcher.dataset, known)) is not fetcher.dataset:
        fetcher = copy.copy(fetcher)
        fetcher.dataset = dataset
    return original(fetcher, indices)


_FETCH_ROUTES = tuple(Route(*place, _fetch) for place in FETCHES)
