"""Notices writes to what a dataset reads, which make a batch that was read ahead stale."""

import dis
import gc
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from operator import is_
from os import PathLike
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.installed import is_programs
from prefetch.source.generators import RNG_TYPES
from prefetch.torch_private import without_torch_function, write_count

_MAX_OBJECTS = 2000
_SAMPLED = 64  # entries of a larger container. To look at them all would cost more than a read
_PRIME = 2**31 - 1  # a stride that reaches every column of an array, whatever its shape
_INERT = (str, bytes, int, float, type(None), Enum, np.generic, PathLike, logging.Logger)

# What an object holds: objects to compare by identity, and one value to compare by equality.
Contents = tuple[Sequence[Any], Any]


class Watch:
    """Looks at all that `roots` refer to, and at the variables that the program's code names.

    Attributes:
        rngs: The random generators that it has met.
        is_blind: Whether it has met something that can change unseen, such as an iterator.
    """

    def __init__(self, *roots: Any) -> None:
        self.rngs: list[Any] = []
        self.is_blind = False
        self._looks: list[Callable[[], Contents]] = []
        self._seen: list[Contents] = []
        try:
            self._explore(list(roots))
        except Exception:  # An object of the user's may raise anything.
            self.is_blind = True

    def has_changed(self) -> bool:
        """Whether anything may have been written since the last call."""
        try:
            before, self._seen = self._seen, [look() for look in self._looks]
        except Exception:  # as when another thread changes a container
            return True
        return self.is_blind or not all(map(_is_same, before, self._seen))

    def _explore(self, found: list[Any]) -> None:
        known = set(map(id, found))
        for value in found:  # breadth first, as the list grows
            if len(found) > _MAX_OBJECTS:
                raise TypeError("too many objects to watch")
            if type(value) in RNG_TYPES:
                self.rngs.append(value)
            elif (look := _look_for(value)) is not None:
                parts, _ = contents = look()
                if type(value) is not tuple:
                    self._looks.append(look)
                    self._seen.append(contents)
                new = {id(part): part for part in parts if not issubclass(type(part), _INERT)}
                found += (part for key, part in new.items() if key not in known)
                known |= new.keys()


def _is_same(one: Contents, other: Contents) -> bool:
    return one[1] == other[1] and len(one[0]) == len(other[0]) and all(map(is_, one[0], other[0]))


def _look_for(value: Any) -> Callable[[], Contents] | None:
    """None for a library's code. Raises TypeError if writes would not show.

    A look calls no method of a subclass, which might draw or fail.
    """
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return partial(_members, value) if is_programs(value) else None
    if kind is FunctionType:
        return partial(_variables, value, _global_names(value.__code__) * is_programs(value))
    if issubclass(kind, Tensor):
        return partial(_tensor_values, value)
    if issubclass(kind, np.ndarray):
        return partial(_array_values, np.asarray(value))
    if issubclass(kind, Iterator) or _has_memory(value):
        raise TypeError(f"a {kind.__name__} changes unseen")
    for base in (list, tuple, dict, deque, set, frozenset):
        if issubclass(kind, base) and base.__len__(value) > _SAMPLED:
            return partial(_entries, base, value)
    if is_programs(kind) or not hasattr(kind, "__get__") or kind.__module__ == "builtins":
        with suppress(TypeError):
            vars(value)  # Python makes this dict when it is first asked for, which is no write.
        return lambda: (gc.get_referents(value), None)
    return None  # a library's compiled function


def _has_memory(value: Any) -> bool:
    with suppress(TypeError), memoryview(value) as memory:
        return not memory.readonly
    return False


def _members(owner: Any) -> Contents:
    """Those of one of the program's classes or modules."""
    own = [
        value
        for name, value in vars(owner).items()
        if type(value) is FunctionType or not name.startswith(("__", "_abc_"))
    ]
    return [*own, *getattr(owner, "__bases__", ())], None


def _variables(function: FunctionType, names: tuple[str, ...]) -> Contents:
    return [
        *map(function.__globals__.get, names),
        function.__closure__,
        function.__defaults__,
    ], None


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (_global_names(constant) for constant in code.co_consts if type(constant) is CodeType)
    return tuple(set(names).union(*inner))


def _entries(base: Any, container: Any) -> Contents:
    length = base.__len__(container)
    if base in (list, tuple):
        some = base.__getitem__(container, slice(None, None, length // _SAMPLED + 1))
    else:
        some = islice(
            dict.values(container) if base is dict else base.__iter__(container), _SAMPLED
        )
    return [*some, getattr(container, "__dict__", None), type(container)], length


@lru_cache(maxsize=256)
def _positions(size: int) -> np.ndarray:
    return np.arange(min(size, 4 * _SAMPLED)) * _PRIME % max(size, 1)


def _array_values(array: np.ndarray) -> Contents:
    if not array.flags.writeable:  # such as a mapped file, whose pages would have to be read
        return (), None
    if array.dtype.kind in "TV":
        raise TypeError("equal records and strings may have other bytes")
    return (), array.flat[_positions(array.size)].tobytes()


def _tensor_values(tensor: Tensor) -> Contents:
    with without_torch_function():
        writes = tensor.is_inference() or write_count(tensor)
        if not tensor.is_cpu:  # To read it would wait for the step.
            return (), writes
        # The counter misses a write through `.data` or NumPy.
        some = tensor.detach().take(torch.from_numpy(_positions(tensor.numel())))
        return (), (writes, some.view(torch.uint8).numpy().tobytes())
