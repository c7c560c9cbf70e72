"""Finds and restores the state in a sampler's attributes: RNGs, numbers and plain data."""

import copy
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import chain
from operator import length_hint
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from prefetch import dataloader_private
from prefetch.source import traits
from prefetch.source.generators import GLOBAL_RNGS, is_rng, rng_state, set_rng_state

Path = tuple[Any, ...]

_SCALARS = (bool, int, float, str, bytes, type(None), np.generic)
_ARRAYS = (np.ndarray, torch.Tensor)
_CONTAINERS = (list, tuple, dict, set, deque)
_MOST_STEPS, _MOST_MEMBERS, _MOST_OBJECTS = 7, 4096, 20_000
_LARGE_LENGTH, _LARGE_BYTES = 100_000, 8 << 20
_HIDDEN_MEMBERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__",),
    BuiltinFunctionType: ("__self__",),  # such as `rng.random`
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    partial: ("func", "args", "keywords"),
}


def roots(loader: Any) -> dict[str, Any]:
    """The samplers or stream at which attribute paths start. The names are in the saved format."""
    found = {f"sampler {index}": sampler for index, sampler in enumerate(traits.samplers(loader))}
    if not (traits.is_indexed(loader) or traits.is_stateful(loader)):
        found["stream"] = loader.dataset if isinstance(loader, DataLoader) else loader
    return found


class AttributeSearch:
    """Collects the values in the attributes of a loader's samplers, by their paths.

    Of any other object it takes only the RNGs, as a sampler may refer to a dataset or a trainer.
    """

    def __init__(self, loader: Any) -> None:
        self.values: dict[Path, Any] = {}
        self.iterators: list[Path] = []  # whose position cannot be read
        starts = roots(loader)
        dataset = getattr(loader, "dataset", None)
        skipped = (dataset, *_sample_arrays(dataset), *starts.values(), *GLOBAL_RNGS)
        self._seen = {id(value) for value in skipped}
        for name, root in starts.items():
            if name != "stream" and traits.is_stock_sampler(root):
                for key in ("seed", "initial_seed"):
                    if type(getattr(root, key, None)) is int:
                        self.values[name, key] = getattr(root, key)
            elif name != "stream" and has_hidden_position(root):
                self.iterators.append((name,))
            elif not isinstance(root, _CONTAINERS):
                self._visit_members(root, (name,), is_samplers=name != "stream")

    def _visit_members(self, owner: Any, path: Path, is_samplers: bool) -> None:
        if len(path) < _MOST_STEPS and len(self._seen) < _MOST_OBJECTS:
            for key, value in members(owner):
                # A dead weak proxy, or a container that one of the source's threads is changing.
                with suppress(ReferenceError, RuntimeError):
                    self._visit(value, (*path, key), is_samplers)

    def _visit(self, value: Any, path: Path, is_samplers: bool) -> None:
        if id(value) in self._seen:
            return
        if is_rng(value):
            self.values[path] = value
        elif is_data(value):
            if is_samplers:
                self.values[path] = value
        elif inspect.ismethod(value) or inspect.isbuiltin(value):  # such as `rng.shuffle`
            self._visit(value.__self__, (*path, "__self__"), False)
        elif not isinstance(value, type | ModuleType | DataLoader | torch.nn.Module):
            self._seen.add(id(value))
            if is_samplers and has_hidden_position(value):
                self.iterators.append(path)
            is_part = isinstance(value, Sampler) or (is_samplers and _is_samplers_part(value))
            self._visit_members(value, path, is_part)


def _sample_arrays(dataset: Any) -> list[Any]:
    """A dataset's large arrays of samples, which are not the state of a sampler that has them."""
    found: list[Any] = []
    for value in list(getattr(dataset, "__dict__", {}).values()):
        parts = value[:16] if type(value) is tuple else (value,)  # as `TensorDataset.tensors`
        arrays = [part for part in parts if issubclass(type(part), _ARRAYS)]
        if arrays := [array for array in arrays if array.ndim > 1 and is_large(array)]:
            found += (value, *arrays)
    return found


def members(owner: Any) -> list[tuple[Any, Any]]:
    if isinstance(owner, _CONTAINERS):
        if len(owner) > _MOST_MEMBERS or isinstance(owner, set):
            return []
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        keyed = ((key, value) for key, value in items if isinstance(key, int | str | np.integer))
        return [(key.value if isinstance(key, Enum) else key, value) for key, value in keyed]
    slots = [name for cls in type(owner).__mro__ for name in vars(cls).get("__slots__", ())]
    found = [(name, getattr(owner, name)) for name in slots if hasattr(owner, name)]
    found += getattr(owner, "__dict__", {}).items()
    return [(name, value) for name, value in found if not name.startswith("__")]


