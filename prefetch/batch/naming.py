"""Names for the parts of a batch: keys, indices and attributes, nested with dots."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from prefetch.batch.containers import Attribute
from prefetch.batch.tree import Node, Tree


class Field(NamedTuple):
    """One part of a container, given by its key there."""

    owner: Node
    key: Any

    @property
    def value(self) -> Any:
        return self.owner.parts[self.key]

    @property
    def child(self) -> Node | int | None:
        return self.owner.children.get(self.key)

    def positions(self) -> list[int]:
        """Where its tensors are among the tree's leaves."""
        child = self.child
        return [] if child is None else [child] if isinstance(child, int) else child.positions()


def whole(tree: Tree) -> Field:
    return Field(tree.root, 0)


def select(field: Field, path: Sequence[str]) -> list[Field]:
    """The fields at `path` below `field`. `*` over an empty container gives that container."""
    if not path:
        return [field]
    node = field.child
    if not isinstance(node, Node):
        return []
    if path[0] == "*":
        inner = items(node).values()
        return [found for item in inner for found in select(item, path[1:])] if inner else [field]
    for length in range(1, len(path) + 1):  # a key may have dots of its own
        item = named(node, ".".join(path[:length]))
        if item is not None and (found := select(item, path[length:])):
            return found
    return []


def named(node: Node, name: str) -> Field | None:
    parts = node.parts
    if isinstance(node.source, tuple) and name in getattr(node.source, "_fields", ()):
        return Field(node, node.source._fields.index(name))  # type: ignore[attr-defined]
    if type(parts) is list:
        is_index = name.removeprefix("-").isdecimal() and -len(parts) <= int(name) < len(parts)
        return Field(node, int(name) % len(parts)) if is_index else None
    if type(parts) is not dict:
        return None
    if name in parts:
        return Field(node, name)
    if field := items(node).get(name):
        return field
    if Attribute(name) in parts:
        return Field(node, Attribute(name))
    return _behind_interface(node, name) if _is_object(node) else None


def items(node: Node) -> dict[str, Field]:
    """The container's items or public attributes, by name."""
    fields = list(_fields(node))
    if not _is_object(node):
        own = [field for field in fields if not isinstance(field.key, Attribute)]
        names = getattr(node.source, "_fields", ()) if isinstance(node.source, tuple) else ()
        return dict(zip(names or [str(field.key) for field in own], own, strict=True))
    if not isinstance(node.source, Mapping | Sequence):
        return {str(field.key): field for field in fields if not str(field.key).startswith("_")}
    shown = node.source.items() if isinstance(node.source, Mapping) else enumerate(node.source)
    inner = _by_identity(node)
    found = {str(key): _find(inner, str(key), value) for key, value in shown}
    return {name: field for name, field in found.items() if field is not None}


def describe(tree: Tree, limit: int = 20) -> str:
    """The names of the batch's fields, for an error message."""
    names = list(islice((name for name, _ in walk(whole(tree)) if name), limit + 1))
    if not names:
        return f"The batch is a {type(whole(tree).value).__name__}, with no fields."
    return f"Its fields are: {', '.join(names[:limit])}{', ...' if names[limit:] else ''}."


def name_of(tree: Tree, value: object) -> str:
    name = next((name for name, field in walk(whole(tree)) if field.value is value), None)
    return "the batch" if name == "" else "an attribute" if name is None else f"field '{name}'"


def walk(field: Field) -> Iterator[tuple[str, Field]]:
    """Every field with its name, the outermost first."""
    queue = [("", field)]
    for name, field in queue:
        yield name, field
        if isinstance(node := field.child, Node):
            inner = items(node) or _stored_items(node)
            queue += [(f"{name}.{key}" if name else key, item) for key, item in inner.items()]


def _is_object(node: Node) -> bool:
    """Whether the container was opened by its attributes alone."""
    keys = node.parts if type(node.parts) is dict else ()
    return bool(keys) and isinstance(next(iter(keys)), Attribute)


def _fields(node: Node) -> Iterator[Field]:
    parts = node.parts
    keys = parts if type(parts) is dict else range(len(parts)) if type(parts) is list else ()
    return (Field(node, key) for key in keys)


def _stored_items(node: Node) -> dict[str, Field]:
    """The items of the mappings in which an object keeps its attributes."""
    stores = [child for child in node.children.values() if isinstance(child, Node)]
    found: dict[str, Field] = {}
    for store in stores:
        if isinstance(store.source, Mapping):
            found = items(store) | found
    return found


def _by_identity(node: Node) -> dict[int, list[Field]]:
    found: dict[int, list[Field]] = {}
    nodes = [node]
    for inner in nodes:
        nodes += [child for child in inner.children.values() if isinstance(child, Node)]
        for field in _fields(inner):
            found.setdefault(id(field.value), []).append(field)
    return found


def _find(inner: dict[int, list[Field]], name: str, value: object) -> Field | None:
    places = inner.get(id(value), [])
    # One tensor may be in two fields; the one stored under this name is meant.
    return min(places, key=lambda field: str(field.key) != name, default=None)


def _behind_interface(node: Node, name: str) -> Field | None:
    """Where an object stores what it serves through a property or its own look-up."""
    value = getattr(node.source, name, None)
    if value is None:
        return _stored_items(node).get(name)
    return _find(_by_identity(node), name, value)
