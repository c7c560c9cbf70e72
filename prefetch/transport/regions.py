"""Which bytes must cross for a batch's tensors, and how each tensor lies in them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch.batch.leaves import compact_strides

# Views of one storage cross together unless that takes this many times their own bytes, as it
# would for a few rows of a dataset's large tensor.
_MAX_SPREAD = 4

# A tensor's number in its batch, dtype, offset in bytes within its region, shape and strides.
View = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]


class Region(NamedTuple):
    """Bytes that become one storage in the parent."""

    views: list[View]
    nbytes: int
    source: Tensor  # starts at the region's first byte, or has the values to pack into it
    has_gaps: bool = False  # `source` has, and the region leaves them out


def regions_of(tensors: list[Tensor]) -> Iterator[Region]:
    """Group the tensors by the memory that they share. They must be plain, dense and not empty."""
    by_storage: dict[int, list[tuple[int, Tensor]]] = {}
    for number, tensor in enumerate(tensors):
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append((number, tensor))
    for group in by_storage.values():
        if len(group) > 1 and (region := _together(group)):
            yield region
        else:
            yield from (_alone(*entry) for entry in group)


def views_of(first: Tensor, views: list[View]) -> Iterator[tuple[int, Tensor]]:
    """The tensors of a region that starts where `first` does, by their numbers."""
    storage, start = first.untyped_storage(), first.storage_offset() * first.itemsize
    for number, dtype, offset, shape, strides in views:
        yield number, empty(dtype).set_(storage, (start + offset) // dtype.itemsize, shape, strides)


def _together(group: list[tuple[int, Tensor]]) -> Region | None:
    starts = [int(tensor.storage_offset()) * tensor.itemsize for _, tensor in group]
    stop = max(start + _span(tensor) for start, (_, tensor) in zip(starts, group, strict=True))
    first = min(starts)
    first -= first % max(tensor.itemsize for _, tensor in group)  # keeps every view aligned
    if stop - first > _MAX_SPREAD * sum(_unexpanded(tensor).nbytes for _, tensor in group):
        return None
    views: list[View] = [
        (number, tensor.dtype, start - first, tuple(tensor.shape), tensor.stride())
        for start, (number, tensor) in zip(starts, group, strict=True)
    ]
    source = empty(torch.uint8).set_(group[0][1].untyped_storage(), first, (stop - first,), (1,))
    return Region(views, stop - first, source)


def _alone(number: int, tensor: Tensor) -> Region:
    shape, core, span = tuple(tensor.shape), _unexpanded(tensor), _span(tensor)
    if span <= core.nbytes:
        return Region([(number, tensor.dtype, 0, shape, tensor.stride())], span, tensor)
    packed = zip(compact_strides(core), tensor.stride(), strict=True)
    strides = tuple(stride if original else 0 for stride, original in packed)
    return Region([(number, tensor.dtype, 0, shape, strides)], core.nbytes, core, has_gaps=True)


def _span(tensor: Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def _unexpanded(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def pack(source: Tensor, memory: Tensor) -> Tensor:
    """Copy a tensor with gaps into flat uint8 memory, in its own memory order."""
    layout = source.shape, compact_strides(source)
    return memory.view(source.dtype).as_strided(*layout).copy_(source)


def empty(dtype: torch.dtype, shape: tuple[int, ...] = (0,)) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
