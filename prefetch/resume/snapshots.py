"""Snapshots of the RNGs and sampler attributes that decide a loader's next shuffle."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from prefetch.resume import attributes, plain
from prefetch.resume.attributes import AttributeSearch, Path
from prefetch.source import traits
from prefetch.source.generators import Generators

# RNG states by their names in `Generators`, and the samplers' attributes by their paths.
# An attribute is bytes, or a `_Copy` until the snapshot is `serialized`.
Snapshot = dict[Any, Any]

_OWN_STATE = "state_dict()"  # the last step of the path to what a sampler itself saves


class _Copy:
    """A container's contents at one moment. Copying is much cheaper than making bytes of them."""

    def __init__(self, container: Any) -> None:
        self._container = attributes.copied(container)

    @cached_property
    def data(self) -> bytes | None:
        return _dumps(vars(self).pop("_container"))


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
        self._is_empty = traits.is_in_memory(loader)  # a list of batches has no shuffle
        self._as_built: Snapshot = {}
        self._rngs: set[Path] = set()
        self._as_built = self._attributes(whole=True)

    @property
    def _initial(self) -> Snapshot:
        return serialized(self._as_built)

    def rngs(self) -> Snapshot:
        """A snapshot of only the global RNGs and `generator=`, which the loop may share."""
        return Generators(self._loader).get()

    def take(self, *, whole: bool) -> Snapshot:
        """A snapshot. Only a `whole` one has the samplers' large data and their `state_dict()`."""
        own_states = self._own_states() if whole else {}
        return self._attributes(whole) | own_states | self.rngs()

    def restore(self, snapshot: Snapshot) -> None:
        starts = attributes.roots(self._loader)
        saved = {key: data for key, data in serialized(snapshot).items() if type(key) is tuple}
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
        """The attributes whose state no snapshot holds, unless their sampler saves it."""
        starts = attributes.roots(self._loader)
        return [
            ".".join([type(starts[root]).__name__, *map(str, steps)])
            for root, *steps in AttributeSearch(self._loader).iterators
            if not traits.is_stateful(starts[root])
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

    def _attributes(self, whole: bool) -> Snapshot:
        found: Snapshot = {}
        for path, value in ({} if self._is_empty else AttributeSearch(self._loader).values).items():
            if whole or not attributes.is_large(value):
                if attributes.is_container(value):
                    with suppress(RecursionError):
                        found[path] = _Copy(value)
                elif (data := _dumps(value)) is not None:
                    built = self._as_built.get(path)
                    found[path] = built if data == built else data  # one copy of a large array
            if plain.is_rng(value):
                self._rngs.add(path)
        return found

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
