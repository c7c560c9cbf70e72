"""Launching the kernel again for an input like an earlier one, without Triton's dispatch."""

from collections.abc import Callable

import torch
from torch import Tensor

from prefetch.normalize.constants import DeviceTable
from prefetch.torch_private import cuda_index_getter, cuda_stream_handle_getter

ALIGNMENT = 16  # bytes, of the addresses that a replay takes
Relaunch = Callable[[int, int, int], None]  # takes a stream's handle and two addresses


class Replay:
    """The kernel's launch for one shape, layout, dtype and device, with all decisions made."""

    def __init__(self, relaunch: Relaunch, target: Tensor, constants: DeviceTable) -> None:
        self._relaunch = relaunch
        self._constants = constants  # the launch holds only the table's address
        self._shape, self._strides = tuple(target.shape), target.stride()
        self._dtype, self._device, self._index = target.dtype, target.device, target.get_device()
        self._current_index, self._handle_on = cuda_index_getter(), cuda_stream_handle_getter()
        self._held_for: int | None = None

    def __call__(self, source: Tensor) -> Tensor | None:
        """The result, or None if this call has to take the general path."""
        address = source.data_ptr()
        if address % ALIGNMENT or source.is_neg() or self._current_index() != self._index:
            return None
        stream = self._handle_on(self._index)
        if stream != self._held_for:
            self._constants.hold_for_current_stream()
            self._held_for = stream
        target = torch.empty_strided(
            self._shape, self._strides, dtype=self._dtype, device=self._device
        )
        self._relaunch(stream, address, target.data_ptr())
        return target
