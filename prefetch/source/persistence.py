"""Keeps persistent workers with their DataLoader, as torch does, whoever reads from them."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from prefetch import dataloader_private
from prefetch.extension import Extension
from prefetch.source import handover, traits
from prefetch.source.workers import Workers, inherited
from prefetch.transport.buffers import SharedBuffers

RESTARTED = "a newer one has restarted the source, which serves one at a time"


@dataclass(eq=False)
class Kept:
    """What outlasts an epoch. Wrappers with equal `settings` share it, if the workers persist.

    The DataLoader then holds it, so nothing in it may refer to that.

    Attributes:
        epochs, unread_iterators, last_reader: All that may be using the workers.
        workers_epoch: What the dataset was set to when the workers copied it, if that is known.
    """

    settings: str
    extension: Extension
    workers: Workers | None = None
    workers_epoch: int | None = None
    buffers: SharedBuffers | None = None
    epochs: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    unread_iterators: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    last_reader: Any = None
    last_position: weakref.ref[Any] | None = None
    wrapped: weakref.ref[Any] | None = None

    @property
    def has_unread_iterator(self) -> bool:
        return any(iterator.is_unread for iterator in self.unread_iterators)

    @property
    def is_in_use(self) -> bool:
        return self.has_unread_iterator or not all(epoch.is_closed for epoch in self.epochs)

    def close_iterators(self, because: str) -> None:
        for epoch in list(self.epochs):
            epoch.close(because)
        for iterator in list(self.unread_iterators):
            iterator.release_source()

    def wait_for_closed_reader(self) -> None:
        if self.last_reader is not None:
            self.last_reader.join()


class StandIn(dataloader_private.IteratorStandIn):
    """Takes the place of a DataLoader's iterator, while its workers load for a private copy."""

    kept: Kept | None = None

    @property
    def runner(self) -> Any:
        """The private copy."""
        kept = self.kept
        return kept and (kept.workers.loader if kept.workers else kept.extension.private_loader)

    def close(self) -> None:
        if self.kept is not None:
            self.kept.workers = None
            self.kept.extension.close()

    def restart(self, loader: DataLoader[Any]) -> None:
        if running_iterator(loader) is None:
            super().restart(loader)
        else:
            move(loader, to=loader)
            dataloader_private.restart_iterator(loader)


def kept_by(wrapped: Any) -> Kept | None:
    """What an earlier wrapper of this very object has left with its DataLoader."""
    iterator = dataloader_private.persistent_iterator(traits.data_loader_in(wrapped))
    kept = iterator.kept if isinstance(iterator, StandIn) else None
    return kept if kept and kept.wrapped and kept.wrapped() is wrapped else None


def keep(wrapped: Any, kept: Kept, stand_in: StandIn | None) -> None:
    """Leave it where the DataLoader keeps its own workers, so that it goes when those would."""
    loader = traits.data_loader_in(wrapped)
    if stand_in is None and kept_by(wrapped) is not kept and _has_workers(loader):
        return  # The two have been read side by side, and each keeps its own.
    stand_in = stand_in or StandIn()
    stand_in.kept, kept.wrapped = kept, weakref.ref(wrapped)
    _replace_iterator(loader, stand_in)


def release(wrapped: Any, kept: Kept) -> None:
    loader = traits.data_loader_in(wrapped)
    if kept_by(wrapped) is kept:
        stand_in = dataloader_private.persistent_iterator(loader)
        stand_in.kept = None
        if type(stand_in) is StandIn:  # Any other still answers for the loader's state.
            _replace_iterator(loader, None)


def running_iterator(loader: Any) -> Any:
    """The iterator of a DataLoader's persistent workers, whoever has started them.

    None if there are none, or if they are about to be read beside ours, as `zip` would do.
    """
    is_free = traits.is_persistent(loader) and _has_workers(loader) and not _is_spoken_for(loader)
    return iterator_behind(loader) if is_free else None


def iterator_behind(loader: Any) -> Any:
    """The one that a DataLoader keeps, or that runs in its place."""
    return _chain(loader)[-1]


def move(loader: DataLoader[Any], *, to: DataLoader[Any]) -> None:
    """Have the loader's running workers load for `to`, which is a private copy or itself."""
    *stand_ins, running = _chain(loader)
    holders = _stop_reading(stand_ins)
    handover.move(running, to, is_private=to is not loader, previous=holders)
    for stand_in in stand_ins:
        stand_in.close()


def drop_workers(loader: DataLoader[Any]) -> None:
    """Leave the loader's running workers to whoever else holds them."""
    if running_iterator(loader) is not None:
        _replace_iterator(loader, None)


def _has_workers(loader: Any) -> bool:
    iterator = iterator_behind(loader)
    # A shallow copy of a DataLoader has the same iterator, and may have another dataset.
    is_its_own = dataloader_private.dataset_and_collate(iterator)[0] is loader.dataset
    return is_its_own and bool(dataloader_private.running_workers(iterator))


def _is_spoken_for(loader: Any) -> bool:
    """Whether somebody holds an iterator over its persistent workers, and has yet to read it."""
    if not isinstance(dataloader_private.persistent_iterator(loader), StandIn):
        return dataloader_private.has_held_unread_iterator(loader)
    kept = dataloader_private.persistent_iterator(loader).kept
    return kept is not None and kept.has_unread_iterator


def _chain(loader: Any) -> list[Any]:
    """The stand-ins that lead to the loader's iterator, and last that, or None."""
    iterator = dataloader_private.persistent_iterator(loader)
    is_stand_in = isinstance(iterator, dataloader_private.IteratorStandIn)
    return [iterator, *_chain(iterator.runner)] if is_stand_in else [iterator]


def _stop_reading(stand_ins: list[Any]) -> list[object]:
    """End the epochs that use the workers. Returns all that holds their buffers."""
    holders: list[object] = [*stand_ins]
    for kept in filter(None, (each.kept for each in stand_ins if isinstance(each, StandIn))):
        kept.close_iterators(RESTARTED)
        kept.wait_for_closed_reader()
        holders += kept.workers, kept.buffers
    return holders


def _replace_iterator(loader: Any, iterator: Any) -> None:
    replaced = dataloader_private.persistent_iterator(loader)
    if dataloader_private.has_parents_workers(replaced):
        inherited.append(replaced)
    dataloader_private.set_persistent_iterator(loader, iterator)
