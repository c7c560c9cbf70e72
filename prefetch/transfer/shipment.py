"""The tensors of a batch, grouped into as few copies as is safe. Works in both directions."""

import ctypes
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch.batch.leaves import compact_strides, is_compact, is_dense
from prefetch.subclass import like, plain

SMALL_BYTES = 32 << 10  # up to here, launching a copy costs more than its bytes do
PACK_BYTES = 512 << 10  # the most that keeping one small tensor can keep alive
_ALIGNMENT = 256
_GROUP_ALIGNMENT = 16  # for vector loads, and views as a wider type


class Single:
    """One dense tensor in a copy of its own."""

    __slots__ = ("nbytes", "position", "source")

    def __init__(self, position: int, source: Tensor, nbytes: int) -> None:
        self.position = position
        self.source = source
        self.nbytes = nbytes

    def gather(self, buffer: Tensor, start: int) -> None:
        tensor = self.source
        self.source = _view(buffer, start, tensor.dtype, tensor.shape, compact_strides(tensor))
        if tensor.is_cpu and is_compact(tensor):
            # `copy_` would wake a thread on every core, which the workers need.
            ctypes.memmove(self.source.data_ptr(), tensor.data_ptr(), self.nbytes)
        else:
            self.source.copy_(tensor)

    def unpack(self, arrived: Tensor, leaves: list[Tensor]) -> None:
        leaves[self.position] = like(arrived, leaves[self.position])


class _Group(NamedTuple):
    """Tensors whose rows have one shape, so that one call joins or splits them all."""

    positions: list[int]
    tensors: list[Tensor]
    rows: list[int]


class Pack:
    """Small tensors of one dtype in one copy."""

    __slots__ = ("dtype", "groups", "nbytes", "source")
    source: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nbytes = -_GROUP_ALIGNMENT  # the first group needs no padding
        self.groups: dict[tuple[int, ...] | None, _Group] = {}  # by row shape; None for scalars

    def gather(self, buffer: Tensor, start: int) -> None:
        self.source = _view(buffer, start, self.dtype, (self.nbytes // self.dtype.itemsize,), (1,))
        for row, group, part in self._parts(self.source):
            (torch.stack if row is None else torch.cat)(group.tensors, out=part)

    def unpack(self, arrived: Tensor, leaves: list[Tensor]) -> None:
        # Ordinary views share a version counter, so editing one would break backward through
        # another. The "unsafe" split gives each tensor its own.
        for row, group, part in self._parts(arrived):
            tensors = part.unsafe_split_with_sizes(group.rows)
            for position, packed, tensor in zip(*group[:2], tensors, strict=True):
                if row is None:
                    tensor.squeeze_()
                original = leaves[position]
                leaves[position] = tensor if original is packed else like(tensor, original)

    def _parts(self, flat: Tensor) -> Iterator[tuple[tuple[int, ...] | None, _Group, Tensor]]:
        start = 0
        for row, group in self.groups.items():
            shape = (sum(group.rows), *(row or ()))
            count = math.prod(shape)
            yield row, group, flat[start : start + count].view(shape)
            start += aligned(count * flat.itemsize, _GROUP_ALIGNMENT) // flat.itemsize


class Shipment:
    """Plans the copies for the `leaves` at `positions`. Those in `alone` are never packed."""

    __slots__ = ("odd", "pieces")

    def __init__(
        self, leaves: list[Tensor], positions: Iterable[int], alone: Collection[int] = ()
    ) -> None:
        self.pieces: list[Single | Pack] = []
        self.odd: list[int] = []  # sparse, nested, empty and the like: torch moves those itself
        small: dict[torch.dtype, list[tuple[int, Tensor, int]]] = {}
        for position in positions:
            tensor = leaves[position]
            if not is_dense(tensor) or not (nbytes := tensor.nbytes):
                self.odd.append(position)
                continue
            if type(tensor) is not Tensor:
                tensor = plain(tensor)
            if nbytes > SMALL_BYTES or position in alone or not tensor.is_contiguous():
                self.pieces.append(Single(position, tensor, nbytes))
            else:
                small.setdefault(tensor.dtype, []).append((position, tensor, nbytes))
        for dtype, members in small.items():
            if len(members) == 1:  # such as the labels
                self.pieces.append(Single(*members[0]))
            else:
                self._pack(dtype, members)

    def _pack(self, dtype: torch.dtype, members: list[tuple[int, Tensor, int]]) -> None:
        pack = None
        for position, tensor, nbytes in members:
            if pack is None or pack.nbytes + nbytes + _GROUP_ALIGNMENT > PACK_BYTES:
                self.pieces.append(pack := Pack(dtype))
            row, rows = _split_shape(tensor.shape)
            group = pack.groups.get(row)
            if group is None:
                group = pack.groups[row] = _Group([], [], [])
                pack.nbytes += _GROUP_ALIGNMENT
            pack.nbytes += nbytes
            group.positions.append(position)
            group.tensors.append(tensor)
            group.rows.append(rows)

    def send_odd(self, leaves: list[Tensor], device: torch.device) -> None:
        for position in self.odd:
            leaves[position] = leaves[position].to(device)


@functools.lru_cache(maxsize=1024)
def _split_shape(shape: torch.Size) -> tuple[tuple[int, ...] | None, int]:
    """The shape of a row, and the number of rows."""
    return (tuple(shape[1:]), shape[0]) if shape else (None, 1)


def _view(
    buffer: Tensor, start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    return buffer.view(dtype).as_strided(shape, strides, start // dtype.itemsize)


def room_for(pieces: Iterable[Single | Pack]) -> int:
    return sum(aligned(piece.nbytes) for piece in pieces)


def gather(pieces: Iterable[Single | Pack], buffer: Tensor) -> None:
    """Copy the pieces into a flat uint8 buffer of `room_for` them, and send them from there."""
    start = 0
    for piece in pieces:
        piece.gather(buffer, start)
        start += aligned(piece.nbytes)


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
