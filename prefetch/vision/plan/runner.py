"""Runs a plan, one operation after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from prefetch.vision import kernels, plan
from prefetch.vision.context import active, note_off, note_on, timed
from prefetch.vision.plan import Box, Operation, Pixels, Plan, cut, reference

_MAX_SIDE_TO_GATHER = 80  # beyond it, np.pad is faster
_LEAST_VALUES_FOR_KERNEL = 16 << 10  # NumPy copies less in any layout quickly enough
_NAMES = {  # in `stats.sample_times`. Others go by their class's name in lower case.
    plan.Resize: "resizing",
    plan.Point: "point table",
    plan.ToGray: "grayscale",
    **dict.fromkeys((plan.GaussianBlur, plan.BoxBlur, plan.TorchBlur), "blur"),
}


def run(image: Plan) -> Pixels:
    """The plan's pixels. They keep no more memory alive than the same image would as floats."""
    source, operations = image.source, image.operations
    if not isinstance(source, np.ndarray):
        source, operations = source.start(operations)
    pixels = apply(source, operations)
    if isinstance(pixels.base, np.ndarray) and pixels.base.nbytes > 4 * pixels.nbytes:
        return copy_pixels(pixels, np.empty(pixels.shape, np.uint8))
    return pixels


def apply(pixels: Pixels, operations: Sequence[Operation]) -> Pixels:
    image: Any = pixels  # Pillow's, for as long as the reference does the work
    is_timed = active.report.stopwatch is not None
    for operation in operations:
        kind = type(operation)
        if kind in _ON_ARRAYS and type(image) is np.ndarray:
            image = _ON_ARRAYS[kind](image, *operation)
        elif is_timed:
            with timed(_NAMES.get(kind) or kind.__name__.lower()):
                image = _compute(image, operation)
        else:
            image = _compute(image, operation)
    return _as_pixels(image)


def _compute(image: Any, operation: Operation) -> Pixels | Image.Image:
    kind = type(operation)
    if kind not in _ON_ARRAYS:
        kernel = kernels.find(kind)
        result = None if isinstance(kernel, str) else kernel(_as_pixels(image), operation)
        for path in ("kernels", "resize") if kind is plan.Resize else ("kernels",):
            if result is not None:
                note_on(path)
            else:
                note_off(path, kernel if isinstance(kernel, str) else "its arguments are unusual")
        if result is not None:
            return result
    is_array = type(image) is np.ndarray
    return reference.apply(operation, reference.to_image(image) if is_array else image)


def interleaved(pixels: Pixels) -> np.ndarray:
    """The pixels as a contiguous array of shape (height, width, channels). It may be shared."""
    rows = pixels.transpose(1, 2, 0)
    return rows if rows.flags.c_contiguous else interleaved_copy(pixels).transpose(1, 2, 0)


def interleaved_copy(pixels: Pixels) -> Pixels:
    """A copy of the same shape, whose channels are neighbours in memory."""
    channels, height, width = pixels.shape
    return copy_pixels(pixels, np.empty((height, width, channels), np.uint8).transpose(2, 0, 1))


def _as_pixels(image: Pixels | Image.Image) -> Pixels:
    return image if isinstance(image, np.ndarray) else reference.to_pixels(image)


def copy_pixels(source: Pixels, target: Pixels) -> Pixels:
    """Fill `target`, and return it. NumPy is slow to mirror rows, and to reorder channels."""
    is_reordered = (
        source.size >= _LEAST_VALUES_FOR_KERNEL and source.strides[2] != target.strides[2]
    )
    if is_reordered and not isinstance(kernel := kernels.find("copy"), str):
        kernel(source, target)
    elif is_reordered:
        for channel, plane in enumerate(source):
            target[channel] = plane
    else:
        target[...] = source
    return target


def _flip(pixels: Pixels, x: bool, y: bool, swap: bool) -> Pixels:
    pixels = pixels[:, :: -1 if y else 1, :: -1 if x else 1]
    return pixels.swapaxes(1, 2) if swap else pixels


def _pad(pixels: Pixels, margins: Box, mode: Any, fill: tuple[int, ...]) -> Pixels:
    (channels, height, width), (left, top, right, bottom) = pixels.shape, margins
    rows, columns = top + height + bottom, left + width + right
    if mode == "constant":
        padded = np.empty((channels, rows, columns), np.uint8)
        for plane, value in zip(padded, fill, strict=True):
            plane.fill(value)
        copy_pixels(pixels, padded[:, top : top + height, left : left + width])
        return padded
    if max(rows, columns) > _MAX_SIDE_TO_GATHER:
        return np.pad(pixels, ((0, 0), (top, bottom), (left, right)), mode)
    padded = pixels.transpose(1, 2, 0).take(_padded_indices(height, top, bottom, mode), 0)
    return padded.take(_padded_indices(width, left, right, mode), 1).transpose(2, 0, 1)


@functools.lru_cache(maxsize=64)
def _padded_indices(length: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), (before, after), mode)


# These only move pixels, which NumPy does without arithmetic, and mostly without a copy.
_ON_ARRAYS: dict[type, Callable[..., Pixels]] = {
    plan.Crop: cut,
    plan.Flip: _flip,
    plan.Pad: _pad,
    plan.ToRGB: lambda pixels: np.broadcast_to(pixels, (3, *pixels.shape[1:])),
}
