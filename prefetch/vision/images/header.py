"""What is known of an image file before its pixels are used, and its form in the cache."""

import ast
import json
from typing import Any, NamedTuple

from PIL import (
    BmpImagePlugin,
    Image,
    JpegImagePlugin,
    MpoImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

PLUGINS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "MPO": MpoImagePlugin.MpoImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}


class Header(NamedTuple):
    """Enough to stand in for Pillow's image without reading the file.

    Attributes:
        is_plain_jpeg: `jpeg.check` has passed the file. Otherwise Pillow has decoded it before.
        has_geometry: Its pixels can be a `View`'s: 8-bit gray or RGB, with no transparent colour.
        extras: `info` and the palette as a Python literal, or "" to parse the file for them. A PNG
            file may have some of its `info` after its pixels.
    """

    format: str
    mode: str
    width: int
    height: int
    is_plain_jpeg: bool
    has_geometry: bool = True
    extras: str = ""

    @classmethod
    def of(cls, image: Image.Image, *, is_plain_jpeg: bool) -> "Header":
        """Raises ValueError if `info` holds something that is no literal."""
        extras = ""
        if image.format not in ("JPEG", "MPO"):
            palette = image.palette and (image.palette.mode, image.palette.tobytes())
            extras = repr((image.info, palette))
            _parse(extras)
        has_geometry = image.mode in ("L", "RGB") and "transparency" not in image.info
        return cls(str(image.format), image.mode, *image.size, is_plain_jpeg, has_geometry, extras)

    def info_and_palette(self) -> tuple[dict, tuple[str, bytes] | None]:
        return _parse(self.extras)

    def to_bytes(self, recipe: str) -> bytes:
        return json.dumps([*self, recipe]).encode()

    @classmethod
    def from_bytes(cls, metadata: bytes) -> tuple["Header", str]:
        *fields, recipe = json.loads(metadata.decode())
        return cls(*fields), recipe


def _parse(literal: str) -> Any:
    try:
        return ast.literal_eval(literal)
    except SyntaxError as error:
        raise ValueError(literal) from error
