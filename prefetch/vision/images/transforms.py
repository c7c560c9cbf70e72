"""Steps of torchvision and timm that a lazy image cannot follow through Pillow's methods alone."""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
from PIL.Image import Resampling, Transpose

from prefetch.vision.images.lazy_image import LazyImage, view_of
from prefetch.vision.images.resized import context
from prefetch.vision.images.views import Gathered, Padded, Source, View
from prefetch.vision.record.patching import Route

_FILTERS = {"BILINEAR": Resampling.BILINEAR, "BICUBIC": Resampling.BICUBIC}
_MAX_SIDE_TO_GATHER = 80  # beyond it, np.pad is faster


def _with_fixed_size(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Let the cache keep the result of this step's resize."""
    before, context.size_is_fixed = context.size_is_fixed, True
    try:
        return original(*args, **kwargs)
    finally:
        context.size_is_fixed = before


def _resize_keep_ratio(original: Callable[..., Any], step: Any, img: Any) -> Any:
    if (
        step.random_scale_prob
        or step.random_aspect_prob
        or not isinstance(step.interpolation, Enum)
    ):
        return original(step, img)
    return _with_fixed_size(original, step, img)


def _pad(
    original: Callable[..., Any],
    img: Any,
    padding: Any,
    fill: Any = 0,
    padding_mode: Any = "constant",
) -> Any:
    view, margins = view_of(img), _margins(padding)
    if view is None or margins is None or type(fill) is not int or not 0 <= fill <= 255:
        return original(img, padding, fill, padding_mode)
    img._is_loaded = True
    (left, top, right, bottom), (width, height) = margins, img.size
    size = left + width + right, top + height + bottom
    if padding_mode == "constant":
        source: Source = Padded(view, img.mode, fill)
        return LazyImage(View(source, (-left, -top, width + right, height + bottom)), img.mode)
    if padding_mode in ("edge", "reflect", "symmetric") and max(size) <= _MAX_SIDE_TO_GATHER:
        rows = _padded_indices(height, top, bottom, padding_mode)
        source = Gathered(view, rows, _padded_indices(width, left, right, padding_mode))
        return LazyImage(View(source, (0, 0, *size)), img.mode)
    return original(img, padding, fill, padding_mode)


@functools.lru_cache(maxsize=64)
def _padded_indices(length: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), (before, after), mode)


def _margins(padding: Any) -> tuple[int, ...] | None:
    """Left, top, right and bottom, if `padding` is valid and removes nothing."""
    if type(padding) is int:
        return (padding,) * 4 if padding >= 0 else None
    if not isinstance(padding, tuple | list) or len(padding) not in (1, 2, 4):
        return None
    if all(type(margin) is int and margin >= 0 for margin in padding):
        return tuple(padding) * (4 // len(padding))
    return None


def _dimensions(original: Callable[..., Any], img: Any) -> Any:
    return original(img) if view_of(img) is None else [len(img.mode), img.size[1], img.size[0]]


def _crop(
    original: Callable[..., Any], img: Any, top: Any, left: Any, height: Any, width: Any
) -> Any:
    if view_of(img) is None:
        return original(img, top, left, height, width)
    return img.crop((left, top, left + width, top + height))


def _hflip(original: Callable[..., Any], img: Any) -> Any:
    return original(img) if view_of(img) is None else img.transpose(Transpose.FLIP_LEFT_RIGHT)


def _resize(original: Callable[..., Any], img: Any, size: Any, *options: Any, **named: Any) -> Any:
    """Knows the calls of `Resize` and `RandomResizedCrop`: an interpolation, and the defaults."""
    is_plain = (options[1:], named) in (((None, True), {}), ((), {"antialias": True}))
    resample = _FILTERS.get(getattr(options[0], "name", "")) if is_plain and options else None
    if resample is not None and view_of(img) is not None:
        (width, height), target = img.size, None
        if type(size) is int:  # the shorter side
            longer = int(size * max(width, height) / min(width, height))
            target = (size, longer) if width <= height else (longer, size)
        elif type(size) in (list, tuple) and len(size) == 2:
            target = size[1], size[0]
        if target not in (None, (width, height)):
            return img.resize(target, resample)
    return original(img, size, *options, **named)


def _center_crop(original: Callable[..., Any], img: Any, output_size: Any) -> Any:
    if view_of(img) is not None and type(output_size) is tuple and len(output_size) == 2:
        (width, height), (rows, columns) = img.size, output_size
        if columns <= width and rows <= height:
            left, top = round((width - columns) / 2), round((height - rows) / 2)
            return img.crop((left, top, left + columns, top + rows))
    return original(img, output_size)


_V1 = "torchvision.transforms.functional"

ROUTES = (
    # These only skip torchvision's dispatch, which costs more than a lazy step does.
    Route(_V1, "get_dimensions", _dimensions),
    Route(_V1, "crop", _crop),
    Route(_V1, "center_crop", _center_crop),
    Route(_V1, "resize", _resize),
    Route(_V1, "hflip", _hflip),
    Route(_V1, "pad", _pad),
    Route("torchvision.transforms.transforms", "Resize.forward", _with_fixed_size),
    Route("torchvision.transforms.v2", "Resize.transform", _with_fixed_size),
    Route("torchvision.transforms._presets", "ImageClassification.forward", _with_fixed_size),
    Route("torchvision.transforms._presets", "SemanticSegmentation.forward", _with_fixed_size),
    Route("timm.data.transforms", "ResizeKeepRatio.__call__", _resize_keep_ratio),
    Route("torchvision.transforms._functional_pil", "pad", _pad),
)
