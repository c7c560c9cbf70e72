"""An image file whose pixels come from the cache, or go there.

A file's main entry has what Pillow knows of it, and its first cached pixels: the decoded image, or
the result of a fixed resize. So most images take one lookup. Other pixels get entries of their own.
"""

import ast
import json
import marshal
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import PIL
from PIL import ImageFile, features
from xxhash import xxh3_64_digest

from prefetch.forking import cached_property
from prefetch.vision import formats
from prefetch.vision.cache import Cache, Origin
from prefetch.vision.cache.entry import Entry, Head
from prefetch.vision.context import note_off, note_on, timed, unpatched
from prefetch.vision.formats import jpeg
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import (
    Box,
    Flip,
    Operations,
    Pixels,
    Resize,
    Size,
    ToGray,
    ToRGB,
    cut,
    runner,
)
from prefetch.vision.read import pillow_state
from prefetch.vision.session import Session

_LIBRARIES = [str(features.version(name)) for name in ("libjpeg_turbo", "jpg", "webp")]
DECODERS = f"Pillow {PIL.__version__} {' '.join(_LIBRARIES)}, {jpeg.DECODER}"

_WHOLE = "1/1"  # the recipe of the image at its full scale


def main_key(version: str = " v3") -> str:
    """The cache's recipe for a file's main entry. The first format's has an empty `version`."""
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
        window = self.window and tuple(map(int, self.window))
        fields = marshal.dumps((*self[:-1], window), 4)
        return xxh3_64_digest(fields) + fields  # as `Image.open` reads these without the pixels

    @classmethod
    def unpack(cls, metadata: bytes) -> "Notes | None":
        fields = metadata[8:]
        return cls(*marshal.loads(fields)) if xxh3_64_digest(fields) == metadata[:8] else None

    @classmethod
    def to_open(cls, origin: Origin, head: Head) -> "Notes | None":
        notes = cls.unpack(head.metadata) if head.is_of(origin) else None
        return notes if notes and notes.opened else None

    @classmethod
    def from_first_version(cls, metadata: bytes) -> "Notes":
        format, mode, width, height, is_plain_jpeg, _, extras, recipe = json.loads(metadata)
        info = ast.literal_eval(extras)[0] if extras else {}
        text = {name: value for name, value in info.items() if isinstance(value, str)}
        loaded = pickle.dumps(({"_text": text} if format == "PNG" else {}, info))
        return cls((width, height), mode, is_plain_jpeg, b"", loaded, recipe)


