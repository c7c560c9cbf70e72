"""How each kind of container is taken apart and made again, without calling its constructor."""

import copy
import dataclasses
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple


class Attribute(NamedTuple):
    """The key of a part that is an attribute, kept apart from an item of the same name."""

    name: str

    def __str__(self) -> str:
        return self.name


class Opened(NamedTuple):
    """A container taken apart."""

    source: Any  # an object whose interface still shows the parts
    parts: dict[Any, Any]
    close: Callable[[dict[Any, Any]], Any]  # new parts -> new container; called at most once


Opener = Callable[[Any], Opened]

_BUILTINS = (OrderedDict, defaultdict, dict, list, tuple, deque, set, frozenset)


def opener_for(cls: type) -> Opener | None:
    """How instances of `cls` are opened, or None if they are not containers."""
    if issubclass(cls, _BUILTINS):
        return _open_builtin
    if cls is MappingProxyType:
        return lambda proxy: Opened(proxy, dict(proxy), MappingProxyType)
    # Python-level collections keep their items in attributes. Going through those cannot write
    # to the source, as assigning to an item of a shallow copy could.
    is_collection = issubclass(cls, Collection) and Collection in cls.__mro__
    if (
        is_collection
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, SimpleNamespace | Namespace)
    ):
        return open_object
    return open_object if moves_itself(cls) else None


def moves_itself(cls: type) -> bool:
    return callable(getattr(cls, "to", None))


def attributes_of(value: object) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def open_object(value: Any) -> Opened:
    if not attributes_of(value):  # written in C, or empty: there is nothing to replace
        return Opened(value, {}, lambda parts: value)
    # The copy is what gets opened, because `__copy__` may point inner objects back at it.
    shell = _shallow_copy(value)
    parts = {Attribute(name): part for name, part in attributes_of(shell).items()}
    return Opened(shell, parts, lambda parts: _with_attributes(shell, parts))


def _shallow_copy(value: Any) -> Any:
    cls = type(value)
    if hasattr(cls, "__copy__") and (shell := copy.copy(value)) is not value:
        return shell
    try:
        shell = object.__new__(cls)
    except TypeError:  # it has a base written in C
        return copy.copy(value)
    return _with_attributes(shell, attributes_of(value))


def _with_attributes(target: Any, attributes: Mapping[Any, Any]) -> Any:
    for key, value in attributes.items():
        name = str(key)
        if isinstance(getattr(type(target), name, None), MemberDescriptorType):
            object.__setattr__(target, name, value)
        else:
            vars(target)[name] = value
    return target


def _open_builtin(value: Any) -> Opened:
    base: Any = next(base for base in _BUILTINS if isinstance(value, base))
    items = dict(base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value)))
    is_own_dict = getattr(value, "__dict__", None) is value
    attributes = {} if is_own_dict else attributes_of(value)
    # Attribute-style dicts store each item twice; both must end up as one object again.
    mirrored = [name for name in attributes if name in items and items[name] is attributes[name]]
    others = {Attribute(name): part for name, part in attributes.items() if name not in mirrored}

    def close(parts: dict[Any, Any]) -> Any:
        new = _new_builtin(base, value, {key: parts[key] for key in items})
        if is_own_dict:
            object.__setattr__(new, "__dict__", new)
        return _with_attributes(new, {key: parts[key] for key in (*mirrored, *others)})

    return Opened(value, items | others, close)


def _new_builtin(base: Any, like: Any, items: dict[Any, Any]) -> Any:
    cls = type(like)
    if hasattr(cls, "n_sequence_fields"):  # a named tuple written in C, as `torch.max` returns
        return cls(items.values())
    if base in (tuple, frozenset):
        return base.__new__(cls, items.values())
    new = base.__new__(cls)
    if base is defaultdict:
        base.__init__(new, like.default_factory)
    if base is deque:
        base.__init__(new, items.values(), like.maxlen)
    elif isinstance(new, dict):
        for key, item in items.items():
            base.__setitem__(new, key, item)
    else:
        base.__init__(new, items.values())
    return new
