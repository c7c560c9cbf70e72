"""The parent's side of the slots: it leases them to workers, and lends their batches out."""

import errno
import itertools
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from prefetch.forking import before_fork, finalize_in_this_process, no_fork
from prefetch.transport.file import Bytes, SharedFile
from prefetch.transport.slots import (
    CLAIMED,
    FREE,
    INHERITED,
    LENT,
    MAX_SLOTS,
    SLOT_BYTES,
    Slots,
    offset_of,
)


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
    per_worker: int  # how many of them each uses. The rest stand in for inherited ones.

    def release(self) -> None:
        """Give the slots back, once nobody reads these workers' queue. Any thread may call it."""
        if self.name[0] == os.getpid() and (arena := Arena.by_lease.pop(self.name, None)):
            arena.end_lease(list(itertools.chain(*self.slots)))


class _Inheritance:
    """Tells when this process and all that it forks from now on have let go of a loan.

    Each has the write end of a pipe, which the kernel closes however a child ends.
    """

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self._closer = finalize_in_this_process(self, os.close, self._read_end)

    def release(self) -> None:
        """Let go in this process."""
        os.close(self._write_end)

    def has_ended(self) -> bool:
        try:  # In a cycle, the collector closes the pipe before it lets the buffers retire.
            return self._closer.alive and not os.read(self._read_end, 1)
        except BlockingIOError:
            return False


class Arena:
    """Owns a loader's shared file and the parent's mappings of it.

    The loop's thread calls `lease`, and a thread that reads batches calls `lend`. Leases and loans
    end on any thread, also inside the GC, so those paths take no lock.
    """

    by_lease: ClassVar[dict[tuple[int, int], "Arena"]] = {}
    _lease_numbers = itertools.count()
    _loans_since_fork: ClassVar[weakref.WeakValueDictionary[tuple["Arena", int], Bytes]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self.status = Status()
        self._file = SharedFile.create()
        self._file.resize(MAX_SLOTS)
        self._slots = Slots(self._file)
        self.mapping_at = self._slots.mapping_at
        self._count = 0
        self._leased: set[int] = set()
        self._inherited: dict[_Inheritance, int] = {}  # with the slot of each
        self._is_retired = False

    def lease(self, workers: int, per_worker: int) -> SlotLease:
        """Reserve slots for new workers: the lowest, which are mapped and locked already."""
        with no_fork:
            idle = (slot for slot in itertools.count() if slot not in self._leased)
            slots = [list(itertools.islice(idle, 2 * per_worker)) for _ in range(workers)]
            count = max(self._count, slots[-1][-1] + 1)
            if count > MAX_SLOTS:
                raise OSError(errno.ENOMEM, f"more than {MAX_SLOTS} buffers are needed")
            self._file.resize(offset_of(count))
            self._count = count
            self._leased.update(*slots)
        lease = SlotLease((os.getpid(), next(self._lease_numbers)), self._file, slots, per_worker)
        self.by_lease[lease.name] = self
        return lease

    @staticmethod
    def of_lease(name: tuple[int, int]) -> "Arena":
        if (arena := Arena.by_lease.get(name)) is None:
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
        # No fork may miss the loan. The lock also orders the readers of epochs that run at once.
        with no_fork:
            try:
                mapping = self._slots.map(slot, nbytes)
            except OSError:
                self._free(slot)
                raise
            self._slots.states[slot] = LENT
            loan = self._loans_since_fork[self, slot] = mapping.array()
            finalize_in_this_process(loan, self._take_back, slot)
        return loan

    @classmethod
    def keep_loans_for_child(cls) -> None:
        """Keep each lent slot from reuse for as long as the child that is forked next lives."""
        for (arena, slot), _alive in list(cls._loans_since_fork.items()):
            arena._slots.states[slot] = INHERITED
            with suppress(OSError):  # Without descriptors to spare, the slot is kept for good.
                arena._inherited[_Inheritance()] = slot
        cls._loans_since_fork.clear()

    def reclaim(self) -> None:
        """Free the inherited slots that every process has let go of."""
        for inheritance in list(self._inherited):
            if inheritance.has_ended() and (slot := self._inherited.pop(inheritance, -1)) >= 0:
                self._free(slot)

    def retire(self) -> None:
        """Free each slot's pages, now or when its lease and its loan have ended.

        Unmapping would not do: a batch that the user keeps, or another loader's forked worker,
        would keep the whole file.
        """
        self._is_retired = True
        self.reclaim()
        for slot in range(self._count):
            if slot not in self._leased and self._slots.states[slot] not in (LENT, INHERITED):
                self._file.discard(offset_of(slot), SLOT_BYTES)

    def _take_back(self, slot: int) -> None:
        if self._slots.states[slot] == LENT:
            self._free(slot)
            return
        for inheritance, inherited in self._inherited.copy().items():
            if inherited == slot:
                inheritance.release()
        self.reclaim()

    def _free(self, slot: int) -> None:
        if self._is_retired:
            self._file.discard(offset_of(slot), SLOT_BYTES)
        self._slots.states[slot] = FREE


before_fork(Arena.keep_loans_for_child)
