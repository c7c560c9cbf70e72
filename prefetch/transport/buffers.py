"""The parent's side of the shared buffers: how many there are, and locking their pages."""

import logging
import mmap
import os
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.device import device_module, has_streams, selected
from prefetch.job import Job
from prefetch.transport.arena import SLOT_BYTES, Arena
from prefetch.transport.collate import SharedCollate

logger = logging.getLogger("prefetch")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


def obstacle(loader: Any) -> str | None:
    """Why shared buffers cannot serve this loader, if they cannot."""
    if not hasattr(os, "memfd_create"):
        return "they need Linux, and a Python with os.memfd_create"
    if not isinstance(loader, DataLoader):
        return f"they need a DataLoader, not a {type(loader).__name__}"
    if not loader.num_workers:
        return "they need a DataLoader with num_workers above 0"
    return None


class SharedBuffers:
    """A loader's shared buffers, for its whole life. They are freed when this object dies."""

    _warned = False

    def __init__(self, device: torch.device, depth: int) -> None:
        self._device, self._depth = device, depth
        self._sets: list[tuple[_Set, list[bool]]] = []
        self.can_lock = has_streams(device) and hasattr(device_module(device), "cudart")

    def collate_for(self, loader: DataLoader[Any], *, keep_layout: bool) -> SharedCollate:
        """The collate function for one new set of `loader`'s workers. May raise OSError."""
        self._sets = [entry for entry in self._sets if not entry[1]]
        slots = _Set(loader, self._device, self._depth)
        self.arena = slots.arena
        on_host = not has_streams(self._device)
        collate = SharedCollate(loader.collate_fn, slots.arena, keep_layout, on_host, [])
        self._sets.append((slots, collate.released))
        return collate

    def stop_locking(self, because: str) -> None:
        self.can_lock = False
        for slots, _ in self._sets:
            slots.stop_locking(because)

    @property
    def has_locks(self) -> bool:
        return any(slots.has_locks for slots, _ in self._sets)

    def unlock_all(self) -> None:
        for slots, _ in self._sets:
            slots.unlock_all()

    def holds(self, tensor: Tensor) -> bool:
        return any(slots.holds(tensor) for slots, _ in self._sets)

    def lock(self, tensor: Tensor) -> bool:
        return any(slots.holds(tensor) and slots.lock(tensor) for slots, _ in self._sets)


class _Set:
    """The slots of one set of workers. Their memory is given up when this object dies."""

    _locked: dict[int, int]

    def __init__(self, loader: DataLoader[Any], device: torch.device, depth: int) -> None:
        # Besides those being filled: `depth` read ahead, two in use or in a copy, and a spare.
        per_worker = (loader.prefetch_factor or 0) + -(-(depth + 3) // loader.num_workers)
        self.arena = Arena.create(loader.num_workers, per_worker)
        self._device = device
        self.can_lock = has_streams(device) and hasattr(device_module(device), "cudart")
        self._locked = {}  # bytes, by slot

    def __del__(self) -> None:
        if hasattr(self, "_locked") and not sys.is_finalizing():
            # First, as the device would go on reading the old pages of a locked range.
            self.unlock_all()
            self.arena.retire()

    def stop_locking(self, because: str) -> None:
        if self.can_lock:
            self.can_lock = False
            self.arena.status.locking = f"staged, as {because}"

    @property
    def has_locks(self) -> bool:
        return bool(self._locked)

    def unlock_all(self) -> None:
        """Only once every copy from these slots has ended."""
        for slot in list(self._locked):
            self._unlock(slot)

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.arena.address < self.arena.slots * SLOT_BYTES

    def lock(self, tensor: Tensor) -> bool:
        """Page-lock the batch that `tensor` is part of, before any copy from it is queued."""
        slot = (tensor.data_ptr() - self.arena.address) // SLOT_BYTES
        used, locked = self.arena.used[slot], self._locked.get(slot, 0)
        if used <= locked:
            return True
        if not self.can_lock:
            return False
        if locked:  # safe: the slot was refilled, so the copies of its last batch have ended
            self._unlock(slot)
            used = min(used + used // 4, SLOT_BYTES)  # room for shapes to vary
        nbytes = -(-used // mmap.PAGESIZE) * mmap.PAGESIZE
        # A failed call leaves an error with its thread, which torch would raise at the next
        # kernel launch and has no way to clear.
        error = Job("prefetch-lock", self._register, slot, nbytes).result()
        if error:
            self._give_up(error)
        else:
            self._locked[slot] = nbytes
            if self.can_lock:  # the reader may have stopped it meanwhile
                self.arena.status.locking = "page-locked"
        return not error

    def _register(self, slot: int, nbytes: int) -> int:
        module = device_module(self._device)
        module.set_device(self._device.index)
        return int(module.cudart().cudaHostRegister(self._start(slot), nbytes, _PORTABLE))

    def _unlock(self, slot: int) -> None:
        with selected(self._device):
            device_module(self._device).cudart().cudaHostUnregister(self._start(slot))
        del self._locked[slot]

    def _start(self, slot: int) -> int:
        return self.arena.address + slot * SLOT_BYTES

    def _give_up(self, error: int) -> None:
        self.stop_locking(f"page-locking gave error {error}")
        if not SharedBuffers._warned:
            SharedBuffers._warned = True
            logger.warning(
                "Shared buffers cannot be page-locked here (cudaHostRegister gave error %d), so "
                "each batch is copied once more, into pinned memory.",
                error,
            )
