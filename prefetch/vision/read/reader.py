"""The one function through which every library's images are read, decoded and cached."""

import io
import os
from contextlib import suppress
from typing import IO, Protocol, TypeVar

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
        is_quicker: Whether it may beat the library's own call even without a cache.
    """

    recipe: str
    is_quicker: bool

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
            origin = _origin_of(file, files, policy is not None or reader.is_quicker)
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


def _origin_of(file: File, files: FileAccess, is_wanted: bool) -> Origin | None:
    """What to decode. Unless it `is_wanted`, a path is left to the library if storage is quick."""
    if type(file) is io.BufferedReader and not vars(file):
        raw = file.raw
        if type(raw) is UnopenedFile and not file.closed:
            return raw.origin if raw.opened is None else EncodedFile(raw.name, raw.opened)
        if type(raw) is io.FileIO and vars(raw).keys() == {"name"}:
            if files.policy is not None and isinstance(raw.name, FilePath):
                with suppress(OSError):  # It is no regular file.
                    return EncodedFile(raw.name, raw)
            file.seek(0)
            return Encoded(file.read())
    if type(file) is io.BytesIO and not vars(file):
        return Encoded(file.getvalue())
    if isinstance(file, memoryview):
        return Encoded(file.tobytes()) if is_wanted else None
    if isinstance(file, str | bytes | os.PathLike):
        with suppress(ValueError):  # a null in the path
            return files.ahead.take(file) or (EncodedFile(file) if is_wanted else None)
        return None
    # Any other stream may show something else than its name or its `readall` does.
    file.seek(0)
    return Encoded(b"".join(iter(lambda: file.read(_PILLOWS_READ), b"")))
