"""All the entries of one file for one reader, and the decoding of what they lack."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prefetch.forking import cached_property
from prefetch.vision import formats, kernels
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.notes import WHOLE, Notes, notes_of
from prefetch.vision.cache.origin import Origin
from prefetch.vision.cache.policy import CachePolicy, packed_size_of
from prefetch.vision.context import timed
from prefetch.vision.formats.jpeg import Jpeg, PackedJpeg
from prefetch.vision.plan import MODES, Box, Pixels, Size


class Decoding(NamedTuple):
    """How a reader decodes what the cache lacks, and the key of the main entry that it saves."""

    open: Callable[[bytes], formats.Decoder]
    main_key: str
    can_reduce: bool = False


class CachedFile:
    """A `formats.Decoder` that reads pixels from the cache where it can.

    Attributes:
        notes: Those of the main entry. Their recipe is empty while there is none.
        decoder: The file's own, once it has been needed.
        is_draft: Whether it may be decoded at a reduced scale.
        is_packed: Whether its pixels came from a packed entry, or went into one.
    """

    decoder: formats.Decoder | None = None
    is_packed = False

    def __init__(
        self,
        origin: Origin,
        decoding: Decoding,
        policy: CachePolicy,
        key: str,
        notes: Notes,
        main: Entry | None = None,
    ) -> None:
        self.origin, self.policy, self.notes = origin, policy, notes
        self.size, self.mode = notes.size, notes.mode
        self.can_reduce = decoding.can_reduce
        self.is_draft = self.can_reduce and policy.is_draft
        self._decoding, self._cache, self._key, self._main = decoding, policy.cache, key, main
        self._entries: dict[str, tuple[Entry, Notes] | None] = {}  # by recipe
        self._to_save: dict[int, bool] = {}  # by scale: False once that has been tried
        if main is not None:
            self._entries[notes.recipe] = main, notes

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

    def read_unless_served(self) -> None:
        """Read the file of a hit now, unless the cache is likely to do without it."""
        notes, is_covered = self.notes, self.policy.cache_coverage == "full"
        is_enough = is_covered or (notes.recipe == WHOLE and not self.is_draft)
        is_usable = not notes.packed or callable(kernels.find("packed jpeg"))
        if self.origin.is_open or not (is_enough and is_usable):
            with timed("reading"):
                _ = self.origin.data

    def find(self, recipe: str) -> tuple[Entry, Notes] | None:
        if recipe not in self._entries and self._main is not None:
            with timed("cache"):
                entry = self._cache.find(self.origin, f"{self._key} {recipe}")
            # Another process may have cached a newer file under that name meanwhile.
            if entry is not None and entry.digest == self._main.digest:
                # The first release's further entries have no notes.
                self._entries[recipe] = entry, notes_of(entry) or Notes(*self.notes[:3])
        return self._entries.setdefault(recipe)

    def keep(self, scale: int) -> None:
        """Have `decode` store the image at this scale, if the cache lacks it."""
        self._to_save.setdefault(scale, True)

    def decode(self, box: Box, scale: int) -> tuple[Pixels, Box]:
        result, size = None, (-(-self.size[0] // scale), -(-self.size[1] // scale))
        if (found := self.find(f"1/{scale}")) is not None:
            entry, notes = found
            if not notes.packed:
                if (pixels := self._read_rows(entry, size, box)) is not None:
                    return pixels, (0, box[1], size[0], box[3])
            elif (pixels := self._unpack(entry, notes.packed, size, box)) is not None:
                return pixels, box
        with timed("decoding"):
            if self._to_save.get(scale):
                self._to_save[scale] = False
                result = self._decode_and_save(box, scale, size)
            return result or self._own_decoder().decode(box, scale)

    def save(self, array: np.ndarray, recipe: str, window: Box | None, packed: bytes = b"") -> None:
        """Store an entry."""
        key = self._key_for(recipe)
        is_main = key == self._decoding.main_key
        notes = self.notes if is_main else Notes(*self.notes[:3])
        notes = notes._replace(recipe=recipe, window=window, packed=packed)
        if is_main:
            self.notes, self._key = notes, key
        self._cache.save(self.origin, key, array, notes.pack())

    def _key_for(self, recipe: str) -> str:
        """The key to save under. The whole image serves any plan, so it gets the main one."""
        if (recipe == WHOLE and not self.is_draft) or self.notes.recipe in ("", recipe):
            return self._decoding.main_key
        return f"{self._key} {recipe}"

    def _read_rows(self, entry: Entry, size: Size, box: Box) -> Pixels | None:
        # Plans trust an image's size. The other modes go to Pillow, which counts the bytes itself.
        expected = np.uint8, size[0] * size[1] * len(self.mode)
        if self.mode in MODES and (entry.dtype, entry.nbytes) != expected:
            return None
        row = entry.nbytes // size[1]
        rows = self._cache.read(entry, box[1] * row, box[3] * row)
        return None if rows is None else as_pixels(rows, size[1], self.mode)

    def _unpack(self, entry: Entry, header: bytes, size: Size, box: Box) -> Pixels | None:
        if entry.shape != [entry.nbytes]:  # A body is a row of bytes.
            return None
        packed = PackedJpeg.open(header, entry.nbytes)
        if packed is None or (packed.size, packed.mode) != (size, self.mode):
            return None
        start, stop = packed.span(box)
        if (body := self._cache.read(entry, start, stop)) is None:
            return None
        self.is_packed = True
        with timed("decoding"):
            return packed.decode(body.data[start:stop], box)

    def _decode_and_save(self, box: Box, scale: int, size: Size) -> tuple[Pixels, Box] | None:
        """Store the image, packed or raw, and return what that has decoded. None without room."""
        recipe, nbytes = f"1/{scale}", size[0] * size[1] * len(self.mode)
        key, decoder = self._key_for(recipe), self._own_decoder()
        if scale == 1 and type(decoder) is Jpeg and self.policy.prefers_packed(nbytes, self.origin):
            if decoder.can_pack:
                if not self._cache.has_room(self.origin, key, packed_size_of(self.origin)):
                    return None
                if (packing := decoder.pack(box)) is not None:
                    self.is_packed = True
                    self.save(packing.body, recipe, None, packing.header)
                    return packing.pixels, box
            elif kernels.find("jpeg") == kernels.COMPILING:
                return None  # Raw pixels would use up the room meanwhile.
        if not self._cache.has_room(self.origin, key, nbytes):
            return None
        pixels, valid = decoder.decode((0, 0, *size), scale)
        self.save(pixels.transpose(1, 2, 0), recipe, None)
        return pixels, valid

    def _own_decoder(self) -> formats.Decoder:
        if self.decoder is None:
            self.decoder = self._decoding.open(self.data)
        return self.decoder


def as_pixels(rows: np.ndarray, height: int, mode: str) -> Pixels:
    """A view of what Pillow's `tobytes` gives. A mode that plans lack gets one channel of bytes."""
    return rows.reshape(height, -1, len(mode) if mode in MODES else 1).transpose(2, 0, 1)
