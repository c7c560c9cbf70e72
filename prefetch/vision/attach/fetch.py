"""The wrapper round torch's fetch of one batch, in a worker or on the thread that reads."""

import copy
import itertools
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from prefetch.vision.context import count, current, note_off
from prefetch.vision.floats.collate import copy_all
from prefetch.vision.floats.tensor import COMPILED
from prefetch.vision.patching import Function, libraries
from prefetch.vision.report import DATASET, STREAMED_BATCHES, Stopwatch
from prefetch.vision.session import Session

_TIMED_EVERY = 16  # batches


def fetch(original: Function, fetcher: Any, indices: Any) -> Any:
    """Load a batch, with its files read ahead, and then compute whatever has stayed lazy."""
    session = current()
    if session.is_fetching:  # a DataLoader inside the dataset
        return original(fetcher, indices)
    if copies := session.tensors.late_copies:  # A resume may load twice, and keep the first.
        session.tensors.late_copies = []
        copy_all(copies)
    libraries.catch_up()  # The dataset may have imported one since.
    # Counted on the fetcher, which is new in each epoch, also in a persistent worker.
    number = next(vars(fetcher).setdefault("prefetch_batches", itertools.count()))
    if number == 0:
        session.begin_epoch()
    dataset, tensors = fetcher.dataset, session.tensors
    is_stream = isinstance(dataset, IterableDataset)
    tensors.begin_batch(dataset, fetcher.collate_fn)
    # What a stream holds are the samples of later batches, as in a shuffle buffer. And a strict
    # session would refuse a kept tensor as floats, when the dataset returns it again.
    tensors.realizes_kept = not (session.strict or is_stream)
    session.is_fetching, began = True, perf_counter()
    try:
        if session.times_steps and number % _TIMED_EVERY < 2:
            _start_timing(session, is_profiled=number % _TIMED_EVERY == 1)
        if is_stream:
            note_off("read_ahead", "an iterable dataset has no indices")
            count(STREAMED_BATCHES)
        elif not session.strict:
            fetcher = _reading_ahead(fetcher, indices)
        return original(fetcher, indices)
    finally:
        session.is_fetching, session.report.stopwatch = False, None
        session.end_batch()
        session.profiler.earn(perf_counter() - began)


def _start_timing(session: Session, *, is_profiled: bool) -> None:
    # `torch.compile` would try to compile the profiler.
    if not is_profiled or (session.profiler.is_due and session.tensors.observer != COMPILED):
        session.report.stopwatch = Stopwatch(rest=DATASET)
        session.timer.start()
        if is_profiled:
            session.profiler.start(session.report.stopwatch)


def _reading_ahead(fetcher: Any, indices: Any) -> Any:
    listed = indices if fetcher.auto_collation else [indices]
    # A batch sampler may yield an iterator, which only the fetcher may use up.
    known = listed if type(listed) in (list, tuple, range, np.ndarray, Tensor) else ()
    if (dataset := current().files.begin_batch(fetcher.dataset, known)) is not fetcher.dataset:
        fetcher = copy.copy(fetcher)
        fetcher.dataset = dataset
    return fetcher
