"""Finds, reads and restores the RNGs that a dataset or a `collate_fn` keeps itself."""

import gc
import inspect
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, filterfalse, islice
from types import FunctionType, ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from prefetch.installed import is_programs, nested_code
from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path
from prefetch.source.generators import GLOBAL_RNGS, Generators, is_rng
from prefetch.transport.message import Message

_MOST_RNGS = 300  # as a worker notes them all after each batch

_ROOTS = "dataset", "collate_fn", "modules"  # at which a path starts. They are in the saved format
_NEAREST_OBJECTS, _FIRST_MEMBERS, _WATCHED_OBJECTS = 2000, 320, 100
_FEW = 16  # members of a container. More are likely the records of samples
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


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
        self._search: _Search | None = None

    def get(self, *, is_quick: bool = False) -> dict[Path, Any]:
        """The RNGs themselves. A quick call reuses the last search, unless one may be new."""
        search = self._search
        if not is_quick or search is None or search.is_outdated():
            search = _Search(self._starts())
        self._search = search if is_quick else None
        self.are_too_many = len(search.paths) > _MOST_RNGS
        return self.awaited | self._read(search.paths[:_MOST_RNGS])

    def set(self, values: Mapping[Path, Any]) -> None:
        """Set those that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
        existing = self._read(values)
        for path, value in values.items():
            if path in existing:
                attributes.assign(self._starts(), path, value)
                self.awaited.pop(path, None)
            elif not isinstance(self._loader.dataset, IterableDataset):  # which cannot load twice
                self.awaited[path] = value

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        """Load a batch. If that sets up RNGs as the saved run had done, set them, and load again.

        A dataset may make an RNG once, or seed it whenever it notices a new epoch. It shows the
        latter by noting the epoch, and the saved run has then done so only if `is_mid_epoch`.
        """
        is_mid_epoch, self.is_mid_epoch = self.is_mid_epoch, False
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

    def _must_repeat(self, rngs: Iterable[Path], epochs: object, is_mid_epoch: bool) -> bool:
        return bool(self._read(self.awaited)) if self._epochs(rngs) == epochs else is_mid_epoch

    def _epochs(self, rngs: Iterable[Path]) -> dict[Path, int]:
        """The numbers that the dataset and the owners of these RNGs call epochs."""
        found, starts = {}, self._starts()
        for path in {("dataset",), *(path[:-1] for path in rngs)}:
            with suppress(LookupError, AttributeError, ValueError):
                for name, value in _first_members(attributes.look_up(starts, path)):
                    if "epoch" in str(name).lower() and type(value) is int:
                        found[*path, name] = value
        return found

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


class _Search:
    """The paths to the RNGs, and a watch on the nearest places in which a new one may appear."""

    def __init__(self, starts: dict[str, Any]) -> None:
        self._places: dict[int, Callable[[], Iterable[Any]]] = {}
        self.paths = list(islice(self._find(starts), _MOST_RNGS + 1))
        self._kinds = self._current_kinds()

    def is_outdated(self) -> bool:
        return self._current_kinds() != self._kinds

    def _current_kinds(self) -> list[type]:
        values = chain.from_iterable([look() for look in self._places.values()])
        return list(filterfalse(_SCALARS.__contains__, map(type, values)))

    def _find(self, starts: dict[str, Any]) -> Iterator[Path]:
        dataset = starts["dataset"]
        counts_epochs = isinstance(dataset, IterableDataset)
        nearest: deque[tuple[Path, Any]] = deque([(("collate_fn",), starts["collate_fn"])])
        records: deque[tuple[Path, Any]] = deque()  # which must not use up the search
        if type(dataset) not in (list, tuple):
            nearest.appendleft((("dataset",), dataset))
        seen, budget = {id(dataset), *map(id, GLOBAL_RNGS)}, _NEAREST_OBJECTS
        while budget > 0 and (nearest or records):
            budget -= 1
            owners_path, owner = (nearest or records).popleft()
            with suppress(Exception):  # An object of the user's may raise anything.
                self._watch(owner)
                is_long = attributes.is_container(owner) and len(owner) > _FEW
                for path, value in self._parts(owners_path, owner):
                    if counts_epochs and path[-1] == "epoch" and type(value) is int:
                        yield path
                    elif attributes.is_data(value):
                        if attributes.is_container(value):  # such as an empty dict
                            self._watch(value)
                    elif id(value) not in seen:
                        seen.add(id(value))
                        if plain.is_portable_rng(value):
                            yield path
                        elif not isinstance(value, type | ModuleType | DataLoader):
                            is_code = callable(value) or isinstance(value, Dataset)
                            (nearest if is_code or not is_long else records).append((path, value))

    def _parts(self, path: Path, owner: Any) -> Iterator[tuple[Path, Any]]:
        """The owner's members, and the RNGs and functions that its class and its code name."""
        for key, value in _first_members(owner):
            yield (*path, key), value
        kind: Any = type(owner)
        for base in kind.__mro__:
            for name, value in vars(base).items() if base.__module__ != "builtins" else ():
                if is_rng(value):
                    yield (*path, name), getattr(owner, name)
        for function in [owner] if kind is FunctionType else _methods(kind):
            for name in _names(function):
                if is_rng(value := function.__globals__.get(name)) or inspect.isfunction(value):
                    yield ("modules", function.__globals__["__name__"], name), value
            if _names(function):
                self._watch(function.__globals__, is_bounded=False)

    def _watch(self, owner: Any, *, is_bounded: bool = True) -> None:
        if len(self._places) >= _WATCHED_OBJECTS or type(owner) is tuple:
            return
        if not attributes.is_container(owner):
            owner = getattr(owner, "__dict__", owner)
        if not (is_bounded and attributes.is_container(owner) and len(owner) > _FIRST_MEMBERS):
            look = owner.values if type(owner) is dict else partial(gc.get_referents, owner)
            self._places[id(owner)] = look


def _first_members(owner: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(owner, list | tuple | dict):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return attributes.members(dict(islice(items, _FIRST_MEMBERS)))
    hidden = [(name, getattr(owner, name)) for name in attributes.hidden_members(owner)]
    return attributes.members(owner)[:_FIRST_MEMBERS] + hidden


@lru_cache(maxsize=256)
def _methods(kind: type) -> list[FunctionType]:
    members = chain.from_iterable(vars(base).values() for base in kind.__mro__ if is_programs(base))
    return list(filter(inspect.isfunction, members))


@lru_cache(maxsize=1024)
def _names(function: FunctionType) -> list[str]:
    """Those that a function of the program's own uses."""
    codes = nested_code(function.__code__) if is_programs(function) else ()
    return [name for code in codes for name in code.co_names]
