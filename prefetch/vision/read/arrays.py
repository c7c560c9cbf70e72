"""The readers of libraries that return arrays or tensors, such as OpenCV and torchvision.io.

Libraries differ in EXIF rotation, gray, alpha and much else, and so do their builds. So none of
that is assumed. The library decodes a miniature of each file, and our decoder takes the file only
if the result is just an `Arrangement` of our pixels.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from prefetch.vision import formats, kernels
from prefetch.vision.cache import Origin
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.file import CachedFile, Decoding
from prefetch.vision.cache.notes import Notes, notes_of
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.context import note_off, timed, using
from prefetch.vision.formats import jpeg
from prefetch.vision.plan import CONVERSIONS, FLIPS, Flip, Operations, Pixels, runner
from prefetch.vision.report import Report

Result = TypeVar("Result")

_MAX_PIXELS, _MAX_SIDE = 1 << 26, 1 << 16  # A library may have limits of its own beyond these.
_MAX_ARRAY_METADATA = 4  # bytes. An entry with more has `Notes`.
_UNTURNED = Flip(False, False, False)


class ArrayReader(Generic[Result]):
    """A `Reader` that leaves the decoding to the library, and caches its arrays.

    `decode` gets a file's bytes, and returns the library's result, or None for a bad file.
    """

    is_quicker = False

    def __init__(self, recipe: str, decode: Callable[[bytes], Result | None]) -> None:
        self.recipe, self.by_library = recipe, decode

    def restore(self, origin: Origin, entry: Entry, policy: CachePolicy) -> Result | None:
        if (array := policy.cache.read(entry)) is None:
            return None
        policy.record(hit=True)
        return self.from_array(array, entry.metadata)

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Result | None:
        with timed("reading"):
            data = origin.data
        with timed("decoding"):
            result = self.by_library(data)
        if policy is not None:
            policy.record(hit=False)
            if result is not None and self.is_worth_saving(result, origin, policy):
                policy.cache.save(origin, self.recipe, *self.to_array(result))
        return result

    def is_worth_saving(self, result: Any, origin: Origin, policy: CachePolicy) -> bool:
        return True

    def to_array(self, result: Result) -> tuple[np.ndarray, bytes]:
        """What to store: an array and metadata."""
        return np.asarray(result), b""

    def from_array(self, array: np.ndarray, metadata: bytes) -> Result:
        return array  # type: ignore[return-value]


class Arrangement(NamedTuple):
    """How a library's image follows from our decoder's pixels. Cache entries hold this."""

    is_converted: bool  # to RGB, from gray or RGBA
    flip: Flip

    def operations(self, mode: str) -> Operations:
        flips = () if self.flip == _UNTURNED else (self.flip,)
        return (*CONVERSIONS[mode, "RGB"], *flips) if self.is_converted else flips

    def undo(self, pixels: Pixels, mode: str) -> Pixels:
        """Our pixels from the library's. An alpha that it has dropped is junk."""
        x, y, swap = self.flip.x, self.flip.y, self.flip.swap
        pixels = (Flip(y, x, swap) if swap else self.flip).move(pixels)
        return pixels[[0, 1, 2, 0][: len(mode)]] if self.is_converted else pixels

    def pack(self) -> bytes:
        return bytes((self.is_converted, self.flip.x, self.flip.y, self.flip.swap))

    @classmethod
    def unpack(cls, data: bytes) -> "Arrangement":
        return cls(bool(data[0]), Flip(*map(bool, data[1:])))


