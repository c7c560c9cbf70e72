"""Notices writes to what a dataset reads, which make a batch that was read ahead stale."""

import dis
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from operator import is_
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.source.prospects import reachable
from prefetch.torch_private import write_count

_SAMPLED = 256  # entries of a long list or array. To look at them all would cost more than a read
_METHODS = "__getitem__", "__getitems__", "__call__", "forward"

# What an object holds: objects to compare by identity, and one value to compare by equality.
Contents = tuple[Sequence[Any], Any]


class Watch:
    """Looks at the objects that attributes lead to from `roots`, and at their code's variables.

    Attributes:
        has_iterator: Whether one has a position, which moves without a write that could be seen.
    """

    def __init__(self, *roots: Any) -> None:
        objects = list(reachable(*roots))
        functions = {function for value in objects for function in _functions_of(value)}
        self._looks: list[Callable[[], Contents]] = [partial(_variables, f) for f in functions]
        objects += reachable(*(value for look in self._looks for value in look()[0]))
        self._looks += [partial(look, value) for value in objects for look in _looks_at(value)]
        self._seen = [look() for look in self._looks]
        self.has_iterator = any(issubclass(type(value), Iterator) for value in objects)

    def has_changed(self) -> bool:
        """Whether anything was written since the last call."""
        before, self._seen = self._seen, [look() for look in self._looks]
        return not all(map(_is_same, before, self._seen))


def _is_same(one: Contents, other: Contents) -> bool:
    return one[1] == other[1] and len(one[0]) == len(other[0]) and all(map(is_, one[0], other[0]))


def _functions_of(value: Any) -> list[FunctionType]:
    code = value, *(getattr(type(value), name, None) for name in _METHODS)
    return [function for function in code if type(function) is FunctionType]


def _variables(function: FunctionType) -> Contents:
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return values + [_value_in(cell) for cell in function.__closure__ or ()], None


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(c) for c in code.co_consts if type(c) is CodeType))


def _value_in(cell: CellType) -> Any:
    with suppress(ValueError):  # It has not been assigned yet.
        return cell.cell_contents


def _looks_at(value: Any) -> list[Callable[[Any], Contents]]:
    kind = type(value)
    looks = [look for base, look in _LOOKS.items() if issubclass(kind, base)]
    if kind.__dictoffset__ and not issubclass(kind, ModuleType | FunctionType | type):
        looks.append(_attributes)
    return looks


def _attributes(value: Any) -> Contents:
    return [*vars(value).values(), *vars(type(value)).values()], None


def _some_values(array: np.ndarray) -> Contents:
    if not array.flags.writeable:  # such as a mapped file, whose pages would have to be read
        return (), None
    return (), np.asarray(array).flat[:: array.size // _SAMPLED + 1].tobytes()


_LOOKS: dict[type, Callable[[Any], Contents]] = {
    list: lambda entries: (entries[:: len(entries) // _SAMPLED + 1], len(entries)),
    dict: lambda entries: (list(islice(entries.values(), _SAMPLED)), len(entries)),
    deque: lambda entries: (list(islice(entries, _SAMPLED)), len(entries)),
    set: lambda entries: (list(islice(entries, _SAMPLED)), len(entries)),
    np.ndarray: _some_values,
    Tensor: lambda tensor: ((), tensor.is_inference() or write_count(tensor)),
}
