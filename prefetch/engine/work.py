"""The device's half of a batch's way: copy, normalize, transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefetch.batch.fields import Fields, is_empty
from prefetch.batch.leaves import is_dense
from prefetch.batch.movers import rebuild
from prefetch.batch.tree import Tree
from prefetch.buffers import BufferPool
from prefetch.device import has_streams, rank_and_world_size
from prefetch.engine.randomness import seed_for, seeded
from prefetch.normalize import Normalize
from prefetch.source import traits
from prefetch.source.opening import Workers
from prefetch.stats.meter import DeviceMeter, Meter
from prefetch.torch_private import write_count
from prefetch.transfer.staging import Staged, Stager
from prefetch.transfer.stream import COPIES_IN_FLIGHT, SideStream


class Issued(NamedTuple):
    batch: Any
    tensors: Sequence[Tensor]
    are_all: bool = True  # `transform` may return objects that cannot be looked into

    def versions(self) -> list[int]:
        """How often each tensor was written to."""
        return [write_count(tensor) for tensor in self.tensors if not tensor.is_inference()]


NOTHING = Issued(None, ())

# Work on a batch's tensors, which are on the device, with the side stream current. It puts its
# results in the place of their inputs in the list, and is responsible for their memory layout.
Step = Callable[[list[Tensor], Staged], None]


class DeviceWork:
    """What a loader does to each batch, with the pinned memory and the side stream for it."""

    def __init__(
        self,
        device: torch.device,
        fields: Fields,
        normalize: Normalize | None,
        steps: Sequence[Step],
        transform: Callable[[Any], Any] | None,
        depth: int,
    ) -> None:
        self.device, self._fields, self._normalize = device, fields, normalize
        self._steps, self._transform, self._depth = steps, transform, depth
        self._pinned = BufferPool(depth + COPIES_IN_FLIGHT, pinned=True)

    def new_meter(self) -> Meter:
        return DeviceMeter(self.device) if has_streams(self.device) else Meter()

    def begin_epoch(self, workers: Workers, meter: Meter, seed: int, epoch: int) -> "Issuer":
        refills = traits.may_refill(workers.loader)
        stager = Stager(
            self.device,
            self._fields,
            allocate=self._pinned.take,
            reuse=self._pinned.reuse,
            refills=refills,
            may_be_pinned=not refills and getattr(workers.loader, "pin_memory", True),
            shared=workers.shared,
        )
        side = SideStream.borrow(self.device) if has_streams(self.device) else None
        return Issuer(
            stager,
            side,
            meter,
            self._normalize,
            self._steps,
            self._transform,
            (seed, rank_and_world_size()[0], epoch),
            workers.keeps_layout,
            side is not None and self._depth > 0,
        )


@dataclass(slots=True)
class Issuer:
    """Turns staged batches into finished ones."""

    stager: Stager
    side: SideStream | None
    meter: Meter
    normalize: Normalize | None
    steps: Sequence[Step]
    transform: Callable[[Any], Any] | None
    seed: tuple[int, ...]
    restores_layout: bool  # the workers stacked samples as they lay in memory
    looks_ahead: bool

    def issue(self, staged: Staged, index: int) -> Issued:
        side = self.side
        if side is None:
            with self.meter.copy:
                leaves = self._send(staged)
            return self._finish(staged, leaves, index)
        caller, shared = side.callers_stream(), self.stager.shared
        side.release()
        if shared and shared.has_locks and not shared.can_lock:
            side.release(in_flight=0)  # those copies read the locked pages
            shared.unlock_all()
        with side.active():
            with self.meter.late_stage:
                self.stager.finish(staged)
            try:
                with self.meter.copy:
                    leaves = self._send(staged)
            finally:
                side.hold((staged.sources(), shared))
            if staged.resident:  # kernels on that stream may still be writing them
                side.wait_for(staged.producer, staged.leaves)
            if staged.resident or self.transform:
                # These may read what the caller has computed. The copies above did not wait.
                side.wait_for(caller)
            return self._finish(staged, leaves, index)

    def _send(self, staged: Staged) -> list[Tensor]:
        leaves, moved = staged.send(self.stager.device)
        self.meter.bytes += moved
        return leaves

    def _finish(self, staged: Staged, leaves: list[Tensor], index: int) -> Issued:
        device = self.stager.device
        with self.meter.transform:
            self.meter.bytes += staged.send_resident(leaves, device)
            shown = list(staged.leaves)
            if self.normalize is not None:
                for position in staged.images:
                    self.normalize.check_range(staged.leaves[position])
                    shown[position] = leaves[position] = self.normalize(leaves[position])
            before = list(leaves)
            for step in self.steps:
                step(leaves, staged)
            made = [p for p, leaf in enumerate(leaves) if leaf is not before[p]]
            for position in made:
                shown[position] = leaves[position]
            if self.restores_layout:
                self._make_contiguous(leaves, staged.images, made)
            transform = None if self.transform and is_empty(staged.tree) else self.transform
            batch, tensors = rebuild(staged.tree, shown, leaves, device)
            if transform is None:
                return Issued(batch, tensors)
            with seeded(seed_for(*self.seed, index), device):
                batch = transform(batch)
        if self.side is None:
            return Issued(batch, ())
        result = Tree(batch, owned=True)
        return Issued(batch, result.leaves, are_all=not result.hides_parts)

    def _make_contiguous(self, leaves: list[Tensor], images: list[int], made: list[int]) -> None:
        """As the DataLoader would have stacked them, unless another layout was asked for."""
        laid_out = images if self.normalize and self.normalize.channels_last else ()
        for position, leaf in enumerate(leaves):
            is_asked = position in made or (position in laid_out and leaf.dim() in (4, 5))
            if is_dense(leaf) and not leaf.is_contiguous() and not is_asked:
                leaves[position] = leaf.contiguous()
