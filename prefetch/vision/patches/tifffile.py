"""`tifffile.imread`. It decodes, and the cache keeps that."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

from prefetch.vision.context import current, note_off, timed
from prefetch.vision.patching import Function
from prefetch.vision.read.arrays import ArrayReader
from prefetch.vision.read.reader import read

_SUFFIXES = ".tif", ".tiff"  # Others select formats of their own.
_SELECTORS = {"key", "series", "level"}


def imread(original: Function, files: Any = None, **options: Any) -> Any:
    tifffile = sys.modules["tifffile"]

    def decode(data: bytes) -> Any:
        note_off("decode", "tifffile decodes its files")
        with suppress(Exception), tifffile.TiffFile(io.BytesIO(data)) as file:  # It raises again.
            has_siblings = file.is_ome and "FileName=" in file.ome_metadata
            if not (has_siblings or file.is_micromanager or file.is_ndtiff):
                return file.asarray(**options)
        return None

    path, array = os.fspath(files) if isinstance(files, str | os.PathLike) else "", None
    is_one_file = str(path).lower().endswith(_SUFFIXES) and not {"*", "?"} & set(path)
    is_usual = options.keys() <= _SELECTORS and all(type(v) is int for v in options.values())
    if current().cache is not None and is_one_file and is_usual:
        array = read(path, ArrayReader(f"tifffile {tifffile.__version__} {options}", decode))
    if array is not None:
        return array
    note_off("decode", "tifffile decodes its files")
    with timed("decoding"):
        return original(files, **options)
