"""Keeps persistent workers with their DataLoader, as torch does, from one wrapper to the next."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from prefetch import torch_private
from prefetch.extension import Extension
from prefetch.source import traits
from prefetch.source.workers import Workers
from prefetch.transport.buffers import SharedBuffers

_KEPT = "_prefetch_kept"  # on the loader's iterator, or on what stands in for it


@dataclass(eq=False)
class Kept:
    """What outlasts an epoch. Wrappers with equal `settings` share it, if the workers persist.

    The DataLoader then holds it, so nothing in it may refer to that.

    Attributes:
        epochs, unread_iterators, last_reader: All that may be using the workers.
    """

    settings: str
    extension: Extension
    workers: Workers | None = None
    buffers: SharedBuffers | None = None
    epochs: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    unread_iterators: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    last_reader: Any = None
    wrapped: weakref.ref[Any] | None = None


class _StandIn(torch_private.IteratorStandIn):
    def close(self) -> None:
        getattr(self, _KEPT).workers = None


def kept_by(wrapped: Any) -> Kept | None:
    """What an earlier wrapper of this very object has left with its DataLoader."""
    kept: Kept | None = getattr(_iterator_of(wrapped), _KEPT, None)
    return kept if kept and kept.wrapped and kept.wrapped() is wrapped else None


def keep(wrapped: Any, kept: Kept) -> None:
    """Leave it where the DataLoader keeps its own workers, so that it goes when those would."""
    if (iterator := _iterator_of(wrapped)) is None:
        iterator = _StandIn()
        torch_private.set_persistent_iterator(traits.data_loader_in(wrapped), iterator)
    vars(iterator)[_KEPT], kept.wrapped = kept, weakref.ref(wrapped)


def release(wrapped: Any, kept: Kept) -> None:
    if kept_by(wrapped) is not kept:
        return
    if type(iterator := _iterator_of(wrapped)) is _StandIn:
        torch_private.set_persistent_iterator(traits.data_loader_in(wrapped), None)
    else:
        vars(iterator)[_KEPT] = None  # It stays marked, or the next wrapper would repeat its draws.


def own_iterator(loader: Any) -> Any:
    """The one that a DataLoader has started itself, unless a wrapper has taken over from it."""
    iterator = _iterator_of(loader)
    return None if hasattr(iterator, _KEPT) else iterator


def _iterator_of(wrapped: Any) -> Any:
    return torch_private.persistent_iterator(traits.data_loader_in(wrapped))
