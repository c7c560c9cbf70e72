"""Pillow's resize and torch's, for the window that is kept.

Both passes are `weights.convolve`, which reads quads: four neighbours in one 32-bit lane. A row of
pixels, transposed as 32-bit words, gives the quads for the horizontal pass. That pass's result,
transposed likewise, gives the quads for the vertical pass.
"""

from typing import Any

import numpy as np
import PIL

from prefetch.compiled.loops import helper, inline, loop, scratch, thread_scratch
from prefetch.compiled.vectors import (
    carve,
    cast,
    load,
    load_columns,
    shuffle,
    store,
    view,
)
from prefetch.vision.kernels.copy import copy_pixels
from prefetch.vision.kernels.nearest import find_nearest, sample
from prefetch.vision.kernels.probing import operation_kernel
from prefetch.vision.kernels.weights import (
    BILINEAR,
    BLOCK,
    BOX,
    LANES,
    MKS2013,
    MKS2021,
    NEAREST,
    TORCH_BICUBIC,
    TORCH_BILINEAR,
    Axis,
    compute_weights,
    convolve,
    lay_out,
)
from prefetch.vision.plan import Pixels, Resize

_PILLOW_13 = int(PIL.__version__.partition(".")[0]) >= 13
_FILTERS = range(MKS2021 + 1 if _PILLOW_13 else MKS2013)
_TORCH_FILTERS = TORCH_BILINEAR, TORCH_BICUBIC  # `patches/tensors.py` probes these.
_IN_DOUBT = -1
_SLACK = 64  # A vector may run this far past the end of the result.
_BAND = 32  # rows that the vertical pass puts out at a time, when it comes first
_zip = shuffle(half * BLOCK + lane for lane in range(BLOCK) for half in range(2))
_BLOCK_BYTES = 4 * BLOCK


@inline
def _transpose(source: Any, y: int, x: int, target: Any, row: int, column: int) -> None:
    """Transpose `LANES` rows of four 32-bit words. Both arrays are indexed in bytes."""
    pitch = source.shape[1]
    for word, words in enumerate(load_columns(source, y * pitch + x, pitch, LANES)):
        store(target, (row + word, column), view(words, np.uint8))


@helper
def _across(pixels: Pixels, axis: Axis, stage: Any, strip: Any, columns: Any, result: Any) -> None:
    """The horizontal pass, `BLOCK` rows at a time. The result is in vertical quads."""
    channels, height, width = pixels.shape
    for top in range(0, height, BLOCK):
        rows = min(BLOCK, height - top)
        for y in range(0, rows, LANES):
            part = pixels[:, top + y : top + y + LANES]
            copy_pixels(part, stage[:, : part.shape[1], :width])
            for channel in range(channels):
                source, target = stage[channel], strip[channel]
                for x in range(0, width, 16):
                    _transpose(source, 0, x, target, x >> 2, 4 * y)
        for channel in range(channels):
            source, target = strip[channel], result[channel]
            for x in range(axis.outputs):
                store(columns, (x, 0), convolve(axis, x, source, 0, 0))
            for y in range(0, rows, 16):
                for x in range(0, axis.outputs, LANES):
                    _transpose(columns, x, y, target, (top + y) >> 2, 4 * x)


@helper
def _down(quads: Any, first_quad: Any, axis: Axis, band: Any, width: int, result: Any) -> None:
    """The vertical pass for one channel, for the outputs in `band`. `result` is flat.

    A row's last vector runs over into the next row, which is written after it.
    """
    for y in range(band[0], band[1]):
        for x in range(0, width, BLOCK):
            store(result, y * width + x, convolve(axis, y, quads, first_quad, x))


@helper
def _to_quads(pixels: Pixels, stage: Any, quads: Any) -> None:
    channels, height, width = pixels.shape
    for top in range(0, height, 4):
        part = pixels[:, top : top + 4]
        copy_pixels(part, stage[:, : part.shape[1], :width])
        for channel in range(channels):
            rows = stage[channel]
            for x in range(0, width, BLOCK):
                upper = view(_zip(load(rows, (0, x), BLOCK), load(rows, (1, x), BLOCK)), np.uint16)
                lower = view(_zip(load(rows, (2, x), BLOCK), load(rows, (3, x), BLOCK)), np.uint16)
                store(quads, (channel, top >> 2, 4 * x), view(_zip(upper, lower), np.uint8))


@inline
def _to_rows(quads: Any, height: int, width: int, result: Any) -> None:
    for y in range(height):
        for x in range(0, width, BLOCK):
            words = view(load(quads, (y >> 2, 4 * x), _BLOCK_BYTES), np.uint32)
            store(result, y * width + x, cast(words >> 8 * (y & 3), np.uint8))


@inline
def _padded(length: int) -> int:
    return (length + BLOCK - 1) & -BLOCK


