"""One anonymous shared file, cut into slots that each hold a batch.

Each slot belongs to one worker and has a busy flag. Only that worker sets the flag, and only the
parent clears it once a batch was sent, so no lock is needed and nobody ever waits.
"""

import contextlib
import itertools
import mmap
import os
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

# Address space only: a page takes memory once it is written.
SLOT_BYTES = 2 << 30

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_names = itertools.count()
_by_name: weakref.WeakValueDictionary[tuple[int, int], "Arena"] = weakref.WeakValueDictionary()


@dataclass
class Status:
    """What the statistics say of an arena, also after it is gone."""

    misses: int = 0  # batches that took the DataLoader's own way
    locking: str = ""

    def __str__(self) -> str:
        missed = f"{self.misses} batches found no room" if self.misses else ""
        notes = "; ".join(note for note in (self.locking, missed) if note)
        return f"on: {notes}" if notes else "on"


class Arena:
    def __init__(self, descriptor: int, slots: int, per_worker: int, name: tuple[int, int]) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = mmap.mmap(descriptor, slots * SLOT_BYTES + slots)
        self._busy = np.frombuffer(self._memory, np.uint8, offset=slots * SLOT_BYTES)
        self.address = address_of(np.frombuffer(self._memory, np.uint8, count=1))
        self.slots = slots
        self.name = name
        self.used = [0] * slots  # by the latest batch in each slot
        self.status = Status()
        self._per_worker = per_worker
        self._loans: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._retired = False

    @classmethod
    def create(cls, workers: int, per_worker: int) -> "Arena":
        # Unlike a file in /dev/shm, this has no size limit and cannot outlive a killed process.
        descriptor = os.memfd_create("prefetch")
        slots = workers * per_worker
        try:
            os.ftruncate(descriptor, slots * SLOT_BYTES + slots)
        except OSError:
            os.close(descriptor)
            raise
        arena = cls(descriptor, slots, per_worker, (os.getpid(), next(_names)))
        _by_name[arena.name] = arena
        return arena

    @staticmethod
    def find(name: tuple[int, int]) -> "Arena":
        return _by_name[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (DupFd(self._descriptor), self.slots, self._per_worker, self.name)

    def claim(self, worker: int) -> tuple[int, Bytes] | None:
        """In a worker: a free slot and its memory. The lowest, so that few are ever touched."""
        for slot in range(worker * self._per_worker, (worker + 1) * self._per_worker):
            # A collate function may have kept a tensor of an earlier batch.
            if not self._busy[slot] and slot not in self._loans:
                self._busy[slot] = 1
                memory = self._loans[slot] = self._view(slot, SLOT_BYTES)
                return slot, memory
        return None

    def unclaim(self, slot: int) -> None:
        """In a worker: the batch failed, so the parent will never hear of this slot."""
        self._busy[slot] = 0

    def lend(self, slot: int, used: int) -> Bytes:
        """In the parent: the slot's memory. It is free again when this and its views have died."""
        self.used[slot] = used
        loan = self._loans[slot] = self._view(slot, used)
        weakref.finalize(loan, self._take_back, slot).atexit = False
        return loan

    def retire(self) -> None:
        """Return each slot's pages to the system, now or when its loan ends.

        Unmapping would not do: a batch that the user keeps, or another loader's forked worker,
        would keep them all.
        """
        self._retired = True
        for slot in range(self.slots):
            if slot not in self._loans:
                self._discard(slot)

    def _take_back(self, slot: int) -> None:
        if os.getpid() != self.name[0]:  # a forked child's copy of the loan has died, not ours
            return
        if self._retired:
            self._discard(slot)
        self._busy[slot] = 0

    def _discard(self, slot: int) -> None:
        with contextlib.suppress(OSError):  # some sandboxes lack it; unmapping then frees them
            self._memory.madvise(mmap.MADV_REMOVE, slot * SLOT_BYTES, SLOT_BYTES)

    def _view(self, slot: int, nbytes: int) -> Bytes:
        return np.frombuffer(self._memory, np.uint8, count=nbytes, offset=slot * SLOT_BYTES)


def address_of(memory: Bytes) -> int:
    address: int = memory.__array_interface__["data"][0]
    return address


def _attach(descriptor: Any, slots: int, per_worker: int, name: tuple[int, int]) -> Arena:
    return Arena(descriptor.detach(), slots, per_worker, name)