def all_members(owner: Any) -> list[tuple[Any, Any]]:
    """Also what a function, or a part of one, holds outside its `__dict__`."""
    hidden = _HIDDEN_MEMBERS.get(type(owner), ())
    return members(owner) + [(name, getattr(owner, name)) for name in hidden]


def has_hidden_position(value: Any) -> bool:
    """Whether it is an iterator that has not ended, and whose attributes do not say where it is."""
    if isinstance(value, GeneratorType):
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    if isinstance(value, dataloader_private.iterator_base()):
        return dataloader_private.has_batches_left(value)
    return isinstance(value, Iterator) and not members(value) and length_hint(value, 1) > 0


def _is_samplers_part(value: Any) -> bool:
    """Whether the object is a helper of a sampler, whose data is then sampler state too."""
    is_helper = isinstance(value, Iterable) and not hasattr(value, "__getitem__")
    return is_helper or is_dataclass(value) or isinstance(value, (SimpleNamespace, *_CONTAINERS))


def is_data(value: Any, depth: int = 4) -> bool:
    """Whether the value is plain data. A long container is judged by its first member."""
    if not isinstance(value, _CONTAINERS):
        is_file = isinstance(value, np.memmap)  # a copy would read all of it
        return isinstance(value, (*_SCALARS, *_ARRAYS, range)) and not is_file
    entries = iter(value.values() if isinstance(value, dict) else value)
    judged = [next(entries)] if len(value) > 16 else entries
    return depth > 0 and all(is_data(member, depth - 1) for member in judged)


def is_large(value: Any) -> bool:
    """Whether copying it at each save would slow a step."""
    if isinstance(value, torch.Tensor):  # a sparse one has no `nbytes`
        return value.numel() * value.itemsize > _LARGE_BYTES
    if isinstance(value, np.ndarray):
        return value.nbytes > _LARGE_BYTES
    if not isinstance(value, _CONTAINERS) or not value:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    is_nested = isinstance(first, _CONTAINERS) or (isinstance(first, _ARRAYS) and first.ndim > 0)
    return len(value) * (max(len(first), 1) if is_nested else 1) > _LARGE_LENGTH


def is_container(value: Any) -> bool:
    return isinstance(value, _CONTAINERS)


def copied(value: Any) -> Any:
    """A deep copy of plain data, at the speed of a shallow one where the members cannot change."""
    if isinstance(value, _ARRAYS):
        return value.copy("K") if isinstance(value, np.ndarray) else value.detach().clone()
    if not isinstance(value, _CONTAINERS):
        return value
    entries = value.values() if isinstance(value, dict) else value
    kinds = set(map(type, entries))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(entries)))
    if all(issubclass(kind, _SCALARS) for kind in kinds):
        return copy.copy(value)
    if type(value) is tuple:
        return tuple(map(copied, value))
    result = copy.copy(value)
    if isinstance(result, dict | list | deque):
        for key, member in list(result.items() if isinstance(result, dict) else enumerate(result)):
            result[key] = copied(member)
    return result


def are_equal(first: Any, second: Any) -> bool:
    """Whether two arrays or containers are equal. False if no quick comparison tells."""
    with suppress(ValueError, TypeError, RuntimeError):
        if type(first) is not type(second):
            return False
        if isinstance(first, _CONTAINERS):
            return bool(first == second)
        equal: Any = np.array_equal if isinstance(first, np.ndarray) else torch.equal
        return first.dtype == second.dtype and bool(equal(first, second))
    return False


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def holds(owner: Path, path: Path) -> bool:
    return path[: len(owner)] == owner


def look_up(starts: dict[str, Any], path: Path) -> Any:
    """The value at `path`. Raises LookupError or AttributeError if there is none."""
    value = starts[path[0]]
    for key in path[1:]:
        if isinstance(value, _CONTAINERS):
            value = value[key]  # type: ignore[index]
        elif key.startswith("__") and key not in _HIDDEN_MEMBERS.get(type(value), ()):
            raise AttributeError(key)
        else:
            value = getattr(value, key)
    return value


def assign(starts: dict[str, Any], path: Path, value: Any) -> None:
    """Set the value at `path`, in place if possible, as the sampler's iterator may hold it."""
    with suppress(LookupError, AttributeError, ValueError, TypeError, RuntimeError):
        if _copy_into(look_up(starts, path), value):
            return
    with suppress(LookupError, AttributeError, TypeError):  # the digest notices what is missing
        owner = look_up(starts, path[:-1])
        if isinstance(owner, _CONTAINERS):
            owner[path[-1]] = value  # type: ignore[index]
        elif not path[-1].startswith("__"):
            object.__setattr__(owner, path[-1], value)


def _copy_into(target: Any, value: Any) -> bool:
    if type(target) is not type(value):
        return False
    if is_rng(target):
        set_rng_state(target, rng_state(value))
    elif isinstance(target, _ARRAYS) and (target.shape, target.dtype) == (value.shape, value.dtype):
        target[...] = value
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    else:
        return False
    return True
