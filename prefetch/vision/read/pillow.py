"""Loads an image file that Pillow has opened: reads and checks it, and puts off the decoding."""

import functools
import inspect
from itertools import repeat
from typing import IO, Any, cast

from PIL import Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from prefetch.installed import package_of
from prefetch.vision import formats
from prefetch.vision.cache import Origin, lookup, pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile
from prefetch.vision.cache.image import CachedImage
from prefetch.vision.cache.notes import MAIN_KEYS
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import MODES, Plan, runner
from prefetch.vision.plan.image import make_lazy
from prefetch.vision.read.decode_ahead import AheadDecoder
from prefetch.vision.read.reader import read

_JPEGS = JpegImageFile, MpoImageFile
_DECODED_KINDS = *_JPEGS, PngImageFile
_CACHED_KINDS = *_DECODED_KINDS, WebPImageFile, BmpImageFile, TiffImageFile
_METHODS = "__init__", "_open", "load", "load_prepare", "load_read", "load_seek", "load_end"


def load_lazily(image: ImageFile.ImageFile) -> bool:
    """Give a file that is not loaded yet a plan, or its cached pixels. Returns whether it did."""
    session = current()
    if (obstacle := _obstacle(image, has_cache=session.cache is not None)) is not None:
        note_off("decode", obstacle)
        if session.cache is not None:
            note_off("cache", obstacle)
        return False
    reader, found = _PillowReader(image), None
    try:
        found = read(cast(IO[bytes], image.fp), reader)
    except formats.Unsupported as unsupported:
        note_off("decode", str(unsupported))
    except Exception:  # Each plugin has errors of its own, which it must raise itself.
        note_off("decode", "a damaged file")
    if found is None:
        return False
    source: EncodedImage | CachedImage
    if isinstance(found, CachedFile):
        source, loaded = CachedImage(found), found.notes.loaded
        # What Pillow makes of a damaged file depends on a setting, which may soon be another.
        may_wait = image.mode in MODES and (found.notes.is_checked or not reader.is_lenient)
    else:
        decoder = AheadDecoder(found[0]) if session.files.decoding else found[0]
        source = EncodedImage(decoder, is_draft=session.fidelity == "draft")
        loaded = found[1]
    if (source.size, source.mode) != (image.size, image.mode):
        return False
    if isinstance(source, EncodedImage) or may_wait:
        make_lazy(image, Plan(source, image.size, image.mode))
    elif image.mode in MODES:
        make_lazy(image, Plan(source.whole(), image.size, image.mode))
    else:
        rows = runner.interleaved(source.whole())
        image.im = Image.frombytes(image.mode, image.size, rows.data).im
    pillow_state.mark_loaded(image, loaded)
    return True


def _obstacle(image: ImageFile.ImageFile, *, has_cache: bool) -> str | None:
    """Why Pillow must load this file itself, if it must."""
    kind, tiles = type(image), image.tile
    if kind not in (_CACHED_KINDS if has_cache else _DECODED_KINDS):
        return f"Pillow decodes this {image.format} file"
    code: list[Any] = [*map(getattr, repeat(kind), _METHODS, repeat(None))]
    if tiles and tiles[0][0] in Image.DECODERS:
        code.append(Image.DECODERS[tiles[0][0]].decode)
    if not _are_pillows(Image._getdecoder, *code) or not vars(image).keys().isdisjoint(_METHODS):
        return pillow_state.CHANGED
    if kind in _JPEGS:
        rawmode = "CMYK;I" if image.mode == "CMYK" else image.mode
        is_whole = tiles == [("jpeg", (0, 0, *image.size), 0, (rawmode, ""))]
    elif image.filename and _is_mapped(image):
        return f"Pillow maps this {image.format} file into memory, which is quicker"
    elif lookup.is_turned_tiff(image):
        return "Pillow turns this TIFF file as it loads it"
    else:  # A WebP file has a tile once its own `load` has put decoded pixels in `fp`.
        is_unloaded = not tiles if kind is WebPImageFile else bool(tiles)
        is_whole = is_unloaded and not getattr(image, "is_animated", False)
    if not is_whole or image.decoderconfig or image.fp is None:
        return f"Pillow decodes a part, a frame or a draft of this {image.format} file"
    return None


def _is_mapped(image: ImageFile.ImageFile) -> bool:
    is_raw = len(image.tile) == 1 and image.tile[0][0] == "raw"
    return is_raw and image.mode in Image._MAPMODES and cast(Any, image.tile[0][3])[0] == image.mode


@functools.lru_cache(maxsize=32)
def _are_pillows(*functions: Any) -> bool:
    """Whether each is None, Pillow's own code, or our patch of that."""
    homes = [package_of(f) if inspect.isfunction(f) else None for f in filter(None, functions)]
    return all(home in ("PIL", "prefetch") for home in homes)


class _PillowReader:
    """A `Reader` that gives a file's decoder, or the file in the cache."""

    is_quicker = True

    def __init__(self, image: ImageFile.ImageFile) -> None:
        self._image = image
        self.is_lenient = bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        self.recipe = MAIN_KEYS[self.is_lenient]

    def restore(self, origin: Origin, entry: Entry, policy: CachePolicy) -> CachedFile | None:
        return lookup.for_hit(self._image, origin, policy, self.recipe, entry)

    def decode(
        self, origin: Origin, policy: CachePolicy | None
    ) -> CachedFile | tuple[formats.Decoder, bytes]:
        if policy is not None:
            return lookup.for_miss(self._image, origin, policy, self.recipe)
        with timed("decoding"):
            return pillow_state.check(self._image, origin.data)
