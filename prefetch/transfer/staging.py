"""The host's half of a move to a device: take a batch apart and make it safe to copy later."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from prefetch.batch.fields import Fields
from prefetch.batch.leaves import is_compact, is_dense
from prefetch.batch.tree import Tree
from prefetch.device import CPU, device_module, has_streams
from prefetch.subclass import like, plain
from prefetch.transfer.shipment import SMALL_BYTES, Pack, Shipment, Single, gather, room_for


class LockableMemory(Protocol):
    """Host memory that can be page-locked where it is, so that it needs no staging."""

    can_lock: bool

    def holds(self, tensor: Tensor) -> bool: ...

    def lock(self, tensor: Tensor) -> bool: ...

    def stop_locking(self, because: str) -> None: ...

    @property
    def has_locks(self) -> bool: ...

    def unlock_all(self) -> None: ...


@dataclass(slots=True)
class Staged:
    tree: Tree
    leaves: list[Tensor]
    images: list[int]
    kept: set[int]
    shipment: Shipment | None = None
    ungathered: list[Single | Pack] = field(default_factory=list)
    unlocked: list[Single] = field(default_factory=list)
    resident: list[int] = field(default_factory=list)  # leaves that are on an accelerator already
    producer: Any = None  # the stream that wrote those

    def send(self, device: torch.device) -> tuple[list[Tensor], int]:
        """Queue the host's copies on the current stream. Returns the leaves and the bytes moved."""
        leaves, shipment = list(self.leaves), self.shipment
        if shipment is None:
            return leaves, self._move(leaves, range(len(leaves)), device)
        shipment.unpack(shipment.send(device), leaves)
        shipment.send_odd(leaves, device)
        return leaves, sum(piece.nbytes for piece in shipment.pieces)

    def send_resident(self, leaves: list[Tensor], device: torch.device) -> int:
        """Bring over what lies on another device. The stream must have waited for its producer."""
        return self._move(leaves, self.resident, device)

    def sources(self) -> list[Tensor]:
        """The host memory that the queued copies read."""
        return [piece.source for piece in self.shipment.pieces] if self.shipment else []

    def _move(self, leaves: list[Tensor], positions: Iterable[int], device: torch.device) -> int:
        moved = 0
        for position in positions:
            target, tensor = CPU if position in self.kept else device, leaves[position]
            if tensor.device != target:
                leaves[position] = tensor.to(target)
                moved += tensor.nbytes if is_dense(tensor) else 0
        return moved


@dataclass(slots=True)
class Stager:
    device: torch.device
    fields: Fields
    allocate: Callable[[int], Tensor]  # pinned memory
    reuse: Callable[[int], Tensor | None]  # the same, if that needs no call to the device
    refills: bool = False  # the source may write to a batch's tensors again
    may_be_pinned: bool = False  # and stays untouched while it is copied
    shared: LockableMemory | None = None

    def stage(self, batch: Any) -> Staged:
        """All that a reader thread may do. Afterwards the source is free to reuse its tensors."""
        tree = Tree(batch)
        staged = Staged(tree, tree.leaves, *self.fields.locate(tree))
        if not has_streams(self.device):
            if self.refills:
                staged.leaves = [_snapshot(leaf) for leaf in staged.leaves]
            return staged
        if self.shared and (tree.hides_parts or tree.has_movers):
            # The user could copy from locked memory without blocking, and we would not see it.
            self.shared.stop_locking("the batches hold objects that may keep tensors on the CPU")
        self._plan(staged, snapshot_all=self.refills and tree.has_movers)
        if staged.ungathered:
            buffer = self.reuse(room_for(staged.ungathered))
            if buffer is not None:
                gather(staged.ungathered, buffer)
                staged.ungathered = []
            elif self.refills and not tree.has_movers:
                self._plan(staged, snapshot_all=True)
        return staged

    def finish(self, staged: Staged) -> None:
        """The rest, which calls the device and so is left to the caller's thread."""
        if self.shared is not None:
            staged.ungathered += [p for p in staged.unlocked if not self.shared.lock(p.source)]
        if staged.ungathered:
            gather(staged.ungathered, self.allocate(room_for(staged.ungathered)))

    def _plan(self, staged: Staged, *, snapshot_all: bool) -> None:
        leaves, kept = staged.leaves, staged.kept
        staged.resident = [position for position, leaf in enumerate(leaves) if not leaf.is_cpu]
        if staged.resident:
            staged.producer = device_module(self.device).current_stream(self.device)
        if snapshot_all:
            leaves[:] = map(_snapshot, leaves)
        staying = kept.union(staged.resident)
        travelling = [position for position in range(len(leaves)) if position not in staying]
        shipment = staged.shipment = Shipment(leaves, travelling, alone=staged.images)
        for position in (*staying, *shipment.odd):
            # A field that stays on the CPU must not keep a whole shared buffer busy.
            if (self.refills and not snapshot_all) or self._is_shared(leaves[position]):
                leaves[position] = _snapshot(leaves[position])
        staged.unlocked, staged.ungathered = [], list(shipment.packs)
        for single in shipment.singles:
            source = single.source
            direct = single.nbytes > SMALL_BYTES and is_compact(source)
            if direct and self.shared and self.shared.can_lock and self.shared.holds(source):
                staged.unlocked.append(single)
            elif not (direct and self.may_be_pinned and source.is_pinned()):
                staged.ungathered.append(single)

    def _is_shared(self, tensor: Tensor) -> bool:
        return self.shared is not None and is_dense(tensor) and self.shared.holds(tensor)


def _snapshot(tensor: Tensor) -> Tensor:
    if isinstance(tensor, torch.nn.Parameter):
        return tensor  # its identity is its meaning
    return like(plain(tensor).clone(), tensor)
