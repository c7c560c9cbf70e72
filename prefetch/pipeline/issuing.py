"""The device's half of a batch's way: copy, normalize, transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from prefetch.batch.fields import is_empty
from prefetch.batch.leaves import is_dense
from prefetch.batch.movers import rebuild
from prefetch.batch.tree import Tree
from prefetch.normalize import Normalize
from prefetch.pipeline.randomness import seed_for, seeded
from prefetch.stats.meter import Meter
from prefetch.transfer.staging import Staged, Stager
from prefetch.transfer.stream import SideStream


class Issued(NamedTuple):
    batch: Any
    tensors: Sequence[Tensor]
    are_all: bool = True  # `transform` may return objects that cannot be looked into

    def versions(self) -> list[int]:
        """How often each tensor was written to. Torch has no public name for this counter."""
        return [tensor._version for tensor in self.tensors if not tensor.is_inference()]


NOTHING = Issued(None, ())


@dataclass(slots=True)
class Issuer:
    """Turns staged batches into finished ones."""

    stager: Stager
    side: SideStream | None
    meter: Meter
    normalize: Normalize | None
    transform: Callable[[Any], Any] | None
    seed: tuple[int, ...]
    restores_layout: bool  # the workers stacked samples as they lay in memory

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
            if self.restores_layout:
                self._make_contiguous(leaves, staged.images)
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

    def _make_contiguous(self, leaves: list[Tensor], images: list[int]) -> None:
        """As the DataLoader would have stacked them, unless another layout was asked for."""
        laid_out = images if self.normalize and self.normalize.channels_last else ()
        for position, leaf in enumerate(leaves):
            is_asked = position in laid_out and leaf.dim() in (4, 5)
            if is_dense(leaf) and not leaf.is_contiguous() and not is_asked:
                leaves[position] = leaf.contiguous()
