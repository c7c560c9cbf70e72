"""An image file whose pixels come from the cache, or go there.

A file's main entry has what Pillow knows of it, and its first cached pixels: the decoded image, or
the result of a fixed resize. So most images take one lookup. Other pixels get entries of their own.
"""

import ast
import json
import math
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
import PIL
from PIL import ImageFile, features
from xxhash import xxh3_64_digest

from prefetch.vision.cache import Cache, EncodedFile, Origin
from prefetch.vision.cache.entry import Entry
from prefetch.vision.plan import Box, Flip, Pixels, Resize, Size, ToGray, ToRGB, cut
from prefetch.vision.read import jpeg, pillow_state
from prefetch.vision.read.encoded import EncodedImage, Operations
from prefetch.vision.read.history import History
from prefetch.vision.run import runner
from prefetch.vision.session import note_off, note_on, timed, using

_LIBRARIES = [str(features.version(name)) for name in ("libjpeg_turbo", "jpg", "webp")]
DECODERS = f"Pillow {PIL.__version__} {' '.join(_LIBRARIES)}, {jpeg.DECODER}"

_WHOLE = "1/1"  # the recipe of the image at its full scale
_MAX_GROWTH = 4  # of a resize's result over the decoded image, for it to be cached instead


def main_key(version: str = " v2") -> str:
    return f"{DECODERS}, truncated {bool(ImageFile.LOAD_TRUNCATED_IMAGES)}{version}"


class Notes(NamedTuple):
    """An entry's metadata.

    Attributes:
        is_plain_jpeg: `jpeg.check` has passed the file. Otherwise Pillow has decoded it before.
        opened, loaded: From `pillow_state`.
        recipe: Names the pixels. Those of a scale, such as "1/2", lie as the decoder gave them.
        window: The part of a resize's result that the pixels are. Those lie channel by channel.
    """

    size: Size
    mode: str
    is_plain_jpeg: bool
    opened: bytes = b""
    loaded: bytes = b""
    recipe: str = ""
    window: Box | None = None

    def pack(self) -> bytes:
        fields = pickle.dumps(tuple(self), 4)
        return xxh3_64_digest(fields) + fields  # as `Image.open` reads these without the pixels

    @classmethod
    def unpack(cls, metadata: bytes) -> "Notes | None":
        fields = metadata[8:]
        return cls(*pillow_state.loads(fields)) if xxh3_64_digest(fields) == metadata[:8] else None

    @classmethod
    def from_first_version(cls, metadata: bytes) -> "Notes":
        format, mode, width, height, is_plain_jpeg, _, extras, recipe = json.loads(metadata)
        info = ast.literal_eval(extras)[0] if extras else {}
        text = {name: value for name, value in info.items() if isinstance(value, str)}
        loaded = pickle.dumps(({"_text": text} if format == "PNG" else {}, info))
        return cls((width, height), mode, is_plain_jpeg, b"", loaded, recipe)


def reopen(cache: Cache, file: IO[bytes], filename: str | bytes) -> ImageFile.ImageFile | None:
    """What `PIL.Image.open` would return, if the cache knows that."""
    try:
        origin = EncodedFile(file.name, file.fileno())
        metadata = origin.version and cache.peek_metadata(origin, main_key())
        notes = Notes.unpack(metadata) if metadata else None
        return pillow_state.reopen(notes.opened, file, filename) if notes and notes.opened else None
    except (OSError, pickle.UnpicklingError):
        return None


