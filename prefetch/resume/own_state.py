"""The state of a source that has `state_dict` and `load_state_dict` itself."""

import copy
import weakref
from typing import Any

from prefetch import dataloader_private
from prefetch.source import copying, traits
from prefetch.source.workers import Workers


class StateRecorder:
    """Copies the source's state after each read, as it has moved on when that batch is yielded.

    It refers to the iterator only weakly, since a `Position` outlives its epoch's workers.
    """

    def __init__(self, loader: Any, workers: Workers, latest: Any) -> None:
        # Torchdata's loader answers for its newest iterator, which may not be this one.
        is_torchdata_loader = traits.is_torchdata_loader(loader)
        self._holder = weakref.proxy(workers.batches) if is_torchdata_loader else loader
        # Others, such as litdata's, are disturbed by a call between `iter()` and the first read.
        self.latest = copied_state(self._holder) if is_torchdata_loader else latest

    def __call__(self, batch: Any) -> Any:
        self.latest = copied_state(self._holder)
        return self.latest


def copied_state(holder: Any) -> Any:
    """A deep copy of `holder.state_dict()`, or the error that it raised."""
    try:
        return copy.deepcopy(holder.state_dict())  # it may alias what the next read changes
    except Exception as error:  # of no concern unless somebody saves
        return error.with_traceback(None)


def as_saved_by(loader: Any, recorded: Any) -> Any:
    """A recorded state, as the loader's own `state_dict()` gives it. A subclass may add to it."""
    if isinstance(recorded, Exception):
        raise recorded
    if not traits.is_torchdata_loader(loader):
        return copy.deepcopy(recorded)
    iterator = dataloader_private.persistent_iterator(loader)
    dataloader_private.set_persistent_iterator(loader, copying.Bookmark(lambda: recorded))
    try:
        return loader.state_dict()
    finally:
        dataloader_private.set_persistent_iterator(loader, iterator)


def is_unstarted(loader: Any) -> bool:
    """Whether `state_dict()` would start torchdata's workers only to save the sampler."""
    has_iterator = dataloader_private.persistent_iterator(loader) is not None
    if has_iterator or not traits.is_torchdata_loader(loader):
        return False
    is_indexed = traits.is_indexed(loader) and copying.loaded_state(loader) is None
    return is_indexed and not traits.is_stateful(loader.dataset)
