"""The wrapper round torch's fetch of one batch, in a worker or on the thread that reads."""

import copy
import itertools
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from prefetch.vision.context import count, current, note_off
from prefetch.vision.patching import Function, libraries
from prefetch.vision.report import STREAMED_BATCHES, Stopwatch

_TIMED_EVERY = 16  # batches


def fetch(original: Function, fetcher: Any, indices: Any) -> Any:
    """Load a batch, with its files read ahead, and then compute whatever has stayed lazy."""
    session = current()
    if session.is_fetching:  # a DataLoader inside the dataset
        return original(fetcher, indices)
    libraries.catch_up()  # The dataset may have imported one since.
    # Counted on the fetcher, which is new in each epoch, also in a persistent worker.
    number = next(vars(fetcher).setdefault("prefetch_batches", itertools.count()))
    if number == 0:
        session.begin_epoch()
    dataset, tensors = fetcher.dataset, session.tensors
    is_stream = isinstance(dataset, IterableDataset)
    tensors.begin_batch(dataset, fetcher.collate_fn)
    tensors.late_copies.clear()  # those of a batch that has failed
    # What a stream holds are the samples of later batches, as in a shuffle buffer. And a strict
    # session would refuse a kept tensor as floats, when the dataset returns it again.
    tensors.realizes_kept = not (session.strict or is_stream)
    session.is_fetching = True
    try:
        if session.times_steps and number % _TIMED_EVERY == 0:
            session.report.stopwatch = Stopwatch(rest="dataset")
            session.timer.start()
        if is_stream:
            note_off("read_ahead", "an iterable dataset has no indices")
            count(STREAMED_BATCHES)
        elif not session.strict:
            fetcher = _reading_ahead(fetcher, indices)
        return original(fetcher, indices)
    finally:
        session.is_fetching, session.report.stopwatch = False, None
        session.end_batch()


def _reading_ahead(fetcher: Any, indices: Any) -> Any:
    listed = indices if fetcher.auto_collation else [indices]
    # A batch sampler may yield an iterator, which only the fetcher may use up.
    known = listed if type(listed) in (list, tuple, range, np.ndarray, Tensor) else ()
    if (dataset := current().files.begin_batch(fetcher.dataset, known)) is not fetcher.dataset:
        fetcher = copy.copy(fetcher)
        fetcher.dataset = dataset
    return fetcher
