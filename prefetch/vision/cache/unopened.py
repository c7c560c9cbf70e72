"""A file object that opens its file at first use, which a cache hit never makes."""

import io
import os
from typing import Any

from PIL import ImageFile

from prefetch.vision.cache.cache import Cache
from prefetch.vision.cache.notes import MAIN_KEYS, Notes, notes_of
from prefetch.vision.cache.origin import EncodedFile, name_of


class UnopenedFile(io.RawIOBase):
    """The raw file under what `open(path, "rb")` returns.

    Pillow rewinds a file and reads its first bytes to pick a plugin. Those come from the cache.

    Attributes:
        is_header_known: Whether an image relies on what `notes` say of the file.
    """

    mode = "rb"
    is_header_known = False
    opened: io.FileIO | None = None
    readable = seekable = True.__bool__  # A buffer asks at each seek, and this is no Python call.

    def __init__(self, name: str | bytes, origin: EncodedFile, notes: Notes) -> None:
        self.name, self.origin, self.notes = name, origin, notes
        self._position, self._is_rewound = 0, False

    def tell(self) -> int:
        return self._position if self.opened is None else self.opened.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self.opened is None and (offset, whence) == (0, os.SEEK_SET):
            self._position, self._is_rewound = 0, True
            return 0
        return self._file().seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        prefix, is_sniffed = self.notes.prefix, self._is_rewound and not self._position
        if self.opened is not None or not is_sniffed or len(buffer) < len(prefix):
            return self._file().readinto(buffer)
        buffer[: len(prefix)], self._position = prefix, len(prefix)
        return len(prefix)

    def readall(self) -> bytes:
        return self._file().readall()

    def fileno(self) -> int:
        return self._file().fileno()

    def close(self) -> None:
        super().close()
        self.origin = None  # type: ignore[assignment]
        if self.opened is not None:
            self.opened.close()

    def _file(self) -> io.FileIO:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self.opened is None:
            file = io.FileIO(self.origin.detach())
            if self.is_header_known and not self.origin.is_unchanged(file.fileno()):
                file.close()
                raise OSError(
                    f"{self.name!r} has changed since its image was opened. Use cache=False for "
                    "files that change meanwhile."
                )
            file.seek(self._position)
            self.opened = file
        return self.opened


def unopened(cache: Cache, path: str | bytes, file: EncodedFile | None) -> UnopenedFile | None:
    """A stand-in for the raw file at `path`, if the cache has Pillow's current image of it.

    `file` is that file, if it has been read ahead.
    """
    key = MAIN_KEYS[bool(ImageFile.LOAD_TRUNCATED_IMAGES)]
    if file is not None and file.found is not None and file.found[0] == key:
        entry = file.found[1]
    else:
        try:  # The entry comes first, as most files that a program opens have none.
            if (found := cache.peek(name_of(path), key)) is None:
                return None
            file, entry = file or EncodedFile(path), found
        except (OSError, ValueError):
            return None
        if not entry.is_of(file):
            return None
        file.found = key, entry
    notes = notes_of(entry)
    return UnopenedFile(path, file, notes) if notes and notes.opened else None
