"""The one function through which every library's images are read, decoded and cached."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Generic, Protocol, TypeVar

import numpy as np

from prefetch.vision.cache import Encoded, EncodedFile, Origin
from prefetch.vision.cache.entry import Entry
from prefetch.vision.cache.origin import FilePath
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.cache.unopened import UnopenedFile
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.read.access import FileAccess

Result = TypeVar("Result")
Made = TypeVar("Made", covariant=True)
File = FilePath | memoryview | IO[bytes]

_PILLOWS_READ = 1 << 16  # bytes at a time


class Reader(Protocol[Made]):
    """One call of a library's decoder. A method that returns None leaves the file to the next.

    Attributes:
        recipe: Names all that the result depends on besides the file: library, version, options.
    """

    recipe: str

    def restore(self, origin: Origin, entry: Entry, policy: CachePolicy) -> Made | None:
        """The result, from the file's entry."""

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Made | None:
        """The result, from the file. With a policy, it goes into the cache."""


def read(file: File, reader: Reader[Result]) -> Result | None:
    """A file's image. None means that the library's own call must decode it, or raise its error."""
    files = current().files
    policy, entry = files.policy, None
    try:
        with timed("reading"):
            origin = _origin_of(file, files)
        if origin is None:
            return None
        if policy is None or origin.size in files.encoded_sizes:
            return reader.decode(origin, None)
        if origin.changed:
            policy.file_recipes.add(reader.recipe)
        if origin.found is not None and origin.found[0] == reader.recipe:
            entry = origin.found[1]
        else:
            with timed("cache"):
                origin = policy.cache.identify(origin, reader.recipe)
                entry = policy.cache.find(origin, reader.recipe)
        result = None if entry is None else reader.restore(origin, entry, policy)
        return reader.decode(origin, policy) if result is None else result
    except OSError:
        note_off("decode", "a missing or damaged file")
        return None


def _origin_of(file: File, files: FileAccess) -> Origin | None:
    """What to decode. None where neither the cache nor reading ahead has anything to add."""
    has_cache = files.policy is not None
    if type(file) is io.BufferedReader and not vars(file):
        raw = file.raw
        if type(raw) is UnopenedFile and not file.closed:
            return raw.origin if raw.opened is None else EncodedFile(raw.name, raw.opened)
        if type(raw) is io.FileIO and vars(raw).keys() == {"name"}:
            if has_cache and isinstance(raw.name, FilePath):
                with suppress(OSError):  # It is no regular file.
                    return EncodedFile(raw.name, raw)
            file.seek(0)
            return Encoded(file.read())
    if type(file) is io.BytesIO and not vars(file):
        return Encoded(file.getvalue())
    if isinstance(file, memoryview):
        return Encoded(file.tobytes()) if has_cache else None
    if isinstance(file, str | bytes | os.PathLike):
        with suppress(ValueError):  # a null in the path
            return files.ahead.take(file) or (EncodedFile(file) if has_cache else None)
        return None
    # Any other stream may show something else than its name or its `readall` does.
    file.seek(0)
    return Encoded(b"".join(iter(lambda: file.read(_PILLOWS_READ), b"")))


class ArrayReader(Generic[Result]):
    """A `Reader` for a library that decodes whole images to NumPy arrays.

    `decode` gets a file's bytes, and returns the library's result, or None for a bad file.
    """

    def __init__(self, recipe: str, decode: Callable[[bytes], Result | None]) -> None:
        self.recipe, self._decode = recipe, decode

    def restore(self, origin: Origin, entry: Entry, policy: CachePolicy) -> Result | None:
        if (array := policy.cache.read(entry)) is None:
            return None
        policy.record(hit=True)
        return self.from_array(array, entry.metadata)

    def decode(self, origin: Origin, policy: CachePolicy | None) -> Result | None:
        with timed("reading"):
            data = origin.data
        result = call_library(self._decode, data)
        if policy is not None:
            policy.record(hit=False)
            if result is not None:
                policy.cache.save(origin, self.recipe, *self.to_array(result))
        return result

    def to_array(self, result: Result) -> tuple[np.ndarray, bytes]:
        """What to store: an array and metadata."""
        return np.asarray(result), b""

    def from_array(self, array: np.ndarray, metadata: bytes) -> Result:
        return array  # type: ignore[return-value]


def call_library(decode: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Run a library's own decoder, and report on that."""
    note_off("decode", "OpenCV and torchvision.io decode whole images, with their own decoders")
    with timed("decoding"):
        return decode(*args, **kwargs)
