"""A worker's side of the slots: it claims one for each batch, and hands out room in it."""

import weakref
from itertools import islice

from prefetch.transfer.copy_plan import aligned
from prefetch.transport.file import Bytes, SharedFile
from prefetch.transport.slots import CLAIMED, FREE, INHERITED, SLOT_BYTES, Slots


class Writer:
    """Owns one worker's own mappings of its slots. Only that worker's collation calls it.

    It uses the first `limit` of them that no forked child of the parent has inherited.
    """

    def __init__(self, file: SharedFile, slots: list[int], limit: int) -> None:
        self._file, self._limit = file, limit
        self._slots: Slots | None = None
        # The arrays that each slot's latest batch was written through.
        self._arrays: dict[int, list[weakref.ref[Bytes]]] = {slot: [] for slot in slots}
        self._owned: set[int] = set()
        self.begin()

    def begin(self) -> None:
        """Start a batch. Its slot is claimed when it first needs room."""
        self.slot: int | None = None
        self.used = 0
        self.overflowed = False

    def reserve(self, nbytes: int) -> tuple[int, Bytes] | None:
        """Room in the batch's slot, with its offset there. None if there is no room."""
        start = aligned(self.used)
        try:
            array = self._grow(start + nbytes) if start + nbytes <= SLOT_BYTES else None
        except OSError:  # out of address space
            array = None
        if array is None:
            self.overflowed = True
            return None
        self.used = start + nbytes
        return start, array[start : self.used]

    def abandon(self) -> None:
        """Free the slot of a batch that has failed, as the parent will never hear of it."""
        if self._slots is not None and self.slot is not None:
            self._slots.states[self.slot] = FREE

    def _grow(self, nbytes: int) -> Bytes | None:
        slots = self._slots = self._slots or Slots(self._file)
        slot = self._free_slot(slots) if self.slot is None else self.slot
        if slot is None:
            return None
        # A larger mapping shows the same pages, so what is written already stays in place.
        array = slots.map(slot, nbytes).array()
        if self.slot is None:
            self.slot, slots.states[slot], self._arrays[slot] = slot, CLAIMED, []
        self._arrays[slot].append(weakref.ref(array))
        return array

    def _free_slot(self, slots: Slots) -> int | None:
        """The lowest free slot, so that few are ever touched."""
        usable = (slot for slot in self._arrays if slots.states[slot] != INHERITED)
        for slot in islice(usable, self._limit):
            # The file lock keeps a slot to one writer, should an earlier worker still be alive.
            if slot not in self._owned and self._file.try_lock(slot):
                self._owned.add(slot)
            is_free = slot in self._owned and slots.states[slot] == FREE
            # A collate function may have kept a tensor of an earlier batch.
            if is_free and all(array() is None for array in self._arrays[slot]):
                return slot
        return None
