"""A batch as it crosses the workers' queue: a pickle whose large buffers lie in a slot."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.batch.leaves import compact_strides, is_compact, is_dense
from prefetch.subclass import plain, with_metadata
from prefetch.transfer.shipment import SMALL_BYTES, aligned
from prefetch.transport.arena import SLOT_BYTES, Arena, Bytes, address_of

# A pipe takes up to 4096 bytes in one piece. A worker that is killed halfway through a longer
# message leaves the parent waiting for the rest for ever.
_PIPE_BYTES = 3500

Extent = tuple[int, int]


class Slot:
    """A worker's room for one batch, claimed when it is first needed."""

    def __init__(self, arena: Arena, worker: int) -> None:
        self.arena = arena
        self.index: int | None = None
        self.used = 0
        self.overflowed = False
        self._worker = worker
        self._memory: Bytes | None = None

    def reserve(self, nbytes: int) -> Bytes | None:
        start = aligned(self.used)
        fits = start + nbytes <= SLOT_BYTES
        if fits and self._memory is None and (claimed := self.arena.claim(self._worker)):
            self.index, self._memory = claimed
        if not fits or self._memory is None:
            self.overflowed = True
            return None
        self.used = start + nbytes
        return self._memory[start : self.used]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        memory = self.reserve(torch.Size(shape).numel() * dtype.itemsize)
        return None if memory is None else torch.frombuffer(memory, dtype=dtype).view(shape)

    def holds(self, address: int) -> bool:
        return self._memory is not None and 0 <= address - address_of(self._memory) < SLOT_BYTES

    def place(self, data: memoryview | bytes) -> Extent | None:
        """Where `data` lies in the slot, after a copy if it lay elsewhere."""
        array = np.frombuffer(data, np.uint8)
        if not self.holds(address_of(array)):
            room = self.reserve(array.size)
            if room is None:
                return None
            room[:], array = array, room
        start = (address_of(array) - self.arena.address) % SLOT_BYTES
        return start, start + array.size


class Message:
    """Unpickles as the batch itself, so one that the DataLoader discards frees its slot too."""

    def __init__(self, batch: Any, slot: Slot, copy_out_lesser: bool) -> None:
        extents: list[Extent] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            extent = slot.place(data) if data.nbytes > SMALL_BYTES else None
            if extent is not None:
                extents.append(extent)
            return extent is None

        file = io.BytesIO()
        _Pickler(slot, file, 5, True, stays_in_pickle).dump(batch)
        pickled = file.getvalue()
        body = (len(pickled) > _PIPE_BYTES and slot.place(pickled)) or pickled
        place = slot.arena.name, slot.index, slot.used, slot.overflowed
        self._contents = (*place, body, extents, copy_out_lesser)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._contents


def _receive(
    name: tuple[int, int],
    slot: int | None,
    used: int,
    overflowed: bool,
    body: Any,
    extents: list[Extent],
    copy_out_lesser: bool,
) -> Any:
    arena = Arena.find(name)
    arena.status.misses += overflowed
    if slot is None:
        return pickle.loads(body)
    loan = arena.lend(slot, used)
    buffers = [loan[start:stop] for start, stop in extents]
    if copy_out_lesser and buffers:  # so that keeping the masks, say, does not keep the images
        largest = max(buffer.size for buffer in buffers)
        buffers = [buffer.copy() if buffer.size * 8 < largest else buffer for buffer in buffers]
    pickled = body if type(body) is bytes else loan[body[0] : body[1]].data
    return pickle.loads(pickled, buffers=buffers)


class _Pickler(ForkingPickler):
    """What it leaves alone is pickled as the DataLoader would, through torch's own reducers."""

    def __init__(self, slot: Slot, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slot = slot

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and is_dense(value) and value.is_cpu):
            return NotImplemented
        if type(value) is not Tensor:
            if type(value).__reduce_ex__ is not Tensor.__reduce_ex__:
                return NotImplemented
            return with_metadata, (plain(value), type(value), vars(value))
        if not value.numel():
            return _new, (tuple(value.shape), value.dtype)
        tensor = value
        is_large = value.nbytes > SMALL_BYTES
        if not is_compact(value) or (is_large and not self._slot.holds(value.data_ptr())):
            flat = (self._slot.empty if is_large else _new)((value.numel(),), value.dtype)
            if flat is None:
                return NotImplemented
            tensor = flat.as_strided(value.shape, compact_strides(value)).copy_(value)
        memory = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
        return _rebuild, (pickle.PickleBuffer(memory.data), *layout)


def _new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _rebuild(
    memory: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)
