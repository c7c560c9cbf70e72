"""Loads an image file that Pillow has opened: reads and checks it, and puts off the decoding.

So the file is read when Pillow would read it, and a bad one raises from the same line.
"""

import functools
from itertools import repeat
from typing import Any

from PIL import Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from prefetch.vision import formats, kernels
from prefetch.vision.cache import Cache, Origin, pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile, PillowDecoder
from prefetch.vision.cache.image import CachedImage
from prefetch.vision.cache.notes import KEY_VERSION, MAIN_KEYS, WHOLE, Notes, notes_of
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.formats.png import Png
from prefetch.vision.plan import MODES, Plan, Source, runner
from prefetch.vision.plan.image import make_lazy
from prefetch.vision.read.reader import read

_JPEGS = JpegImageFile, MpoImageFile
_DECODED_KINDS = *_JPEGS, PngImageFile
_CACHED_KINDS = *_DECODED_KINDS, WebPImageFile, BmpImageFile
_METHODS = "__init__", "_open", "load", "load_prepare", "load_read", "load_seek", "load_end"
_CHANGED = "the program has changed how Pillow decodes a file"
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
    if kind not in (_CACHED_KINDS if has_cache else _DECODED_KINDS):
        return f"Pillow decodes this {image.format} file"
    code: list[Any] = [*map(getattr, repeat(kind), _METHODS, repeat(None))]
    if tiles and tiles[0][0] in Image.DECODERS:
        code.append(Image.DECODERS[tiles[0][0]].decode)
    if not _are_pillows(Image._getdecoder, *code) or not vars(image).keys().isdisjoint(_METHODS):
        return _CHANGED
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


def _with_header(notes: Notes, image: ImageFile.ImageFile, origin: Origin) -> Notes:
    """Add what spares a hit the opening of a file. `image` is new from `open_bytes`."""
    if not origin.changed:  # bytes in memory
        return notes
    opened = pillow_state.opened_state(image)
    return notes._replace(opened=opened, prefix=origin.data[:_PREFIX_BYTES])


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
        if not entry.is_banded and key is None and origin.changed:
            entry, notes = self._upgrade(origin, entry, notes, policy.cache)
        # Pillow would read the file now. It stays unread if the cache will do without it.
        is_whole = notes.recipe == WHOLE and not self._is_draft
        is_usable = not notes.packed or callable(kernels.find("packed jpeg"))
        if origin.is_open or not (is_usable and (is_whole or policy.cache_coverage == "full")):
            with timed("reading"):
                _ = origin.data
        kind = type(self._image)
        return self._source(CachedFile(origin, kind, policy, key or self.recipe, notes, entry))

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Source | None:
        if policy is not None:
            with timed("cache"):
                entry = policy.cache.find(
                    origin, first_key := self.recipe.removesuffix(KEY_VERSION)
                )
            if entry is not None and (source := self.restore(origin, entry, policy, first_key)):
                return source
            return self._source(self._new_file(origin, policy))
        with timed("decoding"):
            return EncodedImage(self._check(origin.data), is_draft=self._is_draft)

    def _check(self, data: bytes) -> formats.Decoder:
        """As `formats.check`, and it finds out what Pillow's `load` would change."""
        decoder = formats.check(data)
        if isinstance(decoder, Png):
            tiles = [(codec, box, arguments) for codec, box, _, arguments in self._image.tile]
            if tiles != [("zip", (0, 0, *decoder.size), decoder.mode)]:
                raise formats.Unsupported(_CHANGED)
            stand_in = pillow_state.open_bytes(PngImageFile, decoder.stand_in())
            self.loaded = pillow_state.load(stand_in)
        return decoder

    def _new_file(self, origin: Origin, policy: CachePolicy) -> CachedFile:
        """The file of a miss. It raises for a bad one, so what `formats` refuses decodes now."""
        image, kind, cache = self._image, type(self._image), policy.cache
        if kind is BmpImageFile and not cache.has_room(origin, self.recipe, origin.size):
            policy.record(hit=False)  # Reading it for the cache would cost as much as decoding it.
            raise formats.Unsupported("Pillow decodes this BMP file")
        with timed("reading"):
            data = origin.data
        if kind is PngImageFile and b"acTL" in data:
            raise _uncached("Pillow decodes an animated PNG file, and may warn of it")
        with timed("decoding"):
            try:
                decoder: formats.Decoder | None = self._check(data)
            except formats.Unsupported as obstacle:
                note_off("decode", str(obstacle))
                decoder = None
            tiles = list(map(tuple, image.tile))
            notes = Notes(image.size, image.mode, decoder is not None, tiles=tiles)
            # A full cache is spared the second look at the header, where it can be.
            if decoder is None or not cache.was_full:
                second = pillow_state.open_bytes(kind, data)
                if second.tile != image.tile:
                    raise _uncached(_CHANGED)
                notes = _with_header(notes, second, origin)
            if decoder is None:
                self.loaded = pillow_state.load(second)
                decoder = PillowDecoder(second, data)
            if self.loaded:
                pillow_state.loads(self.loaded)  # Raises unless a hit can restore it.
        notes = notes._replace(size=decoder.size, mode=decoder.mode, loaded=self.loaded)
        file = CachedFile(origin, kind, policy, self.recipe, notes)
        file.decoder = decoder
        return file

    def _upgrade(
        self, origin: Origin, entry: Entry, notes: Notes, cache: Cache
    ) -> tuple[Entry, Notes]:
        """Rewrite an earlier release's entry, so that later hits need not open the file."""
        if (
            cache.has_room(origin, self.recipe, entry.nbytes)
            and (array := entry.read()) is not None
        ):
            second = pillow_state.open_bytes(type(self._image), origin.data)
            new = _with_header(notes._replace(tiles=list(map(tuple, second.tile))), second, origin)
            cache.save(origin, self.recipe, array, metadata := new.pack())
            if (found := cache.find(origin, self.recipe)) and found.metadata == metadata:
                return found, new
        return entry, notes

    def _source(self, file: CachedFile) -> CachedImage:
        # What Pillow makes of a damaged file depends on a setting, which may soon be another.
        self.may_wait = file.mode in MODES and (file.notes.is_checked or not self._is_lenient)
        self.loaded, file.is_draft = file.notes.loaded, self._is_draft and file.can_reduce
        return CachedImage(file)