class CachedImage(EncodedImage):
    """A plan's source that uses the cache. Its pixels are the same for a hit and for a miss.

    Attributes:
        notes: Those of its main entry. Their recipe is empty while there is none.
    """

    def __init__(self, origin: Origin, notes: Notes, session: Session) -> None:
        self.size, self.mode, self.notes = notes.size, notes.mode, notes
        self.is_draft = session.fidelity == "draft" and notes.is_plain_jpeg
        self._decoded, self.has_views = {}, False
        self._origin, self._cache, self._history = origin, cast(Cache, session.cache), session.files
        self._key = main_key()
        self._head: Head | Entry | None = None  # of the main entry, as it was found
        self._cached: dict[str, tuple[Box | None, np.ndarray]] = {}  # windows and pixels, by recipe
        self._is_counted = False

    @classmethod
    def without_pixels(cls, origin: Origin, head: Head, session: Session) -> "CachedImage | None":
        """The image of a main entry, if that is current and has Pillow's state."""
        if (notes := Notes.to_open(origin, head)) is None:
            return None
        image = cls(origin, notes, session)
        image._head = head
        return image

    @classmethod
    def find(cls, origin: Origin, session: Session) -> "CachedImage | None":
        cache = cast(Cache, session.cache)
        with timed("cache"):
            if (entry := cache.peek(origin, key := main_key())) is not None:
                notes = Notes.unpack(entry.metadata)
            elif (entry := cache.peek(origin, key := main_key(version=""))) is not None:
                notes = Notes.from_first_version(entry.metadata)
        if entry is None or notes is None:
            return None
        image = cls(origin, notes, session)
        image._key, image._head = key, entry
        image._cached[notes.recipe] = notes.window, entry.pixels
        return image

    @classmethod
    def from_file(cls, origin: Origin, session: Session) -> "CachedImage":
        """The image for a miss. Raises for a bad file, so formats other than JPEG decode now."""
        try:
            decoder = formats.check(origin.data)
        except formats.Unsupported as obstacle:
            note_off("decode", str(obstacle))
            with timed("decoding"):
                decoded = pillow_state.open_bytes(origin.data)
                notes = Notes(decoded.size, decoded.mode, False, b"", pillow_state.load(decoded))
                pillow_state.loads(notes.loaded)
                image = cls(origin, notes, session)
                image._by_pillow = _raw_pixels(decoded)
            return image
        notes = Notes(decoder.size, decoder.mode, True)
        image = cls(origin, notes, session)
        image._decoder = decoder
        return image

    @property
    def held_bytes(self) -> int:
        return self._origin.size + sum(pixels.nbytes for _, pixels in self._cached.values())

    @property
    def is_cached(self) -> bool:
        return bool(self.notes.recipe)

    def ensure_pixels(self) -> None:
        """Make sure of the pixels now, when Pillow would read the file, in case it changes later.

        A loader that has needed no file so far leaves it unread.
        """
        if self._history.needs_no_files or self.is_draft or self.notes.recipe != _WHOLE:
            self._history.leave_unread(self._origin)
        elif self._find(_WHOLE) is None:
            _ = self._data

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
        history, rest = self._history, operations[length:]
        history.observe(resize, self.size)
        scale, likely_scales, drafted = self.draft(operations)
        recipe = resize and f"{operations[: length - 1]} {resize.size} {resize.filter} 1/{scale}"
        if resize and recipe and (history.has_fixed_resize or self.notes.recipe != _WHOLE):
            window, pixels = self._find(recipe) or (None, None)
            if window and pixels is not None and (box := _part_of(window, resize.window)):
                self._count(hit=True)
                return cut(pixels, box), rest
        found = self._find(f"1/{scale}")
        self._count(hit=found is not None)
        window = None if resize is None else history.window_to_cache(resize, self.size)
        if resize and recipe and window and (found is None or history.is_confirmed):
            steps = (*drafted[: len(drafted) - len(rest) - 1], replace(resize, window=window))
            pixels = runner.apply(self.decode(scale, steps), steps)
            self._cached[recipe] = window, pixels
            history.once_confirmed(self._saver(recipe, scale))
            return cut(pixels, _part_of(window, resize.window)), rest
        if found is None:
            for each in sorted({scale, *likely_scales}, reverse=True):  # for later crops
                self._save_decoded(each)
        return self.decode(scale, drafted), drafted

    def decode(self, scale: int, operations: Operations = ()) -> Pixels:
        found = self._cached.get(f"1/{scale}")
        if found is None and self.notes.is_plain_jpeg:
            return super().decode(scale, operations)
        rows = self._by_pillow if found is None else found[1]
        return rows.reshape(-(-self.size[1] // scale), -1, len(self.mode)).transpose(2, 0, 1)

    @cached_property
    def _data(self) -> bytes:
        if self._head is not None:
            self._history.needs_no_files = False
            if self._origin.digest != self._head.digest:
                raise OSError(
                    f"{self._origin.name!r} was overwritten after its image was loaded, and the "
                    "cache lacks these pixels. Use cache=False for files that change meanwhile."
                )
        return self._origin.data

    @cached_property
    def _decoder(self) -> formats.Decoder:
        return formats.check(self._data)

    @cached_property
    def _by_pillow(self) -> np.ndarray:
        with timed("decoding"):
            return _raw_pixels(pillow_state.open_bytes(self._data))

    def _find(self, recipe: str) -> tuple[Box | None, np.ndarray] | None:
        head, is_main = self._head, recipe == self.notes.recipe
        if is_main and type(head) is Entry:
            self._cache.mark_used(head)
        elif self.notes.recipe and recipe not in self._cached:
            with timed("cache"):
                key = self._key if is_main else f"{self._key} {recipe}"
                entry = self._cache.load(self._origin, key)
            # Another process may have cached a newer file under that name meanwhile.
            if entry is not None and (head is None or entry.digest == head.digest):
                is_known = head is not None and entry.metadata == head.metadata
                notes = self.notes if is_known else Notes.unpack(entry.metadata)
                # The first version's further entries have no notes.
                self._cached[notes.recipe if notes else recipe] = (
                    notes and notes.window,
                    entry.pixels,
                )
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
        """The key to save under. The whole image serves any plan, so it gets the main one."""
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
        if self._history.needs_no_files is None:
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
    """`wanted`, relative to `window`. None unless it lies inside."""
    x, y, right, bottom = window
    if x <= wanted[0] and y <= wanted[1] and wanted[2] <= right and wanted[3] <= bottom:
        return wanted[0] - x, wanted[1] - y, wanted[2] - x, wanted[3] - y
    return None


def _raw_pixels(image: ImageFile.ImageFile) -> np.ndarray:
    with unpatched():
        return np.frombuffer(image.tobytes(), np.uint8)
