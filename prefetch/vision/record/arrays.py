"""Readers that return arrays: OpenCV's and torchvision's. They decode, and the cache keeps that."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch

from prefetch.vision.cache import Cache, Encoded, EncodedFile, Origin
from prefetch.vision.cache.entry import Entry
from prefetch.vision.record.files import add_name, note_encoded
from prefetch.vision.record.image import recording
from prefetch.vision.record.patching import Route
from prefetch.vision.session import Session, current, note_off, timed

Function = Callable[..., Any]


def _cache_for(library: str) -> Cache | None:
    note_off("decode", f"{library} decodes whole images, with its own decoder")
    return cast(Session, current()).cache


def _may_come_again(size: int) -> bool:
    return size not in recording().history.encoded_sizes


def _lookup(cache: Cache, origin: Origin, recipe: str) -> Entry | None:
    with timed("cache"):
        entry = cache.load(origin, recipe)
    cache.record(hit=entry is not None)
    return entry


def _decode(original: Function, *args: Any, **kwargs: Any) -> Any:
    with timed("decoding"):
        return original(*args, **kwargs)


def _opencv_recipe(reader: str, args: tuple, kwargs: dict[str, Any]) -> str | None:
    """None, unless the only other argument is `flags`."""
    flags = [*args, *kwargs.values()]
    if len(flags) > 1 or set(kwargs) - {"flags"} or not all(type(flag) is int for flag in flags):
        return None
    return f"OpenCV {sys.modules['cv2'].__version__} {reader} {flags}"


def _file_at(filename: Any) -> EncodedFile | None:
    with suppress(OSError, ValueError), timed("reading"):
        return EncodedFile(filename) if isinstance(filename, str | os.PathLike) else None
    return None


def _imread(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    cache, recipe = _cache_for("OpenCV"), _opencv_recipe("imread", args, kwargs)
    file = _file_at(filename) if cache and recipe else None
    if cache is None or recipe is None or file is None or not _may_come_again(file.size):
        return _decode(original, filename, *args, **kwargs)
    origin = cache.identify(file, recipe)
    if (entry := _lookup(cache, origin, recipe)) is not None:
        return entry.pixels
    # imdecode treats damaged files differently, so imread reads the file again, between two checks.
    before = origin.data
    pixels, after = _decode(original, filename, *args, **kwargs), _file_at(filename)
    if pixels is not None and after is not None and after.data == before:
        cache.save(origin, recipe, pixels)
    return pixels


def _imdecode(original: Function, buf: Any, *args: Any, **kwargs: Any) -> Any:
    cache, recipe = _cache_for("OpenCV"), _opencv_recipe("imdecode", args, kwargs)
    is_bytes = isinstance(buf, np.ndarray) and buf.dtype == np.uint8 and buf.flags.c_contiguous
    if cache is None or recipe is None or not is_bytes or not _may_come_again(buf.size):
        return _decode(original, buf, *args, **kwargs)
    origin = Encoded(buf.tobytes())
    if (entry := _lookup(cache, origin, recipe)) is not None:
        return entry.pixels
    if (pixels := _decode(original, buf, *args, **kwargs)) is not None:
        cache.save(origin, recipe, pixels)
    return pixels


def _imencode(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_encoded, data = result = original(*args, **kwargs)
    if is_encoded:
        note_encoded(data.size)
    return result


def _imwrite(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    recording().history.read_files()  # it may be about to overwrite one that a plan still needs
    if is_written := original(filename, *args, **kwargs):
        with suppress(OSError):
            note_encoded(os.path.getsize(filename))
    return is_written


def _read_file(original: Function, path: str) -> Any:
    with timed("reading"):
        data = original(path)
    data.file_name = path  # for the decoder's errors
    return data


def _decode_tensor(original: Function, data: torch.Tensor, *options: Any) -> Any:
    cache, origin = _cache_for("torchvision.io"), None
    is_bytes = data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu and data.is_contiguous()
    recipe = f"torchvision {sys.modules['torchvision'].__version__} {original} {options}"
    if cache is not None and is_bytes and _may_come_again(len(data)):
        origin = Encoded(data.numpy().tobytes())
        if (entry := _lookup(cache, origin, recipe)) is not None:
            return torch.from_numpy(entry.pixels).permute(*entry.metadata)
    try:
        image = _decode(original, data, *options)
    except RuntimeError as error:
        add_name(error, getattr(data, "file_name", ""))
        raise
    if cache is not None and origin is not None:
        order = image.dim_order()  # a hit must have the same strides
        back = bytes(map(order.index, range(image.ndim)))
        cache.save(origin, recipe, image.permute(order).numpy(), back)
    return image


def _encode_tensor(original: Function, *args: Any) -> Any:
    data = original(*args)
    note_encoded(len(data))
    return data


# All of torchvision's readers end in these operators.
ROUTES = (
    Route("cv2", "imread", _imread),
    Route("cv2", "imdecode", _imdecode),
    Route("cv2", "imencode", _imencode),
    Route("cv2", "imwrite", _imwrite),
    Route("torchvision.io.image", "torch.ops.image.read_file", _read_file),
    *(
        Route("torchvision.io.image", f"torch.ops.image.decode_{format}", _decode_tensor)
        for format in ("image", "jpeg", "png", "webp")
    ),
    *(
        Route("torchvision.io.image", f"torch.ops.image.encode_{format}", _encode_tensor)
        for format in ("jpeg", "png")
    ),
)
