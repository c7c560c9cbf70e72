"""Pillow's box and Gaussian blurs with its bits, and torchvision's Gaussian blur within 1 level.

Each works on a strip of the image that fits in the first-level cache. A strip has margins around
its rows, so one flat loop filters it, whichever way the filter runs.
"""

import functools
import math
from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline, loop, scratch
from prefetch.compiled.vectors import (
    arange,
    bits,
    cast,
    full,
    load,
    maximum,
    minimum,
    store,
)
from prefetch.vision.kernels.planes import LANES, contiguous
from prefetch.vision.kernels.probing import matches, operation_kernel, probe_pixels
from prefetch.vision.plan import BoxBlur, GaussianBlur, Pixels, TorchBlur

_WIDE = 4 * LANES  # Several vectors share the cost of fetching a weight.
_STRIP = 4096  # values, for a box
_STRIP_ROWS = 32  # for torchvision's blur
_SIGMAS = 4.5  # Further out, a Gaussian's weights are too small for 16 bits.
# For a wider box, Pillow's running sum is as fast. For a wider Gaussian of torchvision's, the
# rounding errors of all the products could add up to a whole level.
_MAX_REACH = 48

# On some processors, C compilers fuse a multiply and an add where Pillow finds a Gaussian's box.
_BOX, _GAUSSIAN, _FUSED_GAUSSIAN = range(3)

_IMAGE, _STRIPS = "uint8[:, :, ::1]", "int16[:, ::1]"


@inline
def _convert(source: Any, read: int, target: Any, write: int, lanes: Any) -> None:
    store(target, write, cast(load(source, read, lanes), target.dtype.type))


@inline
def _copy_row(source: Any, read: int, target: Any, write: int, width: int) -> None:
    """Copy and convert, between arrays that are taken as flat."""
    if width < LANES:
        for x in range(width):
            _convert(source, read + x, target, write + x, 1)
    else:
        for x in range(0, width - LANES, LANES):
            _convert(source, read + x, target, write + x, LANES)
        _convert(source, read + width - LANES, target, write + width - LANES, LANES)


@helper
def _copy_rows(source: Any, read: Any, target: Any, write: Any, rows: int, width: int) -> None:
    """`read` and `write` are each a start and a step between rows."""
    for row in range(rows):
        _copy_row(source, read[0] + row * read[1], target, write[0] + row * write[1], width)


