"""What runs where samples are loaded: in a worker, or on the reading thread if there is none."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from prefetch.batch.fields import is_empty
from prefetch.batch.tree import Tree
from prefetch.torch_private import FETCHES
from prefetch.vision import routing, steps
from prefetch.vision.obstacles import refusal
from prefetch.vision.report import Report, Stopwatch
from prefetch.vision.routing import Route
from prefetch.vision.session import Session, current, timed, use_in_process
from prefetch.vision.tensors.collation import seal
from prefetch.vision.totals import Delivery

_TIMED_EVERY = 8  # batches

UINT8 = "uint8 to the device"


def routes(session: Session) -> tuple[Route, ...]:
    return (*steps.routes(strict=session.strict), *_FETCH_ROUTES)


@dataclass
class StartWorker:
    """The workers' `worker_init_fn`."""

    users: Callable[[int], None] | None
    session: Session

    def __call__(self, worker: int) -> None:
        if self.users is not None:
            self.users(worker)
        use_in_process(self.session)
        routing.install(routes(self.session))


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
        session = current()
        if session is None:
            return self.__wrapped__(samples)
        with timed("collation"):
            count = len(samples) if self.is_batched else _count_in(samples)
            batch = finish(self.__wrapped__(samples), session, count, is_last=self.is_last)
        if session.stopwatch is not None:
            session.report.add(Report(seconds=session.stopwatch.stop(), timed_samples=count))
            session.stopwatch = None
        if get_worker_info() is None:
            return batch
        return Delivery(self.address, take_report(session), batch)


def finish(batch: Any, session: Session, count: int | None = None, *, is_last: bool = True) -> Any:
    """Seal the batch, and note whether its normalization moves."""
    batch, raws = seal(batch)
    obstacle = session.obstacles.verdict([not raw.recipe.normalization.is_scaling for raw in raws])
    is_known = bool(session.obstacles)
    session.obstacles.clear()
    count = count or _count_in(batch)
    if obstacle is None:
        if is_last:
            session.report.paths["normalization", True, UINT8] += count
    elif session.strict and not is_empty(Tree(batch)):
        raise ValueError(refusal(obstacle))
    elif is_known:
        session.report.paths["normalization", False, obstacle] += count
    return batch


def take_report(session: Session) -> Report:
    report, session.report = session.report, Report()
    return report


def _count_in(batch: Any) -> int:
    """The samples in what a dataset yields, which may be a batch that it has made itself."""
    fields = batch.values() if isinstance(batch, dict) else batch
    if not isinstance(batch, dict | list | tuple):
        fields = (batch,)
    return next((len(f) for f in fields if isinstance(f, Tensor) and f.ndim > 3), 1) or 1


def _fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """The start of a batch."""
    session: Any = current()
    if session.is_fetching:  # a DataLoader inside the dataset
        return original(fetcher, indices)
    routing.catch_up(routes(session))  # the dataset may have imported a library since
    # Counted on the fetcher, which is new in each epoch, so that every epoch has a timed batch.
    if next(vars(fetcher).setdefault("prefetch_batches", itertools.count())) % _TIMED_EVERY == 0:
        session.stopwatch = Stopwatch(rest="reading")
    session.is_fetching = True
    try:
        return original(fetcher, indices)
    finally:
        session.is_fetching, session.stopwatch = False, None
        session.obstacles.clear()


_FETCH_ROUTES = tuple(Route(*place, _fetch) for place in FETCHES)
