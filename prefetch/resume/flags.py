"""Digests of a dataset's variables, which show whether it has set itself up as the saved one had.

They are evidence only. To restore a variable would part it from the data that it describes.
"""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.source.generators import is_rng

# A key is the path to the object whose RNGs a variable may concern, and then the variable's name.
# A flag is a number for a value that could name an epoch or a position, and else a word.
Flags = dict[Path, int | str]


@dataclass(slots=True)
class Holder:
    """An object with variables.

    Attributes:
        scope: The path to the object whose RNGs they may concern.
        names: If `place` is the dict of a module or a class, those that count.
    """

    scope: Path
    name: str
    place: Any
    names: Iterable[str] | None = None

    def variables(self) -> list[tuple[str, Any]]:
        place = self.place
        if self.names is None:
            return attributes.all_members(place)
        own = (key for key in self.names if key[:2] != "__" and not is_code(place.get(key)))
        return [(key, place.get(key)) for key in own]


def flags_of(holders: list[Holder]) -> Flags:
    flags: Flags = {}
    for holder in holders:
        with suppress(Exception):  # An object of the user's may raise anything.
            for name, value in holder.variables():
                if not is_rng(value):  # which is awaited by its path
                    flags[*holder.scope, f"{holder.name}.{name}"] = flag_of(value)
    return flags


def is_code(value: Any) -> bool:
    return type(value) in (FunctionType, ModuleType) or issubclass(type(value), type)


def flag_of(value: Any) -> int | str:
    kind = type(value)
    if kind is bool:
        return str(value)
    if kind is int:  # A dataset may set itself up once in each process.
        return "this process" if value == os.getpid() else value % (1 << 64)
    if kind in (set, dict) and len(value) <= 2 and os.getpid() in value:  # and its parent
        return "with this process"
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
