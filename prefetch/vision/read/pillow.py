"""Loads an image file that Pillow has opened: reads and checks it, and puts off the decoding.

So the file is read when Pillow would read it, and a bad one raises from the same line.
"""

import functools
from typing import Any

from PIL import Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from prefetch.vision import formats
from prefetch.vision.cache import Origin, pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile, PillowDecoder
from prefetch.vision.cache.image import CachedImage
from prefetch.vision.cache.notes import KEY_VERSION, MAIN_KEYS, WHOLE, Notes, notes_of
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import MODES, Plan, Source, runner
from prefetch.vision.plan.image import make_lazy
from prefetch.vision.read.reader import read

_JPEGS = JpegImageFile, MpoImageFile
_KINDS = *_JPEGS, PngImageFile, WebPImageFile, BmpImageFile
_METHODS = "__init__", "_open", "load", "load_prepare", "load_read", "load_seek", "load_end"
_PREFIX_BYTES = 32  # Pillow reads 16. A buffer that has more goes back to the start by itself.


def load_lazily(image: ImageFile.ImageFile) -> bool:
    """Give a file that is not loaded yet a plan, or its cached pixels. Returns whether it did."""
    session = current()
    if (obstacle := _obstacle(image, has_cache=session.cache is not None)) is not None:
        note_off("decode", obstacle)
        if session.cache is not None:
            note_off("cache", obstacle)
        return False
    reader = PillowReader(image, is_draft=session.fidelity == "draft")
    try:
        source = read(image.fp, reader)  # type: ignore[arg-type]
    except formats.Unsupported as unsupported:
        note_off("decode", str(unsupported))
        return False
    except Exception:  # each plugin has errors of its own, which it must raise itself
        source = None
    if source is None:
        note_off("decode", "a damaged file")
        return False
    if (source.size, source.mode) != (image.size, image.mode):
        return False
    if type(source) is CachedImage and not reader.may_wait:
        pixels = source.whole()
        if source.mode in MODES:
            make_lazy(image, Plan(pixels, source.size, source.mode))
        else:
            image.im = Image.frombytes(image.mode, image.size, runner.interleaved(pixels).data).im
    else:
        make_lazy(image, Plan(source, source.size, source.mode))
    pillow_state.mark_loaded(image, reader.loaded)
    return True


def _obstacle(image: ImageFile.ImageFile, *, has_cache: bool) -> str | None:
    """Why Pillow must load this file itself, if it must."""
    kind, tiles = type(image), image.tile
    if kind not in (_KINDS if has_cache else _JPEGS):
        return f"Pillow decodes this {image.format} file"
    code: list[Any] = [getattr(kind, name, None) for name in _METHODS]
    if tiles and tiles[0][0] in Image.DECODERS:
        code.append(Image.DECODERS[tiles[0][0]].decode)
    if not _are_pillows(Image._getdecoder, *code) or not vars(image).keys().isdisjoint(_METHODS):
        return f"the program has changed how Pillow decodes a {image.format} file"
    if kind in _JPEGS:
        rawmode = "CMYK;I" if image.mode == "CMYK" else image.mode
        is_whole = tiles == [("jpeg", (0, 0, *image.size), 0, (rawmode, ""))]
    elif kind is BmpImageFile and image.filename and image.mode in ("L", "P"):
        return "Pillow maps this BMP file into memory, which is quicker"
    else:  # A WebP file has a tile once its own `load` has put decoded pixels in `fp`.
        is_whole = not getattr(image, "is_animated", False) and bool(tiles) != (
            kind is WebPImageFile
        )
    if not is_whole or image.decoderconfig or image.fp is None:
        return f"Pillow decodes a part, a frame or a draft of this {image.format} file"
    return None


@functools.lru_cache(maxsize=32)
def _are_pillows(*functions: Any) -> bool:
    """Whether each is None, Pillow's own code, or our patch of that."""
    # By their globals, as `functools.wraps` copies `__module__`.
    homes = (getattr(f, "__globals__", {}).get("__name__", "") for f in filter(None, functions))
    return all(home.partition(".")[0] in ("PIL", "prefetch") for home in homes)


def _uncached(reason: str) -> formats.Unsupported:
    note_off("cache", reason)
    return formats.Unsupported(reason)


class PillowReader:
    """A `Reader` that gives a plan's source.

    Attributes:
        loaded: What Pillow's `load` changes in the image, from `pillow_state.load`.
        may_wait: Whether the pixels may be left until a plan needs them.
    """

    loaded = b""
    may_wait = True

    def __init__(self, image: ImageFile.ImageFile, *, is_draft: bool) -> None:
        self._image, self._is_draft = image, is_draft
        self._is_lenient = bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        self.recipe = MAIN_KEYS[self._is_lenient]

    def restore(
        self, origin: Origin, entry: Entry, policy: CachePolicy, key: str | None = None
    ) -> Source | None:
        if (notes := notes_of(entry)) is None or notes.tiles not in (None, self._image.tile):
            return None
        file = CachedFile(origin, type(self._image), policy, key or self.recipe, notes, entry)
        # Pillow would read the file now. It stays unread if the cache will do without it.
        is_enough = policy.cache_coverage == "full" or (
            notes.recipe == WHOLE and not self._is_draft
        )
        if origin.is_open or not is_enough:
            with timed("reading"):
                _ = origin.data
        return self._source(file)

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Source | None:
        if policy is None:
            with timed("decoding"):
                return EncodedImage(formats.check(origin.data), is_draft=self._is_draft)
        with timed("cache"):
            entry = policy.cache.find(origin, first_key := self.recipe.removesuffix(KEY_VERSION))
        if entry is not None and (source := self.restore(origin, entry, policy, first_key)):
            return source
        image = self._image
        nbytes = image.width * image.height * len(image.getbands())
        if type(image) not in _JPEGS and not policy.cache.has_room(origin, self.recipe, nbytes):
            policy.record(hit=False)
            raise formats.Unsupported(f"Pillow decodes this {image.format} file")
        return self._source(self._new_file(origin, policy))

    def _new_file(self, origin: Origin, policy: CachePolicy) -> CachedFile:
        """The file of a miss. It raises for a bad one, so what `formats` refuses decodes now."""
        image, kind = self._image, type(self._image)
        with timed("reading"):
            data = origin.data
        if kind is PngImageFile and b"acTL" in data:
            raise _uncached("Pillow decodes an animated PNG file, and may warn of it")
        with timed("decoding"):
            second = pillow_state.open_bytes(kind, data)
            if second.tile != image.tile:
                raise _uncached("the program has changed how Pillow decodes a file")
            notes = Notes(second.size, second.mode, True, tiles=list(map(tuple, second.tile)))
            if origin.changed:
                opened = pillow_state.opened_state(second)
                notes = notes._replace(opened=opened, prefix=data[:_PREFIX_BYTES])
            try:
                decoder = formats.check(data)
            except formats.Unsupported as obstacle:
                note_off("decode", str(obstacle))
                notes = notes._replace(is_checked=False, loaded=pillow_state.load(second))
                pillow_state.loads(notes.loaded)  # Raises unless a hit can restore it.
                decoder = PillowDecoder(second, data)
        file = CachedFile(origin, kind, policy, self.recipe, notes)
        file.decoder = decoder
        return file

    def _source(self, file: CachedFile) -> CachedImage:
        # What Pillow makes of a damaged file depends on a setting, which may soon be another.
        self.may_wait = file.mode in MODES and (file.notes.is_checked or not self._is_lenient)
        self.loaded = file.notes.loaded
        return CachedImage(file, is_draft=self._is_draft)
