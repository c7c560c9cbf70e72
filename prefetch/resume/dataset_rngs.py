"""Finds, reads and restores the RNGs that a dataset keeps itself, as albumentations does."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from prefetch.installed import is_programs, nested_code
from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path
from prefetch.source.generators import GLOBAL_RNGS, is_rng

_ROOTS = "dataset", "modules"  # at which a path starts. The names are in the saved format
# Each new worker searches, and then notes what it has found after each batch.
_NEAREST_OBJECTS, _FIRST_MEMBERS, _MOST_RNGS = 1000, 100, 100


def find(dataset: Any) -> list[Path]:
    """The paths to its RNGs. A stream's `epoch` counts as one, as it may seed the shuffle."""
    return [] if type(dataset) in (list, tuple) else list(islice(_search(dataset), _MOST_RNGS))


def _search(dataset: Any) -> Iterator[Path]:
    counts_epochs = isinstance(dataset, IterableDataset)
    found: list[tuple[Path, Any]] = [(("dataset",), dataset)]
    seen = {id(dataset), *map(id, GLOBAL_RNGS)}
    for owners_path, owner in islice(found, _NEAREST_OBJECTS):  # breadth first, as the list grows
        with suppress(Exception):  # An object of the user's may raise anything.
            for path, value in _parts(owners_path, owner):
                if counts_epochs and path[-1] == "epoch" and type(value) is int:
                    yield path
                elif id(value) not in seen and not attributes.is_data(value):
                    seen.add(id(value))
                    if plain.is_portable_rng(value):
                        yield path
                    elif not isinstance(value, type | ModuleType | DataLoader):
                        found.append((path, value))


def read(dataset: Any, paths: Iterable[Path]) -> dict[Path, Any]:
    """The RNGs themselves that are at these paths now."""
    values, starts = {}, _starts(dataset)
    for path in paths:
        with suppress(LookupError, AttributeError):
            value = attributes.look_up(starts, path)
            if is_rng(value) or (path[-1] == "epoch" and type(value) is int):
                values[path] = value
    return values


def restore(dataset: Any, values: Mapping[Path, Any]) -> None:
    """Set the RNGs that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
    for path in read(dataset, values):
        attributes.assign(_starts(dataset), path, values[path])


def part_of(snapshot: Mapping[Any, Any]) -> dict[Path, Any]:
    """The entries of a snapshot that are a dataset's."""
    return {key: data for key, data in snapshot.items() if type(key) is tuple and key[0] in _ROOTS}


def _starts(dataset: Any) -> dict[str, Any]:
    return dict(zip(_ROOTS, (dataset, sys.modules), strict=True))


def _parts(path: Path, owner: Any) -> list[tuple[Path, Any]]:
    """The owner's members, and the global RNGs and functions that its own code refers to."""
    parts = [((*path, key), value) for key, value in attributes.members(owner)[:_FIRST_MEMBERS]]
    if inspect.ismethod(owner) or inspect.isbuiltin(owner):  # such as `rng.random`
        parts.append(((*path, "__self__"), owner.__self__))
    methods = (vars(base).values() for base in type(owner).__mro__ if is_programs(base))
    for function in filter(inspect.isfunction, chain([owner], *methods)):
        names = function.__globals__ if is_programs(function) else {}
        for name in (name for code in nested_code(function.__code__) for name in code.co_names):
            if is_rng(value := names.get(name)) or inspect.isfunction(value):
                parts.append((("modules", names["__name__"], name), value))
    return parts
