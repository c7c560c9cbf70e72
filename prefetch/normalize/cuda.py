"""Runs the Triton kernel where it applies, and says why where it does not."""

import importlib.util
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from prefetch.normalize.constants import REPEATS, Constants, DeviceTable
from prefetch.normalize.layout import Blocks
from prefetch.torch_private import cuda_index_getter, cuda_stream_handle_getter

_TARGETS = (torch.float32, torch.float16, torch.bfloat16)
_SOURCES = (*_TARGETS, torch.uint8, torch.uint16, torch.int8, torch.int16, torch.int32)
# The kernel is unrolled over the channels, and takes a column of the table for each.
_MAX_CHANNELS = REPEATS

_broken: str | None = None  # why Triton does not work in this process


ALIGNMENT = 16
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


def normalize(
    source: Tensor, target: Tensor, constants: Constants, blocks: Blocks
) -> Replay | str | None:
    """Fill `target`, and return a replay if there can be one. Or say why the kernel could not."""
    if source.dtype not in _SOURCES or target.dtype not in _TARGETS:
        return f"no kernel from {source.dtype} to {target.dtype}"
    return _launch(source, target, constants, blocks, lookup=False)


def look_up(
    source: Tensor, target: Tensor, table: DeviceTable, blocks: Blocks
) -> Replay | str | None:
    """Like `normalize`, for uint8 pixels and a table of 256 results for each channel."""
    if target.dtype not in (*_TARGETS, torch.float64):
        return f"no kernel for {target.dtype}"
    return _launch(source, target, table, blocks, lookup=True)


def _launch(
    source: Tensor, target: Tensor, constants: DeviceTable, blocks: Blocks, lookup: bool
) -> Replay | str | None:
    global _broken
    if blocks.channels > _MAX_CHANNELS:
        return f"more than {_MAX_CHANNELS} channels"
    if _broken:
        return _broken
    try:
        from prefetch.normalize.kernel import launch

        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device(source.get_device()):
            relaunch = launch(source, target, constants.table, blocks, lookup)
        return None if relaunch is None else Replay(relaunch, target, constants)
    except Exception as error:  # no compiler, no headers, an old GPU: each has its own type
        installed = importlib.util.find_spec("triton") is not None
        _broken = "Triton failed to build the kernel" if installed else "Triton is not installed"
        warnings.warn(
            f"{_broken}, so torch operators normalize the images, which may be slower. "
            f"The cause: {type(error).__name__}: {error}",
            stacklevel=2,
        )
    return _broken
