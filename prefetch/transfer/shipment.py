"""The tensors of a batch, grouped into as few copies as is safe. Works in both directions."""

import ctypes
from collections.abc import Iterable, Sequence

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

    def __init__(self, position: int, tensor: Tensor) -> None:
        self.position = position
        self.source = plain(tensor)
        self.nbytes = self.source.nbytes

    def gather(self, memory: Tensor) -> None:
        tensor = self.source
        self.source = memory.view(tensor.dtype).as_strided(tensor.shape, compact_strides(tensor))
        if tensor.is_cpu and is_compact(tensor):
            # `copy_` would wake a thread on every core, which the workers need.
            ctypes.memmove(self.source.data_ptr(), tensor.data_ptr(), self.nbytes)
        else:
            self.source.copy_(tensor)

    def unpack(self, arrived: Tensor, leaves: list[Tensor]) -> None:
        leaves[self.position] = like(arrived, leaves[self.position])


class Pack:
    """Small tensors of one dtype in one copy."""

    source: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nbytes = 0
        # By the shape of a row (None for scalars), so that one call joins or splits a whole group.
        self.groups: dict[torch.Size | None, list[tuple[int, Tensor, int]]] = {}

    def gather(self, memory: Tensor) -> None:
        self.source = memory.view(self.dtype)
        for (row, group), part in zip(self.groups.items(), self._parts(self.source), strict=True):
            join = torch.stack if row is None else torch.cat
            join([tensor for _, tensor, _ in group], out=part)

    def unpack(self, arrived: Tensor, leaves: list[Tensor]) -> None:
        # Ordinary views share a version counter, so editing one would break backward through
        # another. `.data` and the "unsafe" split both give each tensor its own.
        for (row, group), part in zip(self.groups.items(), self._parts(arrived), strict=True):
            tensors: Sequence[Tensor]
            if row is None:
                tensors = [scalar.data for scalar in part.unbind()]
            else:
                tensors = part.unsafe_split_with_sizes([rows for _, _, rows in group])
            for (position, packed, _), tensor in zip(group, tensors, strict=True):
                original = leaves[position]
                leaves[position] = tensor if original is packed else like(tensor, original)

    def _parts(self, flat: Tensor) -> Iterable[Tensor]:
        start = 0
        for row, group in self.groups.items():
            shape = torch.Size((sum(rows for _, _, rows in group), *(row or ())))
            yield flat[start : start + shape.numel()].view(shape)
            start += aligned(shape.numel() * flat.itemsize, _GROUP_ALIGNMENT) // flat.itemsize


class Shipment:
    """Plans the copies for the `leaves` at `positions`. Those in `alone` are never packed."""

    def __init__(
        self, leaves: list[Tensor], positions: Iterable[int], alone: Iterable[int] = ()
    ) -> None:
        self.singles: list[Single] = []
        self.packs: list[Pack] = []
        self.odd: list[int] = []  # sparse, nested, empty and the like: torch moves those itself
        alone = set(alone)
        filling: dict[torch.dtype, Pack] = {}
        for position in positions:
            tensor = leaves[position]
            if not is_dense(tensor) or not (nbytes := tensor.nbytes):
                self.odd.append(position)
            elif nbytes > SMALL_BYTES or position in alone or not tensor.is_contiguous():
                self.singles.append(Single(position, tensor))
            else:
                pack = filling.get(tensor.dtype)
                if pack is None or pack.nbytes + nbytes + _GROUP_ALIGNMENT > PACK_BYTES:
                    pack = filling[tensor.dtype] = Pack(tensor.dtype)
                    self.packs.append(pack)
                shape = tensor.shape
                row, rows = (shape[1:], shape[0]) if shape else (None, 1)
                is_padded = row not in pack.groups and bool(pack.groups)
                pack.nbytes += nbytes + is_padded * _GROUP_ALIGNMENT
                pack.groups.setdefault(row, []).append((position, plain(tensor), rows))

    @property
    def pieces(self) -> list[Single | Pack]:
        return [*self.singles, *self.packs]

    def send(self, device: torch.device) -> list[Tensor]:
        """Queue one copy for each piece on the current stream."""
        return [piece.source.to(device, non_blocking=True) for piece in self.pieces]

    def send_odd(self, leaves: list[Tensor], device: torch.device) -> None:
        for position in self.odd:
            leaves[position] = leaves[position].to(device)

    def unpack(self, arrived: list[Tensor], leaves: list[Tensor]) -> None:
        """Put what `send` returned in the place of the leaves that it came from."""
        for piece, tensor in zip(self.pieces, arrived, strict=True):
            piece.unpack(tensor, leaves)


def room_for(pieces: Iterable[Single | Pack]) -> int:
    return sum(aligned(piece.nbytes) for piece in pieces)


def gather(pieces: Iterable[Single | Pack], buffer: Tensor) -> None:
    """Copy the pieces into a flat uint8 buffer, which they are then sent from."""
    start = 0
    for piece in pieces:
        piece.gather(buffer[start : start + piece.nbytes])
        start += aligned(piece.nbytes)


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
