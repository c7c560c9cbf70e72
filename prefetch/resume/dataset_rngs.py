"""Reads and restores the RNGs that a dataset or a `collate_fn` keeps itself."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.resume.rng_search import MOST_RNGS, RngSearch, first_members, names_in, own_methods
from prefetch.source import traits
from prefetch.source.generators import Generators, is_rng
from prefetch.transport.message import Message

_ROOTS = "dataset", "collate_fn", "modules"  # at which a path starts. They are in the saved format


class DatasetRngs:
    """Gets and sets the RNGs of the `dataset` and `collate_fn` that `loader` has.

    A stream's `epoch` counts as one, as it may seed the shuffle.

    Attributes:
        awaited: The states of those that the dataset has yet to make, as with its first sample.
        is_mid_epoch: Whether the saved run has loaded a batch of this epoch here, and this has not.
        are_too_many: Whether `get` has left some out.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.awaited: dict[Path, Any] = {}
        self.is_mid_epoch = self.are_too_many = False
        self._search: RngSearch | None = None

    def get(self, *, is_quick: bool = False) -> dict[Path, Any]:
        """The RNGs themselves. A quick call reuses the last search, unless one may be new."""
        search = self._search
        if not is_quick or search is None or search.is_outdated():
            search = RngSearch(self._starts())
        self._search = search if is_quick else None
        self.are_too_many = len(search.paths) > MOST_RNGS
        return self.awaited | (self._read(search.paths[:MOST_RNGS]) if search.paths else {})

    def set(self, values: Mapping[Path, Any]) -> None:
        """Set those that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
        existing = self._read(values)
        for path, value in values.items():
            if path in existing:
                attributes.assign(self._starts(), path, value)
                self.awaited.pop(path, None)
            elif self._can_load_twice:
                self.awaited[path] = value

    def forget_last_epochs(self) -> None:
        """Await no RNG under an attribute that a method such as `set_epoch` may have reset."""
        methods = own_methods(self._loader.dataset.__class__)
        names = {name for each in methods if "epoch" in each.__name__ for name in names_in(each)}
        for path in [path for path in self.awaited if path[0] == "dataset" and path[1] in names]:
            del self.awaited[path]

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        """Load a batch. If that sets up RNGs as the saved run had done, set them, and load again.

        A dataset may make an RNG once, or seed it whenever it notices a new epoch. It shows the
        latter by noting the epoch, and the saved run has then done so only if `is_mid_epoch`.
        """
        is_mid_epoch, self.is_mid_epoch = self.is_mid_epoch and self._can_load_twice, False
        while self.awaited or is_mid_epoch:
            for path in self._read(self.awaited):  # These have been seeded for a later epoch.
                del self.awaited[path]
            rngs = self.get(is_quick=True)
            shared, own, epochs = Generators().get(), pickle.dumps(rngs), self._epochs(rngs)
            try:
                batch = load(indices)
            except Exception:
                if not self._must_repeat(rngs, epochs, is_mid_epoch):
                    raise
            else:
                if not self._must_repeat(rngs, epochs, is_mid_epoch):
                    return batch
                if type(batch) is Message:
                    batch.discard()
                del batch
            is_mid_epoch = False
            self.set(pickle.loads(own))
            Generators().set(shared)
        return load(indices)

    @property
    def _can_load_twice(self) -> bool:
        """Not a stream, or a dataset that saves a state of its own, as either would move on."""
        dataset = self._loader.dataset
        return not (isinstance(dataset, IterableDataset) or traits.is_stateful(dataset))

    def _must_repeat(self, rngs: Iterable[Path], epochs: object, is_mid_epoch: bool) -> bool:
        return bool(self._read(self.awaited)) if self._epochs(rngs) == epochs else is_mid_epoch

    def _epochs(self, rngs: Iterable[Path]) -> dict[Path, int]:
        """The numbers in which the dataset and the owners of these RNGs may note an epoch."""
        found: dict[Path, Any] = {}
        starts = self._starts()
        for path in {owner for rng in rngs for owner in (("dataset",), rng[:-1])}:
            with suppress(LookupError, AttributeError, ValueError):
                members = first_members(attributes.look_up(starts, path))
                found |= {(*path, name): value for name, value in members}
        names = *(path[-1] for path in found), *dir(type(starts["dataset"]))
        if not any("epoch" in str(name).lower() for name in names):
            return {}
        # A dataset that sets itself up once for each process notes which one it is in.
        return {path: n for path, n in found.items() if type(n) is int and n != os.getpid()}

    def _read(self, paths: Iterable[Path]) -> dict[Path, Any]:
        values, starts = {}, self._starts()
        for path in paths:
            with suppress(LookupError, AttributeError, ValueError):
                value = attributes.look_up(starts, path)
                if is_rng(value) or (path[-1] == "epoch" and type(value) is int):
                    values[path] = value
        return values

    def _starts(self) -> dict[str, Any]:
        owners = self._loader.dataset, self._loader.collate_fn, sys.modules
        return dict(zip(_ROOTS, owners, strict=True))


def part_of(snapshot: Mapping[Any, Any]) -> dict[Path, Any]:
    """The entries of a snapshot that are a dataset's."""
    return {key: data for key, data in snapshot.items() if type(key) is tuple and key[0] in _ROOTS}
