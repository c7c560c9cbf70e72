"""The Triton kernel. Importing this file imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from prefetch.normalize.device_table import REPEATS
from prefetch.normalize.layout import ALIGNMENT, Blocks, Relaunch

_LANES = 1024
# A relaunch calls Triton's launcher, which is not public. Add a version once you have checked that
# its `JITFunction.run` passes the same arguments. Triton 3.2 does not: it leaves out the constants.
_CHECKED_VERSIONS = ("3.3.", "3.4.", "3.5.", "3.6.", "3.7.", "3.8.", "3.9.")
CAN_RELAUNCH = triton.__version__.startswith(_CHECKED_VERSIONS)


@triton.jit
def normalize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    pixels: tl.tensor,
    LOOKUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    SOURCE_INTERLEAVED: tl.constexpr,
    TARGET_INTERLEAVED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program converts TILE pixels of one image, as CHANNELS contiguous runs of the target.

    The table has a row of scales and a row of shifts. With LOOKUP, it has a row for each channel,
    which holds the result for each value of a pixel.
    """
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
        if LOOKUP:
            table += lane % CHANNELS * TABLE_WIDTH
        else:
            scale = tl.load(table + lane % TABLE_WIDTH)
            shift = tl.load(table + lane % TABLE_WIDTH + TABLE_WIDTH)
        planar = (lane % CHANNELS).to(tl.int64) * pixels + lane // CHANNELS
        source += lane if SOURCE_INTERLEAVED else planar
        target += lane
        for run in tl.static_range(CHANNELS):
            inside = lane < tl.minimum(count * CHANNELS - run * TILE, TILE)
            x = tl.load(source, inside)
            if LOOKUP:
                tl.store(target, tl.load(table + x.to(tl.int32), inside), inside)
            else:
                tl.store(target, x.to(tl.float32) * scale + shift, inside)
            source += TILE if SOURCE_INTERLEAVED else TILE // CHANNELS
            target += TILE
    else:
        inside = lane < count
        source += lane * CHANNELS if SOURCE_INTERLEAVED else lane
        target += lane
        for channel in tl.static_range(CHANNELS):
            if LOOKUP:
                x = tl.load(source, inside).to(tl.int32)
                tl.store(target, tl.load(table + channel * TABLE_WIDTH + x, inside), inside)
            else:
                scale = tl.load(table + channel)
                shift = tl.load(table + channel + TABLE_WIDTH)
                tl.store(target, tl.load(source, inside).to(tl.float32) * scale + shift, inside)
            source += 1 if SOURCE_INTERLEAVED else pixels
            target += pixels


def settings(source: Tensor, target: Tensor, table: Tensor, blocks: Blocks) -> dict[str, int]:
    """The kernel's constants and compiler options. None depends on the batch or image size."""
    period = blocks.channels * REPEATS if blocks.target_interleaved else 1
    return {
        "LOOKUP": source.dtype == torch.uint8,
        "CHANNELS": blocks.channels,
        "SOURCE_INTERLEAVED": blocks.source_interleaved,
        "TARGET_INTERLEAVED": blocks.target_interleaved,
        "TABLE_WIDTH": table.shape[1] if len(table) > 1 else 0,  # One row serves every channel.
        "TILE": _LANES // period * period,
        "LANES": _LANES,
        # One 16-byte store a run for each thread. With more, Triton goes through shared memory.
        "num_warps": _LANES * target.itemsize // 16 // 32,
        # Rounding the product gives the CPU's bits, and makes 255 / 127.5 - 1 exactly 1.
        "enable_fp_fusion": False,
    }


def launch(source: Tensor, target: Tensor, table: Tensor, blocks: Blocks) -> Relaunch | None:
    """Queue the kernel on the current stream of the current device.

    Returns a quicker way to launch it there again, if there is one. Triton specializes a kernel on
    the alignment of its pointers, so that serves only addresses that are multiples of 16, as these
    must have been.
    """
    options = settings(source, target, table, blocks)
    programs = blocks.images * ((blocks.pixels - 1) // options["TILE"] + 1)
    compiled = normalize_kernel[(programs,)](source, target, table, blocks.pixels, **options)
    if not (CAN_RELAUNCH and isinstance(compiled, CompiledKernel)) or source.data_ptr() % ALIGNMENT:
        return None
    constants = [options[name] for name in normalize_kernel.arg_names if name in options]
    same = table.data_ptr(), blocks.pixels, *constants
    run, metadata = compiled.run, compiled.packed_metadata
    no_hooks = None, None, None

    def relaunch(stream: int, source: int, target: int) -> None:
        # This keeps `compiled` alive. Triton unloads the function with it, and may drop its own.
        run(programs, 1, 1, stream, compiled.function, metadata, *no_hooks, source, target, *same)

    return relaunch
