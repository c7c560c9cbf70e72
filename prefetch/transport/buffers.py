"""A loader's shared buffers: how many there are, and locking their pages."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.device import device_module, has_streams, selected
from prefetch.forking import finalize_in_this_process
from prefetch.job import Job
from prefetch.transport import file
from prefetch.transport.arena import Arena
from prefetch.transport.collate import SharedCollate
from prefetch.transport.file import MemoryMap

logger = logging.getLogger("prefetch")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

# Locked pages must stay mapped until they are unlocked, in whatever order the GC finalizes things.
_kept_mapped: set[MemoryMap] = set()


def obstacle(loader: object) -> str | None:
    """Why shared buffers cannot serve this loader, if they cannot."""
    if not file.is_supported():
        return "they need Linux, with memfd_create in its C library"
    if not isinstance(loader, DataLoader):
        return f"they need a DataLoader, not a {type(loader).__name__}"
    if not loader.num_workers:
        return "they need a DataLoader with num_workers above 0"
    return None


class SharedBuffers:
    """Owns a loader's arena and its page locks, until this object dies.

    Whoever queues a copy from the buffers keeps this object until the copy has ended. Any thread
    may call `holds` and `stop_locking`; the rest is for the loop's thread.
    """

    arena: Arena  # from the first `collate_for` on
    _pid: int | None = None  # of the process that owns the arena
    _warned = False

    def __init__(self, device: torch.device, depth: int) -> None:
        self._device, self._depth = device, depth
        self.can_lock = has_streams(device) and hasattr(device_module(device), "cudart")
        self.has_locks = False
        self._locked: list[MemoryMap] = []
        self._mapping_at: Callable[[int], MemoryMap | None] = lambda address: None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._pid == os.getpid():
            # First, as the device would go on reading the old pages of a locked range.
            self.unlock_all()
            self.arena.retire()

    def collate_for(self, loader: DataLoader[Any], *, keep_layout: bool) -> SharedCollate:
        """The collate function for one new set of `loader`'s workers. May raise OSError.

        Their slots serve later workers after its `release`, or once it has died.
        """
        if self._pid != os.getpid():  # first use, or a forked child, which needs a file of its own
            self.arena = Arena()
            self._mapping_at, self._locked, self.has_locks = self.arena.mapping_at, [], False
            self._pid = os.getpid()
        # Besides those being filled: `depth` read ahead, two in use or in a copy, and a spare.
        per_worker = (loader.prefetch_factor or 0) + -(-(self._depth + 3) // loader.num_workers)
        lease = self.arena.lease(loader.num_workers, per_worker)
        on_host = not has_streams(self._device)
        collate = SharedCollate(loader.collate_fn, lease, keep_layout, copy_small_fields=on_host)
        finalize_in_this_process(collate, lease.release)
        return collate

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor lies in one of the buffers."""
        return self._mapping_at(tensor.data_ptr()) is not None

    def lock(self, tensor: Tensor) -> bool:
        """Page-lock the slot that `tensor` lies in, before any copy from it is queued."""
        mapping = self._mapping_at(tensor.data_ptr())
        return mapping is not None and (mapping.is_locked or self._lock(mapping))

    def stop_locking(self, because: str) -> None:
        if self.can_lock:
            self.can_lock = False
            self.arena.status.locking = f"staged, as {because}"

    def unlock_all(self) -> None:
        """Unlock every slot. Call it only once every copy from them has ended."""
        self._unlock(list(self._locked))

    def _lock(self, mapping: MemoryMap) -> bool:
        if not self.can_lock:
            return False
        # A slot's outgrown mappings stay locked, since unlocking waits for the whole device. They
        # show the same pages, so they take no more memory.
        error = self._register(mapping)
        if error and (outgrown := [old for old in self._locked if old.offset == mapping.offset]):
            self._unlock(outgrown)  # safe: the slot was refilled, so their copies have ended
            error = self._register(mapping)
        if error:
            self._give_up(error)
            return False
        mapping.is_locked = self.has_locks = True
        self._locked.append(mapping)
        _kept_mapped.add(mapping)
        if self.can_lock:  # the reader may have stopped it meanwhile
            self.arena.status.locking = "page-locked"
        return True

    def _register(self, mapping: MemoryMap) -> int:
        def register() -> int:
            module = device_module(self._device)
            module.set_device(self._device.index)
            return int(module.cudart().cudaHostRegister(mapping.start, mapping.nbytes, _PORTABLE))

        # A failed call leaves an error with its thread, which torch would raise at the next
        # kernel launch and has no way to clear.
        error: int = Job("prefetch-lock", register).result()
        return error

    def _unlock(self, mappings: list[MemoryMap]) -> None:
        for mapping in mappings:
            with selected(self._device):
                device_module(self._device).cudart().cudaHostUnregister(mapping.start)
            mapping.is_locked = False
            self._locked.remove(mapping)
            _kept_mapped.discard(mapping)
        self.has_locks = bool(self._locked)

    def _give_up(self, error: int) -> None:
        self.stop_locking(f"page-locking gave error {error}")
        if not SharedBuffers._warned:
            SharedBuffers._warned = True
            logger.warning(
                "Shared buffers cannot be page-locked here (cudaHostRegister gave error %d), so "
                "each batch is copied once more, into pinned memory.",
                error,
            )
