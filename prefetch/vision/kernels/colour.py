"""Colour jitter, grayscale, sharpness and the operations that are tables.

The kernels have Pillow's bits. The public functions that take a `rounding` can also have those of
torchvision for uint8 tensors, which `record/uint8.py` probes.
"""

import functools
from typing import Any

import numpy as np

from prefetch.compiled.loops import KERNELS, helper, inline, kernel, loop
from prefetch.compiled.vectors import cast, floor, full, load, maximum, minimum, store
from prefetch.vision import plan
from prefetch.vision.kernels.hue import pillow_hue, torch_hue
from prefetch.vision.kernels.planes import (
    LANES,
    contiguous,
    floats,
    fma,
    load_colours,
    store_colours,
)
from prefetch.vision.kernels.probing import matches, operation_kernel, probe_pixels
from prefetch.vision.kernels.tables import (
    COUNTERS,
    FAST_TABLES,
    fill_autocontrast,
    fill_equalize,
    fill_identity,
    look_up,
)
from prefetch.vision.plan import Pixels

# Whose rounding to follow. On some processors, C compilers fuse Pillow's multiply and add.
PILLOW, PILLOW_FUSED, TORCH_V1, TORCH_V2 = range(4)

_IMAGE, _PLANES, _VALUES = "uint8[:, :, ::1]", "uint8[:, ::1]", "uint8[::1]"
_FACTORS = 0.3, 1.2, -0.7  # Products with these fall beside whole numbers, where rounding shows.


@inline
def _gray(red: Any, green: Any, blue: Any, rounding: int) -> Any:
    """The gray levels, as int32."""
    if rounding == TORCH_V1:
        return cast(floats(red) * 0.2989 + floats(green) * 0.587 + floats(blue) * 0.114, np.int32)
    if rounding == TORCH_V2:
        partial = fma(floats(green), full(LANES, 0.587, np.float32), floats(red) * 0.2989)
        return cast(fma(floats(blue), full(LANES, 0.114, np.float32), partial), np.int32)
    partial_sum = cast(red, np.int32) * 19595 + cast(green, np.int32) * 38470
    return partial_sum + cast(blue, np.int32) * 7471 + (1 << 15) >> 16


@inline
def _blend(values: Any, base: Any, factor: float, rounding: int) -> Any:
    """The bytes that lie `factor` of the way from `base` to `values`."""
    if rounding == PILLOW:
        mixed = base + (values - base) * factor
    elif rounding == PILLOW_FUSED:
        mixed = fma(values - base, full(LANES, factor, np.float32), base)
    elif rounding == TORCH_V1:
        mixed = values * factor + base * (1 - factor)
    else:
        mixed = fma(base, full(LANES, 1 - factor, np.float32), values * factor)
    return cast(minimum(maximum(cast(mixed, np.int32), 0), 255), np.uint8)


@helper
def _blend_each(values: Any, result: Any, level: float, factor: float, rounding: int) -> None:
    base = full(LANES, level, np.float32)
    for start in range(0, len(values), LANES):
        at = min(start, len(values) - LANES)
        store(result, at, _blend(floats(load(values, at, LANES)), base, factor, rounding))


@loop(f"void({_PLANES}, {_PLANES}, {_VALUES}, float64, float64, int64)")
def _blend_level(
    planes: Any, result: Any, table: Any, level: float, factor: float, rounding: int
) -> None:
    if FAST_TABLES:
        fill_identity(table)
        _blend_each(table, table, level, factor, rounding)
    for channel in range(len(planes)):
        if FAST_TABLES:
            look_up(planes[channel], table, result[channel])
        else:
            _blend_each(planes[channel], result[channel], level, factor, rounding)


@loop(f"void({_PLANES}, {_PLANES}, int64)")
def _to_gray(planes: Any, result: Any, rounding: int) -> None:
    for start in range(0, planes.shape[1], LANES):
        at = min(start, planes.shape[1] - LANES)
        red, green, blue = load_colours(planes, at)
        store(result, at, cast(_gray(red, green, blue, rounding), np.uint8))


@loop(f"int64({_VALUES})")
def _sum(values: Any) -> int:
    total = 0
    for start in range(0, len(values), 1 << 16):
        part, subtotal = values[start : start + (1 << 16)], np.uint32(0)
        for at in range(len(part)):
            subtotal = np.uint32(subtotal + part[at])  # Narrow sums fill a vector with more lanes.
        total += int(subtotal)
    return total