class ImageReader(ArrayReader[Result]):
    """Gives the files that it can to our decoders, and to the packed cache.

    A subclass says how its library lays an image out. Readers of one recipe are equal.
    """

    is_quicker = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageReader) and other.recipe == self.recipe

    def __hash__(self) -> int:
        return hash(self.recipe)

    def pixels_in(self, result: Result) -> Pixels | None:
        """Its channels in our order. None unless it has 8 bits and the strides of our results."""
        raise NotImplementedError

    def from_decoder(self, decoder: formats.Decoder, operations: Operations) -> Result:
        raise NotImplementedError

    def from_cache(self, file: CachedFile, operations: Operations) -> Result:
        raise NotImplementedError

    def restore(self, origin: Origin, entry: Entry, policy: CachePolicy) -> Result | None:
        if len(entry.metadata) <= _MAX_ARRAY_METADATA or (notes := notes_of(entry)) is None:
            return super().restore(origin, entry, policy)
        return self._from_notes(origin, policy, notes, entry)

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Result | None:
        with timed("reading"):
            data = origin.data
        try:
            with timed("decoding"):
                decoder, arrangement = self._check(data)
        except formats.Unsupported as obstacle:
            note_off("decode", str(obstacle))
            return super().decode(origin, policy)
        if policy is None:
            return self.from_decoder(decoder, arrangement.operations(decoder.mode))
        notes = Notes(decoder.size, decoder.mode, True, loaded=arrangement.pack())
        return self._from_notes(origin, policy, notes, None, decoder)

    def is_worth_saving(self, result: Any, origin: Origin, policy: CachePolicy) -> bool:
        """Not if raw pixels would use up the room of packed entries, while the kernel compiles."""
        is_early = (
            origin.data.startswith(jpeg.SIGNATURE) and kernels.find("jpeg") == kernels.COMPILING
        )
        return not (is_early and policy.prefers_packed(result.nbytes, origin))

    def _from_notes(
        self,
        origin: Origin,
        policy: CachePolicy,
        notes: Notes,
        entry: Entry | None,
        decoder: formats.Decoder | None = None,
    ) -> Result:
        arrangement = Arrangement.unpack(notes.loaded)

        def open_decoder(data: bytes) -> formats.Decoder:
            with suppress(formats.Unsupported):  # The kernel may not be ready in this process.
                return self._check(data)[0]
            pixels = self._fall_back(data, arrangement, notes.mode)
            return formats.Decoded(data, pixels, notes.size, notes.mode)

        file = CachedFile(
            origin, Decoding(open_decoder, self.recipe), policy, self.recipe, notes, entry
        )
        file.decoder = decoder
        return self.from_cache(file, arrangement.operations(notes.mode))

    def _check(self, data: bytes) -> tuple[formats.Decoder, Arrangement]:
        """Raises `Unsupported` unless our decoder is sure to give the library's pixels."""

        def fall_back() -> Pixels:
            return self._fall_back(data, arrangement, mode)

        decoder = formats.check(data, fall_back)
        (width, height), mode = decoder.size, decoder.mode
        if width * height > _MAX_PIXELS or max(width, height) > _MAX_SIDE:
            raise formats.Unsupported("the library decodes a file of this size")
        kind: Any = type(decoder)
        found: list[Any] = [_arrangement_of(self, kind, each) for each in decoder.miniatures()]
        if None in found:
            raise formats.Unsupported("the library makes other pixels of such a file")
        arrangement: Arrangement = found[0]
        return decoder, arrangement

    def _fall_back(self, data: bytes, arrangement: Arrangement, mode: str) -> Pixels:
        with using(None, Report()):
            result = self.by_library(data)
        if result is None or (pixels := self.pixels_in(result)) is None:
            raise OSError("the library cannot decode this file")
        return arrangement.undo(pixels, mode)


@functools.lru_cache(maxsize=64)
def _arrangement_of(
    reader: ImageReader[Any], kind: Callable[[bytes], formats.Decoder], miniature: bytes
) -> Arrangement | None:
    with using(None, Report()), suppress(Exception):  # The real call meets any error again.
        decoder = kind(miniature)
        ours, _ = decoder.decode((0, 0, *decoder.size), 1)
        if (theirs := reader.pixels_in(reader.by_library(miniature))) is None:
            return None
        for flip in (_UNTURNED, *FLIPS.values()):
            arrangement = Arrangement(len(theirs) != len(ours), flip)
            if np.array_equal(runner.apply(ours, arrangement.operations(decoder.mode)), theirs):
                return arrangement
    return None
