"""The collate function that runs in the workers in place of the user's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from prefetch.batch.leaves import is_dense
from prefetch.torch_private import collate_table, is_torchs_own
from prefetch.transfer.shipment import SMALL_BYTES
from prefetch.transport.arena import Arena
from prefetch.transport.message import Message, Slot


@dataclass
class SharedCollate:
    collate: Callable[[Any], Any]
    arena: Arena
    keep_layout: bool  # stack samples as they lie in memory; the parent makes them contiguous
    copy_out_lesser: bool
    released: list[bool]

    def release(self) -> None:
        """In the parent, once these workers are stopped: later ones may use their slots."""
        self.released.append(True)

    def __call__(self, samples: Any) -> Message:
        worker = get_worker_info()
        assert worker is not None
        slot = Slot(self.arena, worker.id)
        try:
            with _stacking(partial(self._stack, slot)):
                batch = self.collate(samples)
            return Message(batch, slot, self.copy_out_lesser)
        except BaseException:
            if slot.index is not None:
                self.arena.unclaim(slot.index)
            raise

    def _stack(self, slot: Slot, samples: Sequence[Tensor]) -> Tensor | None:
        first = samples[0]
        # Torch gives the batch the class that `new` returns, which for most images is plain.
        if not (is_dense(first) and first.is_cpu and type(first.new(0)) is Tensor):
            return None
        shape = (len(samples), *first.shape)
        if len(samples) * first.nbytes <= SMALL_BYTES:
            return torch.stack(tuple(samples), out=first.new(0).resize_(shape))
        out = slot.empty(shape, first.dtype)
        if out is None:
            return None
        if (
            not self.keep_layout
            or first.is_contiguous()
            or any(s.shape != shape[1:] for s in samples)
        ):
            return torch.stack(tuple(samples), out=out)
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        out = out.view(len(samples), *(first.shape[dim] for dim in order))
        torch.stack([sample.permute(order) for sample in samples], out=out)
        return out.permute(0, *(order.index(dim) + 1 for dim in range(first.dim())))


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, straight into the shared buffer of the batch that is being collated."""
    return torch.stack(tuple(tensors))


@contextmanager
def _stacking(stack: Callable[[Sequence[Tensor]], Tensor | None]) -> Iterator[None]:
    """Have `default_collate` try `stack` first, also where a custom collate function calls it."""
    table = collate_table()
    stock = table[Tensor]

    def collate_tensors(samples: Sequence[Tensor], **options: Any) -> Any:
        stacked = stack(samples)
        return stock(samples, **options) if stacked is None else stacked

    if is_torchs_own(stock):
        table[Tensor] = collate_tensors
    try:
        yield
    finally:
        table[Tensor] = stock
