"""The two ways to convert a tensor channel by channel, and the choice of their implementation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize import cpu, cuda
from prefetch.normalize.device_table import REPEATS, DeviceTable
from prefetch.normalize.formula import Steps
from prefetch.normalize.layout import Blocks, Layout, plan_layout

KERNEL = "Triton kernel"
_MAX_REPLAYS = 256


class Conversion(ABC):
    """Converts tensors of one dtype on one device, with the fastest implementation that applies."""

    def __init__(self, values: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.table, self.dtype = DeviceTable(values, device), dtype
        self._replays: dict[Hashable, cuda.Replay] = {}

    def replay(self, x: Tensor, channels_last: bool) -> Tensor | None:
        """The result, if the Triton kernel has served an input like this one before."""
        replay = self._replays.get((x.shape, x.stride(), channels_last))
        return None if replay is None else replay(x)

    def __call__(
        self, x: Tensor, channel_dim: int | None, channels_last: bool, outputs: BufferPool
    ) -> tuple[Tensor, str]:
        """The result, and the name of the path that made it."""
        layout = plan_layout(x.shape, x.stride(), channel_dim, channels_last)
        blocks = None if x.is_neg() else layout.blocks
        if blocks is None and x.dtype == torch.uint8:
            # The kernels need dense pixels, and these are cheaper to copy than the floats.
            x = x.new_empty_strided(x.shape, layout.strides).copy_(x)
            if (result := self.replay(x, channels_last)) is not None:
                return result, KERNEL
            return self(x, channel_dim, channels_last, outputs)
        self.table.hold_for_current_stream()
        if x.is_cpu:
            result = cpu.allocate(outputs, x.shape, layout.strides, self.dtype)
        else:
            result = torch.empty_strided(x.shape, layout.strides, dtype=self.dtype, device=x.device)

        if blocks is None:
            reason = "unusual strides"
        elif x.is_cuda:
            outcome = cuda.launcher.launch(x, result, self.table, blocks)
            if isinstance(outcome, cuda.Replay):
                if len(self._replays) >= _MAX_REPLAYS:
                    self._replays.clear()
                self._replays[x.shape, x.stride(), channels_last] = outcome
            if not isinstance(outcome, str):
                return result, KERNEL
            reason = outcome
        elif x.is_cpu and cpu.can_read(x.dtype):
            return result, self._on_cpu(x, result, blocks)
        else:
            reason = f"no kernel for {x.dtype if x.is_cpu else x.device.type}"
        self._by_operators(x, result, layout)
        return result, f"torch operators ({reason})"

    @staticmethod
    @abstractmethod
    def compute(x: Tensor, values: Tensor, broadcast: tuple[int, ...]) -> Tensor:
        """Convert by operators that autograd and traces can follow. See `broadcast_shape`."""

    @abstractmethod
    def _on_cpu(self, source: Tensor, target: Tensor, blocks: Blocks) -> str:
        """Fill `target`, and return the path's name."""

    @abstractmethod
    def _by_operators(self, x: Tensor, out: Tensor, layout: Layout) -> None: ...


class TableLookup(Conversion):
    """For uint8: a table has the 256 results of each channel, or one row for all.

    Args:
        steps: The arithmetic that made the table. NumPy is faster at that than at lookups.
    """

    def __init__(self, table: Tensor, device: torch.device, steps: Steps | None = None) -> None:
        super().__init__(table, table.dtype, device)
        self._steps = steps

    @staticmethod
    def compute(x: Tensor, values: Tensor, broadcast: tuple[int, ...]) -> Tensor:
        return values.view(-1)[x.int() + _row_starts(values).view(broadcast)]

    def _on_cpu(self, source: Tensor, target: Tensor, blocks: Blocks) -> str:
        kernel = cpu.find_kernel(source.numel(), self.dtype)
        if isinstance(kernel, str) and self._steps:
            cpu.compute(self._steps, source, target, blocks)
        else:
            cpu.look_up(kernel, source, self.table.values, target, blocks)
        return cpu.path_of(kernel)

    def _by_operators(self, x: Tensor, out: Tensor, layout: Layout) -> None:
        _gather(x, self.table.values, layout.broadcast, out)


class ScaleAndShift(Conversion):
    """For other input: the constants are `Formula.rows`."""

    def __init__(self, constants: np.ndarray, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(torch.from_numpy(np.tile(constants, REPEATS)), dtype, device)
        self._steps = Steps((np.multiply, np.add), constants[:2])

    @staticmethod
    def compute(
        x: Tensor, values: Tensor, broadcast: tuple[int, ...], out: Tensor | None = None
    ) -> Tensor:
        shift, divisor = (row.view(broadcast) for row in values[1:, : math.prod(broadcast)])
        # Not addcmul, whose single rounding makes 255 / 127.5 - 1 come out above 1.
        return torch.addcdiv(shift, x, divisor, out=out)

    def _on_cpu(self, source: Tensor, target: Tensor, blocks: Blocks) -> str:
        cpu.compute(self._steps, source, target, blocks)
        return "NumPy"

    def _by_operators(self, x: Tensor, out: Tensor, layout: Layout) -> None:
        self.compute(x, self.table.values, layout.broadcast, out)


def by_operators(pixels: Tensor, table: Tensor, out: Tensor) -> None:
    """Fill `out` on any device. `table` is (C, 256), or (..., C, 256) with one for each image."""
    _gather(pixels, table, (*table.shape[:-1], 1, 1), out)


def _gather(pixels: Tensor, table: Tensor, broadcast: tuple[int, ...], out: Tensor) -> None:
    # Indexing with brackets would make an int64 index, and `index_select` takes int32.
    index = torch.empty_like(out, dtype=torch.int32)
    torch.add(pixels, _row_starts(table).view(broadcast), out=index)
    flat = (out.numel(),), (1,)
    torch.index_select(table.view(-1), 0, index.as_strided(*flat), out=out.as_strided(*flat))


def _row_starts(table: Tensor) -> Tensor:
    return torch.arange(0, table.numel(), 256, dtype=torch.int32, device=table.device)
