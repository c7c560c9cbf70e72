"""From samples with lazy tensors to a batch of uint8 pixels and their tables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from prefetch.batch.fields import is_empty
from prefetch.batch.tree import Node, Tree
from prefetch.subclass import like, plain
from prefetch.transport.stacking import batch_memory
from prefetch.vision.floats import operations
from prefetch.vision.floats.inspection import has_own_hooks
from prefetch.vision.floats.obstacles import Kind, name_of, refusal
from prefetch.vision.floats.table import Floats, Patch, Table, frames_of, table_of
from prefetch.vision.floats.tensor import (
    LazyTensor,
    floats_of,
    lazy,
    note,
    realize,
    user_attributes,
)
from prefetch.vision.patching import Function
from prefetch.vision.plan import Pixels
from prefetch.vision.plan.jobs import PendingPixels
from prefetch.vision.plan.runner import copy_pixels
from prefetch.vision.report import FLOATS_ON_CPU
from prefetch.vision.session import Session

UINT8 = "uint8 to the device"
_WORTHWHILE_BYTES = 128 << 10  # Fewer pixels become floats sooner than they are recorded.
Copies = Iterable[tuple[Pixels | PendingPixels, Pixels]]  # images, and their places in a batch


class Packing(NamedTuple):
    """What a `RawImages` holds, and so how to make its floats.

    Attributes:
        table: That of all images or, if `is_mixed`, of the first.
        kind: The class of the result.
        boxes: The image and the box of each patch.
        extras: The shapes of the floats that follow the pixels: the patches and, if `is_mixed`,
            the tables of all images.
    """

    table: Table
    kind: type[Tensor]
    shape: tuple[int, ...]
    is_interleaved: bool
    is_mixed: bool
    boxes: tuple[tuple[int, tuple[slice, ...]], ...]
    extras: tuple[tuple[int, ...], ...]

    @property
    def extras_start(self) -> int:
        return -(-math.prod(self.shape) // 8) * 8

    def split(self, data: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Views of the pixels and of the extras."""
        if data.ndim > 1:
            return data, []
        extras = []
        if self.extras:
            values = data[self.extras_start :].view(self.table.dtype)
            parts = values.split([math.prod(shape) for shape in self.extras])
            data, extras = data[: math.prod(self.shape)], list(map(Tensor.view, parts, self.extras))
        if not self.is_interleaved:
            return data.view(self.shape), extras
        *outer, channels, height, width = self.shape
        return data.view(*outer, height, width, channels).movedim(-1, -3), extras


class RawImages(Tensor):
    """A batch of uint8 pixels. With extras it is flat bytes: the pixels, then the extras."""

    packing: Packing

    def pin_memory(self, *arguments: Any) -> Tensor:
        return like(plain(self).pin_memory(*arguments), self)


def _pack(
    floats: Floats, kind: type[Tensor], session: Session, *, may_be_flat: bool
) -> RawImages | None:
    """Copy the images into one uint8 batch, in the shared buffer if there is one."""
    frames, shape, table = floats.frames, floats.shape, floats.frames[0].table
    patches = [(image, patch) for image, frame in enumerate(frames) for patch in frame.patches]
    boxes = tuple((image, patch.box) for image, patch in patches)
    extras = [patch.values for _, patch in patches]
    if is_mixed := len({frame.table for frame in frames}) > 1:
        extras.append(torch.stack([frame.table.values for frame in frames]))
    if extras and not may_be_flat:
        return None
    images: list[Any] = [frame.pixels for frame in frames]
    is_late = session.overlaps and any(isinstance(image, PendingPixels) for image in images)
    if not is_late:
        images = list(map(np.asarray, images))
    is_interleaved = not is_late and shape[-3] > 1 and {x.strides[0] for x in images} == {1}
    shapes = tuple(tuple(values.shape) for values in extras)
    packing = Packing(table, kind, shape, is_interleaved, is_mixed, boxes, shapes)
    size = packing.extras_start + sum(v.nbytes for v in extras) if extras else math.prod(shape)
    session.has_gained |= size >= _WORTHWHILE_BYTES
    data = batch_memory((size,), torch.uint8)
    pixels, targets = packing.split(data)
    copies = zip(images, pixels.numpy().reshape(-1, *shape[-3:]), strict=True)
    if is_late:
        session.tensors.late_copies += copies
    else:
        copy_all(copies)
    for target, values in zip(targets, extras, strict=True):
        target.copy_(values)
    raw = (data if extras else pixels).as_subclass(RawImages)
    raw.packing = packing
    return raw


def copy_all(copies: Copies) -> None:
    for image, target in copies:
        copy_pixels(np.asarray(image), target)


def _unpack(raw: RawImages) -> Tensor:
    packing = raw.packing
    pixels, extras = packing.split(plain(raw))
    tables = list(map(table_of, extras.pop())) if packing.is_mixed else [packing.table]
    frames = frames_of(pixels.numpy(), tables)
    for (image, box), values in zip(packing.boxes, extras, strict=True):
        frames[image] = frames[image]._replace(patches=(*frames[image].patches, Patch(box, values)))
    return lazy(Floats(frames, packing.shape[:-3]), packing.kind)


