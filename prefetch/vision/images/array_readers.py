"""Readers that return arrays: OpenCV's and torchvision's. They decode, and the cache keeps that."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from prefetch.vision.cache import Cache, Encoded, Origin
from prefetch.vision.images import origins
from prefetch.vision.record.patching import Route
from prefetch.vision.session import Session, current, note_off, timed


def _cache_for(library: str) -> Cache | None:
    note_off("decode", f"{library} decodes whole images, with its own decoder")
    return cast(Session, current()).cache


def _lookup(cache: Cache, origin: Origin, recipe: str) -> np.ndarray | None:
    entry = cache.load(origin, recipe)
    cache.record(hit=entry is not None)
    return None if entry is None else entry.pixels


def _opencv_recipe(reader: str, args: tuple, kwargs: dict[str, Any]) -> str | None:
    """None, unless the only other argument is `flags`."""
    flags = [*args, *kwargs.values()]
    if len(flags) > 1 or set(kwargs) - {"flags"} or not all(type(flag) is int for flag in flags):
        return None
    return f"OpenCV {sys.modules['cv2'].__version__} {reader} {flags}"


def _imread(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    cache, recipe = _cache_for("OpenCV"), _opencv_recipe("imread", args, kwargs)
    decode = functools.partial(_timed, original, filename, *args, **kwargs)
    if cache is None or recipe is None or not isinstance(filename, str | os.PathLike):
        return decode()
    if (origin := origins.unread(filename)) is None:
        return decode()
    if (pixels := _lookup(cache, origin, recipe)) is not None:
        return pixels
    # imdecode treats damaged files differently, so imread reads the file again, between two checks.
    before, pixels, after = origin.data, decode(), origins.unread(filename)
    if pixels is not None and after is not None and after.data == before:
        cache.save(origin, recipe, pixels)
    return pixels


def _imdecode(original: Callable[..., Any], buf: Any, *args: Any, **kwargs: Any) -> Any:
    cache, recipe = _cache_for("OpenCV"), _opencv_recipe("imdecode", args, kwargs)
    is_bytes = isinstance(buf, np.ndarray) and buf.dtype == np.uint8 and buf.flags.c_contiguous
    if cache is None or recipe is None or not is_bytes:
        return _timed(original, buf, *args, **kwargs)
    origin = Encoded(buf.tobytes())
    if (pixels := _lookup(cache, origin, recipe)) is None:
        pixels = _timed(original, buf, *args, **kwargs)
        if pixels is not None:
            cache.save(origin, recipe, pixels)
    return pixels


def _read_file(original: Callable[..., Any], path: str) -> Any:
    data = original(path)
    data.file_name = path  # for the decoder's errors
    return data


def _decode_tensor(original: Callable[..., Any], data: torch.Tensor, *options: Any) -> Any:
    cache = _cache_for("torchvision.io")
    is_bytes = data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu and data.is_contiguous()
    origin = Encoded(data.numpy().tobytes()) if cache is not None and is_bytes else None
    recipe = f"torchvision {sys.modules['torchvision'].__version__} {original} {options}"
    if cache and origin and (entry := cache.load(origin, recipe)) is not None:
        cache.record(hit=True)
        return torch.from_numpy(entry.pixels).permute(*entry.metadata)
    try:
        image = _timed(original, data, *options)
    except RuntimeError as error:
        origins.add_name(error, getattr(data, "file_name", ""))
        raise
    if cache and origin:
        cache.record(hit=False)
        order = image.dim_order()  # a hit must have the same strides
        back = bytes(map(order.index, range(image.ndim)))
        cache.save(origin, recipe, image.permute(order).numpy(), back)
    return image


def _timed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with timed("decoding"):
        return original(*args, **kwargs)


# Scripts import torchvision's readers by name, so we route the operators that those call.
ROUTES = (
    Route("cv2", "imread", _imread),
    Route("cv2", "imdecode", _imdecode),
    Route("torchvision.io.image", "torch.ops.image.read_file", _read_file),
    *(
        Route("torchvision.io.image", f"torch.ops.image.decode_{format}", _decode_tensor)
        for format in ("image", "jpeg", "png", "webp")
    ),
)
