"""Pillow's image files: loading one reads and checks it, and puts off the decoding.

So the file is read when Pillow would read it, and a bad one raises from the same line.
"""

import io
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from PIL import Image, ImageFile

from prefetch.vision.cache import Cache, Encoded, EncodedFile, Origin
from prefetch.vision.cache.origin import name_of
from prefetch.vision.plan import Plan
from prefetch.vision.read import cached, jpeg, pillow_state
from prefetch.vision.read.cached import CachedImage
from prefetch.vision.read.encoded import EncodedImage
from prefetch.vision.record.image import MODES, make_lazy, recording
from prefetch.vision.record.patching import Route
from prefetch.vision.record.pillow import is_too_large
from prefetch.vision.session import Session, current, note_off, timed

Function = Callable[..., Any]
PATH = str, bytes, os.PathLike


def _open(original: Function, fp: Any, mode: str = "r", formats: Any = None) -> Any:
    session = cast(Session, current())
    with timed("reading"):
        is_usual = session.cache is not None and mode == "r" and formats is None
        if is_usual and (image := _open_from_cache(fp, session)) is not None:
            return image
        try:
            return original(fp, mode, formats)
        except Exception as error:
            add_name(error, fp)
            raise


def _open_from_cache(fp: Any, session: Session) -> ImageFile.ImageFile | None:
    """What Pillow would return, without a read of the file, if the cache knows that."""
    images, filename = recording().images, os.fspath(fp) if isinstance(fp, PATH) else ""
    with suppress(OSError, pickle.UnpicklingError):
        if filename and session.cache.has_entry(name_of(filename), cached.main_key()):
            fp = open(filename, "rb")  # noqa: SIM115 (the image closes it)
        origin = EncodedFile(fp.name, fp.fileno()) if _is_file_on_disk(fp) else None
        source = origin and CachedImage.without_pixels(origin, session)
        if source and source.notes.opened and not is_too_large(*source.size):
            image = pillow_state.reopen(source.notes.opened, fp, filename)
            vars(image)["_source"] = source
            images.append(weakref.ref(image))
            return image
    if filename and not isinstance(fp, PATH):
        fp.close()
    return None


def _load_file(original: Function, self: ImageFile.ImageFile) -> Any:
    state = vars(self)
    if "_im" not in state and not self.tile:
        return Image.Image.load(self)
    file = getattr(self, "filename", None) or self.fp
    if state.get("_im", self) is None and _put_off_decoding(self):
        return Image.Image.load(self)
    if not self.tile and state["_im"] is not None:
        return original(self)
    try:
        with timed("decoding"):
            return original(self)
    except Exception as error:
        add_name(error, file)
        raise


def _put_off_decoding(image: ImageFile.ImageFile) -> bool:
    """Give a file that is not loaded yet a plan, or its cached pixels. Returns whether it did."""
    session = cast(Session, current())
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
    except jpeg.Unsupported as obstacle:
        note_off("decode", str(obstacle))
        return False
    except Exception:  # each plugin has errors of its own, which it must raise itself
        note_off("decode", "a damaged file")
        return False
    if (source.size, source.mode) != (image.size, image.mode):
        return False
    pillow_state.mark_loaded(image, source.notes.loaded if type(source) is CachedImage else b"")
    if image.mode in MODES:
        make_lazy(image, Plan(source, (), image.size, image.mode))
    else:
        image.im = Image.frombytes(image.mode, image.size, cast(CachedImage, source).raw().data).im
    return True


def _source_of(image: ImageFile.ImageFile, session: Session) -> EncodedImage:
    file: Any = image.fp
    if (source := vars(image).pop("_source", None)) is None or file.closed:
        cache, history = session.cache, recording().history
        with timed("reading"):
            origin = _origin_of(file, cache)
        if cache is None or origin.size in history.encoded_sizes:
            with timed("decoding"):
                frame = jpeg.check(origin.data)
            return EncodedImage(origin.data, frame, is_draft=session.fidelity == "draft")
        if (source := CachedImage.find(origin, session)) is None:
            return CachedImage.from_file(origin, session)
    source.secure()
    return source


def _origin_of(file: Any, cache: Cache | None) -> Origin:
    if cache is not None and _is_file_on_disk(file):
        return cache.identify(EncodedFile(file.name, file.fileno()), cached.main_key())
    file.seek(0)
    return Encoded(file.read())


def _is_as_opened(image: ImageFile.ImageFile) -> bool:
    """Whether loading would give the whole of a file's only picture, or an MPO's first."""
    if type(image) not in pillow_state.CLASSES or image.decoderconfig or image.fp is None:
        return False
    if type(image) in pillow_state.JPEG_CLASSES:
        return [tile[:3] for tile in image.tile] == [("jpeg", (0, 0, *image.size), 0)]
    is_whole = all(tile[1] == (0, 0, *image.size) for tile in image.tile)
    return is_whole and not getattr(image, "is_animated", False)


def _is_file_on_disk(file: Any) -> bool:
    return type(file) is io.BufferedReader and isinstance(file.name, PATH) and not file.closed


def _load_image(original: Function, self: Image.Image) -> Any:
    # `putpalette` ends in this call.
    return original(self) if "_im" in vars(self) or self.palette else _PixelAccess(self, original)


class _PixelAccess:
    """What `load` returns. Most callers drop it, so it computes the image only when it is used."""

    _access: Any

    def __init__(self, image: Image.Image, load: Function) -> None:
        self._image, self._load = image, load

    def __getattr__(self, name: str) -> Any:
        if name != "_access":
            return getattr(self._access, name)
        self._access = self._load(self._image)
        return self._access

    def __getitem__(self, position: Any) -> Any:
        return self._access[position]

    def __setitem__(self, position: Any, colour: Any) -> None:
        self._access[position] = colour


def _save(original: Function, self: Image.Image, fp: Any, *args: Any, **kwargs: Any) -> None:
    original(self, fp, *args, **kwargs)
    with suppress(OSError, AttributeError, ValueError):
        note_encoded(os.path.getsize(fp) if isinstance(fp, PATH) else fp.tell())


def note_encoded(size: int) -> None:
    """Keep out of the cache a file that this batch has made itself, as it will not come again."""
    recording().history.encoded_sizes.add(size)


def _open_file(original: Function, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    if mode not in ("r", "rb"):  # it may be about to overwrite a file that a plan still needs
        recording().history.read_files()
    with timed("reading"):
        return original(file, mode, *args, **kwargs)


def _read_bytes(original: Function, self: Any) -> Any:
    with timed("reading"):
        return original(self)


def add_name(error: BaseException, file: Any) -> None:
    """Say which file, or path, an error is about. Its type and arguments stay the reader's own."""
    path = file if isinstance(file, PATH) else getattr(file, "name", None)
    name = os.fsdecode(path) if isinstance(path, PATH) else ""
    note = f"While reading the image {name}"
    if name and name not in str(error) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


ROUTES = (
    Route("builtins", "open", _open_file),
    Route("io", "open", _open_file),
    Route("pathlib", "Path.read_bytes", _read_bytes),
    Route("PIL.Image", "open", _open),
    Route("PIL.Image", "Image.load", _load_image),
    Route("PIL.Image", "Image.save", _save),
    Route("PIL.ImageFile", "ImageFile.load", _load_file),
    Route("PIL.WebPImagePlugin", "WebPImageFile.load", _load_file),
)
