"""All the entries of one file that Pillow has opened, and the decoding of what they lack."""

from contextlib import suppress

import numpy as np
from PIL.ImageFile import ImageFile

from prefetch.forking import cached_property
from prefetch.vision import formats
from prefetch.vision.cache import pillow_state
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.notes import KEY_VERSION, Notes, notes_of
from prefetch.vision.cache.origin import Origin
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import timed, unpatched
from prefetch.vision.plan import MODES, Box, Pixels


class CachedFile:
    """A `formats.Decoder` that reads pixels from the cache where it can.

    Attributes:
        notes: Those of the main entry. Their recipe is empty while there is none.
        decoder: The file's own, once it has been needed.
    """

    decoder: formats.Decoder | None = None

    def __init__(
        self,
        origin: Origin,
        kind: type[ImageFile],
        policy: CachePolicy,
        key: str,
        notes: Notes,
        main: Entry | None = None,
    ) -> None:
        self.origin, self.policy, self.notes = origin, policy, notes
        self.size, self.mode = notes.size, notes.mode
        self.can_reduce = notes.is_checked and kind.format in ("JPEG", "MPO")
        self._kind, self._cache, self._key, self._main = kind, policy.cache, key, main
        self._entries: dict[str, tuple[Entry, Box | None] | None] = {}  # and windows, by recipe
        self._decoded: dict[int, Pixels] = {}  # whole, by scale
        if main is not None:
            self._entries[notes.recipe] = main, notes.window

    @cached_property
    def data(self) -> bytes:
        if self._main is not None:
            self.policy.cache_coverage = "partial"
            if self.origin.digest != self._main.digest:
                raise OSError(
                    f"{self.origin.name!r} was overwritten after its image was loaded, and the "
                    "cache lacks these pixels. Use cache=False for files that change meanwhile."
                )
        return self.origin.data

    def find(self, recipe: str) -> tuple[Entry, Box | None] | None:
        """The entry with these pixels, and its window."""
        if recipe not in self._entries and self.notes.recipe:
            with timed("cache"):
                entry = self._cache.find(self.origin, f"{self._key} {recipe}")
            # Another process may have cached a newer file under that name meanwhile.
            if entry is not None and (self._main is None or entry.digest == self._main.digest):
                notes = notes_of(entry)  # The first release's further entries have none.
                self._entries[recipe] = entry, notes and notes.window
        return self._entries.setdefault(recipe)

    def has(self, scale: int) -> bool:
        return scale in self._decoded or self.find(f"1/{scale}") is not None

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        width, height = -(-self.size[0] // scale), -(-self.size[1] // scale)
        if scale not in self._decoded and (found := self.find(f"1/{scale}")):
            row = found[0].nbytes // height
            if (rows := self._cache.read(found[0], box[1] * row, box[3] * row)) is not None:
                return _as_pixels(rows, height, self.mode), (0, box[1], width, box[3])
            self._entries[f"1/{scale}"] = None
            self.save_decoded(scale)
        if scale in self._decoded:
            return self._decoded[scale], (0, 0, width, height)
        return self._own_decoder().decode(box, scale)

    def save_decoded(self, scale: int, *, is_main: bool = False) -> None:
        """Decode the whole image at a scale and store it, unless that is done or has no room."""
        width, height = -(-self.size[0] // scale), -(-self.size[1] // scale)
        recipe = f"1/{scale}"
        key, nbytes = self._key_for(recipe, is_main), width * height * len(self.mode)
        if not self.has(scale) and self._cache.has_room(self.origin, key, nbytes):
            with timed("decoding"):
                pixels, _ = self._own_decoder().decode((0, 0, width, height), scale)
            self._decoded[scale] = pixels
            self.save(recipe, None, pixels.transpose(1, 2, 0), is_main=is_main)

    def save(
        self, recipe: str, window: Box | None, array: np.ndarray, *, is_main: bool = False
    ) -> None:
        """Store an entry. With `is_main`, it takes the place of the main one."""
        key, notes = self._key_for(recipe, is_main), self.notes
        if key.endswith(KEY_VERSION):
            self.notes = notes = notes._replace(recipe=recipe, window=window)
            self._key = key
        else:
            notes = Notes(*notes[:3], recipe=recipe, window=window)
        self._cache.save(self.origin, key, array, notes.pack())

    def _key_for(self, recipe: str, is_main: bool) -> str:
        if is_main or self.notes.recipe in ("", recipe):
            return self._key.removesuffix(KEY_VERSION) + KEY_VERSION
        return f"{self._key} {recipe}"

    def _own_decoder(self) -> formats.Decoder:
        if self.decoder is None and self.notes.is_checked:
            with suppress(formats.Unsupported):
                self.decoder = formats.check(self.data)
        if self.decoder is None:
            self.decoder = PillowDecoder(pillow_state.open_bytes(self._kind, self.data), self.data)
        return self.decoder


class PillowDecoder:
    """A `formats.Decoder` for an image from `open_bytes`, of a file that has decoded before."""

    can_reduce = False

    def __init__(self, image: ImageFile, data: bytes) -> None:
        self.data, self.size, self.mode = data, image.size, image.mode
        with unpatched():
            rows = np.frombuffer(image.tobytes(), np.uint8)
        self._pixels = _as_pixels(rows, image.height, image.mode)

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        return self._pixels, (0, 0, *self.size)


def _as_pixels(rows: np.ndarray, height: int, mode: str) -> Pixels:
    """A view of what Pillow's `tobytes` gives. A mode that plans lack gets one channel of bytes."""
    return rows.reshape(height, -1, len(mode) if mode in MODES else 1).transpose(2, 0, 1)
