"""OpenCV's readers. They return whole, ordinary arrays."""

import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from prefetch.vision.cache import Encoded, Origin
from prefetch.vision.cache.file import CachedFile
from prefetch.vision.cache.image import CachedImage
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import active, current, note_off, timed, unpatched
from prefetch.vision.formats import SIGNATURES, SUFFIXES, Decoder
from prefetch.vision.patching import Function
from prefetch.vision.plan import Operations, Pixels, runner
from prefetch.vision.read.arrays import ImageReader
from prefetch.vision.read.decode_ahead import Task
from prefetch.vision.read.reader import read
from prefetch.vision.read.unreadable import blame_file

_IMREAD_COLOR_RGB = 256
_SUFFIXES = *SUFFIXES, ".webp"  # which the pool can decode ahead
_HAS_OWN_LIMITS = any(name.startswith("OPENCV_IO_MAX_IMAGE_") for name in os.environ)


class _OpenCvReader(ImageReader[np.ndarray]):
    """Its arrays own their memory, and start with blue unless the flags say otherwise."""

    def __init__(self, recipe: str, decode: Callable[[bytes], Any], flags: list[int]) -> None:
        super().__init__(recipe, decode)
        is_rgb = flags and flags[0] > 0 and flags[0] & _IMREAD_COLOR_RGB
        self._colours = slice(3) if is_rgb else slice(2, None, -1)

    def decode(self, origin: Origin, policy: CachePolicy | None) -> np.ndarray | None:
        ahead = active.session and active.session.files.decoding
        if ahead and (array := ahead.take(origin.data, Task(self.recipe, self._of))) is not None:
            return array
        return super().decode(origin, policy)

    def _of(self, data: bytes) -> np.ndarray | None:
        return super().decode(Encoded(data), None)

    def pixels_in(self, result: np.ndarray) -> Pixels | None:
        if result.dtype != np.uint8 or not result.flags.c_contiguous or result.shape[2:] == (1,):
            return None
        if result.ndim == 2:
            return result[None]
        pixels = result.transpose(2, 0, 1)
        return np.concatenate((pixels[self._colours], pixels[3:]))

    def from_decoder(self, decoder: Decoder, operations: Operations) -> np.ndarray:
        with timed("decoding"):
            return self._array_of(decoder.decode((0, 0, *decoder.size), 1)[0], operations)

    def from_cache(self, file: CachedFile, operations: Operations) -> np.ndarray:
        with timed("cache"):
            return self._array_of(CachedImage(file).whole(), operations)

    def _array_of(self, pixels: Pixels, operations: Operations) -> np.ndarray:
        channels, height, width = (pixels := runner.apply(pixels, operations)).shape
        if channels == 1:
            return pixels[0].copy()
        target = (array := np.empty((height, width, channels), np.uint8)).transpose(2, 0, 1)
        runner.copy_pixels(pixels[:3], target[self._colours])
        target[3:] = pixels[3:]
        return array


def imread(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    def decode(data: bytes) -> Any:
        # imdecode treats damaged files differently, and imread would open the file twice more.
        with _local_copy(data) as copy:
            return original(copy, *args, **kwargs)

    pixels = None
    is_path = isinstance(filename, str | os.PathLike)
    if is_path and (reader := _reader_for(original, decode, args, kwargs)):
        reader.is_quicker = str(filename).lower().endswith(_SUFFIXES)
        pixels = read(filename, reader)
    if pixels is None and (pixels := _call(original, filename, *args, **kwargs)) is None:
        current().files.unreadable.note_none(str(filename))
    return pixels


def imdecode(original: Function, buf: Any, *args: Any, **kwargs: Any) -> Any:
    def decode(data: bytes) -> Any:
        return original(np.frombuffer(data, np.uint8), *args, **kwargs)

    unreadable, size, pixels = current().files.unreadable, getattr(buf, "size", None), None
    is_bytes = isinstance(buf, np.ndarray) and buf.dtype == np.uint8 and buf.flags.c_contiguous
    try:
        if (
            is_bytes
            and size in buf.shape
            and (reader := _reader_for(original, decode, args, kwargs))
        ):
            reader.is_quicker = buf.flat[:8].tobytes().startswith(SIGNATURES)
            is_whole = type(buf.base) is bytes and len(buf.base) == size  # as from `frombuffer`
            is_wanted = is_whole and reader.is_quicker
            pixels = read(io.BytesIO(buf.base) if is_wanted else buf.data, reader)
        if pixels is None and (pixels := _call(original, buf, *args, **kwargs)) is None:
            unreadable.note_none(unreadable.name_of_bytes(size))
    except Exception as error:
        if size == 0:
            blame_file(error, unreadable.name_of_bytes(0))
        raise
    return pixels


def _call(original: Function, *args: Any, **kwargs: Any) -> Any:
    note_off("decode", "OpenCV decodes this file")
    with timed("decoding"):
        return original(*args, **kwargs)


def imencode(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_encoded, data = result = original(*args, **kwargs)
    if is_encoded:
        current().files.encoded_sizes.add(data.size)
    return result


def imwrite(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    files = current().files
    files.read_unopened()  # It may overwrite one that a plan still needs.
    if is_written := original(filename, *args, **kwargs):
        with suppress(OSError):
            files.encoded_sizes.add(os.path.getsize(filename))
    return is_written


def _reader_for(
    original: Function, decode: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _OpenCvReader | None:
    """None unless the function is OpenCV's own, and the call has no option but `flags`."""
    flags = [*args, *kwargs.values()]
    if set(kwargs) - {"flags"} or not all(type(flag) is int for flag in flags):
        return None
    if type(original) is not BuiltinFunctionType or _HAS_OWN_LIMITS:
        return None
    recipe = f"OpenCV {sys.modules['cv2'].__version__} {original.__name__} {flags}"
    return _OpenCvReader(recipe, decode, flags)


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
