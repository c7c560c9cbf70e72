"""Turns uint8 pixels into floats, by looking each one up in a table of 256 values a channel."""

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize import cpu
from prefetch.normalize.constants import DeviceTable
from prefetch.normalize.layout import plan_layout

_MAX_TABLES = 16
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Lookup:
    """Computes `table[channel, pixel]` on the device and the current stream of the pixels."""

    def __init__(self) -> None:
        self.path: str | None = None
        self._uploads: dict[tuple[int, torch.device], tuple[Tensor, DeviceTable]] = {}
        self._outputs = BufferPool(limit=4)

    def __call__(self, pixels: Tensor, table: Tensor, *, channels_last: bool = False) -> Tensor:
        shape, device = pixels.shape, pixels.device
        strides = plan_layout(shape, pixels.stride(), len(shape) - 3, channels_last).strides
        if pixels.is_cpu:
            result = cpu.allocate(self._outputs, shape, strides, table.dtype)
            self.path = on_cpu(pixels.numpy(), table, result)
            return result
        if (id(table), device) not in self._uploads:
            if len(self._uploads) >= _MAX_TABLES:
                self._uploads.clear()
            self._uploads[id(table), device] = table, DeviceTable(table.contiguous(), device)
        upload = self._uploads[id(table), device][1]
        upload.hold_for_current_stream()
        index = torch.empty_strided(shape, strides, dtype=torch.int32, device=device)
        rows = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=device)
        torch.add(pixels, rows.view(-1, 1, 1), out=index)
        values = upload.table.view(-1).index_select(0, index.as_strided((index.numel(),), (1,)))
        self.path = "torch operators"
        return values.as_strided(shape, strides)


def on_cpu(pixels: np.ndarray, table: Tensor, out: Tensor) -> str:
    """Write `table[channel, pixel]` into `out`, and return the name of the implementation."""
    bits = _BITS[table.itemsize]
    target = out.view(bits).numpy()
    for channel, row in enumerate(table.view(bits).numpy()):
        target[..., channel, :, :] = row.take(pixels[..., channel, :, :])
    return "NumPy"
