"""OpenCV's readers. OpenCV decodes, and the cache keeps that."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from prefetch.vision.context import current, unpatched
from prefetch.vision.patching import Function, Route
from prefetch.vision.read.reader import ArrayReader, call_library, read
from prefetch.vision.read.unreadable import blame_file


def _imread(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    def decode(data: bytes) -> Any:
        # imdecode treats damaged files differently, and imread would open the file twice more.
        with _local_copy(data) as copy:
            return original(copy, *args, **kwargs)

    pixels = None
    if isinstance(filename, str | os.PathLike) and (recipe := _recipe(original, args, kwargs)):
        pixels = read(filename, ArrayReader(recipe, decode))
    if pixels is None and (pixels := call_library(original, filename, *args, **kwargs)) is None:
        current().files.unreadable.note_none(str(filename))
    return pixels


def _imdecode(original: Function, buf: Any, *args: Any, **kwargs: Any) -> Any:
    unreadable, size, pixels = current().files.unreadable, getattr(buf, "size", None), None
    is_bytes = isinstance(buf, np.ndarray) and buf.dtype == np.uint8 and buf.flags.c_contiguous
    try:
        if is_bytes and (recipe := _recipe(original, args, kwargs)):
            pixels = read(buf.data, ArrayReader(recipe, lambda _: original(buf, *args, **kwargs)))
        if pixels is None and (pixels := call_library(original, buf, *args, **kwargs)) is None:
            unreadable.note_none(unreadable.name_of_bytes(size))
    except Exception as error:
        if size == 0:
            blame_file(error, unreadable.name_of_bytes(0))
        raise
    return pixels


def _imencode(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_encoded, data = result = original(*args, **kwargs)
    if is_encoded:
        current().files.encoded_sizes.add(data.size)
    return result


def _imwrite(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
    files = current().files
    files.read_unopened()  # It may overwrite one that a plan still needs.
    if is_written := original(filename, *args, **kwargs):
        with suppress(OSError):
            files.encoded_sizes.add(os.path.getsize(filename))
    return is_written


def _recipe(reader: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The cache's recipe for a call. None unless it is OpenCV's own, with no option but `flags`."""
    flags = [*args, *kwargs.values()]
    if len(flags) > 1 or set(kwargs) - {"flags"} or not all(type(flag) is int for flag in flags):
        return None
    if type(reader) is not BuiltinFunctionType:
        return None
    return f"OpenCV {sys.modules['cv2'].__version__} {reader.__name__} {flags}"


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


ROUTES = (
    Route("cv2", "imread", _imread),
    Route("cv2", "imdecode", _imdecode),
    Route("cv2", "imencode", _imencode),
    Route("cv2", "imwrite", _imwrite),
)
