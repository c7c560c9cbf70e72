"""The private copy of a DataLoader that runs in its place, so that the user's is not changed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from prefetch import dataloader_private
from prefetch.source import handover, persistence, traits


def private_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Copy a loader that passes `traits.can_copy`, with its settings but not its workers.

    The copy has torch's or torchdata's own class, so no `__del__` or `__copy__` of a subclass runs.
    """
    base = traits.stock_class(loader)
    private = object.__new__(base)
    # By `getattr`, as a subclass may compute a setting in a property.
    settings = {name: getattr(loader, name) for name in vars(loader)}
    settings |= {name: getattr(loader, name) for name in _READ_BY_TORCH}
    if getattr(type(loader), _CHECK) is not getattr(base, _CHECK):  # to silence its warning
        settings[_CHECK] = getattr(loader, _CHECK)
    vars(private).update(settings, _is_private_copy=True)
    dataloader_private.set_persistent_iterator(private, None)
    return private


@contextmanager
def successor_of(loader: DataLoader[Any]) -> Iterator[DataLoader[Any]]:
    """A private copy for the block to set up. It then gets the loader's running workers, if any."""
    private = private_copy(loader)
    if traits.is_torchdata_loader(private):
        _move_state(loader, private)
    if (running := persistence.running_iterator(loader)) is not None:
        handover.match(private, running)
    yield private
    if running is not None:
        persistence.move(loader, to=private)


def is_private(loader: Any) -> bool:
    return "_is_private_copy" in getattr(loader, "__dict__", ())


_READ_BY_TORCH = (
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "generator", "collate_fn"),
    *("num_workers", "worker_init_fn", "prefetch_factor", "persistent_workers", "in_order"),
    *("timeout", "pin_memory"),
)
_CHECK = "check_worker_number_rationality"


class Bookmark(persistence.StandIn):
    """Stands in for the iterator of a `StatefulDataLoader` while a private copy runs.

    The user's own object then answers `state_dict()` for the last batch yielded.
    """

    def __init__(self, get_state: Callable[[], Any] = dict) -> None:
        self.get_state = get_state

    def state_dict(self) -> Any:
        state = self.get_state()
        if isinstance(state, Exception):
            raise state
        return copy.deepcopy(state)


def loaded_state(loader: Any) -> Any:
    """The state that a `StatefulDataLoader` was given and has not started from yet, or None."""
    return loader.next_iter_state if traits.is_torchdata_loader(loader) else None


def starts_anew(loader: Any) -> bool:
    """Whether it is a `StatefulDataLoader` whose next epoch goes on from no position."""
    has_begun = dataloader_private.has_unread_iterator(loader)
    return traits.is_torchdata_loader(loader) and loaded_state(loader) is None and not has_begun


def set_loaded_state(loader: Any, state: Any) -> None:
    dataloader_private.set_persistent_iterator(loader, None)
    loader.next_iter_state = state


def _move_state(loader: Any, private: Any) -> None:
    """Have the copy of a `StatefulDataLoader` start where that would have started."""
    if dataloader_private.has_unread_iterator(loader):
        iterator = dataloader_private.persistent_iterator(loader)
        private.next_iter_state = iterator.state_dict()
        dataloader_private.shut_down_workers(iterator)
    loader.next_iter_state = None
    dataloader_private.forget_unread_iterator(loader)
    dataloader_private.forget_unread_iterator(private)
