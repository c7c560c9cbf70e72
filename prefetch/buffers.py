"""Host memory that is handed out again once nothing refers to it."""

import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def tensor_on(memory: NDArray[np.uint8] | bytearray, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A flat tensor on an array or other buffer, which it keeps alive as long as its storage.

    A multiprocessing queue moves a tensor's storage to new memory, on another thread, while arrays
    and running operations still read the old. Keeping the old memory makes that safe.
    """
    tensor = torch.frombuffer(memory, dtype=dtype)
    vars(tensor.untyped_storage())["_prefetch_memory"] = memory
    return tensor


def lasting_bytes(nbytes: int) -> Tensor:
    """A new flat uint8 tensor, aligned as torch's own, with the guarantee of `tensor_on`."""
    memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    return tensor_on(memory.numpy()) if nbytes else memory


class _Block:
    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._lease: Callable[[], object] = lambda: None
        self.size = memory.numel()

    @property
    def is_free(self) -> bool:
        return self._lease() is None

    def lend(self, nbytes: int) -> Tensor:
        # The new storage keeps this array alive, so the array outlives every view of the tensor.
        lease = self._memory[:nbytes].numpy()
        self._lease = weakref.ref(lease)
        return tensor_on(lease)


class BufferPool:
    """Lends up to `limit` blocks, each until every tensor on it has died. Thread-safe."""

    def __init__(self, limit: int, *, pinned: bool = False) -> None:
        self._limit = limit
        self._pinned = pinned
        self._blocks: list[_Block] = []  # least recently lent first
        self._lock = threading.Lock()

    def reuse(self, nbytes: int) -> Tensor | None:
        """A flat uint8 tensor from a free block, if one fits. Never calls the device."""
        with self._lock:
            # The most recently used block is the likeliest to be in the cache.
            for block in reversed(self._blocks):
                if block.size >= nbytes and block.is_free:
                    self._blocks.remove(block)
                    self._blocks.append(block)
                    return block.lend(nbytes)
        return None

    def take(self, nbytes: int) -> Tensor:
        """A flat uint8 tensor, from a new block if no free one fits."""
        buffer = self.reuse(nbytes)
        if buffer is not None:
            return buffer
        # Powers of two make growing shapes settle; torch rounds pinned memory that way anyhow.
        size = 1 << (nbytes - 1).bit_length()
        # Pinning stalls a GPU, so a second block brings all the others, rather than a later step.
        count = self._limit - 1 if self._pinned and len(self._blocks) == 1 else 1
        *spares, block = (self._new_block(size) for _ in range(count))
        with self._lock:
            outgrown = next((old for old in self._blocks if old.is_free and old.size < size), None)
            if outgrown is not None:
                self._blocks.remove(outgrown)
            self._blocks += [*spares, block]
            del self._blocks[: -self._limit]  # a forgotten block lives on with its borrower
            return block.lend(nbytes)

    def clear(self) -> None:
        """Forget every block. One that is lent lives on with its borrower."""
        with self._lock:
            self._blocks = []

    def _new_block(self, size: int) -> _Block:
        return _Block(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned))
