"""The layout of the shared file: a table of states, then slots that each hold one batch.

A slot goes from FREE to CLAIMED (set by its worker) to LENT and back to FREE (set by the parent).
If the parent forks meanwhile, LENT becomes INHERITED, until the children have let go as well.
Each state has one party that may leave it, so nobody ever waits for a lock.
"""

from bisect import bisect

from prefetch.transport.file import MemoryMap, SharedFile

FREE, CLAIMED, LENT, INHERITED = range(4)

MAX_SLOTS = 1 << 16
SLOT_BYTES = 64 << 30  # the distance between slots in the sparse file, which costs nothing


def offset_of(slot: int) -> int:
    return (slot + 1) * SLOT_BYTES


class Slots:
    """One process's mappings of the slots, each made on first use and sized by the batches."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self.states = MemoryMap(file, 0, MAX_SLOTS).array().data
        self._mappings: dict[int, MemoryMap] = {}
        self._by_address: tuple[list[int], list[MemoryMap]] = [], []
        self._capacity = 0  # of a new mapping

    def map(self, slot: int, nbytes: int) -> MemoryMap:
        """A mapping of at least the slot's first `nbytes`. Raises OSError if there is no room."""
        mapping = self._mappings.get(slot)
        if mapping is not None and mapping.nbytes >= nbytes:
            return mapping
        if nbytes > self._capacity:
            # Headroom, since each new mapping is page-locked anew. More once shapes have grown.
            headroom = nbytes // (2 if self._capacity else 4)
            self._capacity = min(nbytes + headroom, SLOT_BYTES)
        try:
            mapping = MemoryMap(self._file, offset_of(slot), self._capacity)
        except OSError:  # out of address space, as under `ulimit -v`
            self._unmap_idle()
            mapping = MemoryMap(self._file, offset_of(slot), nbytes)
        self._keep(self._mappings | {slot: mapping})
        return mapping

    def mapping_at(self, address: int) -> MemoryMap | None:
        """The mapping that holds `address`. Any thread may call this, also during a `map`."""
        starts, mappings = self._by_address
        after = bisect(starts, address)
        return mappings[after - 1] if after and address < mappings[after - 1].stop else None

    def _unmap_idle(self) -> None:
        mapped = self._mappings.items()
        in_use = LENT, INHERITED
        self._keep({slot: m for slot, m in mapped if m.is_locked or self.states[slot] in in_use})

    def _keep(self, mappings: dict[int, MemoryMap]) -> None:
        self._mappings = mappings
        in_order = sorted(mappings.values(), key=lambda mapping: mapping.start)
        self._by_address = [mapping.start for mapping in in_order], in_order
