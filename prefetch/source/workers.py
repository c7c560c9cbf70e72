"""A started loader, which stops its worker processes when it is dropped."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from prefetch import dataloader_private
from prefetch.extension import Extension
from prefetch.source import forkserver, traits
from prefetch.source.backlog import IteratorFeed
from prefetch.source.feeds import Feed, WorkerFeed
from prefetch.source.sampling import SamplerProxy
from prefetch.source.worker_rngs import WorkerRngs
from prefetch.source.worker_state import WorkerStates
from prefetch.transport.buffers import SharedBuffers
from prefetch.transport.collate import SharedCollate

# In a forked child, the parent's iterators. Freeing one would tell the parent's workers to stop.
inherited: list[Any] = []


class Workers:
    """Owns a started loader's worker processes, which stop when this object dies.

    Whichever thread reads from it holds it, so the workers are never stopped under a read.
    """

    def __init__(self, loader: Any, extension: Extension, *, is_private: bool = False) -> None:
        self.loader = loader
        self.extension = extension
        self.is_private = is_private
        self.batches: Iterator[Any] = iter(())
        self.feed = Feed(self.batches.__next__)
        self.sampler_proxy: SamplerProxy | None = None
        self.rngs: WorkerRngs | None = None
        self.shared: SharedBuffers | None = None
        self.collate: SharedCollate | None = None
        self.keeps_layout = False
        self.process = os.getpid()
        self.timeout: float = 0
        # The persistent workers of the user's own object are for that object to keep.
        self.owns_workers = traits.is_stock(loader) and (
            is_private or not traits.is_persistent(loader)
        )

    def start_epoch(self, saved_rngs: WorkerStates) -> None:
        if self.rngs is not None:
            self.rngs.begin_epoch(dataloader_private.persistent_iterator(self.loader), saved_rngs)
        with forkserver.preloading() if self.is_private else nullcontext():
            previous, self.batches = self.batches, self.extension.start(self.loader)
        self.feed = self._new_feed()
        if self.batches is previous or not traits.has_workers(self.loader):
            return
        self.timeout = self.loader.timeout if traits.is_stock(self.loader) else 0
        # The GC would close these queues first, and stopping would take 5 s for each worker.
        weakref.finalize(self, id, dataloader_private.index_queues(self.batches)).atexit = False

    def _new_feed(self) -> Feed:
        loader, batches = self.loader, self.batches
        read = partial(next if self.extension.is_identity else self.extension.read, batches)
        if traits.is_one_shot(loader):
            return IteratorFeed(read, loader)
        is_stock = traits.is_stock(loader) and traits.is_from_torch(type(batches))
        if is_stock and dataloader_private.WorkerTasks.applies_to(batches):
            return WorkerFeed(read, dataloader_private.WorkerTasks(batches))
        return Feed(read)

    def tasks_outstanding(self) -> Any:
        """A count that changes whenever a worker delivers, which restarts torch's `timeout`."""
        return dataloader_private.tasks_outstanding(self.batches)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # modules may be gone, and multiprocessing has ended the workers
            return
        if os.getpid() != self.process:
            inherited.append((self.loader, self.batches))
            return
        self.feed.close()
        if self.owns_workers:
            # Now, since a traceback can keep the iterator alive for long.
            dataloader_private.shut_down_workers(self.batches)
            is_kept = dataloader_private.persistent_iterator(self.loader) is self.batches
            if is_kept and traits.is_persistent(self.loader):
                dataloader_private.set_persistent_iterator(self.loader, None)
        if self.rngs is not None:
            self.rngs.unshare()
        if self.collate is not None:
            self.collate.release()
