"""Finds, reads and restores the RNGs that a dataset keeps itself, as albumentations does."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from prefetch.installed import is_programs
from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path

_ROOTS = "dataset", "modules"  # at which a path starts. The names are in the saved format
_NEAREST_OBJECTS = 2000  # as each new worker searches


def find(dataset: Any) -> Iterator[Path]:
    """The paths to its RNGs. An `epoch` that a stream counts itself is one: it seeds shuffles."""
    counts_epochs = isinstance(dataset, IterableDataset) and not hasattr(dataset, "set_epoch")
    found: list[tuple[Path, Any]] = [(("dataset",), dataset)]
    seen = {id(dataset), *map(id, attributes.GLOBAL_RNGS)}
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
            if _belongs_at(path, value := attributes.look_up(starts, path)):
                values[path] = value
    return values


def restore(dataset: Any, values: Mapping[Path, Any]) -> None:
    for path, value in values.items():
        if _belongs_at(path, value):  # A loaded state may not set any other variable.
            attributes.assign(_starts(dataset), path, value)


def part_of(snapshot: Mapping[Any, Any]) -> dict[Path, Any]:
    """The entries of a snapshot that are a dataset's."""
    return {key: data for key, data in snapshot.items() if type(key) is tuple and key[0] in _ROOTS}


def _starts(dataset: Any) -> dict[str, Any]:
    return dict(zip(_ROOTS, (dataset, sys.modules), strict=True))


def _belongs_at(path: Path, value: Any) -> bool:
    return plain.is_rng(value) or (path[-1] == "epoch" and type(value) is int)


def _parts(path: Path, owner: Any) -> list[tuple[Path, Any]]:
    """Its members, and the RNGs beside its class or function in a module of the program."""
    parts = [((*path, key), value) for key, value in attributes.members(owner)]
    if inspect.ismethod(owner) or inspect.isbuiltin(owner):  # such as `rng.random`
        parts.append(((*path, "__self__"), owner.__self__))
    code = owner if inspect.isfunction(owner) else type(owner)
    if is_programs(code) and (module := sys.modules.get(name := code.__module__)):
        rngs = (item for item in vars(module).items() if plain.is_rng(item[1]))
        parts += [(("modules", name, key), rng) for key, rng in rngs]
    return parts
