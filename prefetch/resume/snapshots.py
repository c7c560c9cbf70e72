"""Snapshots of the RNGs and sampler attributes that decide a loader's next shuffle."""

from contextlib import suppress
from functools import cached_property
from io import IOBase
from typing import Any

import torch

from prefetch import dataloader_private
from prefetch.resume import attributes, dataset_rngs, plain
from prefetch.resume.attributes import AttributeSearch, Path
from prefetch.resume.restoring import RestoredRngs
from prefetch.source import traits
from prefetch.source.generators import Generators, is_rng

# RNG states by their names in `Generators`, and by their paths the samplers' attributes and the
# dataset's RNGs in this process. Those are bytes, or a `_Copy` until they are `serialized`.
Snapshot = dict[Any, Any]

_OWN_STATE = "state_dict()"  # the last step of the path to what a sampler itself saves


class _Copy:
    """A value as it was at one moment. Copying it is much cheaper than making bytes of it."""

    def __init__(self, value: Any) -> None:
        self._value = attributes.copied(value)

    @cached_property
    def data(self) -> bytes | None:
        return _dumps(self._value)

    def equals(self, value: Any) -> bool:
        return attributes.are_equal(self._value, value)


def serialized(snapshot: Snapshot) -> Snapshot:
    """The snapshot with bytes for its attributes, which can be compared and saved."""
    items = ((key, v.data if type(v) is _Copy else v) for key, v in snapshot.items())
    return {key: data for key, data in items if data is not None}


