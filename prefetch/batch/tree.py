"""The one walk over a batch: its tensors in a list, and the way to put others in their place.

Torch's pytree, optree and lightning-utilities were the alternatives. The first is private, and
the first two treat every subclass and dataclass that nobody registered as a leaf. The third calls
constructors, refuses frozen dataclasses, and is several times too slow.
"""

import datetime
import enum
import numbers
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from prefetch.batch import containers
from prefetch.batch.containers import Opened, Opener
from prefetch.batch.leaves import from_array, is_numeric

MAX_DEPTH = 100

T = TypeVar("T")
Outline = list[Any]

_STRINGS = frozenset([str])

_ATOMS = (
    *(str, bytes, bytearray, numbers.Number, type(None), os.PathLike, enum.Enum, range),
    *(datetime.date, datetime.time, datetime.timedelta, uuid.UUID, slice, type, weakref.ref),
    *(np.generic, torch.Size, torch.dtype, torch.device),
)
# What a type is, where it is not a container with an opener.
_ATOM, _TENSOR, _ARRAY, _UNKNOWN = (object() for _ in range(4))

_registered: dict[type, Opener] = {}
TENSOR_TYPES: set[type] = set()  # those that a walk has found to be leaves


class _Kinds(dict[type, Any]):
    def __missing__(self, cls: type) -> Any:
        if len(self) > 1000:  # a collate function may make a new class for every batch
            self.clear()
        kind = self[cls] = _kind_of(cls)
        if kind is _TENSOR:
            TENSOR_TYPES.add(cls)
        return kind

    def clear(self) -> None:
        super().clear()
        TENSOR_TYPES.clear()


_kinds = _Kinds()


def _kind_of(cls: type) -> Any:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    for bases, kind in ((Tensor, _TENSOR), (np.ndarray, _ARRAY), (_ATOMS, _ATOM)):
        if issubclass(cls, bases):
            return kind
    return containers.opener_for(cls) or _UNKNOWN


def register_container(
    cls: type[T],
    unpack: Callable[[T], Mapping[str, Any]],
    pack: Callable[[T, dict[str, Any]], T],
) -> None:
    """Teach every function of this package to move the contents of `cls` and its subclasses.

    `unpack(value)` returns its fields by name. `pack(value, fields)` returns a new object that is
    like `value` but holds `fields`. These take the place of the class's own `.to()`.
    """
    if not isinstance(cls, type) or not callable(unpack) or not callable(pack):
        raise TypeError("register_container takes a class and two functions: cls, unpack, pack.")
    _registered[cls] = lambda value: Opened(value, dict(unpack(value)), lambda f: pack(value, f))
    _kinds.clear()


class Node:
    """One container: a private copy of its `parts`, and the `children` among those by key.

    A child is a node, or the position of a tensor among the tree's leaves.
    """

    __slots__ = ("children", "close", "moves_itself", "parts", "source")

    def __init__(self, source: Any, parts: Any, close: Callable[[Any], Any] | None = None) -> None:
        self.source = source
        self.parts = parts
        self.close = close
        self.children: dict[Any, Node | int] = {}
        self.moves_itself = False

    def build(self, leaves: Any, move: "Callable[[Node], Any] | None" = None) -> Any:
        """The container with `leaves` for its tensors. `move` builds those that move themselves."""
        parts = self.parts
        for key, child in self.children.items():
            if isinstance(child, int):
                parts[key] = leaves[child]
            elif child.moves_itself and move:
                parts[key] = move(child)
            else:
                parts[key] = child.build(leaves, move)
        return parts if self.close is None else self.close(parts)

    def outline(self, found: list[Any]) -> bool:
        """Add its type, keys and children to `found`. Returns whether these describe it fully."""
        cls, parts = type(self.source), self.parts
        if cls is dict:
            if not _STRINGS.issuperset(map(type, parts)):
                return False
            found += (cls, *parts)
        elif cls is list or cls is tuple:
            found += (cls, len(parts))
        elif self.source is not None:  # which is the root's
            return False
        found.append(len(self.children))
        for key, child in self.children.items():
            found.append(key)
            if not (isinstance(child, int) or child.outline(found)):
                return False
        return True

    def positions(self) -> list[int]:
        """Where the tensors inside are among the tree's leaves."""
        found: list[int] = []
        for child in self.children.values():
            found += [child] if isinstance(child, int) else child.positions()
        return found


