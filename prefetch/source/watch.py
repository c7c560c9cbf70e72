"""Notices writes to what a dataset reads, which make a batch that was read ahead stale."""

import gc
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.installed import global_names, is_programs, nested_code
from prefetch.source.folder import Folder
from prefetch.source.generators import is_rng
from prefetch.source.purity import is_constant, is_library, may_write_to_arrays
from prefetch.torch_private import without_torch_function

# Beyond these, looking would cost more than reading ahead gains.
_MAX_OBJECTS, _MAX_ENTRIES, _MAX_BYTES = 2000, 10_000, 1 << 20
_CHANGING_UNSEEN = (
    *(Iterator, defaultdict, random.Random, torch.Generator, np.random.Generator),
    *(np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence),
    type(lru_cache(int)),
)

# What an object holds: objects to compare by identity, and one value to compare by equality.
Contents = tuple[Sequence[Any], Any]


class Watch:
    """Looks at all that a dataset and a `collate_fn` refer to, and at the variables that they name.

    Attributes:
        folder: The dataset, if it is one whose files are known. No other may read any.
        rngs: The random generators that it has met.
        is_blind: Whether it has met something that can change unseen, such as an iterator or a
            file, or that is too large to look at for each batch.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.rngs: list[Any] = []
        self.folder: Folder | None = None
        self.is_blind = False
        self._looks: list[Callable[[], Contents]] = []
        self._seen: list[Contents] = []
        try:
            self.folder = Folder.of(dataset)
            for known in self.folder.datasets if self.folder else ():
                self._add(partial(_attributes_and_length, known))
            self._explore([*(self.folder.inputs if self.folder else [dataset]), collate_fn])
        except Exception:  # An object of the user's may raise anything.
            self.is_blind = True

    def has_changed(self) -> bool:
        """Whether anything may have been written since the last call."""
        try:
            before, self._seen = self._seen, [look() for look in self._looks]
        except Exception:  # as when another thread changes a container
            return True
        return self.is_blind or not all(map(_is_same, before, self._seen))

    def _add(self, look: Callable[[], Contents]) -> Sequence[Any]:
        self._seen.append(look())
        self._looks.append(look)
        return self._seen[-1][0]

    def _explore(self, found: list[Any]) -> None:
        known, entries = set(map(id, found)), 0
        names: set[str] = set()  # that the program's code uses
        libraries: list[ModuleType] = []
        for value in found:  # breadth first, as the list grows
            parts: Sequence[Any] = ()
            if is_rng(value):
                self.rngs.append(value)
            elif (look := _look_for(value)) is not None:
                parts = self._add(look)
            elif type(value) is ModuleType:
                libraries.append(value)
            if type(value) is FunctionType and is_programs(value):
                names.update(*(code.co_names for code in nested_code(value.__code__)))
            if value is found[-1]:  # A library counts only for what that code may take from it.
                parts = [*parts, *_named(libraries, names)]
            entries += len(parts)
            if len(found) > _MAX_OBJECTS or entries > _MAX_ENTRIES:
                raise TypeError("too many objects")
            new = {id(part): part for part in parts if not is_constant(part)}
            found += (part for key, part in new.items() if key not in known)
            known |= new.keys()
        if may_write_to_arrays(found, names):
            raise TypeError("it may write to the dataset")


def _named(modules: list[ModuleType], names: set[str]) -> list[Any]:
    return [getattr(module, name) for module in modules for name in names.intersection(dir(module))]


def _is_same(one: Contents, other: Contents) -> bool:
    return one[1] == other[1] and len(one[0]) == len(other[0]) and all(map(is_, one[0], other[0]))


def _look_for(value: Any) -> Callable[[], Contents] | None:
    """None for a library's code. Raises TypeError if changes would not show.

    A look calls no method of a subclass, which might draw or fail.
    """
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return None if is_library(value) else partial(_members, value)
    if kind is FunctionType:
        names = () if is_library(value) else global_names(value.__code__)
        return partial(_variables, value, names)
    is_unbound = kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)
    if is_unbound or kind.__module__.startswith("_cython") or kind is type(np.stack):  # functions
        is_library(value)
        return None
    is_library(value if kind is BuiltinFunctionType else kind)
    if issubclass(kind, Tensor | np.ndarray) and is_programs(kind):
        raise TypeError("its methods are not looked at")
    if issubclass(kind, Tensor):
        return partial(_tensor_values, value)
    if issubclass(kind, np.ndarray):
        return partial(_array_values, np.asarray(value))
    if issubclass(kind, _CHANGING_UNSEEN) or _has_memory(value):
        raise TypeError(f"a {kind.__name__} changes unseen")
    if issubclass(kind, dict):
        if dict.get(value, "inplace"):  # as a transform's attribute, or an argument
            raise TypeError("it may write to the dataset")
        return lambda: ([*gc.get_referents(value), *dict.keys(value)], None)  # which skips strings
    with suppress(TypeError):
        vars(value)  # Python makes this dict when it is first asked for, which is no write.
    return lambda: (gc.get_referents(value), None)


def _has_memory(value: Any) -> bool:
    with suppress(TypeError), memoryview(value) as memory:
        return not memory.readonly
    return False


def _attributes_and_length(dataset: Any) -> Contents:
    return list(vars(dataset).values()), len(dataset)  # which a shuffle asks for again as it ends


def _members(owner: Any) -> Contents:
    """Those of a class or a module."""
    own = [
        value
        for name, value in vars(owner).items()
        if callable(value) or not name.startswith(("__", "_abc_"))
    ]
    return [*own, *getattr(owner, "__bases__", ())], None


def _variables(function: FunctionType, names: tuple[str, ...]) -> Contents:
    named = map(function.__globals__.get, names)
    defaults = function.__defaults__, function.__kwdefaults__
    return [*named, function.__closure__, *defaults, vars(function)], None


def _array_values(array: np.ndarray) -> Contents:
    if array.nbytes > _MAX_BYTES or array.dtype.kind in "OTV":
        raise TypeError("its bytes are too many, or are not its values")
    return (), (array.shape, array.dtype, array.tobytes())


def _tensor_values(tensor: Tensor) -> Contents:
    # Not by its version counter, which misses a write through `.data` or NumPy.
    with without_torch_function():
        if not tensor.is_cpu or tensor.nbytes > _MAX_BYTES:
            raise TypeError("to read it would take long, or wait for the step")
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        return (), (tensor.shape, np.from_dlpack(data).tobytes())  # `numpy()` forbids resizing
