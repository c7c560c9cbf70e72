"""The Triton kernel. Importing this file imports Triton."""

from collections.abc import Callable, Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from prefetch.normalize.constants import REPEATS
from prefetch.normalize.layout import Blocks
from prefetch.torch_private import cuda_stream_handle

_LANES = 1024
_MAX_LAUNCHERS = 1024  # each size of image has one

_launchers: dict[Hashable, Callable[..., None]] = {}


@triton.jit
def normalize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    SOURCE_INTERLEAVED: tl.constexpr,
    TARGET_INTERLEAVED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program converts TILE pixels of one image, as CHANNELS contiguous runs of the target."""
    # Addresses are 64-bit; only positions within the tile are 32-bit.
    tiles = (pixels - 1) // TILE + 1
    image = (tl.program_id(0) // tiles).to(tl.int64) * pixels * CHANNELS
    first = (tl.program_id(0) % tiles).to(tl.int64) * TILE
    count = tl.minimum(pixels - first, TILE).to(tl.int32)
    source += image + (first * CHANNELS if SOURCE_INTERLEAVED else first)
    target += image + (first * CHANNELS if TARGET_INTERLEAVED else first)
    lane = tl.arange(0, LANES)

    if TARGET_INTERLEAVED:
        # A run is a whole number of pixels, so a lane keeps its channel from run to run.
        scale = tl.load(table + lane % TABLE_WIDTH)
        shift = tl.load(table + lane % TABLE_WIDTH + TABLE_WIDTH)
        planar = (lane % CHANNELS).to(tl.int64) * pixels + lane // CHANNELS
        source += lane if SOURCE_INTERLEAVED else planar
        target += lane
        for run in tl.static_range(CHANNELS):
            inside = lane < tl.minimum(count * CHANNELS - run * TILE, TILE)
            tl.store(target, tl.load(source, inside).to(tl.float32) * scale + shift, inside)
            source += TILE if SOURCE_INTERLEAVED else TILE // CHANNELS
            target += TILE
    else:
        inside = lane < count
        source += lane * CHANNELS if SOURCE_INTERLEAVED else lane
        target += lane
        for channel in tl.static_range(CHANNELS):
            scale = tl.load(table + channel)
            shift = tl.load(table + channel + TABLE_WIDTH)
            tl.store(target, tl.load(source, inside).to(tl.float32) * scale + shift, inside)
            source += 1 if SOURCE_INTERLEAVED else pixels
            target += pixels


def settings(blocks: Blocks, table_width: int, target: torch.dtype) -> dict[str, int]:
    """The kernel's constants and compiler options. None depends on the batch or image size."""
    period = blocks.channels * REPEATS if blocks.target_interleaved else 1
    return {
        "CHANNELS": blocks.channels,
        "SOURCE_INTERLEAVED": blocks.source_interleaved,
        "TARGET_INTERLEAVED": blocks.target_interleaved,
        "TABLE_WIDTH": table_width,
        "TILE": _LANES // period * period,
        "LANES": _LANES,
        # One 16-byte store a run for each thread. With more, Triton goes through shared memory.
        "num_warps": _LANES * target.itemsize // 16 // 32,
        # Rounding the product gives the CPU's bits, and makes 255 / 127.5 - 1 exactly 1.
        "enable_fp_fusion": False,
    }


def launch(source: Tensor, target: Tensor, table: Tensor, blocks: Blocks) -> None:
    """Queue the kernel on the current stream of the current device, which must be the tensors'."""
    addresses = source.data_ptr(), target.data_ptr(), table.data_ptr()
    # All that Triton specializes on. Its own look-up costs more than the rest of a batch.
    alignment = addresses[0] % 16, addresses[1] % 16
    index = source.get_device()
    key = index, source.dtype, target.dtype, blocks, table.numel(), alignment
    if (known := _launchers.get(key)) is not None:
        known(*addresses, stream=cuda_stream_handle(index))
        return
    options = settings(blocks, table.shape[1], target.dtype)
    programs = blocks.images * ((blocks.pixels - 1) // options["TILE"] + 1)
    compiled = normalize_kernel[(programs,)](source, target, table, blocks.pixels, **options)
    if isinstance(compiled, CompiledKernel):  # and not the interpreter
        if len(_launchers) >= _MAX_LAUNCHERS:
            _launchers.clear()
        constants = [options[name] for name in normalize_kernel.arg_names if name in options]
        _launchers[key] = _bind(compiled[programs, 1, 1], blocks.pixels, *constants)


def _bind(run: Callable[..., None], *last: int) -> Callable[..., None]:
    return lambda *first, stream: run(*first, *last, stream=stream)
