"""A quick way to take apart the usual batch: a tensor, or one list, tuple or dict of tensors."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor

from prefetch.batch.tree import TENSOR_TYPES, Node, Outline, Tree

_ONLY = itemgetter(0)  # builds a batch that is just its one tensor


class FlatTree(Tree):
    """A tree that makes its nodes only when `root` is read, as in a search by field name."""

    __slots__ = ("_cls", "_keys", "_root", "_values")
    has_custom_to = hides_parts = False
    unmovable: Any = ()

    def __init__(
        self, cls: Callable[[Any], Any], keys: tuple[Any, ...] | None, values: tuple[Tensor, ...]
    ) -> None:
        self.leaves = [*values]
        self._cls, self._keys, self._values = cls, keys, values
        self._root: Node | None = None

    @property
    def root(self) -> Node:  # type: ignore[override]
        if self._root is None:
            self._root = Tree(self.build([*self._values])).root
        return self._root

    def build(self, leaves: list[Any], move: Callable[[Node], Any] | None = None) -> Any:
        if self._keys is None:
            return self._cls(leaves)
        return dict(zip(self._keys, leaves, strict=True))

    def outline(self) -> Outline:
        return [self._cls, self._keys or len(self._values)]


def take_apart(batch: Any, *, owned: bool = False, raw: bool = False) -> Tree:
    cls = type(batch)
    if cls in TENSOR_TYPES:
        return FlatTree(_ONLY, None, (batch,))
    if cls is list or cls is tuple or cls is dict:
        values = tuple(batch.values() if cls is dict else batch)
        if values and TENSOR_TYPES.issuperset(map(type, values)):
            return FlatTree(cls, tuple(batch) if cls is dict else None, values)
    return Tree(batch, owned=owned, raw=raw)
