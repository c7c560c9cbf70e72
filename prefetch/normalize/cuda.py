"""Runs the Triton kernel where it applies, and says why where it does not."""

import importlib.util
import warnings

import torch
from torch import Tensor

from prefetch.normalize.constants import REPEATS, Constants, DeviceTable
from prefetch.normalize.layout import Blocks
from prefetch.normalize.replay import Replay

_TARGETS = (torch.float32, torch.float16, torch.bfloat16)
_SOURCES = (*_TARGETS, torch.uint8, torch.uint16, torch.int8, torch.int16, torch.int32)
# The kernel is unrolled over the channels, and takes a column of the table for each.
_MAX_CHANNELS = REPEATS

_broken: str | None = None  # why Triton does not work in this process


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
