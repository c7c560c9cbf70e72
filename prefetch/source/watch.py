"""Notices writes to what a dataset reads, which make a batch that was read ahead stale."""

import dis
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from os import PathLike
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.installed import is_programs, nested_code, package_of
from prefetch.source.generators import is_rng
from prefetch.torch_private import without_torch_function

# Beyond these, looking would cost more than reading ahead gains.
_MAX_OBJECTS, _MAX_ENTRIES, _MAX_BYTES = 2000, 200_000, 1 << 20
_SHORT = 64  # entries, beyond which a list is compared as a whole
_INERT = (str, bytes, int, float, type(None), Enum, np.generic, PathLike, logging.Logger)
# Their code is taken to keep no settings. Any other library may be the program, installed.
_TRUSTED = sys.stdlib_module_names | {"torch", "torchvision", "numpy", "PIL", "prefetch"}

# What an object holds: objects to compare by identity, and one value to compare by equality.
Contents = tuple[Sequence[Any], Any]


class Watch:
    """Looks at all that `roots` refer to, and at the variables that their code names.

    Attributes:
        rngs: The random generators that it has met.
        is_blind: Whether it has met something that can change unseen, such as an iterator, or that
            is too large to look at for each batch.
    """

    def __init__(self, *roots: Any) -> None:
        self.rngs: list[Any] = []
        self.is_blind = False
        self._looks: list[Callable[[], Contents]] = []
        self._seen: list[Contents] = []
        try:
            self._explore([*roots, os.environ])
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
            if is_rng(value):
                self.rngs.append(value)
            elif (look := _look_for(value)) is not None:
                parts, _ = contents = look()
                if len(found) + len(parts) > _MAX_OBJECTS:
                    raise TypeError("too many objects")
                self._looks.append(look)
                self._seen.append(contents)
                new = {id(part): part for part in parts if not issubclass(type(part), _INERT)}
                found += (part for key, part in new.items() if key not in known)
                known |= new.keys()


def disk_writes() -> bytes | None:
    """A value that changes as this thread writes a file to a disk, in Python or in native code.

    Linux counts the pages that it has dirtied, so a terminal or a pipe adds nothing. None if the
    system does not tell.
    """
    try:
        with open("/proc/thread-self/io", "rb", buffering=0) as counters:
            return counters.read().partition(b"write_bytes")[2]
    except OSError:
        return None


def _is_same(one: Contents, other: Contents) -> bool:
    return one[1] == other[1] and len(one[0]) == len(other[0]) and all(map(is_, one[0], other[0]))


def _look_for(value: Any) -> Callable[[], Contents] | None:
    """None for trusted code. Raises TypeError if writes would not show.

    A look calls no method of a subclass, which might draw or fail.
    """
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return None if _is_trusted(value) else partial(_members, value)
    if kind is FunctionType:
        names = () if _is_trusted(value) else _global_names(value.__code__)
        return partial(_variables, value, names)
    if issubclass(kind, Tensor):
        return partial(_tensor_values, value)
    if issubclass(kind, np.ndarray):
        return partial(_array_values, np.asarray(value))
    if issubclass(kind, Iterator) or _has_memory(value):
        raise TypeError(f"a {kind.__name__} changes unseen")
    if kind in (list, tuple) and len(value) > _SHORT and _is_flat(value):
        return partial(_differs_from, value[:], value)
    if is_programs(kind) or not hasattr(kind, "__get__") or kind.__module__ == "builtins":
        with suppress(TypeError):
            vars(value)  # Python makes this dict when it is first asked for, which is no write.
        return lambda: (gc.get_referents(value), None)
    return None  # a library's compiled function


def _is_trusted(code: type | ModuleType | FunctionType) -> bool:
    return package_of(code) in _TRUSTED and not is_programs(code)


def _has_memory(value: Any) -> bool:
    with suppress(TypeError), memoryview(value) as memory:
        return not memory.readonly
    return False


def _members(owner: Any) -> Contents:
    """Those of a class or a module."""
    own = [
        value
        for name, value in vars(owner).items()
        if type(value) is FunctionType or not name.startswith(("__", "_abc_"))
    ]
    return [*own, *getattr(owner, "__bases__", ())], None


def _variables(function: FunctionType, names: tuple[str, ...]) -> Contents:
    named = map(function.__globals__.get, names)
    defaults = function.__defaults__, function.__kwdefaults__
    return [*named, function.__closure__, *defaults, vars(function)], None


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    steps = chain.from_iterable(map(dis.get_instructions, nested_code(code)))
    return tuple({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


def _is_flat(entries: Sequence[Any]) -> bool:
    """Whether no entry can change in itself, as in a list of paths and labels."""
    if len(entries) > _MAX_ENTRIES:
        raise TypeError("too many entries")
    kinds = set(map(type, entries))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(entries)))
    return all(issubclass(kind, _INERT) for kind in kinds)


def _differs_from(copy: Sequence[Any], entries: Sequence[Any]) -> Contents:
    return (), copy != entries


def _array_values(array: np.ndarray) -> Contents:
    if isinstance(array.base, np.memmap) and not array.flags.writeable:  # so it is a file
        return (), None
    if array.nbytes > _MAX_BYTES or array.dtype.kind in "OTV":
        raise TypeError("its bytes are too many, or are not its values")
    return (), array.tobytes()


def _tensor_values(tensor: Tensor) -> Contents:
    # Not by its version counter, which misses a write through `.data` or NumPy.
    with without_torch_function():
        if not tensor.is_cpu or tensor.nbytes > _MAX_BYTES:
            raise TypeError("to read it would take long, or wait for the step")
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        return (), np.from_dlpack(data).tobytes()  # `numpy()` would forbid resizing it
