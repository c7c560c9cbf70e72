"""The attributes that Pillow gives an image file as it opens and loads it, kept as bytes.

With them, a cache hit is the very object that Pillow would have made, and reads none of the file.
"""

import io
import pickle
from typing import IO, Any

from PIL import (
    BmpImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    MpoImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from prefetch.vision.context import unpatched

JPEG_CLASSES = JpegImagePlugin.JpegImageFile, MpoImagePlugin.MpoImageFile
CLASSES = (
    *JPEG_CLASSES,
    PngImagePlugin.PngImageFile,
    WebPImagePlugin.WebPImageFile,
    BmpImagePlugin.BmpImageFile,
)
_BY_FORMAT = {cls.format: cls for cls in CLASSES}
# Unpickling may make these, which only hold data, and calls nothing else.
_PLAIN_CLASSES = {
    ("PIL.ImageFile", "_Tile"),
    ("PIL.ImagePalette", "ImagePalette"),
    ("PIL.PngImagePlugin", "PngStream"),
    ("PIL.PngImagePlugin", "_RewindState"),
    ("PIL.PngImagePlugin", "iTXt"),
    ("PIL.TiffImagePlugin", "IFDRational"),
    ("fractions", "Fraction"),
}
_FILES = io.BytesIO, io.BufferedReader
_SET_BY_CALLER = ("_im", "fp", "_fp", "map", "palette", "_exif")


def open_bytes(data: bytes) -> ImageFile.ImageFile:
    with unpatched():
        return Image.open(io.BytesIO(data))


def opened_state(image: ImageFile.ImageFile) -> bytes:
    """The state of an image that has just been opened. It is empty if it cannot be restored."""
    state = vars(image) | {"_exif": None, "filename": ""}
    try:
        if image._exif is not None:  # Pillow has read it, and ignores an error only this once
            Image.Exif().load(image.info["exif"])
        return dumps((image.format, state))
    except Exception:  # such as WebP's native decoder
        return b""


def reopen(state: bytes, file: IO[bytes], filename: str | bytes) -> ImageFile.ImageFile:
    """The image that `PIL.Image.open` gives for the file that `state` was taken from."""
    format, attributes = loads(state, file)
    image = object.__new__(_BY_FORMAT[format])
    vars(image).update(attributes, filename=filename, _exclusive_fp=bool(filename))
    return image


def load(image: ImageFile.ImageFile) -> bytes:
    """Decode an image from `open_bytes`, and return the attributes and `info` that this changed."""
    attributes, info = vars(image).copy(), image.info.copy()
    with unpatched():
        image.load()
    changed = {
        k: v
        for k, v in vars(image).items()
        if k not in _SET_BY_CALLER and (k not in attributes or attributes[k] is not v)
    }
    return dumps((changed, {k: v for k, v in image.info.items() if info.get(k) is not v}))


def mark_loaded(image: ImageFile.ImageFile, changes: bytes) -> None:
    """Do all that Pillow's `load` does but set the pixels. `changes` come from our `load`."""
    attributes, info = loads(changes) if changes else ({}, {})
    vars(image).update(attributes)
    image.info.update(info)
    if image.fp and image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.tile, image.fp, image.map, image.readonly = [], None, None, 0


def dumps(value: Any) -> bytes:
    output = io.BytesIO()
    pickler = pickle.Pickler(output, 4)
    pickler.dispatch_table = dict.fromkeys(_FILES, lambda file: (_open_file, ()))
    pickler.dump(value)
    return output.getvalue()


def loads(data: bytes, file: IO[bytes] | None = None) -> Any:
    """Raises `pickle.UnpicklingError` for anything but plain data."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.file = file
    return unpickler.load()


def _open_file() -> None:
    """The name under which a pickle asks for the image's file object."""


class _Unpickler(pickle.Unpickler):
    file: IO[bytes] | None

    def find_class(self, module: str, name: str) -> Any:
        if name == _open_file.__name__:
            file = self.file
            return lambda: file
        if (module, name) not in _PLAIN_CLASSES:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)
