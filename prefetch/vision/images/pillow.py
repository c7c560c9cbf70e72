"""Pillow's entry points: where lazy images start."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from PIL import Image

from prefetch.vision.cache import Cache, Origin
from prefetch.vision.images import jpeg, origins
from prefetch.vision.images.header import PLUGINS, Header
from prefetch.vision.images.lazy_file import lazy_file
from prefetch.vision.images.lazy_image import LazyImage, is_plain_resize, is_within_limit
from prefetch.vision.images.resize import obstacle_to_torch
from prefetch.vision.images.stored import StoredImage, open_with_pillow
from prefetch.vision.images.views import View
from prefetch.vision.routing import Route
from prefetch.vision.session import Session, current, note_off, timed, using

_JPEG = (b"\xff\xd8\xff",)
_CACHED_FORMATS = (*_JPEG, b"\x89PNG", b"RIFF", b"BM")


def _open(original: Callable[..., Any], fp: Any, mode: str = "r", formats: Any = None) -> Any:
    obstacle = "Pillow decodes the formats other than JPEG"
    cache = cast(Session, current()).cache
    if mode != "r" or formats is not None:
        obstacle = "Image.open was given `formats`"
    else:
        try:
            if (file := _find(fp, cache)) is not None:
                return lazy_file(file, origins.path_of(fp))
        except jpeg.Unsupported as reason:
            obstacle = str(reason)
    try:
        image = original(fp, mode, formats)
    except Exception as error:
        origins.add_name(error, origins.name_of(fp))
        raise
    note_off("decode", obstacle)
    if cache is not None:
        note_off("cache", f"it does not hold this {image.format} file")
    return image


def _find(fp: Any, cache: Cache | None) -> StoredImage | None:
    """The file, if it is sure to decode. If not, Pillow gets to raise its error in its own time."""
    on_disk = origins.unread(fp) if cache is not None else None
    if on_disk is not None and (file := _from_cache(on_disk, cache)):
        return file
    content = origins.read(fp, _JPEG if cache is None else _CACHED_FORMATS)
    if content is None:
        return None
    if on_disk is None and (file := _from_cache(content, cache)):
        return file
    return _inspect(on_disk or content, cache)


def _from_cache(origin: Origin, cache: Cache | None) -> StoredImage | None:
    file = None if cache is None else StoredImage.from_cache(origin, cache)
    return file if file is not None and is_within_limit(*file.size) else None


def _inspect(origin: Origin, cache: Cache | None) -> StoredImage | None:
    frame, obstacle = None, "Pillow decodes the formats other than JPEG"
    try:
        image = open_with_pillow(origin)
        if image.format in ("JPEG", "MPO"):
            frame = jpeg.check(origin.data)
    except jpeg.Unsupported as reason:
        if cache is None:
            raise
        obstacle = str(reason)
    except Exception:
        return None
    if frame is None and (cache is None or not _loads(image)):
        return None
    try:
        file = StoredImage(origin, Header.of(image, is_plain_jpeg=frame is not None), cache)
    except ValueError:
        return None
    file.frame, file.opened = frame, image
    if frame is None:
        note_off("decode", obstacle)
    return file


def _loads(image: Image.Image) -> bool:
    """Decode a still image now, as nothing else tells whether it is sound."""
    if image.format not in PLUGINS or getattr(image, "is_animated", False):
        return False
    try:
        with timed("decoding"), using(None):
            image.load()
    except Exception:
        return False
    return True


def _load(original: Callable[..., Any], image: Any) -> Any:
    name = origins.name_of(getattr(image, "filename", None) or getattr(image, "fp", None))
    try:
        with timed("decoding"):
            return original(image)
    except Exception as error:
        origins.add_name(error, name)
        raise


def _fromarray(original: Callable[..., Any], obj: Any, mode: str | None = None) -> Any:
    is_rgb = type(obj) is np.ndarray and obj.dtype == np.uint8 and obj.shape[2:] == (3,)
    if is_rgb and obj.size and mode in (None, "RGB"):
        return LazyImage(View.of(obj.copy()), "RGB")
    return original(obj, mode)


def _resize(
    original: Callable[..., Any],
    image: Image.Image,
    size: Any,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> Any:
    """An ordinary image is resized as a lazy one is, so the pixels do not depend on the cache."""
    obstacle: str | None = "Image.resize was given `box` or `reducing_gap`"
    if is_plain_resize(size, resample, box, reducing_gap) and min(image.size) > 0:
        filter = Image.Resampling.BICUBIC if resample is None else resample
        obstacle = obstacle_to_torch(image.mode, filter, cast(Session, current()).fidelity)
    if obstacle is None:
        lazy = LazyImage(View.of(np.asarray(image)), "RGB")
        lazy.info = image.info
        return lazy.resize(size, resample)
    note_off("resize", obstacle)
    with timed("resizing"), using(None):
        return original(image, size, resample, box, reducing_gap)


ROUTES = (
    Route("PIL.Image", "open", _open),
    Route("PIL.Image", "fromarray", _fromarray),
    Route("PIL.Image", "Image.resize", _resize),
    Route("PIL.ImageFile", "ImageFile.load", _load),
    Route("PIL.WebPImagePlugin", "WebPImageFile.load", _load),
)
