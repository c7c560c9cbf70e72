"""Turns uint8 pixels into floats, by looking each one up in a table of 256 values a channel."""

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize import cpu, cuda
from prefetch.normalize.constants import DeviceTable
from prefetch.normalize.dispatch import KERNEL
from prefetch.normalize.layout import Layout, plan_layout
from prefetch.normalize.replay import Replay
from prefetch.vision import kernels

_MAX_TABLES = 64
_MAX_REPLAYS = 256  # for each table, where each size of batch has one
_WORTH_A_KERNEL = 2**17  # values below which compiling a kernel would never pay off
_CHUNK = 2**15  # pixels whose int64 indices, which NumPy makes, stay in the cache

# NumPy has no bfloat16, so the CPU copies the values as integers of the same width.
_INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


class _Table(DeviceTable):
    """A table on one device, and the kernel's launches that read it."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        if values.ndim != 2 or values.shape[1] != 256 or values.device.type != "cpu":
            raise ValueError(
                "a table must have the shape (channels, 256) and be on the CPU, "
                f"got {tuple(values.shape)} on {values.device}"
            )
        dense = values.detach().contiguous()
        super().__init__(dense, device)
        self.bits = _bits(dense)
        self.replays: dict[Hashable, Replay] = {}
        self._values = values  # While it lives, no other table can get its id.


class Lookup:
    """Computes `table[channel, pixel]` on the device and the current stream of the pixels.

    A table is uploaded once and then known by its identity, so it must not be changed.

    Attributes:
        path: Which implementation served the last call and, if not the fastest, why.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self._tables: dict[tuple[int, torch.device], _Table] = {}
        self._outputs = BufferPool(limit=4)

    def __call__(self, pixels: Tensor, table: Tensor, *, channels_last: bool = False) -> Tensor:
        """`pixels` is uint8 of shape (..., C, H, W), and `table` is (C, 256) and on the CPU.

        The result has the table's dtype. It is contiguous, unless `channels_last` is set and it
        has four or five dimensions.
        """
        shape, strides, device = pixels.shape, pixels.stride(), pixels.device
        known = self._tables.get((id(table), device)) or self._upload(table, device)
        if pixels.dtype != torch.uint8 or len(shape) < 3 or shape[-3] != len(known.bits):
            raise ValueError(
                f"a table of shape {tuple(table.shape)} needs uint8 pixels of shape "
                f"(..., {len(table)}, H, W), got {pixels.dtype} of shape {tuple(shape)}"
            )
        replay = known.replays.get((shape, strides, channels_last))
        if replay is not None and (result := replay(pixels)) is not None:
            self.path = KERNEL
            return result
        layout = plan_layout(shape, strides, len(shape) - 3, channels_last)
        if pixels.is_cpu:
            result = cpu.allocate(self._outputs, shape, layout.strides, table.dtype)
            self.path = _on_arrays(pixels.numpy(), known.bits, _bits(result))
            return result
        if layout.blocks is None or layout.blocks.channels != shape[-3]:
            # The kernel needs dense pixels, and these are cheaper to copy than the floats.
            if layout.memory_format == torch.channels_last_3d:
                return self(pixels, table).contiguous(memory_format=layout.memory_format)
            if pixels.numel():
                return self(pixels.contiguous(), table, channels_last=channels_last)
        result, self.path = _on_device(pixels, known, layout, channels_last)
        return result

    def _upload(self, table: Tensor, device: torch.device) -> _Table:
        if len(self._tables) >= _MAX_TABLES:
            del self._tables[next(iter(self._tables))]
        known = self._tables[id(table), device] = _Table(table, device)
        return known


def on_cpu(pixels: np.ndarray, table: Tensor, out: Tensor) -> str:
    """Write `table[channel, pixel]` into `out`, and return the name of the implementation."""
    if pixels.dtype != np.uint8 or table.shape != (*pixels.shape[-3:-2], 256):
        raise ValueError(
            f"cannot look up {pixels.dtype} pixels of shape {pixels.shape} in a table of shape "
            f"{tuple(table.shape)}: they must be uint8, with a row of 256 values for each channel"
        )
    if (out.shape, out.dtype) != (pixels.shape, table.dtype):
        raise ValueError(
            f"out must be {table.dtype} of shape {pixels.shape}, "
            f"got {out.dtype} of shape {tuple(out.shape)}"
        )
    return _on_arrays(pixels, _bits(table.contiguous()), _bits(out))


def _on_arrays(pixels: np.ndarray, table: np.ndarray, out: np.ndarray) -> str:
    if pixels.size < _WORTH_A_KERNEL:
        _take(pixels, table, out)
        return "NumPy (few pixels)"
    kernel = kernels.find("lookup") if table.itemsize in (2, 4) else "no kernel for this dtype"
    if pixels.ndim == 3:
        pixels, out = pixels[None], out[None]
    for batch in np.ndindex(pixels.shape[:-4]):
        if isinstance(kernel, str):
            step = max(_CHUNK // math.prod(pixels.shape[-2:]), 1)
            for start in range(0, pixels.shape[-4], step):
                chunk = (*batch, slice(start, start + step))
                _take(pixels[chunk], table, out[chunk])
        else:
            kernel(pixels[batch], table, out[batch])
    return f"NumPy ({kernel})" if isinstance(kernel, str) else "Numba kernel"


def _take(pixels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    # No index is out of range, but the default mode would write through a buffer.
    for channel in range(len(table)):
        table[channel].take(pixels[..., channel, :, :], out=out[..., channel, :, :], mode="clip")


def _bits(tensor: Tensor) -> np.ndarray:
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def _on_device(
    pixels: Tensor, known: _Table, layout: Layout, channels_last: bool
) -> tuple[Tensor, str]:
    """The result, and the name of the path that made it."""
    shape, device = pixels.shape, pixels.device
    known.hold_for_current_stream()
    result = torch.empty_strided(shape, layout.strides, dtype=known.table.dtype, device=device)
    if layout.blocks is None or not pixels.numel():
        return result, "no pixels"
    outcome: Replay | str | None = f"no kernel for {device.type}"
    if pixels.is_cuda:
        outcome = cuda.look_up(pixels, result, known, layout.blocks)
    if isinstance(outcome, str):
        by_operators(pixels, known.table, result)
        return result, f"torch operators ({outcome})"
    if outcome is not None:
        if len(known.replays) >= _MAX_REPLAYS:
            known.replays.clear()
        known.replays[shape, pixels.stride(), channels_last] = outcome
    return result, KERNEL


def by_operators(pixels: Tensor, table: Tensor, out: Tensor) -> None:
    """Fill `out` on any device. `table` is (C, 256), or (..., C, 256) with one for each image."""
    # Indexing with brackets would make an int64 index, and `index_select` takes int32.
    rows = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=pixels.device)
    rows = rows.view(*table.shape[:-1], 1, 1)
    index = torch.add(pixels, rows, out=torch.empty_like(out, dtype=torch.int32))
    flat = (out.numel(),), (1,)
    torch.index_select(table.view(-1), 0, index.as_strided(*flat), out=out.as_strided(*flat))
