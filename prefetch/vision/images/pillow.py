"""Pillow's entry points: where lazy images start."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from PIL import Image

from prefetch.vision.images import jpeg, origins
from prefetch.vision.images.lazy_file import lazy_file
from prefetch.vision.images.lazy_image import LazyImage, is_plain_resize
from prefetch.vision.images.opening import find
from prefetch.vision.images.resize import obstacle_to_torch
from prefetch.vision.images.views import View
from prefetch.vision.record.patching import Route
from prefetch.vision.session import Session, current, note_off, timed, using


def _open(original: Callable[..., Any], fp: Any, mode: str = "r", formats: Any = None) -> Any:
    cache = cast(Session, current()).cache
    obstacle = "Image.open was given `formats`"
    if mode == "r" and formats is None:
        try:
            return lazy_file(find(fp, cache), origins.path_of(fp))
        except jpeg.Unsupported as reason:
            obstacle = str(reason)
    try:
        image = original(fp, mode, formats)
    except Exception as error:
        origins.add_name(error, origins.name_of(fp))
        raise
    note_off("decode", obstacle)
    if cache is not None:
        note_off("cache", f"it does not hold this {image.format} file")
    return image


def _load(original: Callable[..., Any], image: Any) -> Any:
    name = origins.name_of(getattr(image, "filename", None) or getattr(image, "fp", None))
    try:
        with timed("decoding"):
            return original(image)
    except Exception as error:
        origins.add_name(error, name)
        raise


def _fromarray(original: Callable[..., Any], obj: Any, mode: str | None = None) -> Any:
    is_rgb = type(obj) is np.ndarray and obj.dtype == np.uint8 and obj.shape[2:] == (3,)
    if is_rgb and obj.size and mode in (None, "RGB"):
        return LazyImage(View.of(obj.copy()), "RGB")
    return original(obj, mode)


def _resize(
    original: Callable[..., Any],
    image: Image.Image,
    size: Any,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> Any:
    """An ordinary image is resized as a lazy one is, so the pixels do not depend on the cache."""
    obstacle: str | None = "Image.resize was given `box` or `reducing_gap`"
    if is_plain_resize(size, resample, box, reducing_gap) and min(image.size) > 0:
        filter = Image.Resampling.BICUBIC if resample is None else resample
        obstacle = obstacle_to_torch(image.mode, filter, cast(Session, current()).fidelity)
    if obstacle is None:
        lazy = LazyImage(View.of(np.asarray(image)), "RGB")
        lazy.info = image.info
        return lazy.resize(size, resample)
    note_off("resize", obstacle)
    with timed("resizing"), using(None):
        return original(image, size, resample, box, reducing_gap)


ROUTES = (
    Route("PIL.Image", "open", _open),
    Route("PIL.Image", "fromarray", _fromarray),
    Route("PIL.Image", "Image.resize", _resize),
    Route("PIL.ImageFile", "ImageFile.load", _load),
    Route("PIL.WebPImagePlugin", "WebPImageFile.load", _load),
)
