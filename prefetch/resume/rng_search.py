"""Searches a dataset and a `collate_fn` for the RNGs that they keep."""

import builtins
import gc
import inspect
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from prefetch.installed import global_names, is_programs
from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path, holds, name_of
from prefetch.resume.flag_watch import MOST_MEMBERS, FlagWatch
from prefetch.resume.flags import Holder, is_code
from prefetch.source.generators import GLOBAL_RNGS, is_rng

MOST_RNGS = 300  # as a worker notes them all after each batch

_FEW = 16  # members of a container. More are likely the records of samples
_NEAREST_OBJECTS = 2000
_OBJECTS_IN_RECORDS = 100  # that are looked at, unless one has an RNG


class RngSearch:
    """The paths to the RNGs, and a watch on the nearest places in which a new one may appear.

    Attributes:
        watch: It has the flags of datasets, and of the program's objects.
    """

    def __init__(self, starts: dict[str, Any]) -> None:
        self.watch = FlagWatch()
        self._classes: set[type] = set()  # whose code has been read
        self._datasets: set[Path] = set()
        self.paths = list(islice(self._find(starts), MOST_RNGS + 1))
        self.watch.start()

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
                if self.watch.add(owner) and not is_record and _has_flags(owner):
                    self._note_variables(owners_path, owner)
                is_long = attributes.is_container(owner) and len(owner) > _FEW
                for path, value in self._parts(owners_path, owner):
                    if counts_epochs and path[-1] == "epoch" and type(value) is int:
                        yield path
                    elif attributes.is_data(value):
                        if attributes.is_container(value):  # such as an empty dict
                            self.watch.add(value)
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
            if not (names := is_programs(function) and global_names(function.__code__)):
                continue
            variables, module = function.__globals__, ("modules", function.__globals__["__name__"])
            own = [name for name in names if name not in vars(builtins)]
            own = [name for name in own if not is_code(variables.get(name))]
            if own and self.watch.add(variables, is_bounded=False):
                self.watch.holders.append(Holder((), module[1], variables, own))
            for name in names:
                if is_rng(value := variables.get(name)) or inspect.isfunction(value):
                    yield (*module, name), value

    def _note_variables(self, path: Path, owner: Any) -> None:
        """Note those of an object and its classes, which may concern all RNGs of its dataset."""
        if isinstance(owner, Dataset):
            self._datasets.add(path)
        scope = max((one for one in self._datasets if holds(one, path)), key=len, default=path[:1])
        self.watch.holders.append(Holder(scope, name_of(path), owner))
        for base in filter(is_programs, type(owner).__mro__):
            [variables] = gc.get_referents(vars(base))  # the dict behind that view
            if type(owner) not in self._classes and self.watch.add(variables):
                self.watch.holders.append(Holder((), base.__qualname__, variables, variables))


def _has_flags(owner: Any) -> bool:
    """Not a library's object, which holds each call's parameters. A dataset may be installed."""
    return isinstance(owner, Dataset | CellType | SimpleNamespace | threading.local) or is_programs(
        owner if type(owner) is FunctionType else type(owner)
    )


def _first_members(owner: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(owner, list | tuple | dict):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return attributes.members(dict(islice(items, MOST_MEMBERS)))
    return attributes.all_members(owner)[:MOST_MEMBERS]


def _own_methods(kind: type) -> list[FunctionType]:
    """Those that the program has given a class."""
    members = chain.from_iterable(vars(base).values() for base in kind.__mro__ if is_programs(base))
    return list(filter(inspect.isfunction, members))
