"""Makes the `CachedFile` of an image that Pillow has opened, for a hit and for a miss.

That happens when Pillow would read the file, so a bad one raises from the same line.
"""

from contextlib import suppress
from functools import partial

import numpy as np
from PIL import ExifTags
from PIL.ImageFile import ImageFile

from prefetch.vision import formats
from prefetch.vision.cache import pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile, Decoding, as_pixels
from prefetch.vision.cache.notes import KEY_VERSION, Notes, notes_of
from prefetch.vision.cache.origin import Origin
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import note_off, timed, unpatched

_PREFIX_BYTES = 32  # Pillow reads 16. A buffer that has more goes back to the start by itself.


def for_hit(
    image: ImageFile, origin: Origin, policy: CachePolicy, key: str, entry: Entry
) -> CachedFile | None:
    """The file whose main entry this is. None if that does not serve the image."""
    if (notes := notes_of(entry)) is None:
        return None
    if not entry.is_banded and origin.changed and key.endswith(KEY_VERSION):
        entry, notes = _upgrade(image, origin, policy, key, entry, notes) or (entry, notes)
    if notes.tiles not in (None, image.tile):
        return None
    file = CachedFile(origin, _decoding(image, key, notes), policy, key, notes, entry)
    file.read_unless_served()
    return file


def for_miss(image: ImageFile, origin: Origin, policy: CachePolicy, key: str) -> CachedFile:
    """The file that has no entry under `key`. What `formats` refuses, Pillow decodes now."""
    cache, first_key = policy.cache, key.removesuffix(KEY_VERSION)
    with timed("cache"):
        entry = cache.find(origin, first_key)
    if entry is not None and (file := for_hit(image, origin, policy, first_key, entry)):
        return file
    # To read an uncompressed file for the cache costs as much as to decode it.
    if image.format in ("BMP", "TIFF") and not cache.has_room(origin, key, origin.size):
        policy.record(hit=False)
        raise formats.Unsupported(f"Pillow decodes this {image.format} file")
    with timed("reading"):
        data = origin.data
    if image.format == "PNG" and b"acTL" in data:
        raise _uncached("Pillow decodes an animated PNG file, and may warn of it")
    with timed("decoding"):
        try:
            decoder, loaded = pillow_state.check(image, data)
            notes = Notes(decoder.size, decoder.mode, True, loaded=loaded, tiles=_tiles_of(image))
            if not cache.was_full:  # or the header would be parsed again for nothing
                notes = _with_header(notes, pillow_state.open_bytes(type(image), data), origin)
        except formats.Unsupported as obstacle:
            note_off("decode", str(obstacle))
            second = pillow_state.open_bytes(type(image), data)
            if second.tile != image.tile or is_turned_tiff(second):
                raise _uncached(pillow_state.CHANGED) from None
            notes = _with_header(Notes(second.size, second.mode, False), second, origin)
            notes = notes._replace(loaded=pillow_state.load(second))
            decoder = _decoded(second, data)
    file = CachedFile(origin, _decoding(image, key, notes), policy, key, notes)
    file.decoder = decoder
    return file


def is_turned_tiff(image: ImageFile) -> bool:
    """Whether Pillow turns it as it loads it, which a program can change through `getexif`."""
    return image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1


def _decoding(image: ImageFile, key: str, notes: Notes) -> Decoding:
    main_key, can_reduce = key.removesuffix(KEY_VERSION) + KEY_VERSION, image.format != "PNG"
    open_decoder = partial(_open_decoder, type(image), notes.is_checked)
    return Decoding(open_decoder, main_key, can_reduce and notes.is_checked)


def _open_decoder(kind: type[ImageFile], is_checked: bool, data: bytes) -> formats.Decoder:
    if is_checked:
        with suppress(formats.Unsupported):  # The release that checked it may have taken more.
            return formats.check(data)
    return _decoded(pillow_state.open_bytes(kind, data), data)


def _decoded(image: ImageFile, data: bytes) -> formats.Decoded:
    """The pixels of an image from `open_bytes`."""
    with unpatched():
        rows = np.frombuffer(image.tobytes(), np.uint8)
    return formats.Decoded(data, as_pixels(rows, image.height, image.mode), image.size, image.mode)


def _with_header(notes: Notes, second: ImageFile, origin: Origin) -> Notes:
    """Add what a new image from `open_bytes` tells. For a file, that spares a hit opening it."""
    notes = notes._replace(tiles=_tiles_of(second))
    if not origin.changed or second.format == "TIFF":  # whose loading reads tags from the file
        return notes
    opened = pillow_state.opened_state(second)
    return notes._replace(opened=opened, prefix=origin.data[:_PREFIX_BYTES])


def _tiles_of(image: ImageFile) -> list[tuple[object, ...]]:
    return list(map(tuple, image.tile))


def _upgrade(
    image: ImageFile, origin: Origin, policy: CachePolicy, key: str, entry: Entry, notes: Notes
) -> tuple[Entry, Notes] | None:
    """Rewrite an entry of the first layout, so that later hits need not open the file."""
    cache = policy.cache
    if not cache.has_room(origin, key, entry.nbytes) or (array := entry.read()) is None:
        return None
    notes = _with_header(notes, pillow_state.open_bytes(type(image), origin.data), origin)
    cache.save(origin, key, array, metadata := notes.pack())
    found = cache.find(origin, key)
    return (found, notes) if found and found.metadata == metadata else None


def _uncached(reason: str) -> formats.Unsupported:
    note_off("cache", reason)
    return formats.Unsupported(reason)
