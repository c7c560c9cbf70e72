"""Which tensors of a batch are the images, which stay on the CPU, and what cannot move."""

import logging
import warnings
from collections.abc import Iterable, Sequence, Set
from typing import Any

from prefetch.batch import naming
from prefetch.batch.naming import Field
from prefetch.batch.tree import Node, Outline, Tree

FieldNames = str | int | Iterable[str | int]
Located = tuple[list[int], Set[int]]  # shared between batches, so never written to

_NOWHERE: Located = [], frozenset()

IMAGE_NAMES = ("image", "images", "img", "pixel_values", "input", "inputs")

logger = logging.getLogger("prefetch")


class Fields:
    """Applies `images=` and `keep_on_cpu=` to each batch of one loader.

    `normalizing` says that the images are needed, and `scaling` that their values will change.
    `keeps_arrays` leaves NumPy's arrays on the CPU as they are, and not as tensors.
    """

    def __init__(
        self,
        images: FieldNames | None = None,
        keep_on_cpu: FieldNames | None = (),
        *,
        normalizing: bool = False,
        scaling: bool = False,
        keeps_arrays: bool = False,
        reported: set[str] | None = None,
    ) -> None:
        self.keeps_arrays = keeps_arrays
        self._images = _parse("images", images)
        self._kept = _parse("keep_on_cpu", keep_on_cpu)
        if images is not None and not self._images:
            raise ValueError("images= names no field. Name at least one, or leave it out.")
        self._normalizing = normalizing
        self._reported = set() if reported is None else reported
        self._names_checked = False
        self._is_asked = bool(normalizing or self._images or self._kept)
        self._warns_of_siblings = scaling and images is None
        self._last: tuple[Outline | None, Located] = None, _NOWHERE

    def locate(self, tree: Tree) -> Located:
        """The positions, among the leaves, of the images and of what stays on the CPU."""
        if not (self._is_asked or tree.unmovable):
            return _NOWHERE
        # Most batches have the structure of the one before.
        outline = tree.outline()
        last_outline, located = self._last
        if outline is None or outline != last_outline:
            located = self._search(tree)
            self._last = outline, located
        return located

    def _search(self, tree: Tree) -> Located:
        images: list[int] = []
        kept: list[Field] = []
        if self._is_asked and not is_empty(tree):
            # A later batch may lack a field to keep, but images must never slip through raw.
            kept = _select(tree, "keep_on_cpu", self._kept, required=not self._names_checked)
            named = _select(tree, "images", self._images, required=True)
            if self._normalizing:
                images = _image_positions(tree, named or [_default_images(tree)])
            self._names_checked = True
        staying = frozenset(position for field in kept for position in field.positions())
        if staying.intersection(images):
            raise ValueError(
                "keep_on_cpu names the images, which are normalized on the device. "
                "Take them out of keep_on_cpu, or name other ones with images=."
            )
        if images and self._warns_of_siblings:
            self._warn_of_sibling(tree, images, staying)
        if tree.unmovable:
            self._report_unmovable(tree, kept)
        return images, staying

    def _warn_of_sibling(self, tree: Tree, images: list[int], staying: Set[int]) -> None:
        kinds = {
            position: (leaf.shape, leaf.dtype)
            for position, leaf in enumerate(tree.leaves)
            if position not in staying and not leaf.is_nested
        }
        like_images = {kinds.pop(position, None) for position in images}
        for position, kind in kinds.items():
            if kind in like_images:
                self._warns_of_siblings = False
                warnings.warn(
                    f"Only {_name_at(tree, images[0])} is normalized, though "
                    f"{_name_at(tree, position)} has the same shape and dtype. Name all the fields "
                    "to normalize with images=, which also ends this warning.",
                    stacklevel=2,
                )
                return

    def _report_unmovable(self, tree: Tree, kept: list[Field]) -> None:
        new = [value for value in tree.unmovable if _type_name(value) not in self._reported]
        if not new:
            return
        staying = {id(inner.value) for field in kept for _, inner in naming.walk(field)}
        for value in new:
            name = _type_name(value)
            if name not in self._reported and id(value) not in staying:
                self._reported.add(name)
                logger.warning(
                    "A %s in %s cannot be moved and passes unchanged. Give it a .to(device), "
                    "call prefetch.register_container, or name it in keep_on_cpu.",
                    name,
                    naming.name_of(tree, value),
                )


def _name_at(tree: Tree, position: int) -> str:
    fields = naming.walk(naming.whole(tree))
    return next((f"field '{name}'" for name, at in fields if at.child == position), "an attribute")


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _parse(option: str, names: Any) -> list[list[str]]:
    if names is None:
        return []
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    parsed = []
    for name in [names] if is_one else names:
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise TypeError(
                f"{option}= takes field names such as 'image', 0 or 'targets.*.id', "
                f"or a list of them, not {name!r}."
            )
        parsed.append((name if isinstance(name, str) else str(name)).split("."))
    return parsed


def _select(tree: Tree, option: str, names: list[list[str]], *, required: bool) -> list[Field]:
    fields = []
    for path in names:
        found = naming.select(naming.whole(tree), path)
        if required and not found:
            raise ValueError(
                f"{option}='{'.'.join(path)}' matches nothing in the batch. {naming.describe(tree)}"
            )
        fields += found
    return fields


def is_empty(tree: Tree) -> bool:
    """Whether the batch is None, or containers with nothing else in them."""
    return not tree.leaves and _is_empty(naming.whole(tree))


def _is_empty(field: Field) -> bool:
    node = field.child
    if isinstance(node, Node) and type(node.parts) in (list, dict):
        return all(_is_empty(item) for item in naming.items(node).values())
    return field.value is None


def _default_images(tree: Tree) -> Field:
    batch = naming.whole(tree)
    node = batch.child
    if not isinstance(node, Node):
        return batch
    if type(node.parts) is list:
        return Field(node, 0)
    found = {name: field for name in IMAGE_NAMES if (field := naming.named(node, name))}
    if len(found) == 1:
        return found.popitem()[1]
    if not found and isinstance(node.source, Sequence) and (first := naming.named(node, "0")):
        return first
    if not found and isinstance(node.source, tuple):
        return Field(node, 0)
    problem = f"both {' and '.join(found)}" if found else f"none of {', '.join(IMAGE_NAMES)}"
    raise ValueError(
        f"Cannot tell what to normalize: the batch has {problem}. Name the field with images=. "
        + naming.describe(tree)
    )


def _image_positions(tree: Tree, fields: list[Field]) -> list[int]:
    positions: dict[int, None] = {}  # two names for one field must not normalize it twice
    for field in fields:
        child = field.child
        is_sequence = isinstance(child, Node) and isinstance(child.source, Sequence)
        members = (
            naming.items(child).values() if isinstance(child, Node) and is_sequence else [field]
        )
        for member in members:
            if not isinstance(position := member.child, int):
                raise TypeError(
                    "The images must be a tensor or a sequence of tensors, but "
                    f"{naming.name_of(tree, member.value)} is a {type(member.value).__name__}. "
                    f"Name the right field with images=. {naming.describe(tree)}"
                )
            positions[position] = None
    return list(positions)