class CachedImage(EncodedImage):
    """A plan's source. Its pixels never depend on what the cache holds."""

    def __init__(
        self, origin: Origin, notes: Notes, cache: Cache, history: History, *, is_draft: bool
    ) -> None:
        self.size, self.mode, self.notes = notes.size, notes.mode, notes
        self.is_draft, self._decoded = is_draft and notes.is_plain_jpeg, {}
        self._origin, self._cache, self._history = origin, cache, history
        self._key = main_key()
        self._main: Entry | None = None  # as it was found
        self._cached: dict[str, tuple[Box | None, np.ndarray]] = {}  # windows and pixels, by recipe
        self._is_counted = False

    @classmethod
    def find(
        cls, origin: Origin, cache: Cache, history: History, *, is_draft: bool
    ) -> "CachedImage | None":
        with timed("cache"):
            if (entry := cache.peek(origin, key := main_key())) is not None:
                notes = Notes.unpack(entry.metadata)
            elif (entry := cache.peek(origin, key := main_key(version=""))) is not None:
                notes = Notes.from_first_version(entry.metadata)
        if entry is None or notes is None:
            return None
        image = cls(origin, notes, cache, history, is_draft=is_draft)
        image._key, image._main = key, entry
        image._cached[notes.recipe] = notes.window, entry.pixels
        if notes.recipe != _WHOLE or image.is_draft:
            history.leave_unread(origin)
        elif isinstance(origin, EncodedFile):
            origin.close()
        return image

    @classmethod
    def from_file(
        cls, origin: Origin, cache: Cache, history: History, *, is_draft: bool
    ) -> "CachedImage":
        """Raises unless the file is known to decode. Only decoding tells that of most formats."""
        try:
            frame = jpeg.check(origin.data)
        except jpeg.Unsupported as obstacle:
            note_off("decode", str(obstacle))
            with timed("decoding"):
                decoded = pillow_state.open_bytes(origin.data)
                notes = Notes(decoded.size, decoded.mode, False, b"", pillow_state.load(decoded))
                pillow_state.loads(notes.loaded)
                image = cls(origin, notes, cache, history, is_draft=False)
                image._by_pillow = _raw_pixels(decoded)
            return image
        notes = Notes((frame.width, frame.height), frame.mode, True)
        image = cls(origin, notes, cache, history, is_draft=is_draft)
        image._frame = frame
        return image

    def raw(self) -> np.ndarray:
        """The whole image, as Pillow's `tobytes` gives it. For the modes that plans lack."""
        if (found := self._find(_WHOLE)) is not None:
            self._count(hit=True)
            return found[1]
        self._count(hit=False)
        self._save(_WHOLE, None, self._by_pillow)
        return self._by_pillow

    def start(self, operations: Operations) -> tuple[Pixels, Operations]:
        length, resize = _leading_resize(operations)
        self._history.observe(resize, self.size)
        scale, likely_scales, drafted = self.draft(operations)
        recipe, decoded = "", f"1/{scale}"
        if resize is not None and decoded not in self._cached:
            recipe = f"{operations[: length - 1]} {resize.size} {resize.filter} {decoded}"
            window, pixels = self._find(recipe) or (None, None)
            if window and pixels is not None and (box := _part_of(window, resize.window)):
                self._count(hit=True)
                return cut(pixels, box), operations[length:]
        if (found := self._find(decoded)) is not None:
            self._count(hit=True)
            return self._channels_first(found[1], scale), drafted
        self._count(hit=False)
        if resize is not None and self._history.has_fixed_resize:
            window = resize.window if self._history.is_centred else (0, 0, *resize.size)
            area = (window[2] - window[0]) * (window[3] - window[1])
            if area <= _MAX_GROWTH * math.prod(self.size):
                before = drafted[: len(drafted) - len(operations) + length - 1]
                steps = (*before, resize._replace(window=window))
                pixels = runner.apply(self.decode(scale, steps), steps)
                self._cached[recipe] = window, pixels
                self._history.once_confirmed(self._saver(recipe, scale))
                return cut(pixels, _part_of(window, resize.window) or window), operations[length:]
        for each in sorted({scale, *likely_scales}, reverse=True):  # later crops would miss those
            self._save_decoded(each)
        return self.decode(scale, drafted), drafted

    def decode(self, scale: int, operations: Operations = ()) -> Pixels:
        if self.notes.is_plain_jpeg:
            return super().decode(scale, operations)
        return self._channels_first(self._by_pillow, 1)

    @cached_property
    def _data(self) -> bytes:  # type: ignore[override]
        if self._main is not None:
            self._history.needs_no_files = False
            if self._origin.digest != self._main.digest:
                raise OSError(
                    f"{self._origin.name!r} was overwritten after its image was loaded, and the "
                    "cache has only a resized copy. Replace files by renaming, or use cache=False."
                )
        return self._origin.data

    @cached_property
    def _frame(self) -> jpeg.Frame:  # type: ignore[override]
        return jpeg.check(self._data)

    @cached_property
    def _by_pillow(self) -> np.ndarray:
        with timed("decoding"):
            return _raw_pixels(pillow_state.open_bytes(self._data))

    def _channels_first(self, pixels: np.ndarray, scale: int) -> Pixels:
        return pixels.reshape(-(-self.size[1] // scale), -1, len(self.mode)).transpose(2, 0, 1)

    def _find(self, recipe: str) -> tuple[Box | None, np.ndarray] | None:
        if self._main is not None and recipe == self.notes.recipe:
            self._cache.mark_used(self._main)
        elif self.notes.recipe and recipe not in self._cached:
            with timed("cache"):
                entry = self._cache.load(self._origin, f"{self._key} {recipe}")
            if entry is not None:
                notes = Notes.unpack(entry.metadata)
                self._cached[recipe] = notes and notes.window, entry.pixels
        return self._cached.get(recipe)

    def _saver(self, recipe: str, scale: int) -> Callable[[], None]:
        was_centred, (window, pixels) = self._history.is_centred, self._cached[recipe]

        def save() -> None:
            if self._history.has_fixed_resize and self._history.is_centred == was_centred:
                self._save(recipe, window, pixels)
            else:
                self._save_decoded(scale)

        return save

    def _save_decoded(self, scale: int) -> None:
        recipe = f"1/{scale}"
        key, nbytes = self._key_for(recipe), self.nbytes // scale**2
        if self._find(recipe) is None and self._cache.has_room(self._origin, key, nbytes):
            pixels = self.decode(scale).transpose(1, 2, 0)
            self._save(recipe, None, pixels[..., 0] if self.mode == "L" else pixels)

    def _key_for(self, recipe: str) -> str:
        """The whole image serves every plan, so it takes the main entry's place."""
        is_main = recipe == _WHOLE and not self.is_draft
        is_main = is_main or self.notes.recipe in ("", recipe)
        return main_key() if is_main else f"{self._key} {recipe}"

    def _save(self, recipe: str, window: Box | None, pixels: np.ndarray) -> None:
        key, notes = self._key_for(recipe), self.notes._replace(recipe=recipe, window=window)
        with timed("cache"):
            if key != main_key():
                notes = notes._replace(opened=b"", loaded=b"")
            else:
                if self._origin.changed and not notes.opened:
                    opened = pillow_state.opened_state(pillow_state.open_bytes(self._data))
                    notes = notes._replace(opened=opened)
                self.notes, self._key = notes, key
            self._cache.save(self._origin, key, pixels, notes.pack())
        self._cached[recipe] = window, pixels
        self._served_without_the_file()

    def _count(self, *, hit: bool) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._cache.record(hit=hit)
            if hit:
                note_on("decode", "from the cache")
                self._served_without_the_file()

    def _served_without_the_file(self) -> None:
        if self._history.needs_no_files is None and (self.notes.recipe != _WHOLE or self.is_draft):
            self._history.needs_no_files = True


def _leading_resize(operations: Operations) -> tuple[int, Resize | None]:
    """A resize of the whole image that nothing random comes before, and how many steps it ends."""
    for length, operation in enumerate(operations, 1):
        if type(operation) is Resize and operation.box is None:
            return length, operation
        if type(operation) not in (Flip, ToRGB, ToGray):
            break
    return 0, None


def _part_of(window: Box, wanted: Box) -> Any:
    """`wanted`, counted from the corner of `window`. None unless it lies inside."""
    x, y, right, bottom = window
    if x <= wanted[0] and y <= wanted[1] and wanted[2] <= right and wanted[3] <= bottom:
        return wanted[0] - x, wanted[1] - y, wanted[2] - x, wanted[3] - y
    return None


def _raw_pixels(image: ImageFile.ImageFile) -> np.ndarray:
    with using(None):
        return np.frombuffer(image.tobytes(), np.uint8)
