"""Turns uint8 pixels into floats, by looking each one up in a table of 256 values a channel."""

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize import cpu
from prefetch.normalize.conversion import KERNEL, TableLookup, by_operators
from prefetch.normalize.layout import CHANNELS_LAST

__all__ = ["Lookup", "by_operators", "on_cpu"]

_MAX_TABLES = 64


class Lookup:
    """Computes `table[channel, pixel]` on the device and the current stream of the pixels.

    A table is uploaded once and then known by its identity, so it must not be changed.

    Attributes:
        path: Which implementation served the last call and, if not the fastest, why.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        # Each entry holds its table, so that no other can get that id.
        self._tables: dict[tuple[int, torch.device], tuple[TableLookup, Tensor]] = {}
        self._outputs = BufferPool(limit=4)

    def __call__(self, pixels: Tensor, table: Tensor, *, channels_last: bool = False) -> Tensor:
        """`pixels` is uint8 of shape (..., C, H, W), and `table` is (C, 256) and on the CPU.

        The result has the table's dtype. It is contiguous, unless `channels_last` is set and it
        has four or five dimensions.
        """
        shape, key = pixels.shape, (id(table), pixels.device)
        known, are_pixels = self._tables.get(key), pixels.dtype == torch.uint8
        if known and are_pixels and (result := known[0].replay(pixels, channels_last)) is not None:
            self.path = KERNEL
            return result
        _check(are_pixels, shape, table)
        if not pixels.numel():
            layout = CHANNELS_LAST.get(len(shape)) if channels_last else None
            return pixels.to(table.dtype, memory_format=layout or torch.contiguous_format)
        if known is None:
            if len(self._tables) >= _MAX_TABLES:
                del self._tables[next(iter(self._tables))]
            known = TableLookup(table.detach().contiguous(), pixels.device), table
            self._tables[key] = known
        result, self.path = known[0](pixels, len(shape) - 3, channels_last, self._outputs)
        return result


def on_cpu(pixels: np.ndarray, table: Tensor, out: Tensor) -> str:
    """Write an image's `table[channel, pixel]` into `out`, and return the implementation's name."""
    _check(pixels.dtype == np.uint8 and pixels.ndim == 3, pixels.shape, table)
    if (out.shape, out.dtype) != (pixels.shape, table.dtype):
        raise ValueError(
            f"out must be {table.dtype} of shape {pixels.shape}, "
            f"got {out.dtype} of shape {tuple(out.shape)}"
        )
    kernel = cpu.find_kernel(pixels.size, table.dtype)
    convert = cpu.take if isinstance(kernel, str) else kernel
    convert(pixels[None], cpu.bits(table.contiguous()), cpu.bits(out)[None])
    return cpu.path_of(kernel)


def _check(are_pixels: bool, shape: tuple[int, ...], table: Tensor) -> None:
    if not (are_pixels and table.shape == (*shape[-3:-2], 256) and len(shape) > 2 and table.is_cpu):
        raise ValueError(
            "a lookup needs uint8 pixels of shape (C, H, W) and a table of shape (C, 256) on the "
            f"CPU, got the shapes {tuple(shape)} and {tuple(table.shape)}"
        )
