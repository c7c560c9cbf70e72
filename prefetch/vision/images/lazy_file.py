"""The lazy image that `PIL.Image.open` returns."""

import functools
from typing import Any

from PIL import Image, ImagePalette

from prefetch.vision.images.header import PLUGINS
from prefetch.vision.images.lazy_image import LazyImage
from prefetch.vision.images.stored import StoredImage, open_with_pillow
from prefetch.vision.images.views import View
from prefetch.vision.session import using


def lazy_file(file: StoredImage, filename: str | bytes) -> Image.Image:
    return _class_for(file.header.format)(file, filename)


@functools.cache
def _class_for(format: str) -> type:
    plugin = PLUGINS[format]
    return type(plugin.__name__, (LazyFile, plugin), {"__module__": __name__})


class LazyFile(LazyImage):
    """Also an instance of its format's Pillow class, such as `JpegImageFile`.

    It has none of that class's state. Methods that need some, such as `draft`, `seek` and `verify`,
    turn it into the image that Pillow opens from the same bytes.
    """

    def __init__(self, file: StoredImage, filename: str | bytes) -> None:
        super().__init__(View(file, (0, 0, *file.size)), file.header.mode, file.info_reader())
        self._file, self.filename = file, filename
        if not file.header.has_geometry:
            self._view = None
            if file.header.mode == "P" and (palette := file.header.info_and_palette()[1]):
                self.palette = ImagePalette.raw(*palette)

    def __getattr__(self, name: str) -> Any:
        if name in ("info", "_im"):
            return super().__getattr__(name)
        if name.startswith("__") or not hasattr(self._file.parsed(), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._make_ordinary()
        return getattr(self, name)

    def _bytes(self) -> Any:
        header = self._file.header
        return super()._bytes() if header.has_geometry else self._file.decoded(header.height).data

    def _make_ordinary(self) -> None:
        image = open_with_pillow(self._file.origin)
        if self._is_loaded:
            with using(None):
                image.load()
        self._turn_into(image)

    def _derive(self, view: View, mode: str | None = None) -> LazyImage:
        self._is_loaded = True
        return super()._derive(view, mode)

    def load(self) -> Any:
        self._is_loaded = True
        return super().load()

    def close(self) -> None:
        self.map = None
        Image.Image.close(self)

    def __exit__(self, *exception: object) -> None:
        """There is no open file to close."""