@loop(f"void({_PLANES}, {_PLANES}, float64, int64)")
def _saturate(planes: Any, result: Any, factor: float, rounding: int) -> None:
    for start in range(0, planes.shape[1], LANES):
        at = min(start, planes.shape[1] - LANES)
        red, green, blue = load_colours(planes, at)
        gray = floats(_gray(red, green, blue, rounding))
        red = _blend(floats(red), gray, factor, rounding)
        green = _blend(floats(green), gray, factor, rounding)
        blue = _blend(floats(blue), gray, factor, rounding)
        store_colours(result, at, red, green, blue)


@loop(f"void({_IMAGE}, {_IMAGE}, float64, int64)")
def _sharpen(pixels: Pixels, result: Pixels, factor: float, rounding: int) -> None:
    """Blend with the mean of 3x3 pixels, whose centre counts five times. The border stays."""
    channels, height, width = pixels.shape
    stop = pixels.size - width - 1
    for start in range(width + 1, stop, LANES):
        at = min(start, stop - LANES)
        centre = cast(load(pixels, at, LANES), np.uint16)
        total = centre * 4
        for y in range(-1, 2):
            for x in range(-1, 2):
                total += cast(load(pixels, at + y * width + x, LANES), np.uint16)
        smooth = floor(floats(total) * (1 / 13) + 0.5)
        store(result, at, _blend(floats(centre), smooth, factor, rounding))
    for channel in range(channels):
        for y in range(height):
            for x in range(0, width, max(width - 1, 1) if 0 < y < height - 1 else 1):
                result[channel, y, x] = pixels[channel, y, x]


@loop(f"void({_PLANES}, {_PLANES}, int64)")
def _shift_hue(planes: Any, result: Any, shift: int) -> None:
    for start in range(0, planes.shape[1], LANES):
        at = min(start, planes.shape[1] - LANES)
        red, green, blue = load_colours(planes, at)
        red, green, blue = pillow_hue(red, green, blue, shift)
        store_colours(result, at, red, green, blue)


@loop(f"void({_PLANES}, {_PLANES}, float64, int64)")
def _turn_hue(planes: Any, result: Any, turn: float, rounding: int) -> None:
    for start in range(0, planes.shape[1], LANES):
        at = min(start, planes.shape[1] - LANES)
        red, green, blue = load_colours(planes, at)
        red, green, blue = torch_hue(red, green, blue, turn, rounding == TORCH_V2)
        store_colours(result, at, red, green, blue)


@loop(f"void({_PLANES}, {_PLANES}, {_VALUES})")
def _point(planes: Any, result: Any, tables: Any) -> None:
    for channel in range(len(planes)):
        look_up(planes[channel], tables[256 * channel % len(tables) :], result[channel])


@loop(f"void({_PLANES}, {_PLANES}, {_VALUES})")
def _autocontrast(planes: Any, result: Any, table: Any) -> None:
    for channel in range(len(planes)):
        fill_autocontrast(planes[channel], table)
        look_up(planes[channel], table, result[channel])


@loop(f"void({_PLANES}, {_PLANES}, {_VALUES}, int64[:, :, ::1])")
def _equalize(planes: Any, result: Any, table: Any, counts: Any) -> None:
    for channel in range(len(planes)):
        fill_equalize(planes[channel], counts[channel], table)
        look_up(planes[channel], table, result[channel])


def _run(run: Any, pixels: Pixels, *arguments: Any, channels: int = 0) -> Pixels:
    """Run a loop that takes each channel as one row. `channels` are the result's, if fewer."""
    count, height, width = pixels.shape
    result = np.empty((channels or count, height, width), np.uint8)
    run(contiguous(pixels).reshape(count, -1), result.reshape(len(result), -1), *arguments)
    return result


def _run_pointwise(run: Any, pixels: Pixels, *arguments: Any, channels: int = 0) -> Pixels:
    """As `_run`, but repeats an image that is too small for a vector."""
    _, height, width = pixels.shape
    if height * width >= LANES:
        return _run(run, pixels, *arguments, channels=channels)
    return _run(run, np.tile(pixels, (LANES, 1)), *arguments, channels=channels)[:, :height].copy()


def _is_huge(factor: float) -> bool:
    """Whether a blend might not fit in an int32 before it is clipped."""
    return not abs(factor) < 1e6


def blend_level(pixels: Pixels, level: float, factor: float, rounding: int) -> Pixels | None:
    """Move every value away from `level`, or towards it."""
    if _is_huge(factor):
        return None
    return _run_pointwise(_blend_level, pixels, np.empty(256, np.uint8), level, factor, rounding)


