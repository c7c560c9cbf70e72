"""What a loader keeps from one epoch to the next."""

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from prefetch.batch.fields import Fields
from prefetch.buffers import BufferPool
from prefetch.device import rank_and_world_size
from prefetch.engine.epoch import Epoch
from prefetch.engine.randomness import SeededTransform
from prefetch.engine.speculation import Sharing
from prefetch.extension import Step
from prefetch.forking import protect_forked_children
from prefetch.resume import compatibility, format, saving
from prefetch.resume.progress import Progress
from prefetch.source import traits
from prefetch.source.opening import Source
from prefetch.source.persistence import RESTARTED
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.summary import Stats
from prefetch.transfer.stream import COPIES_IN_FLIGHT

_LOADED = "a state was loaded. Iterate over the loader again"


@dataclass(eq=False)
class Engine:
    """Owns a loader's source, pinned pool, progress and statistics. The loop's thread calls it.

    A `LoaderIterator` builds each epoch from these. The engine refers to iterators and epochs only
    weakly, so that dropping an iterator stops its workers.

    Attributes:
        unread_iterators: Those that have opened the source, and have not been read yet.
        one_shot_epoch: The epoch of a source that cannot be read again, such as a generator. It
            is kept, so that the next iterator goes on counting its batches.
    """

    source: Source
    device: torch.device
    fields: Fields
    steps: Sequence[Step]
    transform: SeededTransform | None
    fast_paths: FastPaths
    depth: int
    background: bool | None

    def __post_init__(self) -> None:
        self.pinned = BufferPool(self.depth + COPIES_IN_FLIGHT, pinned=True)
        has_transform = self.transform is not None
        needs_seeds = self.transform is not None and self.transform.seed is None
        self.progress = Progress(
            self.source.loader, has_transform=has_transform, needs_seeds=needs_seeds
        )
        self.sharing = Sharing(self.source.loader, self.device, has_transform=has_transform)
        self.fast_paths.depth, self.fast_paths.has_transform = self.depth, has_transform
        self.stats = Stats(self.fast_paths)
        self.unread_iterators = self.source.kept.unread_iterators
        self.one_shot_epoch: Epoch | None = None
        self._epochs: weakref.WeakSet[Epoch] = self.source.kept.epochs
        self._checks_sharding = True
        protect_forked_children()

    def prepare_to_open(self) -> None:
        """Stop or wait for the earlier epochs that another `iter()` of the source would disturb."""
        self._warn_once_if_unsharded()
        independent = traits.has_independent_iterators(self.source.loader)
        if independent is False:
            self._stop_reading(RESTARTED)
        elif independent is None and all(epoch.is_closed for epoch in self._epochs):
            self.source.kept.wait_for_closed_reader()

    def add_epoch(self, epoch: Epoch) -> None:
        """Track an epoch that has started, so that `close` and later epochs can stop it."""
        self._epochs.add(epoch)
        self.source.kept.last_reader = epoch.reader
        self.one_shot_epoch = epoch if traits.is_one_shot(self.source.loader) else None

    def state_dict(self, *, without_last: int = 0) -> dict[str, Any]:
        """The position after the last batch yielded, or `without_last` batches before that."""
        saved = saving.save(self.progress, self.source, without_last=without_last)
        return format.encode(saved, rank_and_world_size()[0])

    def load_state_dict(self, state: Any, *, strict: bool) -> None:
        saved = format.decode(state, rank_and_world_size()[0])
        compatibility.check(saved, self.source.loader, strict)
        self._stop_reading(_LOADED)
        self.source.stop_workers()
        saving.load(self.progress, saved, strict)

    def close(self) -> None:
        self._close_iterators("its loader was closed. Iterate over the loader again")
        self.source.close()
        self.pinned.clear()

    # For frameworks, which shard, count epochs and keep states in their own ways.

    def assume_sharded(self) -> None:
        self._checks_sharding = False

    @property
    def next_epoch(self) -> int:
        """The number of the epoch that starts next. Setting it tells no sampler."""
        return self.progress.next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.progress.next_epoch, self.progress.follows_framework = epoch, True

    def leave_saved_epoch(self) -> None:
        """Go on with the epoch after the loaded one, without exhausting that one's sampler."""
        saved = self.progress.pending
        if saved is not None and saved.batches:
            saved.was_open = False
            saved.next_epoch = self.next_epoch = saved.epoch + 1

    def source_state(self) -> Any:
        """A stateful source's own state, after the last batch yielded."""
        return saving.source_state(self.progress)

    def load_source_state(self, state: Any) -> None:
        self._stop_reading(_LOADED)
        self.progress.current = None
        self.source.loader.load_state_dict(state)

    def _close_iterators(self, because: str) -> None:
        self.source.kept.close_iterators(because)
        self.one_shot_epoch = None

    def _stop_reading(self, because: str) -> None:
        self._close_iterators(because)
        self.source.kept.wait_for_closed_reader()

    def _warn_once_if_unsharded(self) -> None:
        is_due, self._checks_sharding = self._checks_sharding, False
        if is_due and rank_and_world_size()[1] > 1 and traits.is_unsharded(self.source.loader):
            warnings.warn(
                "This DataLoader is not sharded, so every rank reads all the data. Give it "
                "sampler=DistributedSampler(dataset), unless each rank has its own dataset.",
                stacklevel=5,
            )
