"""Makes the `CachedFile` of an image that Pillow has opened, for a hit and for a miss.

That happens when Pillow would read the file, so a bad one raises from the same line.
"""

from PIL.ImageFile import ImageFile

from prefetch.vision import formats, kernels
from prefetch.vision.cache import pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile, PillowDecoder
from prefetch.vision.cache.notes import KEY_VERSION, WHOLE, Notes, notes_of
from prefetch.vision.cache.origin import Origin
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import note_off, timed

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
    file = CachedFile(origin, type(image), policy, key, notes, entry)
    # The file stays unread only if the cache will do without it.
    is_enough = policy.cache_coverage == "full" or (notes.recipe == WHOLE and not file.is_draft)
    is_usable = not notes.packed or callable(kernels.find("packed jpeg"))
    if origin.is_open or not (is_enough and is_usable):
        with timed("reading"):
            _ = origin.data
    return file


def for_miss(image: ImageFile, origin: Origin, policy: CachePolicy, key: str) -> CachedFile:
    """The file that has no entry under `key`. What `formats` refuses, Pillow decodes now."""
    cache, first_key = policy.cache, key.removesuffix(KEY_VERSION)
    with timed("cache"):
        entry = cache.find(origin, first_key)
    if entry is not None and (file := for_hit(image, origin, policy, first_key, entry)):
        return file
    # To read an uncompressed file for the cache costs as much as to decode it.
    if image.format == "BMP" and not cache.has_room(origin, key, origin.size):
        policy.record(hit=False)
        raise formats.Unsupported("Pillow decodes this BMP file")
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
            if second.tile != image.tile:
                raise _uncached(pillow_state.CHANGED) from None
            notes = _with_header(Notes(second.size, second.mode, False), second, origin)
            notes = notes._replace(loaded=pillow_state.load(second))
            decoder = PillowDecoder(second, data)
    file = CachedFile(origin, type(image), policy, key, notes)
    file.decoder = decoder
    return file


def _with_header(notes: Notes, second: ImageFile, origin: Origin) -> Notes:
    """Add what a new image from `open_bytes` tells. For a file, that spares a hit opening it."""
    notes = notes._replace(tiles=_tiles_of(second))
    if not origin.changed:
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
