"""The device's work on a batch: copy, normalize, transform."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from prefetch.batch.custom_to import rebuild
from prefetch.batch.fields import is_empty
from prefetch.batch.flat import take_apart
from prefetch.batch.leaves import is_dense
from prefetch.batch.tree import in_attributes
from prefetch.buffers import lasting_bytes
from prefetch.device import has_streams
from prefetch.engine.randomness import SeededCalls
from prefetch.extension import Step
from prefetch.normalize import Normalize
from prefetch.source.generators import RngStates, watch_python_and_numpy
from prefetch.stats.meter import Meter
from prefetch.subclass import like, plain
from prefetch.transfer.cloning import call_for_own_tensors
from prefetch.transfer.staging import Staged, Stager
from prefetch.transfer.stream import SideStream


@dataclass(slots=True, eq=False)
class Issued:
    """A finished batch, whose work on the side stream may still be queued.

    Attributes:
        may_be_kept: Whether the next call of `transform` might overwrite a part of it.
        rngs_before: The earlier states of the loop's RNGs that `transform` has drawn from.
    """

    batch: Any
    tensors: Sequence[Tensor]
    has_hidden: bool = False  # `transform` returned objects that cannot be looked into
    awaits_transform: bool = False  # see `Issuer.finish`
    may_be_kept: bool = False
    rngs_before: RngStates | None = None


NOTHING = Issued(None, ())

_is_cpu = attrgetter("is_cpu")


class Issuer:
    """Turns one epoch's staged batches into finished ones, on the loop's thread.

    It borrows a side stream until `close`.
    """

    def __init__(
        self,
        stager: Stager,
        steps: Sequence[Step],
        transform: SeededCalls | None,
        meter: Meter,
        depth: int,
    ) -> None:
        self.meter = meter
        self.transform = transform
        self.side = None
        if has_streams(stager.device):
            self.side = SideStream.borrow(stager.device, transform and transform.kind)
        self.looks_ahead = self.side is not None and depth > 0
        self._stager, self.device = stager, stager.device
        self._steps = steps
        has_work = steps or transform is not None or stager.keeps_layout
        self._is_idle = stager.device.type == "cpu" and not has_work

    def issue(self, staged: Staged, index: int, transforms_now: bool) -> Issued:
        """Queue the batch's copies and its work. `transform` may be left to `finish`."""
        if self._is_idle and not staged.tree.has_custom_to and all(map(_is_cpu, staged.leaves)):
            return Issued(staged.tree.build(staged.leaves), ())
        side, meter, stager = self.side, self.meter, self._stager
        if side is None:
            with meter.copy:
                leaves, moved = staged.send(self.device)
            meter.bytes += moved
            with meter.transform:
                return self._compute(staged, leaves, index, transforms_now)
        with side:
            side.release()
            shared = stager.shared
            if shared is not None and not shared.can_lock and shared.has_locks:
                side.release(in_flight=0)  # those copies read the locked pages
                shared.unlock_all()
            stager.check_pinned(staged)
            if staged.ungathered:
                with meter.late_stage:
                    stager.gather(staged)
            try:
                with meter.copy:
                    leaves, moved = staged.send(self.device)
            finally:
                side.hold((staged.sources(), shared))
            meter.bytes += moved
            if staged.resident:  # kernels on that stream may still be writing them
                side.wait_for(staged.producer, staged.leaves)
            if staged.resident or (self.transform is not None and transforms_now):
                # These may read what the caller has computed. The copies above did not wait.
                side.wait_for(side.caller)
            with meter.transform:
                return self._compute(staged, leaves, index, transforms_now)

    def _compute(
        self, staged: Staged, leaves: list[Tensor], index: int, transforms_now: bool
    ) -> Issued:
        """Run the steps on the arrived tensors, rebuild the batch, and transform it."""
        tree = staged.tree
        if staged.resident:
            self.meter.bytes += staged.send_resident(leaves, self.device)
        arrived = leaves.copy()
        for step in self._steps:
            step(leaves, staged)
        inputs = leaves
        if tree.has_custom_to:
            inputs = _inputs_for_custom_to(staged.leaves, arrived, leaves)
        if staged.keeps_layout:
            _make_contiguous(leaves, arrived)
        is_transformed = self.transform is not None and not is_empty(tree)
        batch, tensors = rebuild(tree, inputs, leaves, self.device)
        if not is_transformed:
            return Issued(batch, tensors)
        if not transforms_now:
            return Issued(batch, tensors, awaits_transform=True)
        return self._transform(batch, tensors, index)

    def finish(self, issued: Issued, index: int) -> Issued:
        """Transform a batch that is due. `index` seeds the call."""
        with self.side or nullcontext() as side:
            if side is not None:
                side.wait_for(side.caller)  # The last step may still be reading the last result.
            with self.meter.transform:
                return self._transform(issued.batch, issued.tensors, index)

    def _transform(self, batch: Any, tensors: Sequence[Tensor], index: int) -> Issued:
        assert self.transform is not None
        rngs_before = watch_python_and_numpy()
        batch, own = call_for_own_tensors(partial(self.transform, index=index), batch, tensors)
        issued = Issued(batch, own or (), may_be_kept=own is None, rngs_before=rngs_before())
        if own is None and self.side is not None:
            inner = in_attributes(tree := take_apart(batch, owned=True))
            issued.tensors = tree.leaves + inner.leaves
            issued.has_hidden = tree.hides_parts or inner.hides_parts
        return issued

    def close(self) -> None:
        if self.transform is not None:
            self.transform.close()
        if self.side is not None:
            self.side.release(in_flight=0)
            self.side.give_back()
        self._stager.shared = None  # last, as this may free the buffers that those copies read


def _inputs_for_custom_to(
    host: list[Tensor], arrived: list[Tensor], done: list[Tensor]
) -> list[Tensor]:
    """The tensors that an object's own `.to()` gets: a step's result, or else the source's."""
    return [old if new is raw else new for old, raw, new in zip(host, arrived, done, strict=True)]


def _make_contiguous(leaves: list[Tensor], arrived: list[Tensor]) -> None:
    """Give the tensors the DataLoader's own layout, except those that a step has replaced."""
    for position, leaf in enumerate(leaves):
        if leaf is arrived[position] and is_dense(leaf) and not leaf.is_contiguous():
            leaves[position] = _contiguous(leaf)


def _contiguous(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        return tensor.contiguous()
    copy = lasting_bytes(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    return like(copy.copy_(plain(tensor)), tensor)


class NormalizeImages:
    """The step that applies a loader's own `mean`, `std`, `dtype` and `channels_last`."""

    def __init__(self, normalize: Normalize) -> None:
        self._normalize = normalize
        self._checks_range = True

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        normalize = self._normalize
        for position in staged.images:
            images = leaves[position]
            if self._checks_range and images.numel():
                # The host's copy needs no wait, and serves unless a step has converted it.
                source = staged.leaves[position]
                is_on_host = source.is_cpu and source.dtype == images.dtype
                normalize.check_range(source if is_on_host else images, may_wait=True)
                self._checks_range = False
            result = normalize(images)
            if staged.keeps_layout and not normalize.has_arithmetic and is_dense(result):
                is_laid_out = normalize.channels_last and result.dim() in (4, 5)
                # The view is a new object, which tells the issuer that the layout is final.
                result = result.view_as(result) if is_laid_out else result.contiguous()
            leaves[position] = result
