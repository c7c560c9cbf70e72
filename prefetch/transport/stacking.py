"""Stacking samples straight into the slot of the batch that a worker is collating."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.leaves import is_dense
from prefetch.dataloader_private import collate_table, is_stock_collate
from prefetch.transfer.copy_plan import SMALL_BYTES
from prefetch.transport.regions import empty
from prefetch.transport.writer import Writer

_current = threading.local()  # `stacker`, on the thread that collates


def stack(tensors: Sequence[Tensor], *, keep_layout: bool | None = None) -> Tensor:
    """`torch.stack`, written into the batch's shared buffer if a worker is collating one.

    With `keep_layout`, the result there has the memory order of the samples, and the caller sees
    to its final layout. None does so where the loader restores the layout itself.
    """
    stacker: Stacker | None = getattr(_current, "stacker", None)
    if stacker is not None and tensors and all(_is_plain(t, tensors[0]) for t in tensors):
        stacked = stacker.stack(tensors, keep_layout)
        if stacked is not None:
            return stacked
    return torch.stack(tuple(tensors))


def batch_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, for a caller that stacks by itself. It is placed as `stack` would place it."""
    stacker: Stacker | None = getattr(_current, "stacker", None)
    memory = None if stacker is None else stacker.allocate(shape, dtype)
    return empty(dtype, tuple(shape)) if memory is None else memory


def _is_plain(tensor: Tensor, first: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.dtype is first.dtype and not tensor.requires_grad


def _stack_into(out: Tensor, samples: Sequence[Tensor]) -> None:
    first = samples[0]
    reorders = first.dtype is torch.uint8 and first.nbytes > 4096 and not first.is_contiguous()
    if reorders and all(_is_plain(s, first) and s.shape == first.shape for s in samples):
        # NumPy separates interleaved bytes about twice as fast as torch does.
        for row, sample in zip(out.numpy(), samples, strict=True):
            row[...] = sample.numpy()
    else:
        torch.stack(tuple(samples), out=out)


@dataclass(slots=True)
class _Stack:
    number: int  # of the call within its batch
    memory: object  # kept, so that nothing else gets its address
    address: int
    nbytes: int
    offset: int | None  # in the slot, if it lies there
    is_sent: bool = False


class Stacker:
    """Decides where each stack of one worker's batches is written.

    A custom collate function may stack only to compute something smaller, and a slot keeps every
    page that was ever written. So its nth stack goes into the slot only if the nth stack of
    every earlier batch was sent.
    """

    def __init__(self, writer: Writer, *, keep_layout: bool, sends_all: bool) -> None:
        self._writer, self._keep_layout, self._sends_all = writer, keep_layout, sends_all
        self._always_sent: dict[int, bool] = {}
        self._stacks: list[_Stack] = []
        self._calls = 0

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        """Call `collate` with `stack` and `default_collate` routed through this object."""
        table = collate_table()
        stock = table[Tensor]

        def collate_tensors(tensors: Sequence[Tensor], **options: Any) -> Any:
            is_ours = getattr(_current, "stacker", None) is self  # not a dataset's own thread
            stacked = self.stack(tensors) if is_ours else None
            return stock(tensors, **options) if stacked is None else stacked

        if is_stock_collate(stock):
            table[Tensor] = collate_tensors
        _current.stacker = self
        try:
            return collate(samples)
        finally:
            table[Tensor], _current.stacker = stock, None

    def stack(self, samples: Sequence[Tensor], keep_layout: bool | None = None) -> Tensor | None:
        """Stack the samples into the slot if they belong there. None leaves it to torch."""
        first = samples[0]
        # Torch gives the batch the class that `new` returns, which for most images is plain.
        if not (is_dense(first) and first.is_cpu and type(first.new(0)) is Tensor):
            return None
        shape, order = first.shape, None
        keep_layout = self._keep_layout if keep_layout is None else keep_layout
        is_large = len(samples) * first.nbytes > SMALL_BYTES
        if is_large and any(sample.shape != shape for sample in samples):
            return None  # for torch's own error
        if is_large and keep_layout and not first.is_contiguous():
            order = sorted(range(len(shape)), key=first.stride, reverse=True)
            samples = [sample.permute(order) for sample in samples]
        out = self.allocate((len(samples), *samples[0].shape), first.dtype)
        if out is None:
            return None
        _stack_into(out, samples)
        if order is None:
            return out
        return out.permute(0, *(order.index(dim) + 1 for dim in range(len(shape))))

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """Memory for the batch's next stack. None if it belongs in the slot and there is none."""
        self._calls += 1
        nbytes = math.prod(shape) * dtype.itemsize
        always_sent = self._sends_all or self._always_sent.get(self._calls)
        if nbytes <= SMALL_BYTES or not always_sent:
            out = empty(dtype, tuple(shape))
            if nbytes > SMALL_BYTES and always_sent is None:
                self._stacks.append(_Stack(self._calls, out, out.data_ptr(), nbytes, None))
            return out
        if (room := self._writer.reserve(nbytes)) is None:
            return None
        offset, memory = room
        out = torch.frombuffer(memory, dtype=dtype)
        self._stacks.append(_Stack(self._calls, memory, out.data_ptr(), nbytes, offset))
        return out.view(tuple(shape))

    def send(self, address: int, nbytes: int) -> int | None:
        """Note that this memory is sent. Returns its offset if it is sent where it lies."""
        for stack in self._stacks:
            start = address - stack.address
            is_most_of_it = 0 <= start <= stack.nbytes - nbytes and 2 * nbytes >= stack.nbytes
            # Only once: an array on a tensor's memory must arrive as a copy, as it does by pickle.
            if is_most_of_it and not stack.is_sent:
                stack.is_sent = True
                return None if stack.offset is None else stack.offset + start
        return None

    def note_what_was_sent(self) -> None:
        for stack in self._stacks:
            was_sent = self._always_sent.get(stack.number, True)
            self._always_sent[stack.number] = was_sent and stack.is_sent

    def clear(self) -> None:
        self._stacks, self._calls = [], 0
