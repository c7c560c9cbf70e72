"""Finds code that could tell a lazy tensor from a real one. Its loader then gets no lazy tensors.

Torch reports every use of a tensor to its class, except for two: comparing that class by identity,
and handing the tensor's memory to native code. Both show in a function's bytecode.
"""

import builtins
import dis
import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from prefetch.installed import is_programs, nested_code, package_of

_TRUSTED = ("torch", "torchvision", "prefetch")
_CALLED = ("__call__", "forward")
_SPECIAL = (*_CALLED, "__getitem__", "__getitems__", "__iter__", "__next__")
_HOOKS = ("pin_memory", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_DATA = frozenset((str, bytes, int, float, bool, type(None)))
_MAX_OBJECTS = 5000
_MAX_ITEMS = 64  # of a list or a dict: enough for a pipeline, and a million paths cost nothing


def find_observer(roots: Iterable[object]) -> str | None:
    """The name of a function that `roots` may run, and that could tell. None if there is none.

    It follows the program's own code through every name, and an installed library's steps only.
    """
    found = list(roots)
    seen = set(map(id, found))
    for value in islice(found, _MAX_OBJECTS):  # breadth first, as the list grows
        if _can_tell(value):
            return str(getattr(value, "__qualname__", value))
        with suppress(RuntimeError):  # One of the dataset's threads is changing a container.
            for part in _parts(value):
                if type(part) not in _DATA and id(part) not in seen and _may_hold_code(part):
                    seen.add(id(part))
                    found.append(part)
    return None


def _can_tell(value: object) -> bool:
    if type(value) is BuiltinFunctionType:
        is_foreign = (value.__module__ or "torch").partition(".")[0] not in _TRUSTED
        # An extension's docstring has its signature.
        return "to_dlpack" in value.__name__ or (is_foreign and "Tensor" in (value.__doc__ or ""))
    if type(value) is not FunctionType or package_of(value) in _TRUSTED:
        return False
    return any(map(_looks_inside, nested_code(value.__code__)))


@functools.lru_cache(maxsize=1024)
def _looks_inside(code: CodeType) -> bool:
    if "to_dlpack" in code.co_names:
        return True
    takes_a_type = "type" in code.co_names or "__class__" in code.co_names
    if not takes_a_type and "data" not in code.co_names:
        return False
    for operand, step in pairwise(dis.get_instructions(code)):
        if (step.opname, step.argval) == ("STORE_ATTR", "data") and operand.argval != "self":
            return True
        is_builtin = operand.opname == "LOAD_GLOBAL" and operand.argval in vars(builtins)
        is_known = is_builtin or operand.opname == "LOAD_CONST"  # as in `type(x) is list`
        if takes_a_type and step.opname == "IS_OP" and not is_known:
            return True
    return False


def _may_hold_code(value: object) -> bool:
    kind: Any = type(value)
    if kind in (list, tuple, dict, OrderedDict):  # A module has a dozen empty ones, for its hooks.
        return bool(value)
    return callable(value) or issubclass(kind, list | tuple | dict | Dataset) or _is_programs(kind)


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType:
        return _referred_to(value)
    if kind is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, type):
        return _methods(value)
    parts: list[object] = [kind]
    for base, items in (dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__):
        if issubclass(kind, base):  # A subclass's own iteration would run the program's code.
            parts += islice(items(value), _MAX_ITEMS)
    with suppress(AttributeError):
        parts += object.__getattribute__(value, "__dict__").values()
    return parts


def _referred_to(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    if package_of(function) in _TRUSTED or not is_programs(function):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    names = {name for code in nested_code(function.__code__) for name in code.co_names}
    namespaces = [function.__globals__]
    for namespace in namespaces:  # The list grows by the modules that the code names.
        for value in (namespace[name] for name in names & namespace.keys()):
            if not issubclass(type(value), ModuleType):
                yield value
            elif not any(vars(value) is known for known in namespaces):
                namespaces.append(vars(value))


def _methods(kind: type) -> Iterator[object]:
    for base in kind.__mro__:
        members = vars(base)
        if _is_programs(base):
            names = [name for name in members if name in _SPECIAL or not name.startswith("__")]
        else:
            names = [name for name in _CALLED if name in members]
        for member in (members[name] for name in names):
            yield member.__func__ if type(member) in (staticmethod, classmethod) else member


@functools.lru_cache(maxsize=1024)
def _is_programs(kind: type) -> bool:
    return package_of(kind) not in _TRUSTED and is_programs(kind)


@functools.lru_cache(maxsize=1024)
def has_own_hooks(kind: type) -> bool:
    """Whether the program's code would see such a container's tensors on their way to the loop."""
    for members in (vars(base) for base in kind.__mro__ if _is_programs(base)):
        # A named tuple has a `__new__`, and a frozen dataclass with slots gets its state's methods.
        names = _HOOKS if "_fields" in members else (*_HOOKS, "__new__")
        hooks = (members[name] for name in names if name in members)
        if any(getattr(hook, "__module__", None) != "dataclasses" for hook in hooks):
            return True
    return False
