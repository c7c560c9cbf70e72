"""Pillow's opening, loading and saving of image files."""

import io
import os
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile

from prefetch.vision.cache import pillow_state
from prefetch.vision.cache.origin import FilePath
from prefetch.vision.cache.unopened import UnopenedFile
from prefetch.vision.context import current, timed
from prefetch.vision.patching import Function
from prefetch.vision.read.pillow import load_lazily
from prefetch.vision.read.unreadable import blame_file


def open_image(original: Function, fp: Any, mode: str = "r", formats: Any = None) -> Any:
    try:
        with timed("reading"):
            return original(fp, mode, formats)
    except Exception as error:
        is_misuse = mode != "r" or not (isinstance(fp, FilePath) or _is_usable(fp))
        blame_file(error, fp, is_unreadable=not is_misuse)
        raise


def read_header(original: Function, self: ImageFile) -> None:
    """A plugin's `_open`. All that comes before and after it runs as it is, for a hit too."""
    raw: Any = self.fp.raw if type(self.fp) is io.BufferedReader else None
    is_cached = type(raw) is UnopenedFile and raw.opened is None and not raw.closed
    if is_cached and pillow_state.reopen(self, raw.notes.opened):
        raw.is_header_known = True
    else:
        original(self)


def load(original: Function, self: ImageFile) -> Any:
    state = vars(self)
    if "_im" not in state and not self.tile:
        return Image.Image.load(self)
    stream = state.get("fp")  # An unpickled or deep-copied image has none.
    if state.get("_im", self) is None and load_lazily(self):
        return Image.Image.load(self)
    if not self.tile and state["_im"] is not None:
        return original(self)
    is_usable = _is_usable(stream)
    try:
        with timed("decoding"):
            return original(self)
    except Exception as error:
        blame_file(error, state.get("filename") or stream, is_unreadable=is_usable)
        raise


def save(original: Function, self: Image.Image, fp: Any, *args: Any, **kwargs: Any) -> None:
    original(self, fp, *args, **kwargs)
    with suppress(OSError, AttributeError, ValueError):
        size = os.path.getsize(fp) if isinstance(fp, FilePath) else fp.tell()
        current().files.encoded_sizes.add(size)


def _is_usable(stream: Any) -> bool:
    """Whether `stream` is open for reading. If not, an error is the program's, not the file's."""
    return hasattr(stream, "read") and not getattr(stream, "closed", False)
