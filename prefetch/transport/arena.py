"""The parent's side of the slots: it leases them to workers, and lends their batches out."""

import errno
import itertools
import os
import threading
from dataclasses import dataclass

from prefetch.forking import finalize_in_this_process
from prefetch.transport.file import Bytes, SharedFile
from prefetch.transport.slots import CLAIMED, FREE, LENT, MAX_SLOTS, SLOT_BYTES, Slots, offset_of

_numbers = itertools.count()
_leaseholders: dict[tuple[int, int], "Arena"] = {}


@dataclass
class Status:
    """An arena's entry in `stats.paths`. It outlives the arena."""

    misses: int = 0  # batches that fell back to the DataLoader's IPC
    locking: str = ""

    def __str__(self) -> str:
        missed = f"{self.misses} batches found no room" if self.misses else ""
        notes = "; ".join(note for note in (self.locking, missed) if note)
        return f"on: {notes}" if notes else "on"


@dataclass(frozen=True)
class SlotLease:
    """The slots of one set of workers. They get a copy of this, by fork or by pickle."""

    name: tuple[int, int]  # the parent's process id, and a number
    file: SharedFile
    slots: list[list[int]]  # by worker

    def release(self) -> None:
        """Give the slots back, once nobody reads these workers' queue. Any thread may call it."""
        if self.name[0] == os.getpid() and (arena := _leaseholders.pop(self.name, None)):
            arena.end_lease(list(itertools.chain(*self.slots)))


class Arena:
    """Owns a loader's shared file and the parent's mappings of it.

    The loop's thread calls `lease`, and a thread that reads batches calls `lend`. Leases and loans
    end on any thread, also inside the GC, so those paths take no lock.
    """

    def __init__(self) -> None:
        self.status = Status()
        self._file = SharedFile.create()
        self._file.resize(MAX_SLOTS)
        self._slots = Slots(self._file)
        self.mapping_at = self._slots.mapping_at
        self._count = 0
        self._leased: set[int] = set()
        self._lock = threading.Lock()  # epochs that run at once each have a reader thread
        self._is_retired = False

    def lease(self, workers: int, per_worker: int) -> SlotLease:
        """Reserve slots for new workers: the lowest, which are mapped and locked already."""
        with self._lock:
            idle = (slot for slot in itertools.count() if slot not in self._leased)
            slots = [list(itertools.islice(idle, per_worker)) for _ in range(workers)]
            count = max(self._count, slots[-1][-1] + 1)
            if count > MAX_SLOTS:
                raise OSError(errno.ENOMEM, f"more than {MAX_SLOTS} buffers are needed")
            self._file.resize(offset_of(count))
            self._count = count
            self._leased.update(*slots)
        lease = SlotLease((os.getpid(), next(_numbers)), self._file, slots)
        _leaseholders[lease.name] = self
        return lease

    @staticmethod
    def of_lease(name: tuple[int, int]) -> "Arena":
        if (arena := _leaseholders.get(name)) is None:
            raise RuntimeError(
                "This batch comes from workers that have been stopped, so its shared buffer may "
                "hold another batch by now. Start a new epoch."
            )
        return arena

    def end_lease(self, slots: list[int]) -> None:
        states = self._slots.states
        for slot in slots:
            if states[slot] == CLAIMED:  # by a batch that was never read, or a killed worker
                states[slot] = FREE
        self._leased.difference_update(slots)
        if self._is_retired:
            self.retire()

    def lend(self, slot: int, nbytes: int) -> Bytes:
        """The memory of a batch that has arrived. Its slot is free once every slice has died."""
        with self._lock:
            try:
                mapping = self._slots.map(slot, nbytes)
            except OSError:
                self._take_back(slot)
                raise
            self._slots.states[slot] = LENT
        loan = mapping.array()
        finalize_in_this_process(loan, self._take_back, slot)
        return loan

    def retire(self) -> None:
        """Free each slot's pages, now or when its lease and its loan have ended.

        Unmapping would not do: a batch that the user keeps, or another loader's forked worker,
        would keep the whole file.
        """
        self._is_retired = True
        for slot in range(self._count):
            if slot not in self._leased and self._slots.states[slot] != LENT:
                self._file.discard(offset_of(slot), SLOT_BYTES)

    def _take_back(self, slot: int) -> None:
        if self._is_retired:
            self._file.discard(offset_of(slot), SLOT_BYTES)
        self._slots.states[slot] = FREE
