"""The attributes that Pillow gives an image file as it opens and loads it, kept as bytes.

With them, a cache hit is the very object that Pillow would have made, and reads none of the file.
"""

import io
import marshal
import pickle
from typing import IO, Any

from PIL.ImageFile import ImageFile, _Tile
from PIL.JpegImagePlugin import JpegImageFile

from prefetch.vision import formats
from prefetch.vision.context import unpatched
from prefetch.vision.formats.png import Png

CHANGED = "the program has changed how Pillow decodes a file"

# Unpickling may make these, which only hold data, and calls nothing else.
_PLAIN_CLASSES = {
    ("PIL.ImageFile", "_Tile"),
    ("PIL.ImagePalette", "ImagePalette"),
    ("PIL.PngImagePlugin", "PngStream"),
    ("PIL.PngImagePlugin", "_RewindState"),
    ("PIL.PngImagePlugin", "iTXt"),
}
_SET_BY_OPEN = ("fp", "filename", "_exclusive_fp")
_SET_WITH_PIXELS = ("_im", "fp", "_fp", "map", "palette", "_exif")


class _JpegWithoutExif(JpegImageFile):
    """Leaves out the one step that can warn or fail. `reopen` has Pillow take it each time."""

    def _read_dpi_from_exif(self) -> None:
        pass


def open_bytes(kind: type[ImageFile], data: bytes) -> ImageFile:
    """A second image of a file that Pillow has opened as a `kind`."""
    with unpatched():
        return (_JpegWithoutExif if issubclass(kind, JpegImageFile) else kind)(io.BytesIO(data))


def opened_state(image: ImageFile) -> bytes:
    """The state of a new image from `open_bytes`. It is empty if it cannot be restored."""
    state = {k: v for k, v in vars(image).items() if k not in _SET_BY_OPEN}
    try:
        if image.format == "JPEG":  # It has only built-in types, and `marshal` is much quicker.
            return marshal.dumps((image.format, state | {"tile": list(map(tuple, image.tile))}), 4)
        return dumps((image.format, state))
    except (TypeError, ValueError):  # such as WebP's native decoder
        return b""


def reopen(image: ImageFile, state: bytes) -> bool:
    """Do what the plugin's `_open` does for the file of `state`. Returns whether it could."""
    try:
        is_pickle = state.startswith(pickle.PROTO)
        format, attributes = loads(state, image.fp) if is_pickle else marshal.loads(state)
    except pickle.UnpicklingError:
        return False
    if format != image.format or not type(image).__module__.startswith("PIL."):
        return False  # A subclass may parse the header in its own way.
    vars(image).update(attributes)
    if isinstance(image, JpegImageFile):
        image.tile = [_Tile(*image.tile[0])]
        image._read_dpi_from_exif()
    return True


def check(image: ImageFile, data: bytes) -> tuple[formats.Decoder, bytes]:
    """As `formats.check` for an image's file, and what our `load` would return for it."""
    decoder = formats.check(data)
    if not isinstance(decoder, Png):
        return decoder, b""
    tiles = [(codec, box, arguments) for codec, box, _, arguments in image.tile]
    if tiles != [("zip", (0, 0, *decoder.size), decoder.mode)]:
        raise formats.Unsupported(CHANGED)
    return decoder, load(open_bytes(type(image), decoder.stand_in()))


def load(image: ImageFile) -> bytes:
    """Decode an image from `open_bytes`, and return the attributes and `info` that this changed."""
    attributes, info = vars(image).copy(), image.info.copy()
    if hasattr(image, "private_chunks"):  # A PNG's loading adds to the list in place.
        attributes["private_chunks"] = None
    with unpatched():
        image.load()
    changed = {
        k: v
        for k, v in vars(image).items()
        if k not in _SET_WITH_PIXELS and (k not in attributes or attributes[k] is not v)
    }
    changes = dumps((changed, {k: v for k, v in image.info.items() if info.get(k) is not v}))
    loads(changes)  # Raises now, unless `mark_loaded` can restore them.
    return changes


def mark_loaded(image: ImageFile, changes: bytes) -> None:
    """Do all that Pillow's `load` does but set the pixels. `changes` come from our `load`."""
    if changes:
        attributes, info = loads(changes)
        vars(image).update(attributes)
        image.info.update(info)
    if image.format == "TIFF":  # It reads the tags that are left, before the file is closed.
        image.tile = []
        image.load_end()
    if image.fp and image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.tile, image.fp, image.map, image.readonly = [], None, None, 0


def dumps(value: object) -> bytes:
    output = io.BytesIO()
    pickler = pickle.Pickler(output, 4)
    pickler.dispatch_table = {io.BytesIO: lambda file: (_open_file, ())}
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
