"""Searches a dataset and a `collate_fn` for the RNGs that they keep."""

import dis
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
from prefetch.resume.flags import Flags, flags_of
from prefetch.source.generators import GLOBAL_RNGS, is_rng

MOST_RNGS = 300  # as a worker notes them all after each batch

_NEAREST_OBJECTS, _FIRST_MEMBERS, _WATCHED_OBJECTS = 2000, 320, 100
_OBJECTS_IN_RECORDS = 100  # that are looked at, unless one has an RNG
_FEW = 16  # members of a container. More are likely the records of samples
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


class RngSearch:
    """The paths to the RNGs, and a watch on the nearest places in which a new one may appear.

    Attributes:
        flags: Those of the program's own objects in these places.
    """

    def __init__(self, starts: dict[str, Any]) -> None:
        self._places: dict[int, object] = {}
        self._classes: set[type] = set()  # whose code has been read
        # The program's variables: their owner's path, its dict, and the names in that if not all.
        self._variables: list[tuple[Path, dict[str, Any], list[str] | None]] = []
        self.paths = list(islice(self._find(starts), MOST_RNGS + 1))
        members = gc.get_referents(*self._places.values())
        self._addresses, self._kinds = list(map(id, members)), _kinds_of(members)
        self.flags = self._current_flags()

    def is_outdated(self) -> bool:
        """Whether one of those places has gained or lost an object. Also updates `flags`."""
        members = gc.get_referents(*self._places.values())
        if (addresses := list(map(id, members))) == self._addresses:
            return False
        self._addresses, self.flags = addresses, self._current_flags()
        return _kinds_of(members) != self._kinds

    def _current_flags(self) -> Flags:
        return flags_of(
            {
                (*owner, name): variables.get(name)
                for owner, variables, names in self._variables
                for name in (list(variables) if names is None else names)
            }
        )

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
            is_record, (owners_path, owner) = not nearest, (nearest or records).popleft()
            with suppress(Exception):  # An object of the user's may raise anything.
                self._watch(owner)
                if is_programs(type(owner)) and not is_record:
                    self._note_variables(owners_path, getattr(owner, "__dict__", {}))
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
            if not (names := _names_in(function)):
                continue
            variables, module = function.__globals__, ("modules", function.__globals__["__name__"])
            self._watch(variables, is_bounded=False)
            self._note_variables(module, variables, _assigned_globals(function))
            for name in names:
                if is_rng(value := variables.get(name)) or inspect.isfunction(value):
                    yield (*module, name), value

    def _note_variables(
        self, owner: Path, variables: dict[str, Any], names: list[str] | None = None
    ) -> None:
        if id(variables) in self._places:
            self._variables.append((owner, variables, names))

    def _watch(self, owner: Any, *, is_bounded: bool = True) -> None:
        if len(self._places) >= _WATCHED_OBJECTS or type(owner) is tuple:
            return
        if not attributes.is_container(owner):
            owner = getattr(owner, "__dict__", owner)
        if not (is_bounded and attributes.is_container(owner) and len(owner) > _FIRST_MEMBERS):
            self._places[id(owner)] = owner


def _kinds_of(members: list[Any]) -> list[type]:
    return [kind for kind in map(type, members) if kind not in _SCALARS]


def _assigned_globals(function: FunctionType) -> list[str]:
    steps = dis.get_instructions(function)
    return [step.argval for step in steps if step.opname == "STORE_GLOBAL"]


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
