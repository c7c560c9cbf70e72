"""Pillow's image files: loading one reads and checks it, and puts off the decoding.

So the file is read when Pillow would read it, and a bad one raises from the same line.
"""

import io
import os
import pickle
import time
import weakref
from contextlib import suppress
from typing import Any, cast

from PIL import Image, ImageFile

from prefetch.vision import formats
from prefetch.vision.cache import Cache, Encoded, EncodedFile, Origin
from prefetch.vision.cache.origin import name_of
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.formats import jpeg
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.patches.pillow import is_too_large
from prefetch.vision.patching import Function, Route
from prefetch.vision.plan import Plan
from prefetch.vision.plan.image import MODES, make_lazy
from prefetch.vision.read import cached, pillow_state
from prefetch.vision.read.cached import CachedImage
from prefetch.vision.read.unopened import UnopenedFile
from prefetch.vision.session import Session

PATH = str, bytes, os.PathLike


def _open(original: Function, fp: Any, mode: str = "r", formats: Any = None) -> Any:
    session = current()
    with timed("reading"):
        is_usual = session.cache is not None and mode == "r" and formats is None
        if is_usual and (image := _open_from_cache(fp, session)) is not None:
            return image
        try:
            started, image = time.time_ns(), original(fp, mode, formats)
        except Exception as error:
            is_misuse = mode != "r" or not (isinstance(fp, PATH) or _is_usable(fp))
            blame_file(error, fp, is_unreadable=not is_misuse)
            raise
        if is_usual and _is_likely_to_be_cached(image, session):
            state = pillow_state.opened_state(image)  # It costs far less than a second parse.
            current().files.last_opened = weakref.ref(image), state, started
        return image


def _is_likely_to_be_cached(image: Image.Image, session: Session) -> bool:
    """Whether this opened image will probably be stored, so that its header is worth keeping.

    A loader that has decoded no file so far may only be reading sizes.
    """
    has_loaded_files = bool(current().files.file_recipes)
    is_cacheable = type(image) in pillow_state.CLASSES and not cast(Cache, session.cache).was_full
    return has_loaded_files and is_cacheable and _is_file_on_disk(cast(Any, image).fp)


def _open_from_cache(fp: Any, session: Session) -> ImageFile.ImageFile | None:
    """What Pillow would return, without opening the file, if the cache knows that."""
    history = current().files
    filename: str | bytes = ""
    if type(fp) is not io.BufferedReader:
        if not isinstance(fp, PATH):
            return None
        ahead, filename = history.ahead, os.fspath(fp)
        file = ahead.take(filename)
        if (fp := _unopened(filename, file, session)) is None:
            ahead.put_back(filename, file)  # Pillow is about to open it.
            history.just_missed = filename
            return None
    raw = fp.raw
    if type(raw) is not UnopenedFile or raw.source is None or raw.is_header_known or raw.opened:
        return None
    if is_too_large(*raw.source.size):
        return None
    try:
        image = pillow_state.reopen(raw.source.notes.opened, fp, filename)
    except pickle.UnpicklingError:
        return None
    raw.is_header_known = True
    history.file_recipes.add(cached.main_key())
    return image


def _unopened(path: Any, file: EncodedFile | None, session: Session) -> Any:
    """A stand-in for `open(path, "rb")`, or None unless the cache has the file's current image."""
    try:
        name = name_of(path)
        if (head := cast(Cache, session.cache).peek_head(name, cached.main_key())) is None:
            return None
        file = file or EncodedFile(path)
    except (OSError, ValueError):
        return None
    if (source := CachedImage.without_pixels(file, head, session)) is None:
        return None
    raw = UnopenedFile(path, file, source)
    current().files.unopened.append(weakref.ref(raw))
    return io.BufferedReader(raw)


def is_cached(session: Session, file: EncodedFile) -> bool:
    """Whether this loader is likely to get the file's image without opening it."""
    history = session.files
    if session.cache is not None and history.needs_no_files is not False:
        for recipe in tuple(history.file_recipes):
            if (head := session.cache.peek_head(file.name, recipe)) and head.is_of(file):
                return recipe != cached.main_key() or bool(cached.Notes.to_open(file, head))
    return False


def _load_file(original: Function, self: ImageFile.ImageFile) -> Any:
    state = vars(self)
    if "_im" not in state and not self.tile:
        return Image.Image.load(self)
    stream = getattr(self, "fp", None)  # An unpickled or deep-copied image has none.
    file = getattr(self, "filename", None) or stream
    if state.get("_im", self) is None and _put_off_decoding(self):
        return Image.Image.load(self)
    if not self.tile and state["_im"] is not None:
        return original(self)
    is_usable = _is_usable(stream)
    try:
        with timed("decoding"):
            return original(self)
    except Exception as error:
        blame_file(error, file, is_unreadable=is_usable)
        raise


def _put_off_decoding(image: ImageFile.ImageFile) -> bool:
    """Give a file that is not loaded yet a plan, or its cached pixels. Returns whether it did."""
    session = current()
    if type(image) not in pillow_state.JPEG_CLASSES and session.cache is None:
        note_off("decode", jpeg.NOT_JPEG)
        return False
    if not _is_as_opened(image):
        note_off("decode", f"Pillow decodes this {image.format} file, or a part or draft of it")
        if session.cache is not None:
            note_off("cache", f"it does not hold this {image.format} file")
        return False
    try:
        source = _source_of(image, session)
    except formats.Unsupported as obstacle:
        note_off("decode", str(obstacle))
        return False
    except Exception:  # each plugin has errors of its own, which it must raise itself
        note_off("decode", "a damaged file")
        return False
    if (source.size, source.mode) != (image.size, image.mode):
        return False
    pillow_state.mark_loaded(image, source.notes.loaded if type(source) is CachedImage else b"")
    if image.mode in MODES:
        make_lazy(image, Plan(source, image.size, image.mode))
    else:
        image.im = Image.frombytes(image.mode, image.size, cast(CachedImage, source).raw().data).im
    return True


