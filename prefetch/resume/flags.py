"""Digests of a dataset's variables, which show whether it has set itself up as the saved one had.

They are evidence only. To restore a variable would part it from the data that it describes.
"""

import os
import threading
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.source.generators import is_rng

FEW = 16  # members of a container. More are likely the records of samples

# A key is the path to the object whose RNGs a variable may concern, and then the variable's name.
# A flag is a number for a value that could name an epoch or a position, and else a word.
Flags = dict[Path, int | str]


@dataclass(slots=True)
class Holder:
    """An object or a container with variables.

    Attributes:
        scope: The path to the object whose RNGs they may concern.
        names: If `place` is the dict of a module or a class, those that count.
        is_deep: Whether its containers count too. A library's hold each call's parameters.
    """

    scope: Path
    name: str
    place: Any
    names: Iterable[str] | None = None
    is_deep: bool = True

    def variables(self) -> list[tuple[str, Any]]:
        place, name = self.place, self.name
        if self.names is not None:
            own = [key for key in self.names if key[:2] != "__" and not is_code(place.get(key))]
            return [(f"{name}.{key}", place.get(key)) for key in own]
        if not attributes.is_container(place):
            return [(f"{name}.{key}", value) for key, value in attributes.all_members(place)]
        if isinstance(place, dict | set):
            items = dict.items(place if isinstance(place, dict) else dict.fromkeys(place, True))
            return [(f"{name}[{flag_of(key)}]", value) for key, value in items]
        # With its length, so that a log that grows has no entry twice.
        return [(f"{name}[{index} of {len(place)}]", v) for index, v in enumerate(place)]


def flags_of(holders: list[Holder], watch: Callable[[Any], bool]) -> Flags:
    """Theirs, and those of the small containers and closures in them that `watch` takes on."""
    flags: Flags = {}
    found, seen = list(holders), {id(holder.place) for holder in holders}
    for holder in found:  # breadth first, as the list grows
        with suppress(Exception):  # An object of the user's may raise anything.
            for name, value in holder.variables():
                # A tuple's own flag covers its parts, and an RNG is awaited by its path.
                if type(holder.place) is not tuple and not is_rng(value):
                    flags[*holder.scope, name] = flag_of(value)
                if holder.is_deep and _is_small(value) and id(value) not in seen and watch(value):
                    seen.add(id(value))
                    found.append(Holder(holder.scope, name, value))
    return flags


def is_code(value: Any) -> bool:
    return type(value) in (FunctionType, ModuleType) or issubclass(type(value), type)


def _is_small(value: Any) -> bool:
    if attributes.is_container(value):
        return len(value) <= FEW
    return type(value) in (CellType, SimpleNamespace, threading.local)


def is_data_entry(path: Path, flag: int | str) -> bool:
    """Whether it lies in a container and is no mere mark, so that it may be a cached sample."""
    return "[" in path[-1] and flag != "True"


def flag_of(value: Any) -> int | str:
    kind = type(value)
    if kind is bool:
        return str(value)
    if kind is int:  # A dataset may set itself up once in each process.
        return "this process" if value == os.getpid() else value % (1 << 64)
    if kind is tuple and len(value) <= 4:
        parts = list(map(flag_of, value))
        return _digest(parts) if int in map(type, parts) else str(parts)
    # To read a device's tensor would wait for the step, or end a forked worker.
    is_scalar = kind is Tensor and value.is_cpu and not value.ndim
    if is_scalar or issubclass(kind, float | np.number | str):
        return _digest(value[-200:] if kind is str else value)
    return kind.__name__


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