def pack_images(tree: Tree, session: Session, count: int, *, is_last: bool = True) -> Any:
    """The batch with raw images for its lazy tensors. Notes whether its floats move."""
    state = session.tensors
    packed: dict[int, Tensor] = {}  # by id, so that a tensor in two places stays one
    are_normalized = []
    leaves = _lazy_leaves(tree)
    _realize_unpackable(leaves, tree)
    for leaf in (each for each in leaves if isinstance(each, LazyTensor)):
        floats = floats_of(leaf)
        # An object with a `.to()`, such as a TensorDict, may not take a flat tensor.
        raw = floats and _pack(floats, leaf._kind, session, may_be_flat=not tree.has_custom_to)
        packed[id(leaf)] = _materialize(leaf) if raw is None else raw
        if floats and raw is not None:
            are_normalized.append(floats.is_normalized)
    state.batch_hides_parts |= tree.hides_parts
    if tree.hides_parts and not are_normalized:
        note(Kind.HINT, "no image is found, and the batch holds objects of unknown classes")
    obstacle, is_known = state.obstacles.verdict(are_normalized), bool(state.obstacles)
    state.obstacles.clear()
    if obstacle is None:
        if is_last:
            session.report.paths["normalization", True, UINT8] += count
    elif session.strict and not is_empty(tree):
        raise ValueError(refusal(obstacle))
    elif is_known or (is_last and not is_empty(tree)):
        session.report.paths["normalization", False, obstacle] += count
    return with_leaves(tree, packed)


def materialize_images(tree: Tree, session: Session) -> Any:
    """The batch with real tensors for its lazy ones, written straight into the shared buffer."""
    real = {id(leaf): _materialize(leaf) for leaf in _lazy_leaves(tree)}
    if any(map(Tensor.is_floating_point, real.values())):
        session.report.counts[FLOATS_ON_CPU] += 1
    session.tensors.batch_hides_parts |= tree.hides_parts
    return with_leaves(tree, real)


def _lazy_leaves(tree: Tree) -> list[LazyTensor]:
    """Each of them once. The pool starts on their pixels."""
    leaves = list({id(leaf): leaf for leaf in tree.leaves if isinstance(leaf, LazyTensor)}.values())
    for leaf in leaves:
        if not leaf._views and (floats := floats_of(leaf, or_uint8=True)):
            floats.queue()
    return leaves


def _realize_unpackable(leaves: list[LazyTensor], tree: Tree) -> None:
    """Make real what would lose its attributes as raw images, or be seen as such."""
    is_seen = bool(leaves) and _has_hooks(tree.root)
    for leaf in leaves:
        if is_seen or user_attributes(leaf):
            realize(leaf, "pickle" if is_seen else "to")


def _has_hooks(node: Node) -> bool:
    kind: Any = type(node.source)
    inner = (child for child in node.children.values() if isinstance(child, Node))
    return has_own_hooks(kind) or any(map(_has_hooks, inner))


def _materialize(leaf: LazyTensor) -> Tensor:
    # Without workers it stays the same tensor, which the dataset may share with the loop.
    if not (floats := get_worker_info() and floats_of(leaf, or_uint8=True)):
        return realize(leaf, "to")
    layout = floats.empty("meta")
    values = batch_memory((layout.numel(),), layout.dtype).as_strided(layout.shape, layout.stride())
    floats.write_into(values)
    return values if leaf._kind is Tensor else values.as_subclass(leaf._kind)


def count_in(tree: Tree) -> int:
    """Count the samples in a batch that the dataset has made itself."""
    return next((len(leaf) for leaf in tree.leaves if leaf.ndim > 3), 1) or 1


def unpack_images(batch: Any) -> Any:
    """The batch with lazy tensors for its raw images, for the stages that go on to work on it."""
    tree = Tree(batch)
    unpacked = {id(raw): _unpack(raw) for raw in tree.leaves if type(raw) is RawImages}
    return with_leaves(tree, unpacked)


def with_leaves(tree: Tree, new: dict[int, Tensor]) -> Any:
    """The batch with `new` leaves, by id. Unlike `Tree.build`, it leaves all else as it is."""
    if new:
        _replace_in(tree.root, [new.get(id(leaf)) for leaf in tree.leaves])
    return tree.root.parts[0]


def _replace_in(node: Node, leaves: list[Tensor | None]) -> bool:
    is_changed = False
    for key, child in node.children.items():
        if isinstance(child, int):
            if leaves[child] is not None:
                node.parts[key], is_changed = leaves[child], True
        elif _replace_in(child, leaves):
            parts = child.parts if child.close is None else child.close(child.parts)
            node.parts[key], is_changed = parts, True
    return is_changed


def collate(original: Function, batch: Sequence[Any], **options: Any) -> Any:
    """Stack lazy tensors lazily. `default_collate` calls this for the samples and each field."""
    if not isinstance(first := batch[0], LazyTensor):
        return original(batch, **options)
    entries = options.get("collate_fn_map") or {}
    if not _is_stacking(entry := entries.get(first._kind, entries.get(Tensor))):
        note(Kind.COMPUTED, f"{name_of(entry)}, in default_collate_fn_map, is given the images")
    elif (floats := operations.stack(batch)) is not None:
        return lazy(floats, operations.kind_of_result(first._kind))
    return original([realize(item, "stack") for item in batch], **options)


def _is_stacking(entry: object) -> bool:
    """Whether it is torch's own function for tensors, or the shared buffers' stand-in for that."""
    home = getattr(entry, "__globals__", None)
    return home is default_collate.__globals__ or home is batch_memory.__globals__