def _source_of(image: ImageFile.ImageFile, session: Session) -> EncodedImage:
    file: Any = image.fp
    raw = file.raw if type(file) is io.BufferedReader else None
    if type(raw) is UnopenedFile and raw.is_header_known and raw.source and not raw.opened:
        source, raw.source = raw.source, None
    else:
        cache, history = session.cache, current().files
        with timed("reading"):
            origin = _origin_of(file, cache)
        if cache is None or origin.size in history.encoded_sizes:
            with timed("decoding"):
                decoder = formats.check(origin.data)
            return EncodedImage(decoder, is_draft=session.fidelity == "draft")
        if (source := CachedImage.find(origin, session)) is None:
            source = CachedImage.from_file(origin, session)
            opened, state, when = history.last_opened
            if opened() is image and origin.was_settled_at(when):
                source.notes = source.notes._replace(opened=state)
            return source
    source.ensure_pixels()
    return source


def _origin_of(file: Any, cache: Cache | None) -> Origin:
    if cache is not None and _is_file_on_disk(file):
        current().files.file_recipes.add(cached.main_key())
        return cache.identify(EncodedFile(file.name, file.fileno()), cached.main_key())
    file.seek(0)
    return Encoded(file.read())


def _is_as_opened(image: ImageFile.ImageFile) -> bool:
    """Whether loading would give the whole of a file's only picture, or an MPO's first."""
    if type(image) not in pillow_state.CLASSES or image.decoderconfig or image.fp is None:
        return False
    if type(image) in pillow_state.JPEG_CLASSES:
        return [tile[:3] for tile in image.tile] == [("jpeg", (0, 0, *image.size), 0)]
    if image.format == "WEBP" and image.tile:  # Its own `load` has put decoded pixels in `fp`.
        return False
    is_whole = all(tile[1] == (0, 0, *image.size) for tile in image.tile)
    return is_whole and not getattr(image, "is_animated", False)


def _is_file_on_disk(file: Any) -> bool:
    return type(file) is io.BufferedReader and isinstance(file.name, PATH) and not file.closed


def _save(original: Function, self: Image.Image, fp: Any, *args: Any, **kwargs: Any) -> None:
    original(self, fp, *args, **kwargs)
    with suppress(OSError, AttributeError, ValueError):
        note_encoded(os.path.getsize(fp) if isinstance(fp, PATH) else fp.tell())


def note_encoded(size: int) -> None:
    """Keep out of the cache a file that this batch has made itself, as it will not come again."""
    current().files.encoded_sizes.add(size)


def _open_file(original: Function, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    session = current()
    with timed("reading"):
        if not isinstance(file, PATH):
            return original(file, mode, *args, **kwargs)
        if mode not in ("r", "rt", "rb"):
            if os.path.exists(file) and "a" not in str(mode):
                current().files.read_files()  # It may overwrite one that a plan still needs.
            return original(file, mode, *args, **kwargs)
        if len(args) > 4 or "opener" in kwargs:
            return original(file, mode, *args, **kwargs)
        path = os.fspath(file)
        history = current().files
        found = history.ahead.take(path)
        is_plain = mode == "rb" and not kwargs and args in ((), (-1, None, None, None))
        may_hit = session.cache is not None and path != history.just_missed
        history.just_missed = None
        if is_plain and may_hit and (stream := _unopened(path, found, session)):
            return stream
        if found is not None and found.is_open:
            kwargs["opener"] = lambda *_: found.detach()
        history.unreadable.last_opened = path
        try:
            return original(file, mode, *args, **kwargs)
        except OSError as error:
            if mode == "rb":
                blame_file(error, path)
            raise


def _move_or_remove(original: Function, *args: Any, **kwargs: Any) -> Any:
    current().files.read_files()  # A plan may still need the file.
    return original(*args, **kwargs)


def _read_bytes(original: Function, self: Any) -> Any:
    try:
        with timed("reading"):
            return original(self)
    except OSError as error:
        blame_file(error, self)
        raise


def _is_usable(stream: Any) -> bool:
    """Whether `stream` is open for reading. If not, an error is the program's, not the file's."""
    return hasattr(stream, "read") and not getattr(stream, "closed", False)


def blame_file(error: BaseException, file: Any, *, is_unreadable: bool = True) -> None:
    """Say which file, or path, an error is about. Its type and arguments stay the reader's own."""
    path = file if isinstance(file, PATH) else getattr(file, "name", None)
    name = os.fsdecode(path) if isinstance(path, PATH) else ""
    if is_unreadable and current().skip_unreadable:
        unreadable = current().files.unreadable
        if type(file) is io.BytesIO and not file.closed:
            unreadable.note_error(error, unreadable.name_of_bytes(len(file.getvalue())))
        else:
            unreadable.note_error(error, name)
    note = f"While reading {name}"
    if name and name not in str(error) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


ROUTES = (
    Route("builtins", "open", _open_file),
    Route("io", "open", _open_file),
    *(Route("os", name, _move_or_remove) for name in ("remove", "unlink", "rename", "replace")),
    Route("os", "truncate", _move_or_remove),
    Route("pathlib", "Path.read_bytes", _read_bytes),
    Route("PIL.Image", "open", _open),
    Route("PIL.Image", "Image.save", _save),
    Route("PIL.ImageFile", "ImageFile.load", _load_file),
    Route("PIL.WebPImagePlugin", "WebPImageFile.load", _load_file),
)
