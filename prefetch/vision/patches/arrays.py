"""Readers that return arrays: OpenCV's and torchvision's. They decode, and the cache keeps that."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prefetch.vision.cache import Cache, Encoded, EncodedFile, Origin
from prefetch.vision.cache.entry import Entry
from prefetch.vision.context import current, note_off, timed, unpatched
from prefetch.vision.patches.files import blame_file, note_encoded
from prefetch.vision.patching import Function, Route


def _cache_for(library: str) -> Cache | None:
    note_off("decode", f"{library} decodes whole images, with its own decoder")
    return current().cache


def _may_come_again(size: int) -> bool:
    return size not in current().files.encoded_sizes


def _lookup(cache: Cache, origin: Origin, recipe: str) -> Entry | None:
    with timed("cache"):
        entry = cache.load(origin, recipe)
    cache.record(hit=entry is not None)
    return entry


def _decode(original: Function, *args: Any, **kwargs: Any) -> Any:
    with timed("decoding"):
        return original(*args, **kwargs)


def _opencv_recipe(reader: str, args: tuple, kwargs: dict[str, Any]) -> str | None:
    """The cache's recipe for a call of `reader`. None if it has any option but `flags`."""
    flags = [*args, *kwargs.values()]
    if len(flags) > 1 or set(kwargs) - {"flags"} or not all(type(flag) is int for flag in flags):
        return None
    return f"OpenCV {sys.modules['cv2'].__version__} {reader} {flags}"


def _file_at(path: Any, recipe: str | None = None) -> EncodedFile | None:
    """The file if it was read ahead, or if it is to be looked up in the cache under `recipe`."""
    if not isinstance(path, str | os.PathLike):
        return None
    history = current().files
    with suppress(OSError, ValueError), timed("reading"):
        if recipe is None:
            return history.ahead.take(path)
        history.file_recipes.add(recipe)
        return history.ahead.take(path) or EncodedFile(path)
    return None


def _origin_at(file: EncodedFile | None, cache: Cache | None, recipe: str | None) -> Origin | None:
    """What to look the file up by. None if the cache is not for it."""
    if file and cache and recipe and _may_come_again(file.size):
        with suppress(OSError):  # The reader meets the error again.
            return cache.identify(file, recipe)
    return None


@contextmanager
def _local_copy(data: bytes) -> Iterator[str]:
    """The path of a file with this content, in memory where the system allows that."""
    if hasattr(os, "memfd_create"):
        with io.BufferedWriter(io.FileIO(os.memfd_create("image"), "w")) as file:
            file.write(data)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with unpatched(), tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "image")).write_bytes(data)
            yield str(path)


def _imread(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    cache, recipe = _cache_for("OpenCV"), _opencv_recipe("imread", args, kwargs)
    file = _file_at(filename, recipe if cache else None)
    origin, pixels = _origin_at(file, cache, recipe), None
    if cache and origin and recipe and (entry := _lookup(cache, origin, recipe)) is not None:
        return entry.pixels
    if file is not None and recipe is not None and (origin or file.is_open):
        # imdecode treats damaged files differently, and imread would open the file twice more.
        with suppress(OSError), timed("reading"), _local_copy(file.data) as copy:
            pixels = _decode(original, copy, *args, **kwargs)
    if pixels is not None and cache and origin and recipe:
        cache.save(origin, recipe, pixels)
    if pixels is None and (pixels := _decode(original, filename, *args, **kwargs)) is None:
        current().files.unreadable.note_none(str(filename))
    return pixels


def _imdecode(original: Function, buf: Any, *args: Any, **kwargs: Any) -> Any:
    unreadable, size = current().files.unreadable, getattr(buf, "size", None)
    try:
        pixels = _cached_imdecode(original, buf, *args, **kwargs)
    except Exception as error:
        if size == 0:
            blame_file(error, unreadable.name_of_bytes(0))
        raise
    if pixels is None:
        unreadable.note_none(unreadable.name_of_bytes(size))
    return pixels


def _cached_imdecode(original: Function, buf: Any, *args: Any, **kwargs: Any) -> Any:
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
    current().files.read_files()  # it may be about to overwrite one that a plan still needs
    if is_written := original(filename, *args, **kwargs):
        with suppress(OSError):
            note_encoded(os.path.getsize(filename))
    return is_written


def _read_file(original: Function, path: str) -> Any:
    with timed("reading"):
        data: Any = _tensor_of(_file_at(path))
        try:
            data = original(path) if data is None else data
        except RuntimeError as error:
            blame_file(error, path)
            raise
    data.file_name = path  # for the decoder's errors
    return data


def _tensor_of(file: EncodedFile | None) -> torch.Tensor | None:
    with suppress(OSError):  # The reader meets the error again, and it refuses an empty file.
        if file is not None and file.data:
            return torch.from_numpy(np.frombuffer(file.data, np.uint8).copy())
    return None


def _decode_path(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Look a file up in the cache by its path, so that a hit need not open it."""
    cache = current().cache
    if cache is None or not args or not isinstance(path := args[0], str | Path):
        return original(*args, **kwargs)
    recipe = f"torchvision {sys.modules['torchvision'].__version__} path {args[1:]} {kwargs}"
    file = _file_at(path, recipe)
    if (origin := _origin_at(file, cache, recipe)) is None:
        return original(*args, **kwargs)

    def decode() -> torch.Tensor:
        with timed("reading"):
            data = _tensor_of(file)
        with unpatched():
            if data is None:
                return original(*args, **kwargs)
            return sys.modules["torchvision.io.image"].decode_image(data, *args[1:], **kwargs)

    return _cached_tensor(decode, origin, recipe, path)


def _decode_tensor(original: Function, data: torch.Tensor, *options: Any) -> Any:
    cache, origin = current().cache, None
    is_bytes = data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu and data.is_contiguous()
    recipe = f"torchvision {sys.modules['torchvision'].__version__} {original} {options}"
    if cache is not None and is_bytes and _may_come_again(len(data)):
        origin = Encoded(data.numpy().tobytes())
    path = getattr(data, "file_name", "")
    return _cached_tensor(partial(original, data, *options), origin, recipe, path)


def _cached_tensor(decode: Function, origin: Origin | None, recipe: str, path: Any) -> Any:
    cache = _cache_for("torchvision.io")
    if cache and origin and (entry := _lookup(cache, origin, recipe)) is not None:
        return torch.from_numpy(entry.pixels).permute(*entry.metadata)
    try:
        image = _decode(decode)
    except RuntimeError as error:
        blame_file(error, path)
        raise
    if cache and origin:
        order = image.dim_order()  # a hit must have the same strides
        back = bytes(map(order.index, range(image.ndim)))
        cache.save(origin, recipe, image.permute(order).numpy(), back)
    return image


def _encode_tensor(original: Function, *args: Any) -> Any:
    data = original(*args)
    note_encoded(len(data))
    return data


ROUTES = (
    Route("cv2", "imread", _imread),
    Route("cv2", "imdecode", _imdecode),
    Route("cv2", "imencode", _imencode),
    Route("cv2", "imwrite", _imwrite),
    Route("torchvision.io.image", "read_image", _decode_path),
    Route("torchvision.io.image", "decode_image", _decode_path),
    # All of torchvision's readers end in these operators.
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