@helper
def _box(radius: float) -> Any:
    """A box's reach, the weights of its inner pixels and its two ends, and whether it is short.

    The weights are in units of 2**-24. A short box can be averaged in 16 bits.
    """
    reach = int(radius) + 1
    inner = int(np.float32(1 << 24) / np.float32(2 * radius + 1))
    end = ((1 << 24) - (2 * reach - 1) * inner) // 2
    if reach > 2 or inner % 2 == 0:
        return reach, inner, end, reach <= 2
    # `_short_mean` drops the last bit of `inner`. See whether that can ever change a result.
    for start in range(-510 * (2 * reach - 1), 510 * (2 * reach - 1) + 1, LANES):
        excess = arange(LANES) + start
        total = excess * (inner // 2) + (excess + 1 << 23)
        lowest = total + minimum((excess >> 1) - 255, 0)
        if bits(lowest >> 24 != total + maximum(excess >> 1, 0) >> 24):
            return reach, inner, end, False
    return reach, inner, end, True


@inline
def _short_mean(excess: Any, ends: Any, inner: int) -> Any:
    """The rounded mean of a box, from the sum of its two ends and `excess`.

    `excess` is twice the sum of the inner pixels, less their number times `ends`. As the weights
    add up to 1, the mean is `ends / 2 + excess * inner / 2`, which needs only one product.
    """
    upper, lower = (inner // 2 + (1 << 15)) >> 16, np.int16(inner // 2)
    product = excess * upper + cast(cast(excess, np.int32) * lower >> 16, np.int16)
    return cast(cast(product + ends * 128 + 128, np.uint16) >> 8, np.int16)


@helper
def _box_pass(source: Any, target: Any, start: int, count: int, step: int, box: Any) -> None:
    """Average the values that are `step` apart, for `count` places and up to a vector more."""
    reach, inner, end, is_short = box
    if is_short and reach == 1:
        for at in range(start, start + count, LANES):
            ends = load(source, at - step, LANES) + load(source, at + step, LANES)
            store(target, at, _short_mean(load(source, at, LANES) * 2 - ends, ends, inner))
    elif is_short:
        for at in range(start, start + count, LANES):
            within = load(source, at - step, LANES) + load(source, at + step, LANES)
            within += load(source, at, LANES)
            ends = load(source, at - 2 * step, LANES) + load(source, at + 2 * step, LANES)
            store(target, at, _short_mean((within - ends) * 2 - ends, ends, inner))
    else:
        for at in range(start, start + count, LANES):
            within = load(source, at - (reach - 1) * step, LANES)
            for offset in range(2 - reach, reach):
                within += load(source, at + offset * step, LANES)
            ends = load(source, at - reach * step, LANES) + load(source, at + reach * step, LANES)
            total = cast(within, np.uint32) * inner + cast(ends, np.uint32) * end
            store(target, at, cast((total + (1 << 23)) >> 24, np.int16))


@helper
def _box_across(pixels: Pixels, result: Pixels, strips: Any, radius: float, passes: int) -> None:
    box = _box(radius)
    reach, width = box[0], pixels.shape[2]
    height, pitch = pixels.size // width, width + 2 * reach
    start = (reach + LANES) // LANES * LANES
    strip_rows = max(_STRIP // pitch, 1)
    for top in range(0, height, strip_rows):
        rows = min(strip_rows, height - top)
        source, target = strips[0], strips[1]
        _copy_rows(pixels, (top * width, width), source, (start, pitch), rows, width)
        for _ in range(passes):
            for offset in range(1, reach + 1):
                for left in range(start, start + rows * pitch, pitch):
                    store(source, left - offset, load(source, left, 1))
                    store(source, left + width - 1 + offset, load(source, left + width - 1, 1))
            _box_pass(source, target, start, rows * pitch, 1, box)
            source, target = target, source
        _copy_rows(source, (start, pitch), result, (top * width, width), rows, width)


@helper
def _box_down(pixels: Pixels, result: Pixels, strips: Any, radius: float, passes: int) -> None:
    box = _box(radius)
    channels, height, width = pixels.shape
    reach, columns, pitch = box[0], min(width, LANES), LANES
    start, last = reach * pitch, (reach + height - 1) * pitch
    for channel in range(channels):
        for left in range(0, width, LANES):
            corner = channel * height * width + min(left, width - columns)
            source, target = strips[0], strips[1]
            _copy_rows(pixels, (corner, width), source, (start, pitch), height, columns)
            for _ in range(passes):
                for offset in range(1, reach + 1):
                    store(source, start - offset * pitch, load(source, start, LANES))
                    store(source, last + offset * pitch, load(source, last, LANES))
                _box_pass(source, target, start, height * pitch, pitch, box)
                source, target = target, source
            _copy_rows(source, (start, pitch), result, (corner, width), height, columns)


@helper
def _box_radius(sigma: float, is_fused: bool) -> float:
    """The radius of a box whose three passes have a Gaussian's variance, rounded as in Pillow."""
    variance = np.float32(np.float32(sigma) * np.float32(sigma)) / np.float32(3)
    whole = np.floor((np.float32(math.sqrt(12.0 * variance + 1)) - 1.0) / 2)
    tripled = 3.0 * variance if is_fused else np.float32(3.0 * variance)
    above = np.float32((2 * whole + 1) * np.float32(whole * (whole + 1) - tripled))
    below = np.float32(6.0 * np.float32(variance - (whole + 1) ** 2))
    return float(np.float32(whole + above / below))


@loop(f"void({_IMAGE}, {_IMAGE}, {_IMAGE}, {_STRIPS}, float32, float32, int64)")
def _boxes(
    pixels: Pixels, halfway: Pixels, result: Pixels, strips: Any, x: float, y: float, kind: int
) -> None:
    passes = 1 if kind == _BOX else 3
    across = x if kind == _BOX else _box_radius(x, kind == _FUSED_GAUSSIAN)
    down = y if kind == _BOX else _box_radius(y, kind == _FUSED_GAUSSIAN)
    _box_across(pixels, halfway, strips, across, passes)
    _box_down(halfway, result, strips, down, passes)


def _by_distinct_planes(blur: Any, pixels: Pixels, *arguments: Any) -> Pixels:
    """Blur only one plane of a gray image that is broadcast to three."""
    result = np.empty(pixels.shape, np.uint8)
    if pixels.strides[0] == 0:
        blur(contiguous(pixels[:1]), result[:1], *arguments)
        result[1:] = result[0]
    else:
        blur(contiguous(pixels), result, *arguments)
    return result


def _run_boxes(pixels: Pixels, result: Pixels, x: float, y: float, kind: int) -> None:
    _, height, width = pixels.shape
    # A strip holds some rows or `LANES` columns, and margins for the widest box.
    vectors = max(_STRIP // LANES, width // LANES, height) + 2 * int(max(x, y)) + 8
    strips = scratch((2, vectors * LANES), np.int16, 1)
    _boxes(pixels, scratch(pixels.shape, slot=2), result, strips, x, y, kind)


def _pillow_blur(pixels: Pixels, operation: BoxBlur | GaussianBlur, kind: int) -> Pixels | None:
    x, y = operation.radius
    if not (0 <= x <= _MAX_REACH and 0 <= y <= _MAX_REACH):
        return None
    return _by_distinct_planes(_run_boxes, pixels, x, y, kind)


# At these radii, the probe's pixels depend on whether `_box_radius` is fused.
_DELICATE = GaussianBlur((1.82925, 1.82925)), GaussianBlur((1.52069, 1.70561))


@functools.cache
def _gaussian_kind() -> int:
    unfused = functools.partial(_pillow_blur, kind=_GAUSSIAN)
    return _GAUSSIAN if matches(unfused, probe_pixels(3), _DELICATE[0]) else _FUSED_GAUSSIAN


@operation_kernel(GaussianBlur, [*_DELICATE, GaussianBlur((0.7, 4.2))])
def gaussian_blur(pixels: Pixels, operation: GaussianBlur) -> Pixels | None:
    return _pillow_blur(pixels, operation, _gaussian_kind())


@operation_kernel(BoxBlur, [BoxBlur((0.3, 1.0)), BoxBlur((5.7, 0.0))])
def box_blur(pixels: Pixels, operation: BoxBlur) -> Pixels | None:
    return _pillow_blur(pixels, operation, _BOX)


@helper
def _fill_gaussian(weights: Any, sigma: float) -> None:
    """Write the weights of the centre and of one side, in units of 2**-16."""
    total, rest = 1.0, 1 << 16
    for offset in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (offset / sigma) ** 2)
    for offset in range(1, len(weights)):
        weights[offset] = int(math.exp(-0.5 * (offset / sigma) ** 2) / total * (1 << 16) + 0.5)
        rest -= 2 * int(weights[offset])
    weights[0] = min(rest, (1 << 16) - 1)


@inline
def _weigh(values: Any, weight: int) -> Any:
    """The high half of an unsigned product, in the form that LLVM makes one instruction of."""
    factor = cast(full(_WIDE, weight, np.uint16), np.uint32)
    return cast(cast(cast(values, np.uint16), np.uint32) * factor >> 16, np.int16)


@inline
def _convolve(source: Any, at: int, step: int, weights: Any, shift: int) -> Any:
    """The weighted sum of the values that are `step` apart, each shifted left by `shift`."""
    # Each product loses half a unit on average, which is added back.
    total = _weigh(load(source, at, _WIDE) << shift, weights[0]) + (len(weights) >> 1)
    for offset in range(1, len(weights)):
        pair = load(source, at - offset * step, _WIDE) + load(source, at + offset * step, _WIDE)
        total += _weigh(pair << shift, weights[np.uint64(offset)])
    return total


@loop(f"void({_IMAGE}, {_IMAGE}, {_STRIPS}, uint16[::1], uint16[::1], float64, float64)")
def _separable(
    pixels: Pixels, result: Pixels, strips: Any, across: Any, down: Any, x: float, y: float
) -> None:
    """Blur down and then across, in 128ths of a level. Beyond its edges, the image is mirrored."""
    _fill_gaussian(across, x)
    _fill_gaussian(down, y)
    channels, height, width = pixels.shape
    reach_x, reach_y = len(across) - 1, len(down) - 1
    margin = (reach_x + LANES - 1) // LANES * LANES
    pitch = (width + 2 * reach_x + LANES - 1) // LANES * LANES
    first, second = strips[0], strips[1]
    for channel in range(channels):
        for top in range(0, height, _STRIP_ROWS):
            rows, plane = min(_STRIP_ROWS, height - top), channel * height * width
            for row in range(rows + 2 * reach_y):
                mirrored = height - 1 - abs(height - 1 - abs(top + row - reach_y))
                _copy_row(pixels, plane + mirrored * width, first, row * pitch, width)
            for at in range(0, rows * pitch, _WIDE):
                store(second, margin + at, _convolve(first, at + reach_y * pitch, pitch, down, 7))
            for offset in range(1, reach_x + 1):
                for left in range(margin, margin + rows * pitch, pitch):
                    right = left + width - 1
                    store(second, left - offset, load(second, left + offset, 1))
                    store(second, right + offset, load(second, right - offset, 1))
            for at in range(0, rows * pitch, _WIDE):
                store(first, at, _convolve(second, margin + at, 1, across, 0) + 64 >> 7)
            _copy_rows(first, (0, pitch), result, (plane + top * width, width), rows, width)


def _run_separable(pixels: Pixels, result: Pixels, reaches: list[int], sigma: Any) -> None:
    across, down = (np.empty(reach + 1, np.uint16) for reach in reaches)
    pitch = ((pixels.shape[2] + 2 * reaches[0]) // LANES + 1) * LANES
    strips = scratch((2, (_STRIP_ROWS + 2 * reaches[1]) * pitch + 2 * _WIDE), np.int16, 1)
    _separable(pixels, result, strips, across, down, *sigma)


@operation_kernel(TorchBlur, [TorchBlur((9, 5), (0.8, 1.9))], tolerance=1)
def torch_blur(pixels: Pixels, operation: TorchBlur) -> Pixels | None:
    reaches = []
    for size, sigma, side in zip(
        operation.kernel_size, operation.sigma, pixels.shape[:0:-1], strict=True
    ):
        # Far below this sigma, torchvision's float32 weights are no longer numbers.
        if not (size % 2 == 1 and 0 < size < 2 * side and sigma > 1e-6):
            return None
        reaches.append(int(min(size // 2, _SIGMAS * sigma)))
    if max(reaches) > _MAX_REACH:
        return None
    return _by_distinct_planes(_run_separable, pixels, reaches, operation.sigma)
