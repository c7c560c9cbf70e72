"""Torchvision v2's resize and padding of a lazy uint8 tensor. Crops and flips are just views."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.vision import kernels
from prefetch.vision.context import note_off, timed, using
from prefetch.vision.floats.table import INTERLEAVED, PLANAR, Floats, Frame
from prefetch.vision.floats.tensor import floats_of, lazy, viewed
from prefetch.vision.kernels.probing import probe_pixels
from prefetch.vision.patching import Function
from prefetch.vision.plan import TORCH_FILTERS, Operation, Pad, Plan, Resize, runner
from prefetch.vision.plan.jobs import PlannedPixels
from prefetch.vision.report import Report

GEOMETRY = "torchvision.transforms.v2.functional._geometry"

Probe = tuple[Tensor, Operation]  # torchvision's result, and the step that should give the same


def resize(
    original: Function,
    image: Any,
    size: Any,
    interpolation: Any = "bilinear",
    max_size: Any = None,
    antialias: Any = True,
) -> Any:
    geometry = sys.modules[GEOMETRY]
    if interpolation == "bilinear":  # Older releases take no text.
        interpolation = geometry.InterpolationMode.BILINEAR
    is_mode = type(interpolation) is geometry.InterpolationMode
    filter = TORCH_FILTERS.get(interpolation.value) if is_mode and antialias is True else None
    if filter and (floats := _planned(image)) and callable(kernels.find(Resize)):
        old = floats.shape[-2:]
        height, width = geometry._compute_resized_output_size(old, size=size, max_size=max_size)
        if (height, width) == old:
            return image
        if type(height) is type(width) is int and min(height, width) > 1:
            probe = _probe_resize, original, interpolation
            step = Resize((width, height), filter, None, (0, 0, width, height))
            if (result := _record(image, floats, step, probe)) is not None:
                return result
    note_off("resize", "torch resizes this tensor, which is not a file's uint8 pixels, antialiased")
    with timed(Resize.name):
        return original(image, size, interpolation, max_size, antialias)


def pad(original: Function, image: Any, torch_padding: Any, fill: Any, padding_mode: Any) -> Any:
    is_usual = type(fill) in (int, float) and fill in range(256) and padding_mode in Pad.METHODS
    is_usual = is_usual and all(type(side) is int and side >= 0 for side in torch_padding)
    if is_usual and len(torch_padding) == 4 and (floats := _planned(image)):
        (left, right, top, bottom), (channels, height, width) = torch_padding, floats.shape[-3:]
        # Torch refuses to mirror more than the image has.
        if padding_mode == "constant" or (max(left, right) < width and max(top, bottom) < height):
            step = Pad((left, top, right, bottom), padding_mode, (int(fill),) * channels)
            probe = _probe_pad, original, padding_mode
            if (result := _record(image, floats, step, probe)) is not None:
                return result
    return original(image, torch_padding, fill, padding_mode)


def _probe_resize(image: Tensor, original: Function, interpolation: Any) -> Probe:
    step = Resize((29, 41), TORCH_FILTERS[interpolation.value], None, (0, 0, 29, 41))
    return original(image, [41, 29], interpolation), step


def _probe_pad(image: Tensor, original: Function, mode: str) -> Probe:
    return original(image, [1, 2, 3, 4], 7, mode), Pad((1, 3, 2, 4), mode, (7,) * len(image))


def _planned(image: Any) -> Floats | None:
    """The value of a plain, lazy tensor of uint8 images, if each has a plan."""
    floats = floats_of(image, or_uint8=True)
    if floats is None or floats.dtype is not torch.uint8 or image._kind is not Tensor:
        return None
    is_usual = floats.shape[-3] in (1, 3) and min(floats.shape[-2:]) > 1
    return (
        floats if is_usual and all(type(f.pixels) is PlannedPixels for f in floats.frames) else None
    )


def _record(image: Any, floats: Floats, step: Operation, probe: tuple[Any, ...]) -> Tensor | None:
    """The lazy result of `step`. None unless its values and its strides are sure."""
    has_gaps = False
    if floats.order != PLANAR:
        if floats.outer:
            return None
        if image._views:
            layout = viewed(image._memory.content.empty("meta"), image)
            has_gaps = not layout.permute(INTERLEAVED).is_contiguous()
    if (order := _order_after(floats.order, has_gaps, floats.shape[-3], *probe)) is None:
        return None
    planned: Any = floats.frames
    frames = [Frame(PlannedPixels(pixels.plan.then(step)), table) for pixels, table, _ in planned]
    return lazy(Floats(frames, floats.outer, order))


@functools.cache
def _order_after(
    order: tuple[int, ...], has_gaps: bool, channels: int, probe: Callable[..., Probe], *args: Any
) -> tuple[int, ...] | None:
    """The order in memory of torchvision's result. None if a plan gives other values."""
    pixels = probe_pixels(channels)
    image = torch.from_numpy(pixels.copy("C" if order == PLANAR else "K"))
    if has_gaps:
        image = image[..., 1:]
    with using(None, Report()):
        expected, step = probe(image, *args)
        if not np.array_equal(runner.run(Plan.of(image.numpy()).then(step)), expected.numpy()):
            return None
    return next(
        (each for each in (PLANAR, INTERLEAVED) if expected.permute(each).is_contiguous()), None
    )
