"""A batch as it crosses the workers' queue: a pickle, and where the data of its tensors lies."""

import ctypes
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import tensor_on
from prefetch.transfer.copy_plan import SMALL_BYTES
from prefetch.transport import pickling
from prefetch.transport.arena import Arena
from prefetch.transport.file import Bytes, address_of
from prefetch.transport.regions import Region, empty, pack, regions_of, views_of
from prefetch.transport.stacking import Stacker
from prefetch.transport.writer import Writer

# A pipe takes up to 4096 bytes in one piece. A worker that is killed halfway through a longer
# message leaves the parent waiting for the rest for ever.
_PIPE_BYTES = 3500
_NO_LOAN: Bytes = np.empty(0, np.uint8)  # for a batch that has nothing in a slot

Extent = tuple[int, int]  # offset and size in the slot
# Where some data is: in the slot, right here, or in the tensor of that number that torch shares.
Place = Extent | bytearray | int


class Message:
    """What a worker queues. It unpickles as the batch, so a discarded one frees its slot too."""

    def __init__(
        self,
        batch: Any,
        lease: tuple[int, int],
        writer: Writer,
        stacker: Stacker,
        copy_small_fields: bool,
    ) -> None:
        self._writer, self._stacker = writer, stacker
        self._fallbacks: list[Tensor] = []
        pickled, tensors, buffers = pickling.dumps(batch)
        regions = [(self._place_region(region), region.views) for region in regions_of(tensors)]
        arrays = [self._place_buffer(buffer) or bytearray(buffer) for buffer in buffers]
        body = pickle.dumps((pickled, regions, arrays, copy_small_fields), 5)
        extent = self._place_buffer(body) if len(body) > _PIPE_BYTES else None
        slot = writer.slot, writer.used, writer.overflowed
        self._contents = (lease, *slot, extent or body, self._fallbacks)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._contents

    def discard(self) -> None:
        """Free its slot, in place of sending it. The worker must not have collated since."""
        self._writer.abandon()

    def _place_region(self, region: Region) -> Place:
        _, nbytes, source, has_gaps = region
        is_large = nbytes > SMALL_BYTES
        if has_gaps:
            if is_large and (room := self._writer.reserve(nbytes)):
                pack(source, torch.frombuffer(room[1], dtype=torch.uint8))
                return room[0], nbytes
            source = pack(source, empty(torch.uint8, (nbytes,)))
        if not is_large:
            return bytearray(ctypes.string_at(source.data_ptr(), nbytes))
        if extent := self._place(source.data_ptr(), nbytes):
            return extent
        # Fall back to the DataLoader's IPC. Now, since the queue's thread would swallow an error.
        self._fallbacks.append(source.share_memory_())
        return len(self._fallbacks) - 1

    def _place_buffer(self, data: memoryview | bytes) -> Extent | None:
        array = np.frombuffer(data, np.uint8)
        return self._place(address_of(array), array.size)

    def _place(self, address: int, nbytes: int) -> Extent | None:
        """Where this memory lies in the slot, after a copy if it lay elsewhere."""
        if (offset := self._stacker.send(address, nbytes)) is not None:
            return offset, nbytes
        if (room := self._writer.reserve(nbytes)) is None:
            return None
        ctypes.memmove(address_of(room[1]), address, nbytes)
        return room[0], nbytes


def _receive(
    lease: tuple[int, int],
    slot: int | None,
    used: int,
    overflowed: bool,
    body: Extent | bytes,
    fallbacks: list[Tensor],
) -> Any:
    """Rebuild the batch. Runs in the parent, on the thread that reads the workers' queue."""
    arena = Arena.of_lease(lease)
    arena.status.misses += overflowed
    arena.reclaim()
    loan = _NO_LOAN if slot is None else arena.lend(slot, used)
    description = body if isinstance(body, bytes) else _read(loan, body, 0).data
    pickled, regions, arrays, copy_small_fields = pickle.loads(description)
    least = 0  # bytes of a field that may stay in the slot
    if copy_small_fields and slot is not None:
        # So that keeping the masks, say, does not keep the images' slot.
        places = [place for place, _ in regions] + arrays
        least = max([place[1] for place in places if type(place) is tuple], default=0) // 8
    tensors = {}
    for place, views in regions:
        if type(place) is int:
            first = fallbacks[place]
        else:
            number, dtype, _, shape, strides = views[0]
            memory = place if type(place) is bytearray else _read(loan, place, least)
            if len(views) == 1:
                tensors[number] = tensor_on(memory, dtype).as_strided_(shape, strides)
                continue
            first = tensor_on(memory, torch.uint8)
        tensors.update(views_of(first, views))
    buffers = [p if type(p) is bytearray else _read(loan, p, least) for p in arrays]
    return pickling.loads(pickled, tensors, buffers)


def _read(loan: Bytes, extent: Extent, least: int) -> Bytes:
    offset, size = extent
    data = loan[offset : offset + size]
    return data.copy() if size < least else data