def gray_levels(pixels: Pixels, rounding: int) -> Pixels:
    return pixels if len(pixels) == 1 else _run_pointwise(_to_gray, pixels, rounding, channels=1)


def saturate(pixels: Pixels, factor: float, rounding: int) -> Pixels | None:
    if len(pixels) != 3 or _is_huge(factor):
        return None
    return _run_pointwise(_saturate, pixels, factor, rounding)


def turn_hue(pixels: Pixels, turn: float, rounding: int) -> Pixels | None:
    """Torchvision's change of hue, by a fraction of the circle."""
    return _run_pointwise(_turn_hue, pixels, turn, rounding) if len(pixels) == 3 else None


@functools.cache
def _pillow_rounding() -> int:
    def unfused(pixels: Pixels, operation: plan.Saturation) -> Pixels | None:
        return saturate(pixels, operation.factor, PILLOW)

    return PILLOW if matches(unfused, probe_pixels(3), plan.Saturation(1.2)) else PILLOW_FUSED


@operation_kernel(plan.ToGray, [plan.ToGray()], channels=(3,))
def to_gray(pixels: Pixels, operation: plan.ToGray) -> Pixels | None:
    return gray_levels(pixels, PILLOW) if len(pixels) == 3 else None


@operation_kernel(plan.Brightness, tuple(map(plan.Brightness, _FACTORS)))
def brightness(pixels: Pixels, operation: plan.Brightness) -> Pixels | None:
    return blend_level(pixels, 0, operation.factor, PILLOW)  # Adding 0 rounds nothing.


@operation_kernel(plan.Contrast, tuple(map(plan.Contrast, _FACTORS)))
def contrast(pixels: Pixels, operation: plan.Contrast) -> Pixels | None:
    pixels = contiguous(pixels)
    gray = gray_levels(pixels, PILLOW)
    mean = int(_sum(gray.ravel()) / gray.size + 0.5)
    return blend_level(pixels, mean, operation.factor, _pillow_rounding())


@operation_kernel(plan.Saturation, tuple(map(plan.Saturation, _FACTORS)))
def saturation(pixels: Pixels, operation: plan.Saturation) -> Pixels | None:
    if len(pixels) == 1:
        return pixels.copy()
    return saturate(pixels, operation.factor, _pillow_rounding())


@operation_kernel(plan.Sharpness, tuple(map(plan.Sharpness, _FACTORS)))
def sharpness(pixels: Pixels, operation: plan.Sharpness) -> Pixels | None:
    if _is_huge(operation.factor):
        return None
    channels, height, width = pixels.shape
    is_small = pixels.size - 2 * (width + 1) < LANES
    if is_small:  # Channels are filtered apart, so more of them can fill a vector.
        pixels = np.resize(pixels, (2 * LANES, height, width))
    result = np.empty(pixels.shape, np.uint8)
    _sharpen(contiguous(pixels), result, operation.factor, _pillow_rounding())
    return result[:channels].copy() if is_small else result


@operation_kernel(plan.Hue, [plan.Hue(0), plan.Hue(231)], channels=(3,))
def hue(pixels: Pixels, operation: plan.Hue) -> Pixels | None:
    return _run_pointwise(_shift_hue, pixels, operation.shift) if len(pixels) == 3 else None


@operation_kernel(plan.Point, [plan.Point(bytes(value * 7 % 256 for value in range(256)))])
def point(pixels: Pixels, operation: plan.Point) -> Pixels | None:
    if len(operation.table) not in (256, 256 * len(pixels)):
        return None
    return _run(_point, pixels, operation.table)


def _probe_histogram(operation: Any) -> bool:
    """Plain noise has the full range and a flat histogram, so this is dimmed and skewed."""
    skewed = (probe_pixels(3) / 255) ** 2 * np.reshape([99, 170, 201], (3, 1, 1)) + 23
    return matches(KERNELS[type(operation)].function, skewed.astype(np.uint8), operation)


@kernel(plan.Autocontrast, probe=lambda: _probe_histogram(plan.Autocontrast()))
def autocontrast(pixels: Pixels, operation: plan.Autocontrast) -> Pixels:
    return _run(_autocontrast, pixels, np.empty(256, np.uint8))


@kernel(plan.Equalize, probe=lambda: _probe_histogram(plan.Equalize()))
def equalize(pixels: Pixels, operation: plan.Equalize) -> Pixels:
    counts = np.zeros((len(pixels), COUNTERS, 256), np.int64)
    return _run(_equalize, pixels, np.empty(256, np.uint8), counts)
