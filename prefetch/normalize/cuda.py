"""Runs the Triton kernel where it applies, and says why where it does not."""

import importlib.util
import warnings

import torch
from torch import Tensor

from prefetch.normalize.constants import REPEATS
from prefetch.normalize.layout import Blocks

_TARGETS = (torch.float32, torch.float16, torch.bfloat16)
_SOURCES = (*_TARGETS, torch.uint8, torch.uint16, torch.int8, torch.int16, torch.int32)
# The kernel is unrolled over the channels, and takes a column of the table for each.
_MAX_CHANNELS = REPEATS

_broken: str | None = None  # why Triton does not work in this process


def normalize(source: Tensor, target: Tensor, table: Tensor, blocks: Blocks) -> str | None:
    """Fill `target` and return None, or return the reason why the kernel could not."""
    global _broken
    if source.dtype not in _SOURCES or target.dtype not in _TARGETS:
        return f"no kernel from {source.dtype} to {target.dtype}"
    if blocks.channels > _MAX_CHANNELS:
        return f"more than {_MAX_CHANNELS} channels"
    if _broken:
        return _broken
    try:
        from prefetch.normalize.kernel import launch

        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device(source.get_device()):
            launch(source, target, table, blocks)
    except Exception as error:  # no compiler, no headers, an old GPU: each has its own type
        installed = importlib.util.find_spec("triton") is not None
        _broken = "Triton failed to build the kernel" if installed else "Triton is not installed"
        warnings.warn(
            f"{_broken}, so Normalize uses a fused torch operator, which may be slower. "
            f"The cause: {type(error).__name__}: {error}",
            stacklevel=2,
        )
    return _broken