@inline
def _convolve_twice(
    pixels: Pixels, x: Axis, y: Axis, down_first: bool, result: Any, memory: Any, used: int
) -> int:
    pixels = pixels[:, y.start : y.stop, x.start : x.stop]
    channels, height, width = pixels.shape
    pitch, plane = _padded(width), y.outputs * x.outputs
    band_quads = min(int(_BAND * y.scale + 2 * y.support), height) // 4 + 3 if down_first else 0
    rows = _padded(y.outputs if down_first else height)
    stage, used = carve(memory, used, (channels, LANES, pitch), np.uint8)
    strip, used = carve(memory, used, (channels, pitch // 4, 4 * BLOCK), np.uint8)
    columns, used = carve(memory, used, (_padded(x.outputs), BLOCK), np.uint8)
    quads, used = carve(memory, used, (channels, rows // 4, 4 * _padded(x.outputs)), np.uint8)
    band, used = carve(memory, used, (channels, band_quads, 4 * pitch), np.uint8)
    lowered, _ = carve(memory, used, (channels, y.outputs, pitch), np.uint8)
    flat, used = carve(memory, used, (channels, y.outputs * pitch * down_first), np.uint8)
    if used > len(memory):
        return used

    if not (compute_weights(x) and compute_weights(y)):
        return _IN_DOUBT
    if down_first:
        for top in range(0, y.outputs, _BAND):
            bottom = min(top + _BAND, y.outputs)
            first, stop = np.int64(y.spans[0, top]), y.spans[0, bottom - 1] + y.spans[1, bottom - 1]
            _to_quads(pixels[:, 4 * first : 4 * stop], stage, band)
            for channel in range(channels):
                _down(band[channel], first, y, (np.int64(top), bottom), pitch, flat[channel])
        pixels = lowered[:, :, :width]
    _across(pixels, x, stage, strip, columns, quads)
    zero = np.int64(0)  # Numba would compile `_down` again for a literal.
    for channel in range(channels):
        if down_first:
            _to_rows(quads[channel], y.outputs, x.outputs, result[channel * plane :])
        else:
            _down(quads[channel], zero, y, (zero, y.outputs), x.outputs, result[channel * plane :])
    return 0


@loop(f"int64(uint8[:, :, :], uint8[::1], boolean, {'int64, ' * 7}{'float32, ' * 4}uint8[::1])")
def _resize(
    pixels: Pixels,
    result: Any,
    down_first: bool,
    filter: int,
    width: int,
    height: int,
    left: int,
    top: int,
    right: int,
    bottom: int,
    x0: float,
    y0: float,
    x1: float,
    y1: float,
    memory: Any,
) -> int:
    """Return 0 if it has resized. Else `_IN_DOUBT`, or the size that `memory` must have."""
    channels, old_height, old_width = pixels.shape
    if filter == NEAREST:
        rows, used = carve(memory, 0, (bottom - top,), np.int32)
        columns, used = carve(memory, used, (right - left,), np.int32)
        if used > len(memory):
            return used
        find_nearest(np.float64(y0), np.float64(y1 - y0) / height, top, old_height, rows)
        find_nearest(np.float64(x0), np.float64(x1 - x0) / width, left, old_width, columns)
        target, _ = carve(result, 0, (channels, len(rows), len(columns)), np.uint8)
        sample(pixels, rows, columns, (0, 0, 0), target)
        return 0
    # Where Pillow skips a pass, the box filter changes nothing either.
    crop = x0 == int(x0) and y0 == int(y0) and x1 - x0 == width and y1 - y0 == height
    x_filter = BOX if crop or (x0 == 0 and x1 == width == old_width) else filter
    y_filter = BOX if crop or (y0 == 0 and y1 == height == old_height) else filter
    x, used = lay_out(x_filter, old_width, x0, x1, width, (left, right), memory, np.int64(0))
    y, used = lay_out(y_filter, old_height, y0, y1, height, (top, bottom), memory, used)
    return _convolve_twice(pixels, x, y, down_first, result, memory, used)


_PROBES = [
    *(Resize((29, 41), filter, (1.3, 0.6, 80.2, 36.5), (1, 2, 28, 40)) for filter in _FILTERS),
    # These lie on either side of the point where Pillow 13 swaps its passes.
    Resize((75, 21), BILINEAR, None, (0, 0, 75, 21)),
    Resize((75, 20), BILINEAR, None, (0, 0, 75, 20)),
    Resize((90, 36), BILINEAR, None, (0, 0, 90, 36)),
]


@operation_kernel(Resize, _PROBES, is_urgent=True)
def resize(pixels: Pixels, operation: Resize) -> Pixels | None:
    (width, height), filter, box = operation.size, operation.filter, operation.box
    left, top, right, bottom = operation.window
    channels, old_height, old_width = pixels.shape
    x0, y0, x1, y1 = box or (0, 0, old_width, old_height)
    if not (
        0 <= x0 < x1 <= old_width
        and 0 <= y0 < y1 <= old_height
        and 0 <= left < right <= width
        and 0 <= top < bottom <= height
        and (int(filter) in _FILTERS or filter in _TORCH_FILTERS)
    ):
        return None
    if not _PILLOW_13 and old_height > max(100 * old_width, height):
        return None  # Some releases of Pillow 12 swap the passes for so tall an image.
    down_first = _PILLOW_13 and bool(old_height - height > max(2 * (old_width - width), 0))
    down_first &= filter not in _TORCH_FILTERS
    # An image that EXIF has turned is resized as it lies in memory, and only its result is turned.
    is_turned = abs(pixels.strides[1]) < abs(pixels.strides[2]) and height * width < pixels[0].size
    if is_turned:
        pixels, down_first = pixels.swapaxes(1, 2), not down_first
        width, height, left, top, right, bottom = height, width, top, left, bottom, right
        x0, y0, x1, y1 = y0, x0, y1, x1
    shape = channels, bottom - top, right - left
    flat = np.empty(channels * shape[1] * shape[2] + _SLACK, np.uint8)
    numbers = down_first, filter, width, height, left, top, right, bottom, x0, y0, x1, y1
    if (status := _resize(pixels, flat, *numbers, thread_scratch.slots[0])) > 0:
        status = _resize(pixels, flat, *numbers, scratch((status,)))
    if status == _IN_DOUBT:
        return None
    result: Pixels = np.ndarray(shape, np.uint8, flat)
    return np.ascontiguousarray(result.swapaxes(1, 2)) if is_turned else result
