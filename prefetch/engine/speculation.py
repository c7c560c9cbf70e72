"""Reading ahead of a DataLoader without workers, whose dataset may share state with the loop."""

from typing import Any

import torch

from prefetch.engine.reader import Item, Reader
from prefetch.source import traits
from prefetch.source.generators import DEVICE, DatasetGenerators, Generators
from prefetch.source.sampling import RecordingIterator
from prefetch.source.watch import Watch

_DATA = "data"


class Sharing:
    """What a loader's dataset, and its loop, have been seen to change: RNGs by name, and data."""

    def __init__(self, loader: Any, device: torch.device, *, has_transform: bool) -> None:
        self.loader, self.device, self.has_transform = loader, device, has_transform
        self.by_source: set[str] = set()
        self.by_loop = {DEVICE}  # as dropout does. Setting that RNG back would stall cuDNN

    @property
    def forbids_reading_ahead(self) -> bool:
        return _DATA in self.by_source or not self.by_loop.isdisjoint(self.by_source | {_DATA})


class SpeculativeReader(Reader):
    """Reads ahead on the loop's thread, and reads that batch anew if the step has made it stale.

    What a read has drawn is taken back until its batch is due. The batch is stale if the loop has
    meanwhile drawn from the same RNG, or written to the dataset. Reading ahead then stops for good,
    as it does for a dataset that writes to itself, since such a read cannot be taken back. A file
    of the batch that may have changed makes it stale too, and stops it only for the epoch.
    """

    def __init__(self, *work: Any, sharing: Sharing, indices: RecordingIterator) -> None:
        super().__init__(*work)
        self._sharing, self._indices, loader = sharing, indices, sharing.loader
        self._generators = Generators(loader, sharing.device)
        self._datasets = DatasetGenerators(loader, ())
        self._watch: Watch | None = None
        self._states: dict[str, Any] = {}  # as last seen
        self._taken_back: dict[str, Any] = {}  # the states after the read ahead
        self._batch_sizes: list[Any] = []  # at that read
        self._is_ahead = self._may_read_ahead = False
        self._files: list[Any] | None = []  # that read's, as it ended. None ends reading ahead

    def get(self) -> Item:
        sharing = self._sharing
        if self._is_ahead or self._has_stopped:  # ahead, it only has to be finished
            return self._read()
        if self._watch is None:
            # The first read tells nothing, as the sampler draws in it, and datasets open files.
            item = self._read()
            self._watch = Watch(sharing.loader.dataset, sharing.loader.collate_fn)
            self._datasets = DatasetGenerators(sharing.loader, self._watch.rngs)
            self._changes()
            return item
        sharing.by_loop |= self._changes()
        item = self._read()
        sharing.by_source |= self._changes()
        self._may_read_ahead = True
        return item

    def get_if_ready(self) -> Item | None:
        if self._sharing.has_transform and self._may_read_ahead and not self._has_stopped:
            self._sharing.by_loop |= self._changes()  # or its draws would be taken back too
        if not self._may_read_ahead or self._has_stopped:
            return None
        before, self._batch_sizes = self._states, self._current_batch_sizes()
        item = super().get_if_ready()
        self._is_ahead = item is not None or self._unfinished is not None
        self._sharing.by_source |= (changed := self._changes())
        self._taken_back = {name: self._states[name] for name in changed - {DEVICE, _DATA}}
        self._set({name: before[name] for name in self._taken_back})
        self._files = self._current_files()
        return item

    def deliver(self, item: Item) -> bool:
        if self._is_ahead:
            taken_back, self._taken_back, self._is_ahead = self._taken_back, {}, False
            if self._batch_sizes != self._current_batch_sizes():
                raise RuntimeError(
                    "The sampler's batch_size changed after its next batch had been read ahead. "
                    "Pass depth=0, or change it between epochs."
                )
            self._sharing.by_loop |= (changed := self._changes())
            if self._files != self._current_files():
                self._files = None
            if self._files is None or not changed.isdisjoint({*taken_back, _DATA}):
                self._indices.repeat()
                return False
            self._set(taken_back)
        return super().deliver(item)

    @property
    def _has_stopped(self) -> bool:
        return self._files is None or self._sharing.forbids_reading_ahead

    def _current_files(self) -> list[Any] | None:
        if self._watch is None or self._watch.folder is None:
            return []
        entry, is_batched = self._indices.last, self._sharing.loader.batch_sampler is not None
        return self._watch.folder.evidence(entry if is_batched else [entry])

    def _current_batch_sizes(self) -> list[Any]:
        return [getattr(one, "batch_size", None) for one in traits.samplers(self._sharing.loader)]

    def _changes(self) -> set[str]:
        """The names of what has changed since the last call."""
        before, now = self._states, self._generators.get() | self._datasets.get()
        self._states = now
        drawn = set() if now == before else {name for name in before if now[name] != before[name]}
        return drawn | {_DATA} if self._watch and self._watch.has_changed() else drawn

    def _set(self, states: dict[str, Any]) -> None:
        if states:
            self._generators.set(states)
            self._datasets.set(states)
            self._states = self._states | states
