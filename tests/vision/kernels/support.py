"""Inputs for kernels, and the comparison with the reference."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prefetch.vision.plan import reference
from tests.compiled.support import ready


def noise(rng, channels, height, width):
    """Random pixels. Some images have only extreme values, and some have flat areas."""
    pixels = rng.integers(0, 256, (channels, height, width), np.uint8)
    style = rng.integers(4)
    if style == 0:
        return (pixels >> 7) * np.uint8(255)
    return pixels[:, np.arange(height) // 6][:, :, np.arange(width) // 6] if style == 1 else pixels


def layouts(pixels):
    """Writable arrays with these pixels, in each arrangement in memory."""
    channels, height, width = pixels.shape
    for frame in (
        np.zeros((channels, height, width), np.uint8),
        np.zeros((height, width, channels), np.uint8).transpose(2, 0, 1),
        np.zeros((height + 2, width + 5, channels), np.uint8).transpose(2, 0, 1)[:, 1:-1, 2:-3],
        np.zeros((height, width, 4), np.uint8).transpose(2, 0, 1)[:channels],
        np.zeros((channels, width, height), np.uint8).transpose(0, 2, 1),
    ):
        for view in (frame, frame[:, :, ::-1], frame[:, ::-1], frame[::-1]):
            view[...] = pixels
            yield view


def photos(limit=200):
    """The real photos under PREFETCH_PHOTOS. Skips the test if that is not set."""
    if not (folder := os.environ.get("PREFETCH_PHOTOS")):
        pytest.skip("set PREFETCH_PHOTOS to a folder of photos")
    paths = sorted(
        path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
    )
    assert paths, f"no JPEG files under {folder}"
    for path in paths[:limit]:
        with Image.open(path) as image:
            yield reference.to_pixels(image if image.mode == "L" else image.convert("RGB"))


def expected(pixels, operation):
    return reference.to_pixels(reference.apply(operation, reference.to_image(pixels)))


def assert_exact(pixels, operation, views=None):
    """The kernel gives the reference's result for `pixels`, or for each of `views` of them."""
    kernel, wanted = ready(type(operation)), expected(pixels, operation)
    for view in views or [pixels]:
        result = kernel(view, operation)
        case = f"{operation} on shape {view.shape}, strides {view.strides}"
        assert result is not None and result.flags.c_contiguous, case
        assert np.array_equal(result, wanted), case
        assert np.array_equal(view, pixels), case
