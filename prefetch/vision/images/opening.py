"""Decides whether a file can be a lazy image: only if it is sure to decode without an error."""

from typing import Any

from prefetch.vision.cache import Cache, Origin
from prefetch.vision.images import jpeg, origins
from prefetch.vision.images.header import PLUGINS, Header
from prefetch.vision.images.jpeg import Unsupported
from prefetch.vision.images.lazy_image import is_within_limit
from prefetch.vision.images.stored import StoredImage, open_with_pillow
from prefetch.vision.session import note_off, timed, using

_JPEG = b"\xff\xd8\xff"
_CACHED_FORMATS = (_JPEG, b"\x89PNG", b"RIFF", b"BM")
_NOT_JPEG = "Pillow decodes the formats other than JPEG"


def find(file: Any, cache: Cache | None) -> StoredImage:
    """Raises `Unsupported` for a file that Pillow must open, and raise its own errors for."""
    on_disk = None if cache is None else origins.unread(file)
    origin = on_disk or origins.read(file, (_JPEG,) if cache is None else _CACHED_FORMATS)
    if origin is None:
        raise Unsupported(_NOT_JPEG)
    image = None if cache is None else StoredImage.from_cache(origin, cache)
    if image is not None and is_within_limit(*image.size):
        return image
    try:
        if on_disk is not None and not on_disk.start(4).startswith(_CACHED_FORMATS):
            raise Unsupported(_NOT_JPEG)
        return _inspect(origin, cache)
    except Unsupported:
        raise
    except Exception:  # each plugin has errors of its own
        raise Unsupported("a damaged file") from None


def _inspect(origin: Origin, cache: Cache | None) -> StoredImage:
    try:
        if not origin.data.startswith(_JPEG):
            raise Unsupported(_NOT_JPEG)
        frame = jpeg.check(origin.data)
    except Unsupported as obstacle:
        if cache is None:
            raise
        return _decode_now(origin, cache, str(obstacle))
    if frame.has_plain_metadata and is_within_limit(frame.width, frame.height):
        header = Header("JPEG", frame.mode, frame.width, frame.height, is_plain_jpeg=True)
        return StoredImage(origin, header, cache, frame)
    image = open_with_pillow(origin)
    return StoredImage(origin, Header.of(image, is_plain_jpeg=True), cache, frame, image)


def _decode_now(origin: Origin, cache: Cache, obstacle: str) -> StoredImage:
    """Only decoding tells whether such a file is sound."""
    image = open_with_pillow(origin)
    if image.format not in PLUGINS or getattr(image, "is_animated", False):
        raise Unsupported(obstacle)
    with timed("decoding"), using(None):
        image.load()
    header = Header.of(image, is_plain_jpeg=False)
    note_off("decode", obstacle)
    return StoredImage(origin, header, cache, None, image)