class Snapshots:
    """Takes and restores snapshots of one loader, on the loop's thread.

    It owns a copy of the samplers' data as it was at construction, so that a checkpoint can leave
    out what has not changed since.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.dataset_rngs = RestoredRngs(loader)
        self._as_built: Snapshot = {}
        self._rngs: set[Path] = set()
        self._as_built = self._attributes(whole=True)
        self._rngs_as_built = Generators().get()

    @property
    def _initial(self) -> Snapshot:
        return serialized(self._as_built)

    def rngs(self) -> Snapshot:
        """A snapshot of only the global RNGs and `generator=`, which the loop may share."""
        return Generators(self._loader).get()

    def rngs_drawn_from(self) -> set[str]:
        """The names of the global RNGs that have changed since construction."""
        now = Generators().get()
        return {name for name, state in self._rngs_as_built.items() if now[name] != state}

    def beside_own_state(self) -> Snapshot:
        """A snapshot of the RNGs that a `StatefulDataLoader` draws from, and does not save."""
        if not traits.is_torchdata_loader(self._loader):
            return {}
        return self._dumped_datasets() | Generators().get()

    def before_a_batch(self, device: torch.device) -> Snapshot:
        """A snapshot of the RNGs that this process may draw from to load and finish a batch."""
        own = {} if traits.has_workers(self._loader) else self._dumped_datasets(is_quick=True)
        return own | Generators(device=device).get()

    def take(self, *, whole: bool, since: Snapshot | None = None) -> Snapshot:
        """A snapshot. A `whole` one has the samplers' `state_dict()`, and all their large data.

        Any other has only the large data that differs from that in `since`, if that is given.
        """
        own_states = self._own_states() if whole else {}
        return self._attributes(whole, since) | own_states | self.rngs()

    def restore(self, snapshot: Snapshot) -> None:
        starts = attributes.roots(self._loader)
        saved = {key: data for key, data in serialized(snapshot).items() if type(key) is tuple}
        rngs = {path: plain.loads(saved.pop(path)) for path in dataset_rngs.part_of(saved)}
        if rngs and traits.is_indexed(self._loader):
            self.dataset_rngs.set(rngs)
        values = {path: data for path, data in saved.items() if path[-1] != _OWN_STATE}
        self._assign(starts, values)
        for path in sorted(saved.keys() - values.keys()):
            # Only where the attributes did not suffice. A state that holds a position would
            # otherwise skip into the epoch that is about to be drawn from its start.
            sampler, data = starts[path[0]], saved[path]
            if isinstance(data, bytes) and _own_state(sampler) != data:
                sampler.load_state_dict(plain.loads(data))
                self._assign(starts, values)
        Generators(self._loader).set(snapshot)

    def unreadable(self) -> list[str]:
        """The iterators whose position no snapshot holds, unless their owner saves it."""
        starts = attributes.roots(loader := self._loader)
        found = [(starts[root], *steps) for root, *steps in AttributeSearch(loader).iterators]
        # Workers read copies of a stream. A file that one keeps open is mostly rewound.
        owners = [loader] if traits.has_workers(loader) else [loader, starts.get("stream")]
        found += (
            (owner, name)
            for owner in {id(owner): owner for owner in owners}.values()
            for name, value in getattr(owner, "__dict__", {}).items()
            if value is not dataloader_private.persistent_iterator(owner)
            if attributes.has_hidden_position(value) and not isinstance(value, IOBase)
        )
        return [
            ".".join([type(owner).__name__, *map(str, steps)])
            for owner, *steps in found
            if not traits.is_stateful(owner)
        ]

    def worth_saving(self, *snapshots: Snapshot) -> set[Any]:
        """The keys of what a loader that was built the same way may not have by itself."""
        keys, initial = set(), self._initial
        for snapshot in snapshots:
            for key, data in snapshot.items():
                if isinstance(data, Exception):
                    raise data
                is_changed = type(key) is tuple and data != initial.get(key)
                if is_changed or key in self._rngs or _is_seed(key):
                    keys.add(key)
        return keys

    def initial_orders(self) -> Snapshot:
        """Short lists and arrays as they were built, as a constructor may have shuffled them."""
        return {path: data for path, data in self._initial.items() if 24 < len(data) < 1 << 16}

    def completed(self, saved: Snapshot, orders: Snapshot, *, resets: bool) -> Snapshot:
        """A loaded snapshot, with the values that `worth_saving` left out where they matter."""
        initial = self._initial
        reordered = {
            path: data
            for path, data in orders.items()
            if path in initial and _is_reordering(data, initial[path])
        }
        return (initial if resets else {}) | reordered | saved

    def _attributes(self, whole: bool, since: Snapshot | None = None) -> Snapshot:
        found: Snapshot = {}
        for path, value in self._values().items():
            is_large = attributes.is_large(value)
            if is_large and not whole:
                if since is None:
                    continue
                earlier = since.get(path, self._as_built.get(path))
                if type(earlier) is _Copy and earlier.equals(value):
                    continue
            if is_rng(value):
                self._rngs.add(path)
            with suppress(RecursionError):  # not plain after all
                found[path] = self._capture(path, value, is_large)
        return found

    def _values(self) -> dict[Path, Any]:
        if traits.is_in_memory(loader := self._loader):  # a list of batches has no shuffle
            return {}
        values = AttributeSearch(loader).values
        return values | self._datasets() if traits.is_indexed(loader) else values

    def _datasets(self, *, is_quick: bool = False) -> dict[Path, Any]:
        rngs, flags = self.dataset_rngs.get(is_quick=is_quick)
        return rngs | {dataset_rngs.FLAGS: flags}

    def _dumped_datasets(self, *, is_quick: bool = False) -> Snapshot:
        own = self._datasets(is_quick=is_quick) if traits.is_indexed(self._loader) else {}
        self._rngs |= own.keys()
        return {path: _dumps(rng) for path, rng in own.items()}

    def _capture(self, path: Path, value: Any, is_large: bool) -> _Copy | bytes | None:
        if not (is_large or attributes.is_container(value)):
            return _dumps(value)
        built = self._as_built.get(path)
        # Dicts are equal in any order, though a sampler may iterate over one.
        is_as_built = type(built) is _Copy and not isinstance(value, dict) and built.equals(value)
        return built if is_as_built else _Copy(value)

    def _own_states(self) -> Snapshot:
        starts = attributes.roots(self._loader).items()
        return {
            (name, _OWN_STATE): state
            for name, root in starts
            if name != "stream" and traits.is_stateful(root)
            if (state := _own_state(root)) is not None
        }

    def _assign(self, starts: dict[str, Any], values: Snapshot) -> None:
        for path, data in values.items():
            with suppress(LookupError, AttributeError, TypeError):
                if plain.dumps(attributes.look_up(starts, path)) == data:
                    continue
            attributes.assign(starts, path, plain.loads(data))


def _dumps(value: Any) -> bytes | None:
    try:
        return plain.dumps(value)
    except (TypeError, ValueError, RecursionError):  # not plain after all
        return None


def _own_state(sampler: Any) -> bytes | Exception | None:
    try:
        state = sampler.state_dict()
    except Exception:  # as before its first epoch. The digest notices if that matters
        return None
    try:
        return plain.dumps(state)
    except TypeError as error:  # of no concern unless somebody saves
        return error.with_traceback(None)


def _is_seed(key: Any) -> bool:
    return type(key) is tuple and "seed" in str(key[-1]).lower()


def _is_reordering(saved: bytes, built: bytes) -> bool:
    if saved == built:
        return False
    values = [plain.loads(data) for data in (saved, built)]
    first, second = (value.tolist() if hasattr(value, "tolist") else value for value in values)
    are_lists = type(first) is type(second) is list
    is_order = are_lists and all(type(index) is int for index in (*first, *second))
    return is_order and len(set(first)) == len(first) and sorted(first) == sorted(second)
