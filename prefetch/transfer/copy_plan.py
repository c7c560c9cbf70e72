"""Groups a batch's tensors into as few copies as is safe, to a device or from one."""

import ctypes
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.leaves import compact_strides, is_compact
from prefetch.subclass import like, plain

SMALL_BYTES = 32 << 10  # up to here, launching a copy costs more than its bytes do
PACK_BYTES = 512 << 10  # the most that keeping one small tensor can keep alive
_ALIGNMENT = 256
_GROUP_ALIGNMENT = 16  # for vector loads, and views as a wider type

Row = tuple[int, ...] | None  # the shape without its first dimension; None for a scalar
Member = tuple[int, Tensor, int]  # its position, the tensor, and its number of rows
Groups = dict[Row, list[Member]]

# All that decides how a tensor travels, but for its strides, in one call.
_kind_of = attrgetter("dtype", "shape", "layout", "requires_grad", "is_cpu")
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@functools.lru_cache(maxsize=4096)
def _measure(kind: tuple[Any, ...]) -> tuple[int, torch.dtype, Row, int, bool]:
    """A tensor's bytes (0 unless it is dense), dtype, row shape, number of rows and `is_cpu`."""
    dtype, shape, layout, requires_grad, is_cpu = kind
    is_dense = layout is torch.strided and not requires_grad and dtype not in _QUANTIZED
    row, rows = (tuple(shape[1:]), shape[0]) if shape else (None, 1)
    return shape.numel() * dtype.itemsize if is_dense else 0, dtype, row, rows, is_cpu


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


class Pack:
    """Small tensors of one dtype in one copy.

    Those whose rows have one shape form a group, which one call joins or splits.
    """

    __slots__ = ("_dtype", "_parts", "nbytes", "source")
    source: Tensor

    def __init__(self, dtype: torch.dtype, groups: Groups) -> None:
        self._dtype = dtype
        self._parts = []
        self.nbytes = 0
        for row, group in groups.items():
            positions, tensors, rows = zip(*group, strict=True)
            shape = (sum(rows), *(row or ()))
            start = aligned(self.nbytes, _GROUP_ALIGNMENT)
            place = shape, _strides(row or ()), start // dtype.itemsize
            self._parts.append((positions, tensors, rows, row is None, place))
            self.nbytes = start + math.prod(shape) * dtype.itemsize

    def gather(self, buffer: Tensor, start: int) -> None:
        itemsize = self._dtype.itemsize
        flat = self.source = _view(buffer, start, self._dtype, (self.nbytes // itemsize,), (1,))
        for _, tensors, _, are_scalars, (shape, strides, offset) in self._parts:
            part = flat.as_strided(shape, strides, start // itemsize + offset)
            (torch.stack if are_scalars else torch.cat)(tensors, out=part)

    def unpack(self, arrived: Tensor, leaves: list[Tensor]) -> None:
        for positions, _, rows, are_scalars, place in self._parts:
            # Ordinary views share a version counter, so editing one would break backward through
            # another. The "unsafe" split gives each tensor its own.
            tensors: Iterable[Tensor] = arrived.as_strided(*place).unsafe_split_with_sizes(rows)
            if are_scalars:
                tensors = map(Tensor.squeeze_, tensors)
            for position, tensor in zip(positions, tensors, strict=True):
                leaves[position] = tensor


@functools.lru_cache(maxsize=256)
def _strides(row: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor whose rows have this shape."""
    return tuple(math.prod(row[dim:]) for dim in range(len(row) + 1))


class CopyPlan:
    """Plans the copies for the `leaves` at `positions`. Those in `alone` are never packed."""

    __slots__ = ("_subclassed", "irregular", "packs", "singles")

    def __init__(
        self,
        leaves: list[Tensor],
        positions: Iterable[int],
        alone: Collection[int] = (),
        *,
        from_cpu: bool = True,
    ) -> None:
        self.singles: list[Single] = []
        self.packs: list[Pack] = []
        # Sparse, nested, empty or elsewhere: torch moves those itself.
        self.irregular: list[int] = []
        self._subclassed: list[tuple[int, Tensor]] = []
        small: dict[torch.dtype, Groups] = {}
        for position in positions:
            original = leaves[position]
            tensor = original
            if type(tensor) is not Tensor and type(tensor := plain(tensor)) is not Tensor:
                self.irregular.append(position)
                continue
            try:
                nbytes, dtype, row, rows, is_cpu = _measure(_kind_of(tensor))
            except RuntimeError:  # a nested tensor has no shape
                nbytes = 0
            if not nbytes or is_cpu != from_cpu:
                self.irregular.append(position)
                continue
            if tensor is not original:
                self._subclassed.append((position, original))
            if nbytes > SMALL_BYTES or position in alone or not tensor.is_contiguous():
                self.singles.append(Single(position, tensor, nbytes))
                continue
            if dtype not in small:
                small[dtype] = {row: [(position, tensor, rows)]}
            elif row not in (groups := small[dtype]):
                groups[row] = [(position, tensor, rows)]
            else:
                groups[row].append((position, tensor, rows))
        for dtype, groups in small.items():
            first, *others = groups.values()
            if others or len(first) > 1:
                self.packs += _packs(dtype, groups)
            else:  # such as the labels
                position, tensor, _ = first[0]
                self.singles.append(Single(position, tensor, tensor.nbytes))

    @property
    def pieces(self) -> list[Single | Pack]:
        return [*self.singles, *self.packs]

    def send(self, device: torch.device) -> list[Tensor]:
        """Queue one copy for each piece on the current stream."""
        pieces = self.pieces if self.packs else self.singles
        return [piece.source.to(device, non_blocking=True) for piece in pieces]

    def unpack(self, arrived: list[Tensor], leaves: list[Tensor]) -> int:
        """Put what `send` returned in the place of the leaves, and return the bytes moved."""
        moved = index = 0
        for single in self.singles:
            leaves[single.position] = arrived[index]
            moved += single.nbytes
            index += 1
        for pack in self.packs:
            pack.unpack(arrived[index], leaves)
            moved += pack.nbytes
            index += 1
        for position, original in self._subclassed:
            leaves[position] = like(leaves[position], original)
        return moved

    def send_irregular(self, leaves: list[Tensor], device: torch.device) -> None:
        for position in self.irregular:
            leaves[position] = leaves[position].to(device)


def _packs(dtype: torch.dtype, groups: Groups) -> list[Pack]:
    """One pack, or several if that would be larger than `PACK_BYTES`."""
    pack = Pack(dtype, groups)
    if pack.nbytes <= PACK_BYTES:
        return [pack]
    filled: list[Groups] = [{}]
    used = 0
    for row, group in groups.items():
        for member in group:
            nbytes = member[1].nbytes + _GROUP_ALIGNMENT
            if used + nbytes > PACK_BYTES:
                filled.append({})
                used = 0
            filled[-1].setdefault(row, []).append(member)
            used += nbytes
    return [Pack(dtype, groups) for groups in filled]


def _view(
    buffer: Tensor, start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    return buffer.view(dtype).as_strided(shape, strides, start // dtype.itemsize)


def room_for(pieces: Iterable[Single | Pack]) -> int:
    """The bytes that `gather` needs for these pieces."""
    return sum([aligned(piece.nbytes) for piece in pieces])


def gather(pieces: Iterable[Single | Pack], buffer: Tensor) -> None:
    """Copy the pieces into a new uint8 buffer of `room_for` them, to be sent from there."""
    start = 0
    for piece in pieces:
        piece.gather(buffer, start)
        start += aligned(piece.nbytes)


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
