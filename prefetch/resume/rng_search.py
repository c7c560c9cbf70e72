"""Searches a dataset and a `collate_fn` for the RNGs that they keep."""

import gc
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from prefetch.installed import is_programs, nested_code
from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path
from prefetch.source.generators import GLOBAL_RNGS, is_rng

MOST_RNGS = 300  # as a worker notes them all after each batch

_NEAREST_OBJECTS, _FIRST_MEMBERS, _WATCHED_OBJECTS = 2000, 320, 100
_OBJECTS_IN_RECORDS = 100  # that are looked at, unless one has an RNG
_FEW = 16  # members of a container. More are likely the records of samples
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


class RngSearch:
    """The paths to the RNGs, and a watch on the nearest places in which a new one may appear."""

    def __init__(self, starts: dict[str, Any]) -> None:
        self._places: dict[int, object] = {}
        self._classes: set[type] = set()  # whose code has been read
        self.paths = list(islice(self._find(starts), MOST_RNGS + 1))
        self._kinds = self._current_kinds()

    def is_outdated(self) -> bool:
        """Whether one of those places has gained or lost an object, other than a scalar."""
        if (kinds := self._current_kinds()) == (before := self._kinds):
            return False
        self._kinds = kinds
        return [k for k in kinds if k not in _SCALARS] != [k for k in before if k not in _SCALARS]

    @property
    def places(self) -> Iterable[object]:
        return self._places.values()

    def _current_kinds(self) -> list[type]:
        return list(map(type, gc.get_referents(*self._places.values())))

    def _find(self, starts: dict[str, Any]) -> Iterator[Path]:
        dataset = starts["dataset"]
        counts_epochs = isinstance(dataset, IterableDataset)
        nearest: deque[tuple[Path, Any]] = deque([(("collate_fn",), starts["collate_fn"])])
        records: deque[tuple[Path, Any]] = deque()  # which must not use up the search
        if type(dataset) not in (list, tuple):
            nearest.appendleft((("dataset",), dataset))
        seen, budget = {id(dataset), *map(id, GLOBAL_RNGS)}, _NEAREST_OBJECTS
        while budget > 0 and (nearest or records):
            budget = budget - 1 if nearest else min(budget - 1, _OBJECTS_IN_RECORDS)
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
                            budget = _NEAREST_OBJECTS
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
        is_new, self._classes = kind not in self._classes, self._classes | {kind}
        for function in [owner] if kind is FunctionType else _own_methods(kind) if is_new else ():
            if names := _names_in(function):
                self._watch(function.__globals__, is_bounded=False)
            for name in names:
                if is_rng(value := function.__globals__.get(name)) or inspect.isfunction(value):
                    yield ("modules", function.__globals__["__name__"], name), value

    def _watch(self, owner: Any, *, is_bounded: bool = True) -> None:
        if len(self._places) >= _WATCHED_OBJECTS or type(owner) is tuple:
            return
        if not attributes.is_container(owner):
            owner = getattr(owner, "__dict__", owner)
        if not (is_bounded and attributes.is_container(owner) and len(owner) > _FIRST_MEMBERS):
            self._places[id(owner)] = owner


def _first_members(owner: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(owner, list | tuple | dict):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return attributes.members(dict(islice(items, _FIRST_MEMBERS)))
    hidden = [(name, getattr(owner, name)) for name in attributes.hidden_members(owner)]
    return attributes.members(owner)[:_FIRST_MEMBERS] + hidden


def _own_methods(kind: type) -> list[FunctionType]:
    """Those that the program has given a class."""
    members = chain.from_iterable(vars(base).values() for base in kind.__mro__ if is_programs(base))
    return list(filter(inspect.isfunction, members))


def _names_in(function: FunctionType) -> list[str]:
    """Those that a function of the program's own uses."""
    codes = nested_code(function.__code__) if is_programs(function) else ()
    return [name for code in codes for name in code.co_names]