class Tree:
    """A batch taken apart. It can be built once, and never writes to the batch."""

    __slots__ = ("has_custom_to", "hides_parts", "leaves", "root", "unmovable")

    def __init__(self, batch: Any, *, owned: bool = False, raw: bool = False) -> None:
        """Walk the batch. `owned` and `raw` are those of `_walk`, for all of it."""
        self.leaves: list[Tensor] = []
        self.unmovable: list[Any] = []  # objects that nothing here can move
        self.has_custom_to = False
        self.hides_parts = False  # there may be tensors or arrays besides the leaves
        self.root = Node(None, [batch])
        self._walk(self.root, ((0, batch),), 0, owned, raw)

    def build(self, leaves: list[Any], move: Callable[[Node], Any] | None = None) -> Any:
        return self.root.build(leaves, move)[0]

    def outline(self) -> Outline | None:
        """A value that is equal for batches of one structure.

        None unless the batch is only tensors in plain containers.
        """
        found: Outline = []
        return found if self.leaves and not self.unmovable and self.root.outline(found) else None

    def _walk(
        self, node: Node, parts: Iterable[tuple[Any, Any]], depth: int, owned: bool, raw: bool
    ) -> None:
        """Fill in the children of `node`.

        An `owned` part lies inside an object with a `.to()`, which decides what moves, so nothing
        there is unmovable. `raw` arrays stay arrays, as that `.to()` or the loop may expect them.
        """
        if depth > MAX_DEPTH:
            raise ValueError(
                f"The batch contains itself, or is nested more than {MAX_DEPTH} levels deep, at a "
                f"{type(node.source).__name__}. Return a flatter one from collate_fn."
            )
        leaves, children = self.leaves, node.children
        for key, value in parts:
            cls = type(value)
            if cls in TENSOR_TYPES or (kind := _kinds[cls]) is _TENSOR:
                children[key] = len(leaves)
                leaves.append(value)
            elif kind is _ATOM:
                continue
            elif cls is dict:
                child = children[key] = Node(value, value.copy())
                self._walk(child, value.items(), depth + 1, owned, raw)
            elif cls is list or cls is tuple:
                child = children[key] = Node(value, list(value), None if cls is list else tuple)
                self._walk(child, enumerate(value), depth + 1, owned, raw)
            elif kind is _ARRAY:
                self._add_array(node, key, value, raw)
            elif kind is not _UNKNOWN:
                children[key] = self._open(value, kind, depth + 1, owned, raw)
            elif owned and _holds_tensors(value):
                children[key] = self._open(value, containers.open_object, depth + 1, owned, raw)
            else:
                self.hides_parts = True
                if not owned:
                    self.unmovable.append(value)

    def _open(self, value: Any, opener: Opener, depth: int, owned: bool, raw: bool) -> Node:
        node = Node(*opener(value))
        if containers.moves_itself(type(value)) and opener not in _registered.values():
            raw = raw or not (owned or isinstance(value, Mapping))
            node.moves_itself = self.has_custom_to = owned = True
        self._walk(node, node.parts.items(), depth, owned, raw)
        return node

    def _add_array(self, node: Node, key: Any, array: np.ndarray[Any, Any], raw: bool) -> None:
        if raw or array.dtype.kind in "SUTO":
            # Copied, as the source may refill it while this batch waits.
            node.children[key] = Node(array, array.copy("K"))
            if array.dtype.hasobject:
                is_plain = all(_kinds[type(item)] is _ATOM for item in array.flat)
                self.hides_parts |= array.dtype.kind != "O" or not is_plain
        elif is_numeric(array):
            node.children[key] = len(self.leaves)
            self.leaves.append(from_array(array))
        else:
            self.unmovable.append(array)
            self.hides_parts = True


_EMPTY = Tree(None)


def in_attributes(tree: Tree) -> Tree:
    """The tree of what its tensors hold in their attributes, as MONAI's do."""
    attributes = [*filter(None, map(vars, tree.leaves))]
    return Tree(attributes, raw=True) if attributes else _EMPTY


def _holds_tensors(value: object) -> bool:
    """Whether a plain object is data, and not a dataset, logger or the like that it refers to."""
    if isinstance(value, (type, ModuleType, *weakref.ProxyTypes)) or hasattr(value, "__getitem__"):
        return False
    for part in containers.attributes_of(value).values():
        inner = part.values() if type(part) is dict else part if type(part) in (list, tuple) else ()
        if isinstance(part, Tensor) or any(isinstance(item, Tensor) for item in inner):
            return True
    return False
