"""An image file that is known to decode, and the only way from it to pixels: decoder or cache."""

import io
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import PIL
from PIL import Image, ImageFile, features

from prefetch.vision.cache import Cache, Origin
from prefetch.vision.images import jpeg
from prefetch.vision.images.header import Header
from prefetch.vision.images.resize import Box
from prefetch.vision.images.views import cut
from prefetch.vision.session import note_on, timed, using

_LIBRARIES = [str(features.version(name)) for name in ("libjpeg_turbo", "jpg", "webp")]
DECODERS = f"Pillow {PIL.__version__} {' '.join(_LIBRARIES)}, {jpeg.DECODER}"


class StoredImage:
    """Owns a file's bytes and whatever has been decoded from them. The reading thread calls it.

    The first pixels that are cached of a file share an entry with its header, so that most images
    take one lookup. Other scales and results of steps get entries of their own.
    """

    # Decoding twice costs more than decoding all, so one image with several views warns the next.
    _expects_views: ClassVar[bool] = False

    def __init__(
        self,
        origin: Origin,
        header: Header,
        cache: Cache | None,
        frame: jpeg.Frame | None = None,
        opened: Image.Image | None = None,
    ) -> None:
        """`frame` and `opened`, Pillow's image, spare parsing the file again."""
        self.origin, self.header, self._cache = origin, header, cache
        self.size = header.width, header.height
        self.frame, self.opened = frame, opened
        self._key = _main_key()
        self._pixels: dict[str, np.ndarray] = {}  # by recipe
        self._unused: tuple[str, Any] | None = None  # the main entry, until its pixels are served
        self._has_main_entry = self._is_counted = self._is_in_step = self._was_used = False

    @classmethod
    def from_cache(cls, origin: Origin, cache: Cache) -> "StoredImage | None":
        if (entry := cache.peek(origin, _main_key())) is None:
            return None
        header, recipe = Header.from_bytes(entry.metadata)
        image = cls(origin, header, cache)
        image._pixels[recipe], image._has_main_entry = entry.pixels, True
        image._unused = recipe, entry
        return image

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    def parsed(self) -> Image.Image:
        """Pillow's own image, for reading attributes only."""
        if self.opened is None:
            self.opened = open_with_pillow(self.origin)
        return self.opened

    def info_reader(self) -> Callable[[], dict]:
        """Gives Pillow's `info`, and keeps no pixels alive."""
        header, origin = self.header, self.origin
        if self.opened is not None:
            return self.opened.info.copy
        if header.extras:
            return lambda: header.info_and_palette()[0]
        return lambda: open_with_pillow(origin).info

    def region(self, box: Box) -> np.ndarray:
        return cut(self.decoded(box[3]), box)

    def decoded(self, rows: int, scale: int = 1, likely_scales: tuple[int, ...] = ()) -> np.ndarray:
        """At least the first `rows` rows. Without `has_geometry`, all of Pillow's raw bytes.

        A miss also caches `likely_scales`, which later epochs would miss.
        """
        recipe = f"1/{scale}"
        wants_all = self._was_used or StoredImage._expects_views
        StoredImage._expects_views, self._was_used = self._was_used, True
        pixels = self._lookup(recipe)
        if pixels is not None and self._has_rows(pixels, rows):
            self._count(hit=True)
            return pixels
        self._count(hit=False)
        self._pixels.pop(recipe, None)
        if self._cache is not None and not self._is_in_step:
            for each in sorted({scale, *likely_scales}, reverse=True):
                self._fill(self._cache, each)
        pixels = self._pixels.get(recipe)
        if pixels is None or not self._has_rows(
            pixels, rows
        ):  # another thread may have decoded fewer
            pixels = self._pixels[recipe] = self._decode(self.size[1] if wants_all else rows, scale)
        return pixels

    def result(self, recipe: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The result of deterministic steps, which is cached in place of the decoded image."""
        if (pixels := self._lookup(recipe)) is not None:
            self._count(hit=True)
            return pixels
        self._is_in_step = True
        try:
            pixels = self._pixels[recipe] = compute()
        finally:
            self._is_in_step = False
        self._save(recipe, pixels)
        return pixels

    def _has_rows(self, pixels: np.ndarray, rows: int) -> bool:
        return len(pixels) >= rows or not self.header.is_plain_jpeg

    def _decode(self, rows: int, scale: int) -> np.ndarray:
        with timed("decoding"):
            if self.header.is_plain_jpeg:
                note_on("decode", "libjpeg-turbo")
                self.frame = self.frame or jpeg.check(self.origin.data)
                return jpeg.decode(self.origin.data, self.frame, rows, scale)
            image = self.parsed()
            if self.header.has_geometry:
                return np.asarray(image)
            return np.frombuffer(image.tobytes(), np.uint8)

    def _entry_key(self, recipe: str) -> str:
        return f"{self._key} {recipe}" if self._has_main_entry else self._key

    def _lookup(self, recipe: str) -> np.ndarray | None:
        if self._cache is not None and self._unused is not None and self._unused[0] == recipe:
            self._cache.mark_used(self._unused[1])
            self._unused = None
        if recipe not in self._pixels and self._cache is not None and self._has_main_entry:
            entry = self._cache.load(self.origin, self._entry_key(recipe))
            if entry is not None:
                self._pixels[recipe] = entry.pixels
        return self._pixels.get(recipe)

    def _fill(self, cache: Cache, scale: int) -> None:
        recipe, (width, height) = f"1/{scale}", self.size
        size = width * height * len(self.header.mode) // scale**2
        if self._lookup(recipe) is None and cache.has_room(
            self.origin, self._entry_key(recipe), size
        ):
            pixels = self._pixels[recipe] = self._decode(height, scale)
            self._save(recipe, pixels)

    def _save(self, recipe: str, pixels: np.ndarray) -> None:
        if self._cache is not None:
            metadata = b"" if self._has_main_entry else self.header.to_bytes(recipe)
            self._cache.save(self.origin, self._entry_key(recipe), pixels, metadata)
            self._has_main_entry = True

    def _count(self, *, hit: bool) -> None:
        if self._cache is not None and not self._is_counted:
            self._is_counted = True
            self._cache.record(hit=hit)
            if hit:
                note_on("decode", "from the cache")


class Reduced(NamedTuple):
    """A JPEG file as a source of 1/`scale` its size."""

    image: StoredImage
    scale: int
    likely_scales: tuple[int, ...]

    def region(self, box: Box) -> np.ndarray:
        return cut(self.image.decoded(box[3], self.scale, self.likely_scales), box)


def open_with_pillow(origin: Origin) -> ImageFile.ImageFile:
    with using(None):
        return Image.open(io.BytesIO(origin.data))


def _main_key() -> str:
    return f"{DECODERS}, truncated {bool(ImageFile.LOAD_TRUNCATED_IMAGES)}"
